//! For tests that need real interfaces: a network namespace of their own, and what to do in it.

use super::{Batch, Link, LinkEvent, PacketLink, PacketOptions};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs};

/// Holds the namespace that the outer run is in, and so marks the inner run.
const OUTER_NAMESPACE: &str = "SOFTROCE_TEST_OUTER_NAMESPACE";
const PATIENCE: Duration = Duration::from_secs(30);

/// Runs the calling test again in a new network namespace, and only there calls `body`.
/// It takes a new process, because one with threads cannot enter a user namespace.
pub fn in_namespace<F: FnOnce()>(body: F) {
    let path = std::any::type_name::<F>().trim_end_matches("::{{closure}}");
    let (_, test) = path.split_once("::").unwrap();
    let Ok(here) = fs::read_link("/proc/self/ns/net") else {
        return skip(test, "there is no /proc");
    };
    if let Some(outer) = env::var_os(OUTER_NAMESPACE) {
        assert_ne!(here, outer, "still in the machine's own namespace");
        ip("link set lo up");
        return body();
    }
    let works = |mut probe: Command| probe.output().is_ok_and(|output| output.status.success());
    let mut probe = unshared();
    probe.args("ip link add near type veth peer name far".split(' '));
    if !works(probe) {
        return skip(test, "cannot make a network namespace with a veth pair");
    }
    let mut inner = unshared();
    inner
        .arg(env::current_exe().unwrap())
        .env(OUTER_NAMESPACE, here);
    let output = inner
        .args(["--exact", test, "--nocapture"])
        .output()
        .unwrap();
    io::stderr().write_all(&output.stderr).unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 1 passed"), "{report}");
}

/// Says so past the test harness, which hides what passing tests print.
pub fn skip(test: &str, reason: &str) {
    writeln!(io::stderr(), "skipped {test}: {reason}").unwrap();
}

fn unshared() -> Command {
    let mut command = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        command.args(["--user", "--map-root-user"]);
    }
    let path = env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
    command.arg("--net").env("PATH", path);
    command
}

/// Runs `ip` once for each of the commands, which semicolons separate.
pub fn ip(commands: &str) -> String {
    assert!(env::var_os(OUTER_NAMESPACE).is_some(), "not in a namespace");
    let run = |command: &str| {
        let output = Command::new("ip")
            .args(command.split_whitespace())
            .output()
            .unwrap();
        assert!(output.status.success(), "ip {command}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    commands.split(';').map(run).collect()
}

/// Interfaces `near` and `far`, joined and up, on which the kernel sends nothing of its own accord.
pub fn veth() {
    ip(
        "link add near mtu 4200 address 02:00:00:00:00:01 type veth \
        peer name far mtu 4200 address 02:00:00:00:00:02; \
        link set near addrgenmode none; link set far addrgenmode none; \
        link set near up; link set far up",
    );
    until(|| {
        ip("link show near; link show far")
            .matches("state UP")
            .count()
            == 2
    });
}

pub fn open(name: &str, options: PacketOptions) -> PacketLink {
    let ring_bytes = options.ring_bytes.min(1 << 20);
    PacketLink::open(
        name,
        PacketOptions {
            ring_bytes,
            ..options
        },
    )
    .unwrap()
}

#[track_caller]
pub fn until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "waited in vain");
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub fn is_readable(fd: BorrowedFd<'_>) -> bool {
    let mut fds = [PollFd::from_borrowed_fd(fd, PollFlags::IN)];
    poll(&mut fds, Some(&Timespec::default())).unwrap() == 1
}

pub fn batch_of(frames: impl IntoIterator<Item: AsRef<[u8]>>) -> Batch {
    let mut batch = Batch::new();
    frames
        .into_iter()
        .for_each(|frame| batch.push(frame.as_ref()));
    batch
}

pub fn send_all(link: &mut dyn Link, frames: impl IntoIterator<Item: AsRef<[u8]>>) {
    let batch = batch_of(frames);
    assert_eq!(link.send(&batch).unwrap(), batch.len());
}

/// The frames up to and including `last`.
#[track_caller]
pub fn receive_through(link: &mut dyn Link, last: &[u8]) -> Vec<Vec<u8>> {
    let mut frames: Vec<Vec<u8>> = Vec::new();
    until(|| {
        link.receive(usize::MAX, &mut |got| frames.push(got.frame.to_vec()))
            .unwrap();
        frames.iter().any(|frame| frame == last)
    });
    frames
}

/// The events up to and including `last`, each of which must wake a caller that polls.
#[track_caller]
pub fn events_through(link: &mut dyn Link, last: LinkEvent) -> Vec<LinkEvent> {
    let mut events = Vec::new();
    until(|| {
        if is_readable(link.fd()) {
            events.extend(std::iter::from_fn(|| link.poll_event().unwrap()));
        }
        events.contains(&last)
    });
    events
}
