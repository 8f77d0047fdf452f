//! Waiting for several descriptors, of which some are rsockets.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use libc::{POLLERR, POLLHUP, POLLIN, POLLNVAL, POLLOUT, POLLPRI, epoll_event, fd_set, pollfd};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::{Host, SPIN, Table, descriptor};
use crate::failure::{Result, call, given, invalid, minus_one, quietly};

/// Fills in each `revents`. The kernel is asked directly, since `poll` may be librspreload's.
fn ask_kernel(fds: &mut [&mut pollfd], timeout: Option<Duration>) -> Result<()> {
    let mut asked = Vec::from_iter(fds.iter().map(|it| {
        // SAFETY: the kernel reports a descriptor that is not open.
        let fd = unsafe { BorrowedFd::borrow_raw(it.fd) };
        PollFd::from_borrowed_fd(fd, PollFlags::from_bits_retain(it.events as u16))
    }));
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    rustix::event::poll(&mut asked, timeout.as_ref()).or_else(|it| quietly(it.raw_os_error()))?;
    for (fd, answer) in fds.iter_mut().zip(asked) {
        fd.revents = answer.revents().bits() as i16;
    }
    Ok(())
}

/// Waits until one of the descriptors that `list` gives is ready, and returns them all.
fn wait(
    timeout: Option<Duration>,
    list: impl Fn(&Table) -> Result<Vec<pollfd>>,
) -> Result<Vec<pollfd>> {
    let (start, host, mut without_sockets) = (Instant::now(), Host::current(), Table::default());
    loop {
        let left = timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
        let is_over = left == Some(Duration::ZERO);
        let may_sleep = !is_over && (host.is_none() || start.elapsed() > SPIN);
        let mut guard = host.map(Host::table);
        let table = guard.as_deref_mut().unwrap_or(&mut without_sockets);
        let (mut fds, mut others, mut is_ready) = (list(table)?, Vec::new(), false);
        for fd in &mut fds {
            fd.revents = 0;
            if let Some(socket) = table.sockets.get_mut(&fd.fd) {
                socket.make_progress(may_sleep);
                fd.revents = socket.readiness() & (fd.events | POLLERR | POLLHUP);
                is_ready |= fd.revents != 0;
            } else if fd.fd >= 0 {
                others.push(fd);
            }
        }
        let bell = (may_sleep && !is_ready).then(|| table.add_sleeper());
        drop(guard);
        if let Some(bell) = bell.transpose()? {
            let mut rung = entry(bell.as_raw_fd(), POLLIN);
            others.push(&mut rung);
            host.inspect(|host| host.adapter.launched.device.hand_over());
            ask_kernel(&mut others, left)?;
        } else if !others.is_empty() {
            ask_kernel(&mut others, Some(Duration::ZERO))?;
        }
        if fds.iter().any(|fd| fd.revents != 0) {
            return Ok(fds);
        }
        std::thread::yield_now();
        if is_over {
            return Ok(fds);
        }
    }
}

fn entry(fd: c_int, events: i16) -> pollfd {
    pollfd {
        fd,
        events,
        revents: 0,
    }
}

/// `None` for a negative one, which never ends.
fn milliseconds(timeout: c_int) -> Option<Duration> {
    timeout.try_into().ok().map(Duration::from_millis)
}

pub unsafe extern "C" fn rpoll(fds: *mut pollfd, count: libc::nfds_t, timeout: c_int) -> c_int {
    let poll = || {
        // SAFETY: it has `count` elements.
        let asked = unsafe { crate::object::slice(fds, count as usize) }.to_vec();
        let answers = wait(milliseconds(timeout), |_| Ok(asked.clone()))?;
        // SAFETY: as above.
        unsafe { fds.copy_from(answers.as_ptr(), answers.len()) };
        Ok(answers.iter().filter(|fd| fd.revents != 0).count() as c_int)
    };
    call("rpoll", poll).unwrap_or(-1)
}

pub unsafe extern "C" fn rselect(
    limit: c_int,
    readable: *mut fd_set,
    writable: *mut fd_set,
    exceptional: *mut fd_set,
    timeout: Option<&libc::timeval>,
) -> c_int {
    // Each set with the event that it asks for, and the others that make a descriptor ready for it.
    let sets = [
        (readable, POLLIN, POLLHUP | POLLERR),
        (writable, POLLOUT, POLLHUP | POLLERR),
        (exceptional, POLLPRI, POLLERR),
    ];
    let sets = || sets.into_iter().filter(|(set, ..)| !set.is_null());
    let select = || {
        let timeout = timeout.map(|it| {
            Duration::from_secs(it.tv_sec.max(0) as u64)
                + Duration::from_micros(it.tv_usec.max(0) as u64)
        });
        let asked = (0..limit.min(libc::FD_SETSIZE as c_int)).map(|fd| {
            // SAFETY: the set is the program's, and has a bit for that number.
            let asking = sets().filter(|(set, ..)| unsafe { libc::FD_ISSET(fd, *set) });
            entry(fd, asking.map(|(_, event, _)| event).sum())
        });
        let asked = Vec::from_iter(asked.filter(|fd| fd.events != 0));
        let (answers, mut count) = (wait(timeout, |_| Ok(asked.clone()))?, 0);
        if answers.iter().any(|fd| fd.revents & POLLNVAL != 0) {
            return quietly(libc::EBADF);
        }
        for (set, event, others) in sets() {
            for fd in answers.iter().filter(|fd| fd.events & event != 0) {
                match fd.revents & (event | others) {
                    // SAFETY: as above.
                    0 => unsafe { libc::FD_CLR(fd.fd, set) },
                    _ => count += 1,
                }
            }
        }
        Ok(count)
    };
    call("rselect", select).unwrap_or(-1)
}

/// The descriptors that `repoll_wait` looks at. It is always level-triggered.
pub struct Epoll {
    _descriptor: OwnedFd,
    /// With the events and the program's data. `None` once a one-shot entry has been reported.
    interests: BTreeMap<c_int, Option<epoll_event>>,
    /// Each wait reports those behind this one first, so that none starves.
    last_reported: c_int,
}

impl Epoll {
    pub fn forget(&mut self, fd: c_int) {
        self.interests.remove(&fd);
    }
}

pub extern "C" fn repoll_create(_flags: c_int) -> c_int {
    let create = || {
        let (host, descriptor) = (Host::get()?, descriptor()?);
        let fd = descriptor.as_raw_fd();
        let epoll = Epoll {
            _descriptor: descriptor,
            interests: BTreeMap::new(),
            last_reported: -1,
        };
        host.table().epolls.insert(fd, epoll);
        Ok(fd)
    };
    call("repoll_create", create).unwrap_or(-1)
}

pub unsafe extern "C" fn repoll_ctl(
    epoll: c_int,
    operation: c_int,
    fd: c_int,
    event: Option<&epoll_event>,
) -> c_int {
    minus_one("repoll_ctl", || {
        let mut table = Host::of_socket()?.table();
        let Some(epoll) = table.epolls.get_mut(&epoll).filter(|_| fd >= 0) else {
            return quietly(libc::EBADF);
        };
        match (operation, epoll.interests.contains_key(&fd)) {
            (libc::EPOLL_CTL_ADD, true) => return quietly(libc::EEXIST),
            (libc::EPOLL_CTL_MOD | libc::EPOLL_CTL_DEL, false) => return quietly(libc::ENOENT),
            (libc::EPOLL_CTL_DEL, _) => epoll.forget(fd),
            (libc::EPOLL_CTL_ADD | libc::EPOLL_CTL_MOD, _) => {
                epoll.interests.insert(fd, Some(*given(event, "event")?));
            }
            _ => return invalid(format!("there is no operation {operation}")),
        }
        table.wake_sleepers();
        Ok(())
    })
}

pub unsafe extern "C" fn repoll_wait(
    fd: c_int,
    out: *mut epoll_event,
    room: c_int,
    timeout: c_int,
) -> c_int {
    let list = |table: &Table| {
        let epoll = table.epolls.get(&fd).map_or(quietly(libc::EBADF), Ok)?;
        let (later, earlier) = (epoll.last_reported + 1.., ..=epoll.last_reported);
        let all = (epoll.interests.range(later)).chain(epoll.interests.range(earlier));
        // epoll numbers its events as poll does.
        Ok(Vec::from_iter(all.filter_map(|(fd, event)| {
            Some(entry(*fd, event.as_ref()?.events as i16))
        })))
    };
    let start = Instant::now();
    let report = || loop {
        if room <= 0 {
            return invalid("maxevents must be at least 1");
        }
        let left = milliseconds(timeout).map(|all| all.saturating_sub(start.elapsed()));
        let (answers, mut count) = (wait(left, list)?, 0);
        let mut table = Host::of_socket()?.table();
        let epoll = table.epolls.get_mut(&fd).map_or(quietly(libc::EBADF), Ok)?;
        let mut ready = answers.iter().filter(|it| it.revents != 0).peekable();
        let has_timed_out = ready.peek().is_none();
        for answer in ready.take(room as usize) {
            if answer.revents & POLLNVAL != 0 {
                epoll.forget(answer.fd);
            } else if let Some(interest) = epoll.interests.get_mut(&answer.fd)
                && let Some(event) = *interest
            {
                interest.take_if(|_| event.events & libc::EPOLLONESHOT as u32 != 0);
                let events = answer.revents as u32;
                // SAFETY: it has room for `room` events.
                unsafe { out.add(count).write(epoll_event { events, ..event }) };
                (count, epoll.last_reported) = (count + 1, answer.fd);
            }
        }
        if count > 0 || has_timed_out {
            return Ok(count as c_int);
        }
    };
    call("repoll_wait", report).unwrap_or(-1)
}
