//! This process's part in the job that `softroce run` watches.

use std::fs::File;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64, Ordering::Relaxed};
use std::{env, ptr};

use rustix::mm::{MapFlags, ProtFlags, mmap};
pub use softroce::launch::job::Sign;
use softroce::launch::job::{COUNTERS, Job, ROWS};
use softroce::launch::only_lists;
use softroce::verbs::raw::Driver;
use softroce_proto::endpoint::Tally;
use softroce_proto::transport::Counters;

static NOTED: AtomicU16 = AtomicU16::new(0);

#[inline]
pub fn note(sign: Sign) {
    if !is_noted(sign) {
        note_first(sign);
    }
}

#[inline]
pub fn is_noted(sign: Sign) -> bool {
    NOTED.load(Relaxed) & 1 << sign as u8 != 0
}

#[cold]
fn note_first(sign: Sign) {
    NOTED.fetch_or(1 << sign as u8, Relaxed);
    // TCP counts only in a process that has looked at the devices.
    let Some(job) = is_noted(Sign::Listed).then(Job::current).flatten() else {
        return;
    };
    let is_tool = env::args_os().next().is_some_and(|name| only_lists(&name));
    let counts = |sign| {
        !is_tool
            || matches!(
                sign,
                Sign::Listed | Sign::Opened | Sign::Moved | Sign::Failed
            )
    };
    let signs = Sign::ALL
        .into_iter()
        .filter(|it| is_noted(*it) && counts(*it));
    signs.for_each(|sign| job.note(sign));
}

/// The files of `counters`. As in InfiniBand, data is counted in words of four bytes.
pub const PORT_COUNTERS: [&str; 6] = [
    "port_rcv_packets",
    "port_xmit_packets",
    "port_rcv_data",
    "port_xmit_data",
    "port_rcv_errors",
    "port_xmit_discards",
];

/// The files of `hw_counters`. They follow the others in a row.
pub fn hardware_counters() -> impl Iterator<Item = &'static str> {
    Counters::default().named().map(|(name, _)| name)
}

fn values(driver: &Driver) -> impl Iterator<Item = u64> {
    let tally: &Tally = &driver.endpoint.tally;
    let of_port: [u64; PORT_COUNTERS.len()] = [
        tally.packets(),
        tally.sent,
        tally.bytes / 4,
        tally.sent_bytes / 4,
        tally.lost,
        driver.port.discarded,
    ];
    let of_engine = driver.endpoint.engine.counters().named();
    of_port.into_iter().chain(of_engine.map(|(_, value)| value))
}

type Row = [AtomicU64; COUNTERS];

/// Adds a device's counters to the job's. The device's lock orders all calls.
pub struct Publisher {
    row: Option<&'static Row>,
    published: Row,
    /// A sum that grows whenever a counter does.
    activity: AtomicU64,
    /// No ACK will show that such a request has left.
    has_posted_unreliable: AtomicBool,
}

impl Publisher {
    pub fn new() -> Publisher {
        let file = Job::current().and_then(|job| job.open(File::options().read(true).write(true)));
        let (len, access) = (size_of::<[Row; ROWS]>(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the file begins with the rows, which all processes change by atomics. It is never unmapped.
        let rows = file.and_then(|file| unsafe {
            let start = mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, 0).ok()?;
            start.cast::<[Row; ROWS]>().as_ref()
        });
        Publisher {
            row: rows.map(|rows| &rows[std::process::id() as usize % ROWS]),
            published: [const { AtomicU64::new(0) }; COUNTERS],
            activity: AtomicU64::new(0),
            has_posted_unreliable: AtomicBool::new(false),
        }
    }

    pub fn note_unreliable(&self) {
        self.has_posted_unreliable.store(true, Relaxed);
    }

    #[inline]
    pub fn publish(&self, driver: &Driver) {
        let (tally, counters) = (&driver.endpoint.tally, driver.endpoint.engine.counters());
        if !is_noted(Sign::Moved) {
            self.note_progress(driver);
        }
        let failures = counters.req_cqe_error + counters.resp_cqe_error;
        let activity = tally.bytes + tally.sent + tally.lost + driver.port.discarded + failures;
        if self.activity.load(Relaxed) != activity {
            self.activity.store(activity, Relaxed);
            self.row.inspect(|row| self.add_to(row, driver));
        }
    }

    fn add_to(&self, row: &Row, driver: &Driver) {
        values(driver).enumerate().for_each(|(index, value)| {
            let before = self.published[index].load(Relaxed);
            if value != before {
                self.published[index].store(value, Relaxed);
                row[index].fetch_add(value - before, Relaxed);
            }
        });
    }

    fn note_progress(&self, driver: &Driver) {
        if driver.has_connected {
            note(Sign::Connected);
        }
        let (drops, counters) = (&driver.drops, driver.endpoint.engine.counters());
        // Before any QP is connected, a stray packet cannot have been meant for this program.
        if drops.has_refused
            || (drops.has_strays && driver.has_connected)
            || counters.req_cqe_error > counters.req_cqe_flush_error
        {
            note(Sign::Refused);
        }
        let has_sent = self.has_posted_unreliable.load(Relaxed)
            && driver.endpoint.tally.sent > self.published[1].load(Relaxed);
        if driver.has_executed || has_sent {
            note(Sign::Moved);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_has_room_for_every_counter() {
        assert!(PORT_COUNTERS.len() + hardware_counters().count() <= COUNTERS);
    }
}
