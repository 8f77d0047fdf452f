//! Middle packets that are built several at once.

use std::sync::Arc;

use super::prelude::*;
use crate::transport::memory::{Atomic, Discard, Memory};

#[test]
fn the_room_in_the_outbox_changes_no_packet() {
    for (transport, window) in [
        (Transport::Rc, 128),
        (Transport::Rc, 22),
        (Transport::Uc, 128),
    ] {
        let packets = |room| {
            let mut qp = Bench::new(transport, |qp| qp.engine.settings_mut().window = window);
            let request = SendRequest::new(1, WRITE, segment(0, 200 * MTU + 1));
            qp.engine.post_send(QPN, request).unwrap();
            let steps = (0..201).flat_map(|_| qp.transmit_up_to(room).sent);
            Vec::from_iter(steps.map(|wire| wire.bytes()))
        };
        let one_by_one = packets(1);
        let expected = if transport == Transport::Rc {
            window
        } else {
            201
        };
        assert_eq!(one_by_one.len(), expected as usize);
        for room in [2, 5, 64, 4096] {
            assert!(
                packets(room) == one_by_one,
                "{transport:?}, {window}, {room}"
            );
        }
    }
}

/// It ends early, in the middle of the fifth packet.
#[derive(Debug)]
struct Shrunk;

impl Memory for Shrunk {
    fn read(&self, _: u64, _: &mut [u8]) {}

    fn try_read(&self, offset: u64, out: &mut [u8]) -> Result<(), Violation> {
        match offset as usize + out.len() <= 4 * MTU as usize + 9 {
            true => Ok(()),
            false => Err(Violation::RkeyUnknown { rkey: KEY }),
        }
    }

    fn write(&self, _: u64, _: &[u8]) -> Result<(), Violation> {
        Ok(())
    }

    fn atomic(&self, offset: u64, operation: Atomic) -> Result<u64, Violation> {
        Discard.atomic(offset, operation)
    }
}

#[test]
fn the_packets_before_lost_memory_still_leave() {
    let bench = || {
        let mut qp = Bench::rc();
        qp.engine.deregister(KEY).unwrap();
        qp.register(KEY, |region| region.memory = Arc::new(Shrunk));
        qp
    };
    assert_eq!(
        bench().post(1, WRITE, 12 * MTU).psns(),
        [500, 501, 502, 503]
    );
    let step = bench().receive(read(100, 12 * MTU));
    assert_eq!(step.psns(), [100, 101, 102, 103, 104]);
    assert_eq!(
        step.aeth().syndrome,
        crate::wire::Syndrome::Nak(Nak::RemoteAccess)
    );
}
