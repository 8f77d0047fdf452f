//! Which buses are judged, and which two of them are the directions of one link.

use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr};

use rustc_hash::{FxHashSet, FxHasher};

use super::choice::listed;
use super::decode::{Bus, Protocol};
use super::names::shared_prefix;
use super::store::Track;
use crate::capture::Record;
use crate::capture::remarks::Remarks;
use crate::wire::{Bth, Content, Frame, Icrc, ROCE_PORT, Start};

/// The first so many paths and packets of a bus stand for all.
const MAX_REMEMBERED: usize = 4096;
/// Where the addresses do not tell the directions apart, requests go from the first to the second.
const REQUESTER_AND_RESPONDER: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::UNSPECIFIED),
    IpAddr::V4(Ipv4Addr::BROADCAST),
];

/// What a bus has carried.
#[derive(Clone, Debug, Default)]
pub struct Traffic {
    /// Each source with its destination.
    paths: FxHashSet<[IpAddr; 2]>,
    /// Of each RoCE packet: whether it is a response, its QPN and its PSN.
    packets: FxHashSet<(bool, u32, u32)>,
    has_good_icrc: bool,
    /// Of all bytes.
    content: u64,
    /// Of the lines or times of all packets.
    timing: u64,
}

fn remember<T: Eq + Hash>(set: &mut FxHashSet<T>, item: Option<T>) {
    set.extend(item.filter(|_| set.len() < MAX_REMEMBERED));
}

pub fn digest(value: impl Hash) -> u64 {
    let mut hasher = FxHasher::default();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Traffic {
    pub fn take(&mut self, record: &Record<'_>) {
        self.content = digest((self.content, record.bytes, record.unknown.is_some()));
        self.timing = digest((self.timing, record.line));
        let frame = Frame::parse(record.bytes, record.start, ROCE_PORT);
        let bth = (frame.roce()).and_then(|roce| Bth::parse(record.bytes.get(roce.offset..)?));
        let (path, is_response) = match (frame.content, frame.ip, bth) {
            (Content::Arp(arp), ..) => (Some([arp.asker, arp.wanted]), !arp.is_request),
            (_, Some(ip), _) if ip.source != ip.destination => {
                (Some([ip.source, ip.destination]), false)
            }
            (.., Some(bth)) => (
                Some(REQUESTER_AND_RESPONDER),
                bth.opcode.operation().is_response(),
            ),
            _ => (None, false),
        };
        let path = path.map(|[from, to]| if is_response { [to, from] } else { [from, to] });
        remember(&mut self.paths, path.filter(|[from, to]| from != to));
        let packet = bth.map(|bth| {
            let is_response = bth.opcode.operation().is_response();
            (is_response, bth.dest_qpn.value(), bth.psn.value())
        });
        remember(&mut self.packets, packet);
        self.has_good_icrc =
            self.has_good_icrc || frame.roce().is_some_and(|roce| roce.icrc() == Icrc::Good);
    }

    /// Whether the other bus goes the other way, between the same hosts.
    fn is_opposite(&self, other: &Traffic) -> bool {
        let is_answered = |&[from, to]: &[IpAddr; 2]| other.paths.contains(&[to, from]);
        // Without addresses, a core that is requester and responder has both paths on each bus.
        let mut shared = self.paths.intersection(&other.paths);
        self.content != other.content
            && self.paths.iter().any(is_answered)
            && shared.all(|path| path.contains(&REQUESTER_AND_RESPONDER[0]))
    }
}

/// How far inside the design a bus is. In one module, that with fewer headers is further in.
fn level(track: &Track) -> (bool, usize, u8) {
    let missing_headers = match track.layout.lead.skip().1 {
        Start::Ethernet => 0,
        Start::Ip | Start::Grh => 1,
        Start::Bth => 2,
    };
    (track.bus.is_register, track.bus.depth, missing_headers)
}

/// Drops each bus of a waveform that is an outer one under a second name.
pub fn remove_aliases<T>(tracks: &mut Vec<(Track, Traffic, T)>) {
    tracks.sort_by_key(|(track, ..)| level(track));
    let mut seen = FxHashSet::default();
    tracks.retain(|(_, traffic, _)| seen.insert((traffic.content, traffic.timing)));
}

/// Takes the inner stages out of the tracks, which begin with the outermost.
///
/// Inside a design, a packet may not have its ICRC yet, or may have lost it, and any datagram looks
/// like RoCE once its UDP header is gone. So a stream is not judged if one further out has its packets.
pub fn remove_inner<T>(tracks: &mut Vec<(Track, Traffic, T)>) -> Vec<Bus> {
    let (mut inner, mut judged) = (Vec::<Bus>::new(), Vec::<(Track, Traffic, T)>::new());
    for (track, traffic, rest) in tracks.drain(..) {
        let bus = &track.bus;
        let outer = judged.iter().filter(|it| level(&it.0) < level(&track));
        let outer = outer.map(|it| &it.1).filter(|it| !it.packets.is_empty());
        let outer = Vec::from_iter(outer);
        let is_outside = |packet: &&_| outer.iter().any(|it| it.packets.contains(*packet));
        let shared = traffic.packets.iter().filter(is_outside).count();
        // A shifter or a multiplexer garbles the packets that pass through it.
        let may_pass_through = |other: &&Traffic| match track.layout.lead.skip().1 {
            Start::Bth => other.has_good_icrc,
            _ => !other.paths.is_disjoint(&traffic.paths),
        };
        let is_covered = !outer.is_empty()
            && (bus.is_register
                || 2 * shared >= traffic.packets.len()
                || (!traffic.has_good_icrc && outer.iter().any(may_pass_through)));
        let is_answer = traffic.packets.is_empty() && !bus.is_register && {
            let mut near = judged.iter().filter(|it| level(&it.0) == level(&track));
            near.any(|it| it.1.is_opposite(&traffic))
        };
        match bus.protocol == Protocol::Stream && is_covered && !is_answer {
            true => inner.push(track.bus),
            false => judged.push((track, traffic, rest)),
        }
    }
    *tracks = judged;
    inner
}

/// The tracks of each link.
pub fn pair(tracks: &[Track], traffic: &[Traffic], remarks: &mut Remarks) -> Vec<Vec<usize>> {
    let bus = |index: usize| &tracks[index].bus;
    let likeness = |a: usize, b: usize| {
        let (a, b) = (&tracks[a], &tracks[b]);
        let scope = |track: &'_ Track| track.bus.name.rfind(['.', '/', '|']).map_or(0, |at| at + 1);
        let prefix = shared_prefix(&a.bus.name, &b.bus.name);
        let is_beside = scope(a) == scope(b) && prefix >= scope(a);
        let suffix =
            (a.bus.name.bytes().rev().zip(b.bus.name.bytes().rev())).take_while(|(a, b)| a == b);
        let is_alike = (a.bus.protocol, a.layout.lead) == (b.bus.protocol, b.layout.lead);
        (
            is_alike,
            is_beside,
            a.bus.depth == b.bus.depth,
            prefix + suffix.count(),
        )
    };
    let free = || (0..tracks.len()).filter(|&index| bus(index).link.is_none());
    let mut pairs: Vec<_> = free()
        .flat_map(|a| {
            free()
                .filter(move |&b| a < b && traffic[a].is_opposite(&traffic[b]))
                .map(move |b| [a, b])
        })
        .map(|[a, b]| (likeness(a, b), [a, b]))
        .collect();
    pairs.sort_by_key(|&(likeness, _)| std::cmp::Reverse(likeness));
    // Each track's link, named by the link's first track.
    let first_of_link = |index: usize| {
        (0..index).find(|&it| bus(it).link.is_some() && bus(it).link == bus(index).link)
    };
    let mut links: Vec<_> = (0..tracks.len())
        .map(|index| first_of_link(index).unwrap_or(index))
        .collect();
    let mut is_taken = vec![false; tracks.len()];
    for &(likeness, [a, b]) in &pairs {
        if is_taken[a] || is_taken[b] {
            continue;
        }
        // A rival that has the same packets at other times would give the same result.
        let contents = |pair: [usize; 2]| pair.map(|index| traffic[index].content);
        let is_rival = |&&(other, pair): &&(_, [usize; 2])| {
            other == likeness
                && (pair.contains(&a) || pair.contains(&b))
                && !pair.iter().any(|&index| is_taken[index])
                && !contents(pair)
                    .iter()
                    .all(|it| contents([a, b]).contains(it))
        };
        let mut unsure: Vec<_> = pairs.iter().filter(is_rival).flat_map(|it| it.1).collect();
        if unsure.is_empty() {
            links[b] = a;
        } else {
            unsure.extend([a, b]);
            unsure.sort_unstable();
            unsure.dedup();
            remarks.guess(format!(
                "judged one by one, as it is not clear which two are a link (--bus A+B joins two): {}",
                listed(unsure.iter().map(|&index| &*bus(index).name))
            ));
        }
        unsure
            .into_iter()
            .chain([a, b])
            .for_each(|index| is_taken[index] = true);
    }
    let members = |link| Vec::from_iter((0..tracks.len()).filter(|&index| links[index] == link));
    (0..tracks.len())
        .map(members)
        .filter(|it| !it.is_empty())
        .collect()
}
