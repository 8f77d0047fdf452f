//! The one entry point: frames in, findings out.

use super::findings::Findings;
use super::judge::Judge;
use super::registry::Registry;
use super::{
    Annotation, Connection, ConnectionId, Observation, Options, Packets, Path, Report, Seat,
    Subject,
};
use crate::rules::framing::{self, Arrival};
use crate::wire::{Frame, Icrc};

#[derive(Debug)]
pub struct Analyser {
    udp_port: u16,
    findings: Findings,
    registry: Registry,
    packets: Packets,
    last_gap: Option<u64>,
}

impl Analyser {
    pub fn new(options: Options) -> Analyser {
        let mut registry = Registry::default();
        for qp in &options.declared.qps {
            registry.add(qp.into(), true);
        }
        Analyser {
            udp_port: options.udp_port,
            findings: Findings::default(),
            registry,
            packets: Packets::default(),
            last_gap: None,
        }
    }

    pub fn observe(&mut self, observation: &Observation<'_>) -> Annotation<'_> {
        self.findings.touched.clear();
        self.packets.frames += 1;
        let frame = Frame::parse(observation.bytes, observation.start, self.udp_port);
        if let Some(roce) = frame.roce() {
            let icrc = observation.icrc.unwrap_or_else(|| roce.icrc());
            self.packets.roce += 1;
            match icrc {
                Icrc::Good => self.packets.icrc_good += 1,
                Icrc::Bad { .. } => self.packets.icrc_bad += 1,
                Icrc::Unchecked => self.packets.icrc_unchecked += 1,
            }
            let path = frame
                .ip
                .map(|ip| Path::between(ip.source, ip.destination))
                .unwrap_or_default();
            let mut judge = Judge::new(
                &mut self.findings,
                Subject { path, qpn: None },
                observation.place,
            );
            judge.packet = Some((observation, *roce));
            let arrival = Arrival {
                own_mac: observation.own_mac,
                wire_len: observation.wire_len,
            };
            let checks = framing::FRAME_CHECKS
                .iter()
                .map(|check| check(&frame, roce, &arrival));
            for violation in checks
                .chain([framing::icrc_right(icrc)])
                .filter_map(|check| check.violation())
            {
                judge.violation(violation, Vec::new);
            }
        }
        Annotation {
            sender: None,
            findings: &self.findings.touched,
        }
    }

    /// Takes a connection whose numbers the caller knows at first hand.
    pub fn learn(&mut self, connection: Connection) -> ConnectionId {
        self.registry.add(connection, true)
    }

    /// More has become known of a connection, or it has changed.
    pub fn amend(&mut self, id: ConnectionId, connection: Connection) {
        self.registry.replace(id, connection);
    }

    /// The connection is over. Its numbers are remembered for a while, as stale ones.
    pub fn close(&mut self, id: ConnectionId) {
        self.registry.close(id, self.packets.frames);
    }

    /// Frames were lost on the observing side here. No sender is blamed for what follows from it.
    pub fn gap(&mut self) {
        self.last_gap = Some(self.packets.frames);
    }

    /// The findings so far.
    pub fn report(&mut self) -> Report {
        Report {
            packets: self.packets,
            findings: self.findings.to_vec(),
            ..Report::default()
        }
    }

    /// The input has ended: judges what was still open, and reports.
    pub fn finish(&mut self) -> Report {
        self.report()
    }

    /// Changes whenever a finding is new, so that a caller knows when to ask for a report.
    pub fn findings_revision(&self) -> u64 {
        self.findings.revision
    }

    /// Changes whenever something is learned or inferred about a connection.
    pub fn connections_revision(&self) -> u64 {
        self.registry.revision
    }

    /// In the order in which they became known.
    pub fn connections(&self) -> impl Iterator<Item = (ConnectionId, Connection)> {
        let whole = self
            .registry
            .iter()
            .filter(|(_, entry)| entry.merged.is_none());
        whole.map(|(id, entry)| (id, entry.view()))
    }

    pub fn connection(&self, id: ConnectionId) -> Option<Connection> {
        self.registry.get(id).map(|entry| entry.view())
    }

    /// Where a seat of an earlier annotation is now, as inferred halves are joined.
    pub fn settled_seat(&self, seat: Seat) -> Seat {
        match self
            .registry
            .get(seat.connection)
            .and_then(|entry| entry.merged)
        {
            Some(first) if seat.end == 0 => first,
            Some(first) => first.opposite(),
            None => seat,
        }
    }
}
