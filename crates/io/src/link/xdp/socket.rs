//! The AF_XDP sockets of one receive queue: one for each thread, on a common pool of chunks.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::SystemTime;
use std::{io, ptr, slice};

use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::net::xdp::{self, SocketAddrXdp, SocketAddrXdpFlags as Flags, XdpDesc, XdpDescOptions};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use softroce_proto::prefetch::prefetch;

use crate::link::Received;
use crate::sync::Mutex;

/// The most that the kernel allows with pages of any size. A longer frame takes several.
pub const CHUNK_LEN: usize = 4096;
/// No right RoCE frame takes more.
const MOST_PARTS: u32 = 2;
const LONGEST_PREFETCH: usize = 1280;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

#[derive(Debug)]
struct Mapping {
    start: *mut u8,
    len: usize,
}

// SAFETY: it is plain memory, and the rings say who may touch which part.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing borrows from it any more.
        _ = unsafe { mm::munmap(self.start.cast(), self.len) };
    }
}

/// A ring between us and the kernel. Its two indexes run freely.
#[derive(Debug)]
struct Ring<T> {
    mapping: Mapping,
    offsets: xdp::XdpRingOffset,
    entries: u32,
    entry: PhantomData<T>,
}

impl<T> Ring<T> {
    fn map(
        socket: &OwnedFd,
        which: u64,
        offsets: xdp::XdpRingOffset,
        entries: u32,
    ) -> io::Result<Self> {
        let len = offsets.desc as usize + entries as usize * size_of::<T>();
        // SAFETY: a new mapping, at a place of the kernel's choice.
        let start = unsafe {
            mm::mmap(
                ptr::null_mut(),
                len,
                READ_WRITE,
                MapFlags::SHARED,
                socket,
                which,
            )?
        };
        Ok(Ring {
            mapping: Mapping {
                start: start.cast(),
                len,
            },
            offsets,
            entries,
            entry: PhantomData,
        })
    }

    fn index(&self, offset: u64) -> &AtomicU32 {
        // SAFETY: the kernel has given this offset of an aligned word in the mapping.
        unsafe { AtomicU32::from_ptr(self.mapping.start.add(offset as usize).cast()) }
    }

    fn producer(&self) -> &AtomicU32 {
        self.index(self.offsets.producer)
    }

    fn consumer(&self) -> &AtomicU32 {
        self.index(self.offsets.consumer)
    }

    fn entry(&self, index: u32) -> *mut T {
        let first = self.mapping.start.wrapping_add(self.offsets.desc as usize);
        first
            .cast::<T>()
            .wrapping_add((index & (self.entries - 1)) as usize)
    }
}

#[derive(Debug)]
struct Pool {
    chunks: Mapping,
    /// It has room for every chunk.
    fill: Mutex<Ring<u64>>,
}

impl Pool {
    fn new(socket: &OwnedFd, chunks: u32) -> io::Result<Pool> {
        let (len, entries) = (chunks as usize * CHUNK_LEN, chunks.next_power_of_two());
        // SAFETY: a new mapping, at a place of the kernel's choice.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, MapFlags::PRIVATE)? };
        let mapping = Mapping {
            start: start.cast(),
            len,
        };
        let memory = xdp::XdpUmemReg {
            addr: start.expose_provenance() as u64,
            len: len as u64,
            chunk_size: CHUNK_LEN as u32,
            headroom: 0,
            flags: xdp::XdpUmemRegFlags::empty(),
            tx_metadata_len: 0,
        };
        sockopt::set_xdp_umem_reg(socket, memory)?;
        sockopt::set_xdp_umem_fill_ring_size(socket, entries)?;
        // The kernel wants one, though we never send.
        sockopt::set_xdp_umem_completion_ring_size(socket, 1)?;
        let offsets = sockopt::xdp_mmap_offsets(socket)?.fr;
        let pool = Pool {
            chunks: mapping,
            fill: Mutex::new(Ring::map(
                socket,
                xdp::XDP_UMEM_PGOFF_FILL_RING,
                offsets,
                entries,
            )?),
        };
        pool.give((0..len as u64).step_by(CHUNK_LEN));
        Ok(pool)
    }

    /// Gives the kernel the chunks in which these addresses lie.
    fn give(&self, addresses: impl Iterator<Item = u64>) {
        let fill = self.fill.lock();
        let mut next = fill.producer().load(Ordering::Relaxed);
        for address in addresses {
            // SAFETY: the entry is in the ring, and is free since its chunk was not in it.
            unsafe { fill.entry(next).write(address & !(CHUNK_LEN as u64 - 1)) };
            next = next.wrapping_add(1);
        }
        fill.producer().store(next, Ordering::Release);
    }
}

/// One thread's socket on one receive queue.
#[derive(Debug)]
pub struct Socket {
    fd: OwnedFd,
    ring: Ring<XdpDesc>,
    pool: Arc<Pool>,
    lost: u64,
    /// Losses still ahead: the index of an entry of the frame after each, and its size.
    gaps: VecDeque<(u32, u64)>,
    /// Losses that the next frame will tell of.
    untold: u64,
    /// For a frame of several chunks.
    whole: Vec<u8>,
}

impl Socket {
    /// One for each thread, whose ring holds `entries` chunks: a power of two.
    pub fn open_all(
        interface: u32,
        queue: u32,
        threads: u32,
        entries: u32,
    ) -> io::Result<Vec<Socket>> {
        let mut all = Vec::<Socket>::new();
        for _ in 0..threads {
            let fd = net::socket_with(
                AddressFamily::XDP,
                SocketType::RAW,
                SocketFlags::CLOEXEC,
                None,
            )?;
            sockopt::set_xdp_rx_ring_size(&fd, entries)?;
            let ring = Ring::map(
                &fd,
                xdp::XDP_PGOFF_RX_RING,
                sockopt::xdp_mmap_offsets(&fd)?.rx,
                entries,
            )?;
            let pool = if let Some(first) = all.first() {
                let address = xdp::SocketAddrXdpWithSharedUmem {
                    addr: SocketAddrXdp::new(Flags::XDP_SHARED_UMEM, interface, queue),
                    shared_umem_fd: first.fd.as_fd(),
                };
                net::bind(&fd, &address)?;
                Arc::clone(&first.pool)
            } else {
                // Without the copy, a NIC that ran out of chunks would drop frames uncounted.
                let (pool, flags) = (
                    Pool::new(&fd, threads * entries)?,
                    Flags::XDP_COPY | Flags::XDP_USE_SG,
                );
                net::bind(&fd, &SocketAddrXdp::new(flags, interface, queue))?;
                Arc::new(pool)
            };
            all.push(Socket {
                fd,
                ring,
                pool,
                lost: 0,
                gaps: VecDeque::new(),
                untold: 0,
                whole: Vec::new(),
            });
        }
        Ok(all)
    }

    /// As [`Link::receive`](crate::link::Link::receive). A frame's time is when it is taken.
    pub fn receive(
        &mut self,
        budget: usize,
        deliver: &mut dyn FnMut(Received<'_>),
    ) -> io::Result<usize> {
        let ring = &self.ring;
        let (first, end) = (
            ring.consumer().load(Ordering::Relaxed),
            ring.producer().load(Ordering::Acquire),
        );
        if first == end {
            return Ok(0);
        }
        // SAFETY: the entries from `first` to `end` are ours until the consumer passes them.
        let descriptor = |index| unsafe { ring.entry(index).read() };
        let start = |descriptor: XdpDesc| {
            self.pool
                .chunks
                .start
                .wrapping_add(descriptor.addr as usize)
        };
        let (mut next, mut count, time) = (first, 0, SystemTime::now());
        while next != end && count < budget {
            while let Some((_, size)) = self
                .gaps
                .pop_front_if(|(index, _)| next.wrapping_sub(*index) as i32 >= 0)
            {
                self.untold += size;
            }
            let part = descriptor(next);
            next = next.wrapping_add(1);
            if let Some(ahead) = (next != end).then(|| descriptor(next)) {
                prefetch(start(ahead), LONGEST_PREFETCH.min(ahead.len as usize));
            }
            // SAFETY: the kernel has put these bytes into a chunk, which is ours until we give it back.
            let mut frame = unsafe { slice::from_raw_parts(start(part), part.len as usize) };
            let goes_on = part.options.contains(XdpDescOptions::XDP_PKT_CONTD);
            if goes_on || !self.whole.is_empty() {
                self.whole.extend_from_slice(frame);
                frame = &self.whole;
            }
            if !goes_on {
                deliver(Received {
                    lost_before: std::mem::take(&mut self.untold),
                    ..Received::whole(frame, time)
                });
                count += 1;
                self.whole.clear();
            }
        }
        let taken = 0..next.wrapping_sub(first);
        (self.pool).give(taken.map(|index| descriptor(first.wrapping_add(index)).addr));
        ring.consumer().store(next, Ordering::Release);
        self.note_overflow(first, next)?;
        Ok(count)
    }

    /// Whether a frame may have found no room while `oldest` was the first entry not given back.
    fn was_full_at(&self, oldest: u32) -> bool {
        let filled = self
            .ring
            .producer()
            .load(Ordering::Acquire)
            .wrapping_sub(oldest);
        filled + MOST_PARTS > self.ring.entries
    }

    /// The kernel only counts its drops. But it drops when the ring is full, so those that
    /// happened while we held entry `first` lie one ring after it.
    fn note_overflow(&mut self, first: u32, next: u32) -> io::Result<()> {
        if !self.was_full_at(first) {
            return Ok(());
        }
        let figures = sockopt::xdp_statistics(&self.fd)?;
        let drops = figures.rx_dropped + figures.rx_ring_full.unwrap_or(0) - self.lost;
        self.lost += drops;
        // A short frame may have taken the last entry, after a long one was dropped. And if the
        // ring filled up again before we asked, some lie after the entries just given back.
        let earlier = u64::from(drops > 1);
        let later = u64::from(drops > 2 && self.was_full_at(next));
        let places = [
            (first.wrapping_sub(1), earlier),
            (first, drops - earlier - later),
            (next, later),
        ];
        for (oldest, size) in places.into_iter().filter(|(_, size)| *size > 0) {
            self.gaps
                .push_back((oldest.wrapping_add(self.ring.entries), size));
        }
        Ok(())
    }

    pub fn lost(&self) -> u64 {
        self.lost
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
