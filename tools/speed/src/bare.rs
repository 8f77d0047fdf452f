//! Frames through the same kind of socket and ring, with no protocol.

use std::io::ErrorKind;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use softroce_io::link::{Batch, Link, PacketLink, PacketOptions};
use softroce_proto::wire::{Envelope, Headers, Opcode, Psn, Qpn};

use crate::network::{FAR, FAR_MAC, NEAR, NEAR_MAC, Network, together};

pub const SPAN: Duration = Duration::from_millis(700);
pub const ROUND_TRIPS: usize = 30_000;

/// With a device's ring.
pub fn open(name: &str, offloads: bool) -> Result<PacketLink> {
    let options = PacketOptions {
        ring_bytes: 32 << 20,
        promiscuous: false,
        offload: offloads.into(),
        ..PacketOptions::default()
    };
    Ok(PacketLink::open(name, options)?)
}

/// Sends what the link will take.
pub fn send(link: &mut PacketLink, batch: &Batch) -> Result<usize> {
    match link.send(batch) {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::NetworkDown) => {
            while link.poll_event()?.is_some() {}
            Ok(0)
        }
        Err(error) => bail!(error),
        Ok(sent) => Ok(sent),
    }
}

fn frames(count: usize, payload: usize, is_outward: bool) -> Batch {
    let (from, to, destination_mac) = if is_outward {
        (NEAR, FAR, FAR_MAC)
    } else {
        (FAR, NEAR, NEAR_MAC)
    };
    let packet = Headers::new(Opcode::SEND_ONLY, Qpn::new(0x11), Psn::new(0))
        .with_payload(&vec![7; payload]);
    let (frame, mut batch) = (
        Envelope {
            destination_mac,
            ..Envelope::between(from, to)
        }
        .frame(&packet),
        Batch::new(),
    );
    (0..count).for_each(|_| batch.push(&frame));
    batch
}

/// Frames a second, from a sender that sends one batch again and again to a receiver that spins.
pub fn rate(network: &Network, payload: usize) -> Result<f64> {
    let (mut near, mut far) = (open("near", false)?, network.at_far(|| open("far", false))?);
    let (batch, start) = (frames(64, payload, true), Instant::now());
    let receive = |is_over: &std::sync::atomic::AtomicBool| {
        let mut taken = 0;
        while !is_over.load(Relaxed) {
            taken += far.receive(64, &mut |_| {})?;
        }
        Ok(taken)
    };
    let (taken, span) = together(network, receive, || {
        while start.elapsed() < SPAN {
            send(&mut near, &batch)?;
        }
        Ok(start.elapsed())
    })?;
    Ok(taken as f64 / span.as_secs_f64())
}

/// The median and the 99th percentile of half a round trip, in microseconds.
pub fn percentiles(mut round_trip: impl FnMut(u64) -> Result<()>) -> Result<[f64; 2]> {
    let mut times = Vec::with_capacity(ROUND_TRIPS);
    for round in 1..=ROUND_TRIPS as u64 {
        let start = Instant::now();
        round_trip(round)?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok([50, 99].map(|percent| times[ROUND_TRIPS * percent / 100].as_secs_f64() * 1e6 / 2.0))
}

pub fn latency(network: &Network) -> Result<[f64; 2]> {
    // As long as an 8-byte WRITE with its RETH.
    let (there, back) = (frames(1, 24, true), frames(1, 24, false));
    let (mut near, mut far) = (open("near", false)?, network.at_far(|| open("far", false))?);
    let echo = |is_over: &std::sync::atomic::AtomicBool| {
        while !is_over.load(Relaxed) {
            if far.receive(1, &mut |_| {})? > 0 {
                send(&mut far, &back)?;
            }
        }
        Ok(())
    };
    let start = Instant::now();
    let round_trip = |_| {
        while send(&mut near, &there)? == 0 {}
        while near.receive(1, &mut |_| {})? == 0 {
            ensure!(
                start.elapsed() < Duration::from_secs(60),
                "a frame was lost"
            );
        }
        Ok(())
    };
    Ok(together(network, echo, || percentiles(round_trip))?.1)
}
