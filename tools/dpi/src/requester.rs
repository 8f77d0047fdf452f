//! The calls of a requester.

use std::ffi::{c_char, c_int};

use softroce::cli::requester;
use softroce::sim::Request;
use softroce::verbs::Remote;

use crate::{Handle, bytes, call, new_handle, room, words};

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softroce_requester(
    options: *const c_char,
    starts_at: *const c_char,
) -> *mut Handle {
    let open = |options: &str, start: &str| Ok(requester(&words(options)?, start)?.into());
    // SAFETY: both are C strings.
    unsafe { new_handle((options, starts_at), open) }
}

/// The request's id, or -1.
unsafe fn post(handle: *mut Handle, request: Result<Request, String>) -> i64 {
    // SAFETY: the caller gives an open handle or null.
    let id = unsafe { call(handle, |session| session.end.requester()?.post(request?)) };
    id.map_or(-1, |id| id as i64)
}

/// A negative number stands for none.
fn optional(immediate: i64) -> Result<Option<u32>, String> {
    let value = (immediate >= 0)
        .then(|| u32::try_from(immediate))
        .transpose();
    value.map_err(|_| format!("the immediate {immediate:#x} has more than 32 bits"))
}

fn length(len: c_int) -> Result<usize, String> {
    usize::try_from(len).map_err(|_| format!("the length {len} is negative"))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softroce_stage(handle: *mut Handle, data: *const u8, len: c_int) -> c_int {
    // SAFETY: the handle is open or null, and `data` has `len` bytes.
    let staged = unsafe {
        call(handle, |session| {
            session.staged.extend(bytes(data, length(len)? as c_int));
            Ok(())
        })
    };
    staged.map_or(-1, |()| 0)
}

/// What was staged, and then these bytes.
unsafe fn message(handle: *mut Handle, data: *const u8, len: c_int) -> Result<Vec<u8>, String> {
    length(len)?;
    // SAFETY: the caller gives an open handle or null, and `len` bytes.
    let whole = unsafe {
        softroce_stage(handle, data, len);
        call(handle, |session| Ok(std::mem::take(&mut session.staged)))
    };
    Ok(whole.unwrap_or_default())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softroce_post_write(
    handle: *mut Handle,
    rkey: u32,
    va: u64,
    data: *const u8,
    len: c_int,
    immediate: i64,
) -> i64 {
    let write = |data| {
        Ok(Request::Write(
            Remote::new(va, rkey),
            data,
            optional(immediate)?,
        ))
    };
    // SAFETY: the handle is open or null, and `data` has `len` bytes.
    unsafe { post(handle, message(handle, data, len).and_then(write)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softroce_post_send(
    handle: *mut Handle,
    data: *const u8,
    len: c_int,
    immediate: i64,
) -> i64 {
    let send = |data| Ok(Request::Send(data, optional(immediate)?));
    // SAFETY: the handle is open or null, and `data` has `len` bytes.
    unsafe { post(handle, message(handle, data, len).and_then(send)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softroce_post_read(
    handle: *mut Handle,
    rkey: u32,
    va: u64,
    len: c_int,
) -> i64 {
    let read = length(len).map(|len| Request::Read(Remote::new(va, rkey), len));
    // SAFETY: the handle is open or null.
    unsafe { post(handle, read) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softroce_post_fetch_add(
    handle: *mut Handle,
    rkey: u32,
    va: u64,
    add: u64,
) -> i64 {
    // SAFETY: the handle is open or null.
    unsafe { post(handle, Ok(Request::FetchAdd(Remote::new(va, rkey), add))) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softroce_post_compare_swap(
    handle: *mut Handle,
    rkey: u32,
    va: u64,
    expected: u64,
    new: u64,
) -> i64 {
    let request = Request::CompareSwap(Remote::new(va, rkey), expected, new);
    // SAFETY: the handle is open or null.
    unsafe { post(handle, Ok(request)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softroce_poll(
    handle: *mut Handle,
    id: Option<&mut i64>,
    status: Option<&mut c_int>,
    len: Option<&mut c_int>,
    immediate: Option<&mut i64>,
) -> c_int {
    fn put<T>(place: Option<&mut T>, value: T) {
        place
            .into_iter()
            .zip([value])
            .for_each(|(place, value)| *place = value);
    }
    // SAFETY: the handle is open or null.
    let found = unsafe {
        call(handle, |session| {
            let Some(done) = session.end.requester()?.poll() else {
                return Ok(0);
            };
            put(id, done.id as i64);
            put(status, done.status as c_int);
            put(len, done.len as c_int);
            put(immediate, done.immediate.map_or(-1, i64::from));
            session.polled = done.data;
            Ok(1)
        })
    };
    found.unwrap_or(-1)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn softroce_polled_data(
    handle: *mut Handle,
    offset: c_int,
    out: *mut u8,
    capacity: c_int,
) -> c_int {
    // SAFETY: the handle is open or null, and `out` has room for `capacity` bytes.
    let copied = unsafe {
        call(handle, |session| {
            let (data, out) = (
                session.polled.get(length(offset)?..).unwrap_or_default(),
                room(out, capacity),
            );
            let len = data.len().min(out.len());
            out[..len].copy_from_slice(&data[..len]);
            Ok(len as c_int)
        })
    };
    copied.unwrap_or(-1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{softroce_close, softroce_finish, softroce_open};
    use crate::{softroce_receive, softroce_transmit};

    const OPTIONS: &std::ffi::CStr = c"--qp qpn=0x11,peer-qpn=0x22,psn=0 --mr va=0,len=4K,rkey=1";

    #[test]
    fn a_staged_write_is_read_back() {
        let (mut frame, mut data) = ([0; 4224], [0; 16]);
        let (mut id, mut status, mut len, mut immediate) = (0, -1, 0, 0);
        // SAFETY: the handles are open until the last calls, and the lengths are the buffers'.
        unsafe {
            let ours = softroce_requester(OPTIONS.as_ptr(), c"bth".as_ptr());
            let design = softroce_open(OPTIONS.as_ptr(), c"bth".as_ptr());
            assert_eq!(softroce_post_read(design, 1, 0, 4), -1);
            assert_eq!(softroce_stage(ours, b"first ".as_ptr(), 6), 0);
            assert_eq!(softroce_post_write(ours, 1, 8, b"last".as_ptr(), 4, -1), 1);
            assert_eq!(softroce_post_read(ours, 1, 8, 10), 2);
            for ns in (0..10_000).step_by(500) {
                for (from, to) in [(ours, design), (design, ours)] {
                    let len = softroce_transmit(from, ns, frame.as_mut_ptr(), 4224);
                    (len > 0).then(|| softroce_receive(to, ns, frame.as_ptr(), len));
                }
            }
            let mut poll = || {
                let (id, status) = (Some(&mut id), Some(&mut status));
                softroce_poll(ours, id, status, Some(&mut len), Some(&mut immediate))
            };
            assert_eq!([poll(), poll()], [1, 1]);
            assert_eq!((id, status, len, immediate), (2, 0, 10, -1));
            assert_eq!(softroce_polled_data(ours, 2, data.as_mut_ptr(), 16), 8);
            assert_eq!(&data[..8], b"rst last");
            assert_eq!(softroce_finish(ours, 10_000), 0);
            [ours, design].into_iter().for_each(|it| softroce_close(it));
        }
    }
}
