//! One byte over a Unix socket, with a descriptor or without.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

pub fn send(socket: impl AsFd, byte: u8, descriptor: Option<BorrowedFd<'_>>) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if descriptor.is_some() {
        control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    let (byte, flags) = ([byte], SendFlags::NOSIGNAL);
    net::sendmsg(socket, &[IoSlice::new(&byte)], &mut control, flags).map(drop)
}

/// `None` for an empty datagram, or at the end of a stream. The descriptor is an error if one was
/// sent, and this process has too many open files to take it.
pub fn receive(socket: impl AsFd) -> Result<Option<(u8, Option<Result<OwnedFd>>)>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, mut byte) = (RecvAncillaryBuffer::new(&mut space), [0]);
    let (bytes, flags) = (&mut [IoSliceMut::new(&mut byte)], RecvFlags::CMSG_CLOEXEC);
    let got = net::recvmsg(socket, bytes, &mut control, flags)?;
    let descriptor = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(mut descriptors)) => descriptors.next(),
        _ => None,
    };
    let lost = (got.flags.contains(ReturnFlags::CTRUNC)).then_some(Err(Errno::MFILE));
    Ok((got.bytes > 0).then(|| (byte[0], descriptor.map(Ok).or(lost))))
}
