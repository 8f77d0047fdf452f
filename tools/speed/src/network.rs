//! A veth pair between two network namespaces of our own. This program is at `near`.

use std::fs::{self, File};
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::{env, thread};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use softroce_proto::wire::Mac;

use crate::process::{Running, command, output, program};

pub const NEAR: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 18, 0, 1));
pub const FAR: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 18, 0, 2));
pub const FAR_MAC: Mac = Mac([2, 0, 0, 0, 0, 2]);
pub const NEAR_MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);

/// Names the namespace that we were started in, which is never the one to send in.
const OUTER_NAMESPACE: &str = "SOFTROCE_SPEED_OUTER_NAMESPACE";
const OWN_NAMESPACE: &str = "/proc/self/ns/net";

pub fn is_isolated() -> bool {
    (env::var_os(OUTER_NAMESPACE).zip(fs::read_link(OWN_NAMESPACE).ok()))
        .is_some_and(|(outer, own)| own != outer)
}

/// Runs this program again in a network namespace of its own.
pub fn run_isolated() -> Result<()> {
    let mut command = command("unshare --net");
    command.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
    command
        .arg(program("softroce-speed")?)
        .args(env::args_os().skip(1));
    let status = command
        .env(OUTER_NAMESPACE, fs::read_link(OWN_NAMESPACE)?)
        .status()?;
    ensure!(status.success(), "the benchmark failed");
    Ok(())
}

#[derive(Debug)]
pub struct Network {
    /// A process that holds the far namespace.
    holder: Running,
}

impl Network {
    pub fn new() -> Result<Network> {
        let mut holder = command("unshare --net sh -c");
        let mut holder = Running(
            holder
                .arg("echo; exec cat")
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()?,
        );
        holder
            .0
            .stdout
            .take()
            .context("no output")?
            .read_exact(&mut [0])?;
        let (id, network) = (holder.0.id(), Network { holder });
        let pair = format!(
            "near mtu 4200 address {NEAR_MAC} type veth peer name far mtu 4200 address {FAR_MAC} netns {id}"
        );
        output(&mut command(&format!("ip link add {pair}")))?;
        for (is_far, end, address) in [(false, "near", NEAR), (true, "far", FAR)] {
            for line in [
                format!("ip address add {address}/24 dev {end}"),
                format!("ip link set {end} addrgenmode none up"),
                "ip link set lo up".into(),
            ] {
                output(&mut if is_far {
                    network.far(&line)
                } else {
                    command(&line)
                })?;
            }
        }
        Ok(network)
    }

    pub fn far(&self, line: &str) -> Command {
        command(&format!(
            "nsenter --net --target {} {line}",
            self.holder.0.id()
        ))
    }

    /// Makes something at the far end. Its sockets and threads stay there.
    pub fn at_far<T: Send>(&self, make: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let namespace = File::open(format!("/proc/{}/ns/net", self.holder.0.id()))?;
        let enter = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
            make()
        };
        thread::scope(|scope| scope.spawn(enter).join())
            .map_err(|_| anyhow!("a thread panicked"))?
    }
}

/// Runs both at once, `serve` at the far end. It must return when the flag that it is given is set.
pub fn together<S: Send, T>(
    network: &Network,
    serve: impl FnOnce(&std::sync::atomic::AtomicBool) -> Result<S> + Send,
    work: impl FnOnce() -> Result<T>,
) -> Result<(S, T)> {
    let is_over = std::sync::atomic::AtomicBool::new(false);
    thread::scope(|scope| {
        let server = scope.spawn(|| network.at_far(|| serve(&is_over)));
        let outcome = work();
        is_over.store(true, std::sync::atomic::Ordering::Relaxed);
        Ok((
            server.join().map_err(|_| anyhow!("a thread panicked"))??,
            outcome?,
        ))
    })
}
