//! The traffic that is not RoCE, and what it says about RoCE that is missing or ignored.

use std::collections::BTreeMap;
use std::net::IpAddr;

use rustc_hash::{FxHashMap, FxHashSet};

use super::findings::{Claim, Tally};
use super::judge::Judge;
use super::marks::Field;
use super::observation::Tries;
use super::{MAX_EXCHANGES, Path, Place, Subject, counted, pauses};
use crate::rules::{Cause, Evidence, Rule, Severity};
use crate::wire::{
    Arp, Bth, Content, DEFAULT_PKEY, Frame, Icmp, Icrc, Ip, Mac, Malformed, Operation, Start, Udp,
};

/// So many ports and EtherTypes are counted one by one.
const MAX_KINDS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Arp,
    Icmp,
    Pause,
    Tcp(u16),
    Udp(u16),
    Protocol(u8),
    EtherType(u16),
    Unreadable(&'static str),
    Other,
}

#[derive(Debug, Default)]
pub struct Surroundings {
    kinds: BTreeMap<Kind, u64>,
    /// From the asker to the wanted address.
    questions: FxHashMap<Path, Tries>,
    macs: FxHashMap<IpAddr, Mac>,
    /// Where the segments of a TCP connection went. Behind a router, that is not the peer's own MAC.
    next_hops: FxHashSet<(IpAddr, Mac)>,
}

impl Surroundings {
    pub fn count(&mut self, frame: &Frame<'_>) {
        let kind = match (frame.content, frame.ip, frame.ethernet) {
            (Content::Arp(_), ..) => Kind::Arp,
            (Content::Icmp(_), ..) => Kind::Icmp,
            (Content::Tcp(tcp), ..) => Kind::Tcp(tcp.source_port.min(tcp.destination_port)),
            (Content::Udp(udp), ..) => Kind::Udp(udp.destination_port),
            (Content::Unreadable(header), ..) => Kind::Unreadable(header),
            (_, Some(ip), _) => Kind::Protocol(ip.protocol),
            (.., Some(ethernet)) if ethernet.ether_type == pauses::ETHER_TYPE => Kind::Pause,
            (.., Some(ethernet)) => Kind::EtherType(ethernet.ether_type),
            _ => Kind::Other,
        };
        let has_room = self.kinds.len() < MAX_KINDS || self.kinds.contains_key(&kind);
        *self
            .kinds
            .entry(if has_room { kind } else { Kind::Other })
            .or_default() += 1;
    }

    pub fn other_traffic(&self) -> Vec<String> {
        let mut kinds: Vec<_> = self.kinds.iter().collect();
        kinds.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
        let worded = kinds.into_iter().map(|(kind, &count)| match kind {
            Kind::Arp => counted(count, "ARP or ND message"),
            Kind::Pause => counted(count, "flow control frame"),
            Kind::Icmp => counted(count, "ICMP message"),
            Kind::Tcp(port) => format!("{} on port {port}", counted(count, "TCP segment")),
            Kind::Udp(port) => format!("{} to port {port}", counted(count, "UDP datagram")),
            Kind::Protocol(number) => {
                format!("{} of IP protocol {number}", counted(count, "packet"))
            }
            Kind::EtherType(number) => {
                format!("{} of EtherType {number:#06x}", counted(count, "frame"))
            }
            Kind::Unreadable(header) => format!(
                "{} with an unreadable {header} header",
                counted(count, "frame")
            ),
            Kind::Other => counted(count, "other frame"),
        });
        worded.collect()
    }

    /// The MAC that this address was heard from, unless `used` is known to reach it too.
    pub fn mac_of(&self, address: IpAddr, used: Mac) -> Option<Mac> {
        let heard = self.macs.get(&address).copied();
        heard.filter(|_| !self.next_hops.contains(&(address, used)))
    }

    pub fn note_next_hop(&mut self, address: IpAddr, mac: Mac) {
        if self.next_hops.len() < MAX_EXCHANGES {
            self.next_hops.insert((address, mac));
        }
    }

    pub fn note_mac(&mut self, address: IpAddr, mac: Mac) {
        if self.macs.len() < MAX_EXCHANGES || self.macs.contains_key(&address) {
            self.macs.insert(address, mac);
        }
    }

    pub fn take_arp(&mut self, arp: Arp, place: Place) {
        let path = Path::between(arp.asker, arp.wanted);
        if let Some(mac) = arp.mac {
            self.note_mac(
                if arp.is_request {
                    arp.asker
                } else {
                    arp.wanted
                },
                mac,
            );
        }
        // A probe or an announcement wants no response.
        let is_question = !arp.asker.is_unspecified() && arp.asker != arp.wanted;
        if !arp.is_request {
            self.questions.remove(&path);
        } else if is_question
            && (self.questions.len() < MAX_EXCHANGES || self.questions.contains_key(&path))
        {
            (self
                .questions
                .entry(path)
                .and_modify(|tries| tries.add(place)))
            .or_insert(Tries::new(place));
        }
    }

    /// Whoever sends to an address has its MAC, even if the capture lacks the response.
    #[inline]
    pub fn note_sent(&mut self, path: &Path) {
        if !self.questions.is_empty() {
            self.questions.remove(path);
        }
    }

    /// `matters` says whether RoCE depends on a question. One try may be a cut capture.
    pub fn settle(&mut self, matters: impl Fn(Path) -> bool, judge: &mut Judge<'_>) {
        let mut questions: Vec<_> = self
            .questions
            .drain()
            .filter(|(path, _)| matters(*path))
            .collect();
        questions.sort_by_key(|(_, tries)| tries.first.frame);
        for (path, tries) in questions {
            let (place, tries) = (tries.first, tries.count);
            let severity = if tries > 1 {
                Severity::Error
            } else {
                Severity::Warning
            };
            let claim =
                || Claim::new(Tally::Of("ARP or ND request"), "went unanswered").severity(severity);
            Judge::new(judge.findings, Subject { path, qpn: None }, place).tally(
                Rule::ArpUnanswered,
                0,
                tries,
                claim,
            );
        }
    }
}

pub fn take_icmp(icmp: Icmp<'_>, ip: &Ip, roce_port: u16, judge: &mut Judge<'_>) {
    let port_unreachable = if ip.v4 { (3, 3) } else { (1, 4) };
    if (icmp.kind, icmp.code) == port_unreachable
        && Frame::parse(icmp.body, Start::Ip, roce_port)
            .roce()
            .is_some()
    {
        let claim = || {
            Claim::new(
                Tally::Of("ICMP message"),
                "said that nothing listens on the RoCE port",
            )
        };
        judge.mention(Rule::UdpUnreachable, None, claim);
    }
}

/// A datagram to another port as a RoCE frame, if that is what it is.
pub fn as_misdirected<'a>(
    frame: &Frame<'a>,
    udp: Udp,
    start: Start,
    roce_port: u16,
) -> Option<Frame<'a>> {
    let parsed = Frame::parse(frame.bytes, start, udp.destination_port);
    let roce = parsed.roce()?;
    let is_well_formed = matches!(roce.packet(), Ok(_) | Err(Malformed::Cut));
    let bth = Bth::parse(roce.transport()).filter(|_| is_well_formed)?;
    let looks_right = bth.opcode.operation() != Operation::Reserved
        && bth.version == 0
        && bth.pkey == DEFAULT_PKEY;
    let is_near = || {
        port_cause(udp, roce_port).is_some()
        || udp.destination_port.abs_diff(roce_port) <= 2
        // The port's digits, read as hex.
        || format!("{:x}", udp.destination_port).parse() == Ok(roce_port)
    };
    (looks_right && (is_near() || roce.icrc() == Icrc::Good)).then_some(parsed)
}

fn port_cause(udp: Udp, roce_port: u16) -> Option<Cause> {
    match udp.destination_port == roce_port.swap_bytes() {
        true => Some(Cause::UdpByteSwapped),
        false => (udp.source_port == roce_port).then_some(Cause::UdpSourceOnly),
    }
}

pub fn blame_port(udp: Udp, roce_port: u16, judge: &mut Judge<'_>) {
    judge.blame(Rule::UdpPort, Some(Field::Udp(2, 2)), || {
        let (cause, port) = (port_cause(udp, roce_port), udp.destination_port);
        let evidence = Evidence {
            subject: "UDP destination port".to_owned(),
            expected: roce_port.to_string(),
            actual: port.to_string(),
        };
        let claim = Claim {
            is_prediction: true,
            ..Claim::new(Tally::Share, "would not be taken for RoCE").evidence(evidence)
        };
        match cause {
            Some(cause) => claim.causes([cause.into()]),
            None => claim.remark(format!("if that port is meant, give --udp-port {port}")),
        }
    });
}
