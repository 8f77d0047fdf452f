//! Learns connections from the set-up messages of FPGA cores.

use std::net::Ipv4Addr;

use rustc_hash::FxHashMap;

use crate::connect::handshake::Tool;
use crate::connect::handshake::cores::{Agreement, KINDS, Message, Observer, Party};
use crate::diagnose::findings::Limit;
use crate::diagnose::judge::Judge;
use crate::diagnose::tracker::Tracker;
use crate::diagnose::{Connection, End, MAX_EXCHANGES, Origin, Region};
use crate::wire::{Content, Frame};

#[derive(Debug)]
struct Exchange {
    observer: Box<dyn Observer>,
    /// The first frame since its last agreement.
    first_frame: Option<u64>,
    last: Option<Agreement>,
}

#[derive(Debug, Default)]
pub struct CoreExchanges {
    /// By the protocol and the two addresses, the lesser first.
    exchanges: FxHashMap<(&'static str, Ipv4Addr, Ipv4Addr), Exchange>,
}

impl CoreExchanges {
    /// Takes any frame that is not RoCE.
    pub fn observe(
        &mut self,
        frame: &Frame<'_>,
        tracker: &mut Tracker,
        judge: &mut Judge<'_>,
    ) -> Option<()> {
        // A receiver's own account says what it has set up.
        let message = Message::in_frame(frame).filter(|_| !tracker.is_first_hand)?;
        let (source, destination) = (*message.from.ip(), *message.to.ip());
        let is_tcp = matches!(frame.content, Content::Tcp(_));
        let kind =
            (KINDS.into_iter()).find(|it| it.is_tcp == is_tcp && (it.recognises)(&message))?;
        let key = (kind.name, source.min(destination), source.max(destination));
        if self.exchanges.len() >= MAX_EXCHANGES && !self.exchanges.contains_key(&key) {
            self.exchanges.clear();
            judge.findings.reach(Limit::Exchanges, judge.place);
        }
        let exchange = self.exchanges.entry(key).or_insert_with(|| Exchange {
            observer: (kind.observer)(),
            first_frame: None,
            last: None,
        });
        let first_frame = *exchange.first_frame.get_or_insert(judge.place.frame);
        for agreement in exchange.observer.observe(&message) {
            exchange.first_frame = None;
            // Only a sniffer's copy comes with no request before it.
            if first_frame == judge.place.frame && exchange.last == Some(agreement) {
                continue;
            }
            let connection = Connection {
                ends: [agreement.core, agreement.host].map(end_of),
                transport: Some(agreement.transport),
                mtu: agreement.mtu,
                origin: Origin::Handshake(Tool::Core(kind)),
                exchange_from: Some(first_frame),
                from_frame: judge.place.frame + 1,
                ..Connection::default()
            };
            exchange.last = Some(agreement);
            tracker.learn(connection, false, judge);
        }
        Some(())
    }
}

fn end_of(party: Party) -> End {
    let region = party.buffer.map(|buffer| Region {
        len: buffer.len,
        ..Region::at(buffer.rkey, buffer.va)
    });
    End {
        address: Some(party.address.into()),
        qpn: party.qpn,
        first_psn: party.first_psn,
        regions: Vec::from_iter(region),
        ..End::default()
    }
}
