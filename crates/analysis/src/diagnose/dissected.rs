//! The part of a frame's judgement that depends on no other frame, and so can be done ahead.

use std::cell::OnceCell;

use super::coalesced::{self, Segments};
use super::{Path, Subject, Vetted};
use crate::wire::{Bth, Frame, Start};

/// A frame as far as it was parsed ahead.
#[derive(Clone, Copy, Debug)]
pub enum Ahead<'a> {
    Vetted(&'a Vetted<'a>),
    Dissected(&'a Dissected<'a>),
}

/// A parsed frame, and the flow that it belongs to.
#[derive(Debug)]
pub struct Dissected<'a> {
    pub(super) frame: Frame<'a>,
    pub(super) subject: Subject,
    pub(super) bth: Option<Bth>,
    start: Start,
    segments: OnceCell<Option<Box<Segments>>>,
}

impl<'a> Dissected<'a> {
    #[inline(always)]
    pub fn new(bytes: &'a [u8], start: Start, udp_port: u16) -> Dissected<'a> {
        Dissected::of(Frame::parse(bytes, start, udp_port), start)
    }

    #[inline(always)]
    pub(super) fn of(frame: Frame<'a>, start: Start) -> Dissected<'a> {
        let mut dissected = Dissected::unaddressed(frame, start);
        dissected.address();
        dissected
    }

    /// [`Self::address`] completes it. For many frames, two passes are faster than one: a processor
    /// is slow to copy an address that it has just stored.
    #[inline(always)]
    pub(crate) fn unaddressed(frame: Frame<'a>, start: Start) -> Dissected<'a> {
        Dissected {
            frame,
            subject: Subject::default(),
            bth: None,
            start,
            segments: OnceCell::new(),
        }
    }

    #[inline(always)]
    pub(crate) fn address(&mut self) {
        let frame = &self.frame;
        self.bth = (frame.roce()).and_then(|roce| Bth::parse(frame.bytes.get(roce.offset..)?));
        self.subject.qpn = self.bth.map(|bth| bth.dest_qpn);
        if let Some(ip) = &frame.ip {
            self.subject.path = Path::between(ip.source, ip.destination);
        }
    }

    pub fn frame(&self) -> &Frame<'a> {
        &self.frame
    }

    /// Whether it is cut, and segmentation offload may have joined several packets in it.
    pub fn may_hide_packets(&self) -> bool {
        self.frame.roce().is_some_and(coalesced::may_hide_packets)
    }

    /// Its packets, if segmentation offload has joined several. They are looked for once.
    pub fn segments(&self) -> Option<&Segments> {
        let split = || coalesced::split(&self.frame, self.frame.roce()?, self.start);
        self.segments
            .get_or_init(|| split().map(Box::new))
            .as_deref()
    }
}

/// A router lowers the hop limit and sends from its own MAC, and a tunnel's end does one of the two.
#[inline(always)]
pub fn vantage(frame: &Frame<'_>) -> u16 {
    let source = frame.ethernet.as_ref().map_or(0, |ethernet| {
        ethernet.source.0.into_iter().fold(0, u8::wrapping_add)
    });
    u16::from_be_bytes([frame.ip.as_ref().map_or(0, |ip| ip.hop_limit), source])
}
