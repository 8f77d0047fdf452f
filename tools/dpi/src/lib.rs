//! The C interface that `softroce.h` describes. That file has each function's contract.

#![allow(unsafe_code, clippy::missing_safety_doc)]

mod cable;
mod requester;

use std::ffi::{CStr, c_char, c_int};
use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;
use std::{ptr, slice};

use softroce::cli::simulator;
use softroce::sim::{AnyEnd, are_lanes_reversed};
use softroce_proto::sync::{PanicGuard, catch_panic};

/// What `softroce *` points to.
pub type Handle = PanicGuard<Session>;

/// What the bus is joined to, and the errors that `softroce_finish` found.
#[derive(Debug)]
pub struct Session {
    end: AnyEnd,
    errors: Vec<String>,
    /// The start of a requester's next message, which may be longer than a DPI array.
    staged: Vec<u8>,
    /// The data of its last completion.
    polled: Vec<u8>,
    /// The frame of the last `softroce_fetch`.
    fetched: Vec<u8>,
}

impl Session {
    /// Empty if no frame is due.
    fn transmit(&mut self, ns: u64, capacity: usize) -> Result<Vec<u8>, String> {
        let frame = (self.end.transmit(Duration::from_nanos(ns))).unwrap_or_default();
        match frame.len() {
            len if len > capacity => Err(format!("a frame of {len} bytes does not fit {capacity}")),
            _ => Ok(frame),
        }
    }
}

fn reported<T>(result: Result<T, impl Display>) -> Option<T> {
    // `eprintln!` would panic if standard error is closed.
    let report = |why| drop(writeln!(io::stderr(), "softroce: {why}"));
    result.map_err(report).ok()
}

/// Runs the body of a call, and prints what the end logged. `None` if the body fails, if the
/// handle is null, and from the first panic on.
unsafe fn call<T>(
    handle: *mut Handle,
    body: impl FnOnce(&mut Session) -> Result<T, String>,
) -> Option<T> {
    let logged = |session: &mut Session| {
        let outcome = body(session);
        let log = session.end.take_log();
        if !log.is_empty() {
            io::stdout().write_all(log.as_bytes()).ok();
        }
        outcome
    };
    // SAFETY: the caller's.
    reported(unsafe { look(handle, logged) }?)
}

/// The same for a body that logs nothing and cannot fail. It is cheap enough for every clock cycle.
unsafe fn look<T>(handle: *mut Handle, body: impl FnOnce(&mut Session) -> T) -> Option<T> {
    // SAFETY: the caller gives an open handle or null, and uses it in one thread at a time.
    let handle = unsafe { handle.as_mut() }.filter(|handle| !handle.has_panicked())?;
    reported(handle.call(body))
}

/// A null pointer is the empty string.
unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: the caller gives a C string or null.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) });
    text.unwrap_or_default().to_string_lossy().into_owned()
}

unsafe fn bytes<'a>(pointer: *const u8, len: c_int) -> &'a [u8] {
    match usize::try_from(len) {
        // SAFETY: the caller gives that many bytes.
        Ok(len) if !pointer.is_null() => unsafe { slice::from_raw_parts(pointer, len) },
        _ => &[],
    }
}

unsafe fn room<'a>(pointer: *mut u8, len: c_int) -> &'a mut [u8] {
    match usize::try_from(len) {
        // SAFETY: the caller gives room for that many bytes.
        Ok(len) if !pointer.is_null() => unsafe { slice::from_raw_parts_mut(pointer, len) },
        _ => &mut [],
    }
}

/// Null if `open` fails.
unsafe fn new_handle(
    (first, starts_at): (*const c_char, *const c_char),
    open: impl FnOnce(&str, &str) -> Result<AnyEnd, String>,
) -> *mut Handle {
    // SAFETY: both are C strings.
    let (first, starts_at) = unsafe { (text(first), text(starts_at)) };
    let end = reported(catch_panic(|| open(&first, &starts_at))).and_then(reported);
    end.map_or(ptr::null_mut(), |end| {
        let handle = Box::into_raw(Box::new(Handle::new(Session {
            end,
            errors: Vec::new(),
            staged: Vec::new(),
            polled: Vec::new(),
            fetched: Vec::new(),
        })));
        // SAFETY: it has just been made. The call prints what opening has logged.
        unsafe { call(handle, |_| Ok(())) };
        handle
    })
}

fn words(options: &str) -> Result<Vec<String>, String> {
    shlex::split(options).ok_or("a quote is not closed".to_owned())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softroce_open(
    options: *const c_char,
    starts_at: *const c_char,
) -> *mut Handle {
    let open = |options: &str, start: &str| Ok(simulator(&words(options)?, start)?.into());
    // SAFETY: both are C strings.
    unsafe { new_handle((options, starts_at), open) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softroce_receive(
    handle: *mut Handle,
    ns: u64,
    frame: *const u8,
    len: c_int,
) {
    // SAFETY: the frame has `len` bytes.
    let frame = unsafe { bytes(frame, len) };
    let receive = |session: &mut Session| {
        session.end.receive(Duration::from_nanos(ns), frame);
        Ok(())
    };
    // SAFETY: the handle is open or null.
    unsafe { call(handle, receive) };
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softroce_transmit(
    handle: *mut Handle,
    ns: u64,
    out: *mut u8,
    capacity: c_int,
) -> c_int {
    // SAFETY: `out` has room for `capacity` bytes.
    let out = unsafe { room(out, capacity) };
    let transmit = |session: &mut Session| {
        let frame = session.transmit(ns, out.len())?;
        out[..frame.len()].copy_from_slice(&frame);
        Ok(frame.len() as c_int)
    };
    // SAFETY: the handle is open or null.
    unsafe { call(handle, transmit) }.unwrap_or(-1)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softroce_next_wake(handle: *mut Handle) -> u64 {
    // SAFETY: the handle is open or null.
    let wake = unsafe { look(handle, |session| session.end.next_wake()) }.flatten();
    (wake.and_then(|time| time.as_nanos().try_into().ok())).unwrap_or(u64::MAX)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softroce_fetch(handle: *mut Handle, ns: u64, capacity: c_int) -> c_int {
    let is_due = |session: &mut Session| {
        (session.end.next_wake()).is_some_and(|wake| wake <= Duration::from_nanos(ns))
    };
    let fetch = |session: &mut Session| {
        session.fetched = session.transmit(ns, capacity.try_into().unwrap_or(0))?;
        Ok(session.fetched.len() as c_int)
    };
    // SAFETY: the handle is open or null.
    unsafe {
        match look(handle, is_due) {
            Some(false) => 0,
            _ => call(handle, fetch).unwrap_or(-1),
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softroce_fetched(handle: *mut Handle, index: c_int) -> u8 {
    let byte = |session: &mut Session| session.fetched.get(usize::try_from(index).ok()?).copied();
    // SAFETY: the handle is open or null.
    unsafe { look(handle, byte) }.flatten().unwrap_or(0)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softroce_read(
    handle: *mut Handle,
    rkey: u32,
    va: u64,
    out: *mut u8,
    len: c_int,
) -> c_int {
    // SAFETY: the handle is open or null, and `out` has room for `len` bytes.
    unsafe {
        call(handle, |session| {
            session.end.read_memory(rkey, va, room(out, len))
        })
    }
    .map_or(-1, |()| 0)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softroce_write(
    handle: *mut Handle,
    rkey: u32,
    va: u64,
    data: *const u8,
    len: c_int,
) -> c_int {
    // SAFETY: the handle is open or null, and `data` has `len` bytes.
    unsafe {
        call(handle, |session| {
            session.end.write_memory(rkey, va, bytes(data, len))
        })
    }
    .map_or(-1, |()| 0)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softroce_finish(handle: *mut Handle, ns: u64) -> c_int {
    let finish = |session: &mut Session| {
        session.errors = session.end.finish(Duration::from_nanos(ns))?;
        Ok(session.errors.len() as c_int)
    };
    // SAFETY: the handle is open or null.
    unsafe { call(handle, finish) }.unwrap_or(-1)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softroce_found(handle: *mut Handle, id: *const c_char) -> c_int {
    // SAFETY: the handle is open or null, and `id` is a C string.
    unsafe { call(handle, |session| Ok(session.errors.contains(&text(id)))) }.map_or(0, c_int::from)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softroce_failed(handle: *const Handle) -> c_int {
    // SAFETY: the handle is open or null.
    unsafe { handle.as_ref() }
        .is_some_and(Handle::has_panicked)
        .into()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softroce_close(handle: *mut Handle) {
    if !handle.is_null() {
        // SAFETY: it came from `new_handle`, and is not used again.
        reported(catch_panic(|| drop(unsafe { Box::from_raw(handle) })));
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softroce_lanes_reversed(
    frame: *const u8,
    len: c_int,
    lanes: c_int,
) -> c_int {
    // SAFETY: the frame has `len` bytes.
    let frame = unsafe { bytes(frame, len) };
    let lanes = usize::try_from(lanes).unwrap_or(1);
    let answer = reported(catch_panic(|| are_lanes_reversed(frame, lanes)));
    answer.flatten().map_or(-1, c_int::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    const OPTIONS: &CStr = c"--quiet --qp qpn=0x11,peer-qpn=0x22,psn=0 --mr va=0,len=4K,rkey=1";
    /// A WRITE Only of no bytes, which asks for an ACK.
    const WRITE: &[u8; 28] =
        b"\x0a\x40\xff\xff\0\0\0\x11\x80\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01\0\0\0\0";

    /// What a bench gets from failed, transmit, read and finish after one good packet.
    fn results(meanwhile: fn(&mut Session) -> Result<(), String>) -> [c_int; 4] {
        let mut buffer = [0; 64];
        // SAFETY: the handle is open until the last call, and the lengths are the buffers'.
        unsafe {
            let handle = softroce_open(OPTIONS.as_ptr(), c"bth".as_ptr());
            softroce_receive(handle, 0, WRITE.as_ptr(), 28);
            call(handle, meanwhile);
            let results = [
                softroce_failed(handle),
                softroce_transmit(handle, 0, buffer.as_mut_ptr(), 64),
                softroce_read(handle, 1, 0, buffer.as_mut_ptr(), 64),
                softroce_finish(handle, 0),
            ];
            softroce_close(handle);
            results
        }
    }

    #[test]
    fn a_fetched_frame_is_read_byte_by_byte() {
        // SAFETY: the handle is open until the last call, and the length is the buffer's.
        unsafe {
            let handle = softroce_open(OPTIONS.as_ptr(), c"bth".as_ptr());
            assert_eq!(softroce_fetch(handle, 0, 64), 0);
            softroce_receive(handle, 0, WRITE.as_ptr(), 28);
            assert_eq!(softroce_fetch(handle, 0, 64), 16);
            let bytes = [0, 7, 16, -1].map(|index| softroce_fetched(handle, index));
            assert_eq!(bytes, [0x11, 0x22, 0, 0]);
            softroce_receive(handle, 0, WRITE.as_ptr(), 28);
            assert_eq!(softroce_fetch(handle, 0, 15), -1);
            softroce_close(handle);
        }
    }

    #[test]
    fn a_panic_fails_a_bench_that_would_have_passed() {
        assert_eq!(results(|_| Ok(())), [0, 16, 0, 0]);
        assert_eq!(results(|_| panic!("on purpose")), [1, -1, -1, -1]);
    }
}
