//! Which region a request's key stands for, and what is said when key or address is wrong.

use std::net::IpAddr;

use rustc_hash::FxHashMap;

use super::connection::compatible;
use super::findings::{Claim, Tally};
use super::flows::Flow;
use super::judge::Judge;
use super::marks::Field;
use super::parameters::Parameters;
use super::unknowns::Unknowns;
use super::{FindingKey, Origin, Region, causes};
use crate::connect::handshake::Tool;
use crate::connect::spec::Declared;
use crate::rules::request::keyed_target;
use crate::rules::{Facts, Key, Rule, Severity, Violation};
use crate::wire::{Packet, Reth};

/// How many regions a wrong key is held against.
const MAX_COMPARED: usize = 64;

/// The regions that the user declared.
#[derive(Debug)]
pub struct Memory {
    in_order: Vec<Region>,
    by_key: FxHashMap<u32, Region>,
    /// With no declared queue pair, nothing says whose they are, until a request has one's key.
    is_ownerless: bool,
    owner: Option<IpAddr>,
}

impl Memory {
    pub fn new(declared: &Declared) -> Memory {
        let in_order: Vec<_> = declared.regions.iter().map(Region::from).collect();
        Memory {
            by_key: in_order
                .iter()
                .map(|region| (region.rkey, *region))
                .collect(),
            in_order,
            is_ownerless: declared.qps.is_empty(),
            owner: None,
        }
    }

    #[inline]
    pub fn has_key(&self, rkey: u32) -> bool {
        self.by_key.contains_key(&rkey)
    }

    pub fn region_of(&self, packet: &Packet<'_>, params: &Parameters) -> Option<Region> {
        self.region_with(keyed_target(&packet.headers)?.rkey, params)
    }

    #[inline(always)]
    fn region_with(&self, rkey: u32, params: &Parameters) -> Option<Region> {
        let is_to_peer = params.connection.origin == Origin::Declared && !params.to_declared;
        let declared = self.by_key.get(&rkey).filter(|_| !is_to_peer);
        let mut learned = params
            .receiver()
            .regions
            .iter()
            .chain(&params.sibling_regions);
        declared
            .or_else(|| learned.find(|region| region.rkey == rkey))
            .copied()
    }

    /// Fills in what the key stands for.
    #[inline(always)]
    pub fn look_up(
        &mut self,
        packet: &Packet<'_>,
        flow: &mut Flow,
        facts: &mut Facts,
    ) -> Option<Region> {
        let rkey = keyed_target(&packet.headers)?.rkey;
        let region = self.region_with(rkey, &flow.params);
        if self.is_ownerless && self.owner.is_none() && self.has_key(rkey) {
            self.owner = flow.subject.path.destination;
        }
        facts.key = match region {
            Some(region) => Some(checkable(region)),
            None => self.knows_all_keys(flow).then_some(Key::Unregistered),
        };
        match region {
            Some(Region { len: None, .. }) => flow.unknowns |= Unknowns::REGION_END,
            None if facts.key.is_none() => flow.unknowns |= Unknowns::KEYS,
            _ => {}
        }
        region
    }

    /// The regions that the receiver of this flow is known to offer.
    #[inline]
    fn offered<'a>(&'a self, flow: &'a Flow) -> &'a [Region] {
        let is_owner = self.is_ownerless && compatible(self.owner, flow.subject.path.destination);
        match &flow.params.receiver().regions {
            own if own.is_empty() && (flow.params.to_declared || is_owner) => &self.in_order,
            own => own,
        }
    }

    /// rping's buffers come and go in SENDs that a capture may lack. Besides a core's set-up, it
    /// alone gives lengths.
    #[inline]
    fn knows_all_keys(&self, flow: &Flow) -> bool {
        let (params, offered) = (&flow.params, self.offered(flow));
        let is_of_core = matches!(params.connection.origin, Origin::Handshake(Tool::Core(_)));
        let is_passing = !params.stated
            && !is_of_core
            && params.receiver().regions.iter().any(|r| r.len.is_some());
        !offered.is_empty() && !is_passing && params.connection.origin != Origin::Adopted
    }
}

/// An announced address need not be the region's first, so without a length it bounds nothing.
pub fn checkable(region: Region) -> Key {
    Key::Grants {
        start: region.len.map(|_| region.start),
        len: region.len,
        access: region.access,
    }
}

/// Of a region with no known length, only an address far from the announced one is suspect.
#[inline(always)]
pub fn far_target(packet: &Packet<'_>, region: &Region) -> Option<Reth> {
    keyed_target(&packet.headers)
        .filter(|target| region.len.is_none() && !causes::is_near(target.va, region))
}

impl Flow {
    /// Returns the region that the sender likely meant.
    pub(super) fn blame_key(
        &mut self,
        packet: &Packet<'_>,
        rkey: u32,
        memory: &Memory,
        judge: &mut Judge<'_>,
    ) -> Option<Region> {
        let offered = memory.offered(self);
        let fits = |region: &&Region| !causes::rkey(rkey, region, &self.params).is_empty();
        let meant = match offered {
            [only] => Some(*only),
            _ => offered.iter().take(MAX_COMPARED).find(fits).copied(),
        };
        // The user knows more of a region than a handshake says.
        let meant = meant.map(|region| *memory.by_key.get(&region.rkey).unwrap_or(&region));
        let causes = || {
            meant.map_or(Vec::new(), |region| {
                causes::rkey(rkey, &region, &self.params)
            })
        };
        let key = judge.violation(Violation::RkeyUnknown { rkey }, causes)?;
        if let Some((draft, region)) = judge.findings.get(key).filter(|d| d.count == 1).zip(meant) {
            draft.claim.evidence.as_mut()?.expected = format!("{:#010x}", region.rkey);
        }
        self.presume_unless_stated(Some(key), packet);
        meant
    }

    pub(super) fn blame_access(
        &mut self,
        violation: Violation,
        packet: &Packet<'_>,
        region: Option<Region>,
        judge: &mut Judge<'_>,
    ) {
        let causes = || match (violation, packet.headers.target().zip(region)) {
            (Violation::OutOfRange { .. }, Some((target, region))) => {
                causes::address(target, &region, &self.params)
            }
            _ => Vec::new(),
        };
        let key = judge.violation(violation, causes);
        self.presume_unless_stated(key, packet);
    }

    pub(super) fn judge_open_region(
        &mut self,
        packet: &Packet<'_>,
        region: Region,
        judge: &mut Judge<'_>,
    ) {
        let Some(target @ Reth { va, len, .. }) = far_target(packet, &region) else {
            return;
        };
        let violation = Violation::OutOfRange {
            va,
            len,
            start: region.start,
            region_len: None,
        };
        if judge.has_blamed(Rule::VaOutOfRange)
            || !causes::address(target, &region, &self.params).is_empty()
        {
            return self.blame_access(violation, packet, Some(region), judge);
        }
        let key = judge.mention(Rule::VaOutOfRange, Field::of(&violation), || {
            Claim::new(
                Tally::Of("request"),
                "named an address far from the announced one",
            )
            .severity(Severity::Warning)
            .evidence(violation.evidence())
            .remark("the region's length is not known; --mr gives it")
        });
        self.stream.presume(key, packet.psn());
    }

    fn presume_unless_stated(&mut self, key: Option<FindingKey>, packet: &Packet<'_>) {
        if !self.params.stated {
            self.stream.presume(key, packet.psn());
        }
    }
}
