//! A packet socket with its ring, and the frames that come out of its slots.

use std::cell::Cell;
use std::io;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, UNIX_EPOCH};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType};
use softroce_proto::prefetch::prefetch_frame;

use super::coalesced::{self, OFFLOAD_HEADER_LEN, Offloads};
use super::filter;
use super::ring::{Ring, Slot};
use crate::link::{ETHERNET_HEADER_LEN, Problem, Received, sys};
use crate::wire::Coalesced;

/// The largest frame that the kernel coalesces by default, with room for its headers.
const OVERSIZE_LEN: usize = 65_536 + 256;
const SEND_BUFFER_LEN: usize = 4 << 20;

/// With no protocol, nothing arrives before the filter and the ring are in place.
pub fn packet_socket() -> Result<sys::CloseOnFork, Problem> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    match sys::CloseOnFork::open(|| {
        net::socket_with(AddressFamily::PACKET, SocketType::RAW, flags, None)
    }) {
        Err(Errno::PERM | Errno::ACCESS) => Err(Problem::no_raw_permission()),
        other => other.map_err(Problem::system("open", "a packet socket")),
    }
}

#[derive(Debug)]
pub struct Receiver {
    pub socket: sys::CloseOnFork,
    pub ring: Ring,
    /// Those of the frames that it takes.
    pub lens: RangeInclusive<u32>,
    unpacker: Unpacker,
}

impl Receiver {
    /// With a ring of about `ring_bytes`, whose slots hold frames of `slot_len`.
    pub fn new(
        socket: sys::CloseOnFork,
        lens: RangeInclusive<u32>,
        (ring_bytes, slot_len): (usize, usize),
    ) -> io::Result<Receiver> {
        sys::set_packet_option(&socket, libc::PACKET_VNET_HDR, 1)?;
        // A frame too long for its slot is also queued whole on the socket.
        sys::set_packet_option(&socket, libc::PACKET_COPY_THRESH, 1)?;
        // This only saves the kernel a clone; the filter does the job where it is missing.
        let _ = sys::set_packet_option(&socket, libc::PACKET_IGNORE_OUTGOING, 1);
        sys::set_buffer_lens(&socket, ring_bytes.min(1 << 29), SEND_BUFFER_LEN)?;
        Ok(Receiver {
            ring: Ring::new(socket.as_fd(), ring_bytes, slot_len)?,
            socket,
            lens,
            unpacker: Unpacker {
                oversize: vec![0; OVERSIZE_LEN].into(),
                lost: 0,
                untold: 0,
                has_had_joined: false,
            },
        })
    }

    pub fn set_filter(&self, program: &[libc::sock_filter]) -> io::Result<()> {
        sys::attach_filter(&self.socket, &filter::of_lens(&self.lens, program))
    }

    pub fn has_had_joined(&self) -> bool {
        self.unpacker.has_had_joined
    }

    pub fn lost(&self) -> u64 {
        self.ring.lost() + self.unpacker.lost
    }

    /// Takes one run of slots, up to one that arrived after the next of `other`, and returns whether
    /// there were any. `take` says whether it has passed a frame on, which uses up `budget`.
    #[inline]
    pub fn read_run(
        &mut self,
        other: Option<&Receiver>,
        budget: &Cell<usize>,
        take: &mut impl FnMut(Received<'_>) -> bool,
    ) -> io::Result<bool> {
        let socket = self.socket.as_fd();
        let is_wanted = |arrival| {
            let of_other = other.and_then(|other| other.ring.next_arrival());
            budget.get() > 0 && of_other.is_none_or(|time| arrival <= time)
        };
        self.ring.read_run(socket, is_wanted, |slot| {
            let count = self.unpacker.unpack(socket, slot, take);
            budget.update(|left| left.saturating_sub(count));
        })
    }
}

/// Turns a slot into the frames that were on the wire.
#[derive(Debug)]
struct Unpacker {
    oversize: Box<[u8]>,
    /// Segments lost because neither their slot nor the socket's queue could hold them.
    lost: u64,
    /// Losses that the next frame delivered will tell of.
    untold: u64,
    has_had_joined: bool,
}

impl Unpacker {
    /// Returns how many were passed on.
    #[inline]
    fn unpack(
        &mut self,
        socket: BorrowedFd<'_>,
        slot: Slot<'_>,
        take: &mut impl FnMut(Received<'_>) -> bool,
    ) -> usize {
        let offloads = Offloads::before(slot.bytes, slot.frame_start);
        let time = UNIX_EPOCH + Duration::new(slot.header.tp_sec.into(), slot.header.tp_nsec);
        self.untold += slot.lost_before;
        let upcoming = slot.upcoming;
        let (frame, missing) = frame_of(socket, slot, &mut self.oversize);
        let (full_len, mut count) = (frame.len() + missing, 0);
        let mut hand_over = |frame: &[u8], cut_from, upcoming| {
            if take(Received {
                frame,
                cut_from,
                time,
                checksum_offloaded: offloads.partial_checksum || offloads.segment_len.is_some(),
                lost_before: self.untold,
                upcoming,
            }) {
                (count, self.untold) = (count + 1, 0);
            }
        };
        let segment_len = offloads.segment_len;
        match segment_len.and_then(|len| Coalesced::parse(frame, len)) {
            None => hand_over(frame, (missing > 0).then_some(full_len), upcoming),
            Some(coalesced) => {
                self.has_had_joined = true;
                let lost = coalesced.split(frame, full_len, |segment| {
                    let next = prefetch_frame(segment.as_ptr_range().end, segment.len());
                    hand_over(segment, None, next);
                });
                self.lost += lost as u64;
                self.untold += lost as u64;
            }
        }
        count
    }
}

/// The slot's frame with its VLAN tag, and how many bytes are missing from its end.
fn frame_of<'a>(
    socket: BorrowedFd<'_>,
    slot: Slot<'a>,
    oversize: &'a mut [u8],
) -> (&'a mut [u8], usize) {
    let header = slot.header;
    let queued = (header.tp_status & libc::TP_STATUS_COPY != 0).then(|| {
        let mut read = || net::recv(socket, &mut *oversize, RecvFlags::empty());
        // The first call may only report that the link went down.
        read().or_else(|_| read())
    });
    let (bytes, mut start, end) = match queued {
        Some(Ok((len, _))) => (oversize, OFFLOAD_HEADER_LEN, len),
        _ => {
            let end = slot.frame_start + header.tp_snaplen as usize;
            (slot.bytes, slot.frame_start, end)
        }
    };
    let missing = (header.tp_len as usize).saturating_sub(end - start);
    if header.tp_status & libc::TP_STATUS_VLAN_VALID != 0 && end - start >= ETHERNET_HEADER_LEN {
        start = coalesced::restore_tag(bytes, start, header.tp_vlan_tpid, header.tp_vlan_tci);
    }
    (&mut bytes[start..end], missing)
}
