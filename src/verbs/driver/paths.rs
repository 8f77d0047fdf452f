//! The device's addresses and groups, and what stands between it and a peer.

use std::net::IpAddr;
use std::time::Duration;

use softroce_io::Port;

use super::Driver;
use crate::endpoint::Network;
use crate::verbs::error::{Explain, Result};
use crate::verbs::{Error, ErrorKind};

pub(super) fn join(network: &mut Network, port: &Port, group: IpAddr) -> Result<()> {
    let groups = &mut network.groups;
    if !groups.contains_key(&group) {
        (port.with_link(|link| link.join(group))).map_err(Explain::explain)?;
    }
    *groups.entry(group).or_default() += 1;
    Ok(())
}

impl Driver {
    pub fn current_addresses(&mut self) -> &[IpAddr] {
        self.port.read_addresses(&mut self.endpoint.network);
        &self.endpoint.network.identity.addresses
    }

    /// The address of ours that sends to `peer`, which is `wanted` if that is given.
    pub fn source_for(&mut self, peer: IpAddr, wanted: Option<IpAddr>) -> Result<IpAddr> {
        let wanted = wanted.map(|wanted| wanted.to_canonical());
        let find = |driver: &Driver| match wanted {
            Some(wanted) => driver.endpoint.network.is_own(wanted).then_some(wanted),
            None => driver.endpoint.network.closest_address(peer),
        };
        if let Some(source) = find(self) {
            return Ok(source);
        }
        let own = Vec::from_iter(self.current_addresses().iter().map(IpAddr::to_string));
        let own = if own.is_empty() {
            "none".into()
        } else {
            own.join(", ")
        };
        find(self).ok_or_else(|| {
            Error::invalid(match wanted {
                Some(wanted) => format!("the source GID {wanted} is not among the device's addresses: {own}"),
                None => format!("the peer's GID {peer} is not of the IP version of the device's addresses: {own}"),
            })
        })
    }

    pub(super) fn leave_group(&mut self, group: IpAddr) {
        let groups = &mut self.endpoint.network.groups;
        match groups.get_mut(&group) {
            Some(members @ 2..) => *members -= 1,
            _ => {
                groups.remove(&group);
                self.port.with_link(|link| link.leave(group));
            }
        }
    }

    /// Starts the search for the next hop to `peer`.
    pub fn look_for(&mut self, peer: IpAddr) {
        self.endpoint.network.prepare(self.port.now(), peer);
    }

    /// Whether there is a way to `peer`; `None` while it is looked for.
    pub fn reach(&self, peer: IpAddr) -> Option<Result<()>> {
        Some(self.endpoint.network.reach(peer)?.map_err(Explain::explain))
    }

    /// Why `peer` is out of reach, once the search for it is over.
    pub fn given_up(&self, peer: IpAddr) -> Option<Error> {
        self.endpoint.network.given_up(peer).map(Explain::explain)
    }

    /// Why the link last refused a frame.
    pub(super) fn why_refused(&self) -> Option<String> {
        let (_, error) = self.port.send_error.as_ref()?;
        let is_too_long = error.kind() == std::io::ErrorKind::InvalidInput;
        Some(
            match self
                .endpoint
                .engine
                .oversized_path()
                .filter(|_| is_too_long)
            {
                Some((qpn, why)) => format!(
                    "{error}: on QP {qpn}, {why}. Fix: Set path_mtu to the port's active_mtu, or raise the MTU of the link."
                ),
                None => error.to_string(),
            },
        )
    }

    /// What has kept packets from leaving for `peer`, or from being read, since then.
    pub(super) fn obstacle(&self, peer: Option<IpAddr>, since: Duration) -> Option<Error> {
        let refusal = (self.port.send_error.as_ref()).filter(|(time, _)| *time >= since);
        let refusal = refusal.and_then(|_| self.why_refused()).map(|error| {
            Error::new(ErrorKind::Unreachable, error).during("the link refused our frames")
        });
        let unresolved = || Some(self.endpoint.network.problem_with(peer)?.explain());
        let overflow = || {
            self.port.overflowed.filter(|time| *time >= since)?;
            let lost = self.endpoint.tally.lost;
            let why = format!("this device had no room for {lost} frames");
            Some(Error::new(ErrorKind::System, why))
        };
        refusal.or_else(unresolved).or_else(overflow)
    }
}
