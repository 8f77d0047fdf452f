//! Frames on their way into one `sendmmsg`: each on its own, or joined for the kernel to split.

use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;

use smallvec::SmallVec;

use super::coalesced::{OFFLOAD_HEADER_LEN, segmentation_header, single_header};
use crate::link::sys::{self, SEND_BURST};
use crate::wire::{Coalesced, Run};

/// Kernels before 6.11 split no more.
const MAX_SEGMENTS: usize = 64;
/// What a joined frame may have, with its Ethernet header, and not be split before the device.
const MAX_JOINED_LEN: usize = 65_535;
const FRAMES: usize = 2 * MAX_SEGMENTS;

/// One write to the socket.
struct Message {
    /// The offload header, and the headers of a joined frame.
    head: [u8; OFFLOAD_HEADER_LEN + Coalesced::MAX_HEADERS_LEN],
    /// How much of each frame the head stands for.
    shared: usize,
    frames: usize,
}

/// Sends some of `frames`. It joins a run whose first frame `may_begin` one, if `may_join` agrees.
pub fn send<'a>(
    socket: BorrowedFd<'_>,
    frames: impl Iterator<Item = &'a [u8]>,
    may_begin: impl Fn(&[u8]) -> bool,
    mut may_join: impl FnMut(&[u8], &Coalesced) -> bool,
) -> io::Result<usize> {
    let frames: SmallVec<[&[u8]; FRAMES]> = frames.take(FRAMES).collect();
    let mut messages = SmallVec::<[Message; SEND_BURST]>::new();
    let mut rest = &frames[..];
    while !rest.is_empty() && messages.len() < SEND_BURST {
        let joined = may_begin(rest[0])
            .then(|| Message::joining(rest, &mut may_join))
            .flatten();
        let message = joined.unwrap_or_else(|| Message::single(rest[0]));
        rest = &rest[message.frames..];
        messages.push(message);
    }
    let mut parts = SmallVec::<[IoSlice<'_>; 2 * FRAMES]>::new();
    let mut frames = frames.iter();
    for message in &messages {
        parts.push(IoSlice::new(
            &message.head[..OFFLOAD_HEADER_LEN + message.shared],
        ));
        let own = frames.by_ref().take(message.frames);
        parts.extend(own.map(|frame| IoSlice::new(&frame[message.shared..])));
    }
    let lens = messages.iter().map(|message| 1 + message.frames);
    let sent = sys::send_burst(socket, &parts, lens)?;
    Ok(messages[..sent].iter().map(|message| message.frames).sum())
}

impl Message {
    fn new(offloads: [u8; OFFLOAD_HEADER_LEN], shared: usize, frames: usize) -> Message {
        let mut head = [0; _];
        head[..OFFLOAD_HEADER_LEN].copy_from_slice(&offloads);
        Message {
            head,
            shared,
            frames,
        }
    }

    fn single(frame: &[u8]) -> Message {
        Message::new(single_header(frame.len()), 0, 1)
    }

    /// As many of the first frames as the kernel would make again from one, if that is several.
    fn joining(
        frames: &[&[u8]],
        may_join: impl FnOnce(&[u8], &Coalesced) -> bool,
    ) -> Option<Message> {
        let [first, second, ..] = frames else {
            return None;
        };
        let run = (second.len() <= first.len()).then(|| Run::beginning_with(first))??;
        if !run.is_continued(1, second) || !may_join(first, &run.headers) {
            return None;
        }
        let shared = run.headers.headers_len();
        let (mut count, mut len) = (2, first.len() + second.len() - shared);
        for pair in frames.windows(2).take(MAX_SEGMENTS - 1).skip(1) {
            // Only the last may be shorter.
            let is_next = pair[0].len() == first.len() && run.is_continued(count as u16, pair[1]);
            if !is_next || len + pair[1].len() - shared > MAX_JOINED_LEN {
                break;
            }
            (count, len) = (count + 1, len + pair[1].len() - shared);
        }
        // A WRITE's first packet is longer than the others, and so would take only one with it.
        // Alone it fits the receiver's slot.
        let begins_run = frames
            .get(2)
            .is_some_and(|third| third.len() == second.len());
        if second.len() < first.len() && begins_run && len > super::LARGEST_SLOT_MTU {
            return None;
        }
        let offloads = segmentation_header(shared, first.len() - shared);
        let mut message = Message::new(offloads, shared, count);
        run.headers.write_joined_headers(
            first,
            len,
            &mut message.head[OFFLOAD_HEADER_LEN..][..shared],
        );
        (len <= MAX_JOINED_LEN).then_some(message)
    }
}
