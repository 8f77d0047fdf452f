//! The examples, against rdma_server, rdma_client and mckey.

use anyhow::{Result, ensure};

use super::{Link, Setting, guest_server, python_peer};
use crate::process::Process;
use crate::trial::Trial;

fn example(trial: &Trial<'_>, setting: Setting, name: &str, arguments: &str) -> Result<Process> {
    let link = match setting.link {
        Link::Udp => setting.address(),
        _ => "lab0",
    };
    trial.host(&format!("examples/{name} {link} {arguments}"))
}

fn says(process: Process, words: &str) -> Result<()> {
    ensure!(
        process.succeed()?.contains(words),
        "it did not say '{words}'"
    );
    Ok(())
}

pub fn server(trial: &Trial<'_>, setting: Setting) -> Result<()> {
    let mut server = example(trial, setting, "hello_rc", "")?;
    server.wait_for_line("listening")?;
    says(
        trial.guest(&format!("rdma_client -s {}", setting.address()))?,
        "end 0",
    )?;
    says(server, r"the server got: \x00")
}

pub fn client(trial: &Trial<'_>, setting: Setting) -> Result<()> {
    let guest = setting.network.guest;
    let server = guest_server(trial, &format!("rdma_server -s {guest}"))?;
    says(
        example(trial, setting, "hello_rc", guest)?,
        r"the client got: \x00",
    )?;
    says(server, "end 0")
}

fn group(setting: Setting) -> &'static str {
    if setting.is_ipv6() {
        "ff0e::1234"
    } else {
        "239.1.2.3"
    }
}

/// `role` is `send` or `receive`.
fn guest_member(trial: &Trial<'_>, setting: Setting, role: &str) -> Result<Process> {
    let (group, network) = (group(setting), setting.network);
    if setting.is_ipv6() {
        return python_peer(
            trial,
            &format!("multicast {} {group} {role}", network.gid_index),
        );
    }
    let flag = if role == "send" { "-s" } else { "" };
    trial.guest(&format!(
        "stdbuf -oL mckey -m {group} -b {} -C 1 {flag}",
        network.guest
    ))
}

pub fn receiver(trial: &Trial<'_>, setting: Setting) -> Result<()> {
    let group = group(setting);
    let mut receiver = example(
        trial,
        setting,
        "hello_multicast",
        &format!("receive {group}"),
    )?;
    receiver.wait_for_line("joined")?;
    let memberships = trial
        .lab
        .control(&["host", "ip", "maddr", "show", "lab0"])?;
    ensure!(
        memberships.contains(group),
        "the host is no member of {group}"
    );
    guest_member(trial, setting, "send")?.succeed()?;
    says(receiver, &format!("{} says: ", setting.network.guest))
}

pub fn sender(trial: &Trial<'_>, setting: Setting) -> Result<()> {
    let mut member = guest_member(trial, setting, "receive")?;
    member.wait_for_line("receiving")?;
    example(
        trial,
        setting,
        "hello_multicast",
        &format!("send {}", group(setting)),
    )?
    .succeed()?;
    member.succeed().map(drop)
}
