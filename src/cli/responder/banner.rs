//! What the responder says before the first packet: all that a sender needs.

use super::arguments::Arguments;
use crate::connect::spec::Declared;
use crate::endpoint::events::Notice;
use crate::report::live::{Terminal, describe_qp, describe_region};
use crate::responder::Host;
use crate::rules::Access;
use crate::target::{Origin, QpPlan, RegionPlan};
use crate::wire::{Mac, Transport};

/// The last line starts with `ready`.
pub fn print(
    mut terminal: Terminal,
    arguments: &Arguments,
    host: &Host,
    declared: &Declared,
    problems: &[Notice],
    listening: Option<&str>,
) {
    let name = arguments.place();
    let identity = host.target.identity();
    let addresses: Vec<_> = identity.addresses.iter().map(ToString::to_string).collect();
    terminal.line(format_args!(
        "softroce-responder {} on {name}",
        env!("CARGO_PKG_VERSION")
    ));
    terminal.line(format_args!(
        "  {}IP {}, UDP port {}, path MTU up to {}",
        (identity.mac.filter(|mac| *mac != Mac::MADE_UP))
            .map_or(String::new(), |mac| format!("MAC {mac}, ")),
        if addresses.is_empty() {
            "any".to_owned()
        } else {
            addresses.join(" ")
        },
        arguments.udp_port,
        host.link_mtu,
    ));
    for qp in &declared.qps {
        terminal.line(format_args!(
            "  {}",
            describe_qp(&QpPlan::new(qp.clone(), Origin::Declared))
        ));
    }
    for region in &declared.regions {
        terminal.line(format_args!(
            "  {}",
            describe_region(&RegionPlan::declared(region.clone()))
        ));
    }
    if let count @ 2.. = arguments.threads {
        terminal.line(format_args!(
            "  {count} threads; QPN modulo {count} picks a QP's thread"
        ));
    }
    if arguments.xdp {
        terminal.line(format_args!(
            "  RoCE arrives through AF_XDP, and tcpdump does not see it"
        ));
    }
    let core = arguments.handshake.as_ref();
    if let Some(place) = listening {
        let of_core = core.filter(|it| it.kind.is_tcp).map(|it| it.kind.title);
        let clients = of_core.unwrap_or("perftest and pingpong");
        terminal.line(format_args!("  {clients} clients connect to TCP {place}"));
    }
    if let Some(core) = core.filter(|it| !it.kind.is_tcp) {
        let (title, port) = (core.kind.title, core.kind.port);
        terminal.line(match core.ip {
            Some(ip) => format!("  we set up the {title} core at {ip}"),
            None => format!("  we set up the first {title} core that sends to UDP port {port}"),
        });
    }
    if declared.qps.is_empty() {
        terminal.line("  CM clients, such as rping, connect to any port");
        terminal.line("  a sender that just starts sending is adopted");
    }
    problems
        .iter()
        .chain(&doubts(arguments, declared))
        .for_each(|notice| terminal.notice(notice));
    terminal.line("ready");
}

/// Options that are allowed, and unlikely to do what was meant.
fn doubts(arguments: &Arguments, declared: &Declared) -> Vec<Notice> {
    let reaches_memory = declared
        .qps
        .iter()
        .any(|qp| qp.transport != Transport::Ud && qp.access.intersects(Access::REMOTE));
    let doubts = [
        (
            reaches_memory && declared.regions.is_empty(),
            "no region is declared, so every WRITE, READ and atomic will be refused; add --mr",
        ),
        (
            !declared.qps.is_empty() && arguments.peer_qpn.is_some(),
            "--peer-qpn is for adopted senders, and with --qp none is adopted",
        ),
        (
            declared.qps.iter().any(|qp| qp.mtu.is_none()) && arguments.mtu.is_some(),
            "--mtu does not apply to a QP of --qp; give that one mtu=",
        ),
    ];
    doubts
        .into_iter()
        .filter(|(applies, _)| *applies)
        .map(|(_, message)| Notice::warning(message))
        .collect()
}
