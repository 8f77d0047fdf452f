//! A TPACKET_V2 receive ring, and where in the stream it overflowed.
//!
//! V3 would hand over frames only when a block is full or a timer ends, which delays every ACK.
#![allow(unsafe_code)]

use crate::link::sys;
use softroce_proto::prefetch::{Upcoming, prefetch, prefetch_frame, prefetch_to_write};

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;

use std::sync::atomic::{AtomicU32, Ordering};
use std::{io, slice};

/// A whole number of pages of any size that Linux uses.
const BLOCK_LEN: usize = 256 * 1024;
/// The kernel's headers before the frame, rounded up.
pub const SLOT_OVERHEAD: usize = 96;
const CACHE_LINE: usize = 64;
const HEADER_LEN: usize = size_of::<libc::tpacket2_hdr>();
/// Slots given back at once. Fewer than any ring has.
const RUN: usize = 32;

#[derive(Debug)]
pub struct Ring {
    mapping: sys::SocketMapping,
    slot_len: usize,
    slots_per_block: usize,
    slots: usize,
    /// The number, in the whole stream, of the next frame.
    next: u64,
    /// Losses still ahead: the number of the frame after each, and its size.
    gaps: VecDeque<(u64, u64)>,
    lost: u64,
}

/// A slot that the kernel has handed over.
pub struct Slot<'a> {
    pub header: libc::tpacket2_hdr,
    /// What follows the header. The frame starts at `frame_start`.
    pub bytes: &'a mut [u8],
    pub frame_start: usize,
    pub lost_before: u64,
    pub upcoming: Option<Upcoming>,
}

impl Ring {
    /// A ring of about `bytes` whose slots hold frames of `frame_len`.
    pub fn new(socket: BorrowedFd<'_>, bytes: usize, frame_len: usize) -> io::Result<Self> {
        let slot_len = (SLOT_OVERHEAD + frame_len).next_multiple_of(CACHE_LINE);
        let slots_per_block = BLOCK_LEN / slot_len;
        let blocks = bytes.div_ceil(BLOCK_LEN).max(1);
        let len = blocks.saturating_mul(BLOCK_LEN);
        if u32::try_from(len).is_err() {
            let message = "a ring must be smaller than 4 GiB";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let slots = blocks * slots_per_block;
        let version = libc::tpacket_versions::TPACKET_V2 as i32;
        sys::set_packet_option(socket, libc::PACKET_VERSION, version)?;
        let request = libc::tpacket_req {
            tp_block_size: BLOCK_LEN as u32,
            tp_block_nr: blocks as u32,
            tp_frame_size: slot_len as u32,
            tp_frame_nr: slots as u32,
        };
        sys::request_ring(socket, &request)?;
        Ok(Self {
            mapping: sys::SocketMapping::new(socket, len)?,
            slot_len,
            slots_per_block,
            slots,
            next: 0,
            gaps: VecDeque::new(),
            lost: 0,
        })
    }

    pub fn slots(&self) -> usize {
        self.slots
    }

    pub fn lost(&self) -> u64 {
        self.lost
    }

    #[inline]
    fn slot(&self, frame: u64) -> *mut u8 {
        let index = (frame % self.slots as u64) as u32;
        let per_block = self.slots_per_block as u32;
        let (block, within) = ((index / per_block) as usize, (index % per_block) as usize);
        let offset = block * BLOCK_LEN + within * self.slot_len;
        self.mapping.start().wrapping_add(offset)
    }

    fn status(&self, frame: u64) -> &AtomicU32 {
        // SAFETY: each slot lies in the mapping, is aligned, and starts with the status word
        // through which we and the kernel pass it to each other.
        unsafe { AtomicU32::from_ptr(self.slot(frame).cast()) }
    }

    fn is_filled(&self, frame: u64) -> bool {
        self.status(frame).load(Ordering::Acquire) & libc::TP_STATUS_USER != 0
    }

    /// `None` unless the slot is filled.
    #[inline]
    fn header(&self, frame: u64) -> Option<libc::tpacket2_hdr> {
        // SAFETY: the slot is ours until its status is reset, and starts with this header.
        let read = || unsafe { self.slot(frame).cast::<libc::tpacket2_hdr>().read() };
        self.is_filled(frame).then(read)
    }

    /// The kernel wrote the frame on another core, or long ago.
    #[inline]
    fn prefetch(&self, frame: u64) -> Option<Upcoming> {
        let header = self.header(frame)?;
        let end = usize::from(header.tp_mac) + header.tp_snaplen as usize;
        // Its status is written before the next system call or lock, which would wait for that.
        prefetch_to_write(self.slot(frame));
        prefetch_frame(self.slot(frame), end)
    }

    /// When the frame that is next arrived, if it has.
    #[inline]
    pub fn next_arrival(&self) -> Option<(u32, u32)> {
        (self.header(self.next)).map(|header| (header.tp_sec, header.tp_nsec))
    }

    /// Visits one run of filled slots, up to one that is not wanted for its time of arrival, and gives
    /// them back. Returns whether there were any.
    #[inline]
    pub fn read_run(
        &mut self,
        socket: BorrowedFd<'_>,
        mut is_wanted: impl FnMut((u32, u32)) -> bool,
        mut visit: impl FnMut(Slot<'_>),
    ) -> io::Result<bool> {
        let first = self.next;
        while self.next < first + RUN as u64
            && let Some(header) = self.header(self.next)
            && is_wanted((header.tp_sec, header.tp_nsec))
        {
            let start = self.slot(self.next);
            let lost_before = self.take_gap(socket, header.tp_status, first);
            if self.next == first {
                self.prefetch(first).into_iter().for_each(Upcoming::fetch);
            }
            let upcoming = self.prefetch(self.next + 1);
            // Even an empty slot is on a page of its own, which is cold.
            prefetch(self.slot(self.next + 2), 1);
            let len = self.slot_len - HEADER_LEN;
            // SAFETY: the slot is ours, and this is the part after the shared status word.
            let bytes = unsafe { slice::from_raw_parts_mut(start.add(HEADER_LEN), len) };
            visit(Slot {
                header,
                bytes,
                frame_start: usize::from(header.tp_mac) - HEADER_LEN,
                lost_before,
                upcoming,
            });
            self.next += 1;
        }
        if self.next == first {
            return Ok(false);
        }
        for frame in first..self.next {
            let status = self.status(frame);
            status.store(libc::TP_STATUS_KERNEL, Ordering::Release);
        }
        self.note_overflow(socket, first)?;
        Ok(true)
    }

    /// Whether every slot was filled while `oldest` was the first frame not given back.
    fn was_full_at(&self, oldest: u64) -> bool {
        self.is_filled(oldest + self.slots as u64 - 1)
    }

    /// The kernel only counts its drops. But it drops when the ring is full, so those that
    /// happened while we held frame `first` lie exactly one ring after it.
    fn note_overflow(&mut self, socket: BorrowedFd<'_>, first: u64) -> io::Result<()> {
        if !self.was_full_at(first) {
            return Ok(());
        }
        let drops = u64::from(sys::take_drops(socket)?);
        self.lost += drops;
        // If it filled up again before we asked, some may lie after the slots just given back.
        let later = u64::from(drops > 1 && self.was_full_at(self.next));
        for (oldest, size) in [(first, drops - later), (self.next, later)] {
            let after = oldest + self.slots as u64;
            match self.gaps.back_mut() {
                Some((frame, known)) if *frame == after => *known += size,
                _ if size > 0 => self.gaps.push_back((after, size)),
                _ => {}
            }
        }
        Ok(())
    }

    fn take_gap(&mut self, socket: BorrowedFd<'_>, status: u32, first: u64) -> u64 {
        let next = self.next;
        if let Some((_, size)) = self.gaps.pop_front_if(|(frame, _)| *frame == next) {
            return size;
        }
        // A frame that the kernel cannot describe is dropped with room to spare, and only this
        // flag on the following frames tells of it.
        if status & libc::TP_STATUS_LOSING == 0 || !self.gaps.is_empty() || self.was_full_at(first)
        {
            return 0;
        }
        let drops = sys::take_drops(socket).map_or(0, u64::from);
        self.lost += drops;
        drops
    }
}
