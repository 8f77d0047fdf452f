//! What the processes of one `softroce run` share: how far they got, their counters, and the lines held back.
//!
//! It is a file in memory, so it needs no folder, and outlives a process that crashes.

use std::collections::BTreeSet;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Seek, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::PathBuf;

use rustix::fs::{MemfdFlags, memfd_create};

/// Something that a process of the job has done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    /// It asked for the devices, or looked at sysfs.
    Listed,
    /// It did that, and used TCP too. So it is more than a tool that lists devices.
    UsedTcp,
    Opened,
    /// It made a PD or a CM ID.
    Allocated,
    /// A queue pair became ready to receive.
    Connected,
    /// A packet other than the connection manager's was executed, or one was sent that gets no ACK.
    Moved,
    /// A work request failed, or a packet was refused. So it did try RDMA.
    Refused,
    /// It met a failure, or ended with one.
    Failed,
}

impl Sign {
    pub const ALL: [Sign; 8] = {
        use Sign::*;
        [
            Listed, UsedTcp, Opened, Allocated, Connected, Moved, Refused, Failed,
        ]
    };
}

/// A row of counters. The processes add to different rows, so that they share no cache line.
pub const COUNTERS: usize = 64;
pub const ROWS: usize = 64;
/// The file has the rows, then a byte for each sign, and then the lines.
const SIGNS: usize = ROWS * COUNTERS * size_of::<u64>();
const LINES: usize = SIGNS + Sign::ALL.len();
const MOST_BYTES: u64 = 4 << 20;
/// It begins a line that was printed, and not held back.
const SAID: char = '\0';

/// The way to a job's file. It holds no descriptor, since programs close those that they do not know.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Job {
    /// As `/proc` names the process that keeps the file open.
    keeper: u32,
    descriptor: i32,
    inode: u64,
}

impl Job {
    pub const VARIABLE: &str = "SOFTROCE_JOB";

    /// The job lasts while this process keeps the file.
    pub fn create() -> io::Result<(Job, File)> {
        let file = File::from(memfd_create("softroce-job", MemfdFlags::CLOEXEC)?);
        file.set_len(LINES as u64)?;
        let keeper = fs::read_link("/proc/self")?.to_string_lossy().parse();
        let job = Job {
            keeper: keeper.map_err(io::Error::other)?,
            descriptor: std::os::fd::AsRawFd::as_raw_fd(&file),
            inode: file.metadata()?.ino(),
        };
        Ok((job, file))
    }

    /// The one that this process is part of.
    pub fn current() -> Option<Job> {
        Job::parse(&std::env::var(Job::VARIABLE).ok()?)
    }

    fn parse(name: &str) -> Option<Job> {
        let mut parts = name.split('/');
        Some(Job {
            keeper: parts.next()?.parse().ok()?,
            descriptor: parts.next()?.parse().ok()?,
            inode: parts.next()?.parse().ok()?,
        })
    }

    pub fn name(&self) -> String {
        format!("{}/{}/{}", self.keeper, self.descriptor, self.inode)
    }

    /// How the job's processes reach a file that the keeper has open.
    pub fn path_of(&self, descriptor: i32) -> PathBuf {
        format!("/proc/{}/fd/{descriptor}", self.keeper).into()
    }

    /// Launchers such as mpirun close the inherited descriptor, and another user cannot see the keeper's.
    pub fn open(&self, options: &OpenOptions) -> Option<File> {
        let inherited = format!("/proc/self/fd/{}", self.descriptor).into();
        let is_ours = |path: &PathBuf| {
            fs::metadata(path).is_ok_and(|it| it.ino() == self.inode && it.nlink() == 0)
        };
        let paths = [self.path_of(self.descriptor), inherited];
        options.open(paths.into_iter().find(is_ours)?).ok()
    }

    fn read(&self, start: usize, len: Option<usize>) -> Option<Vec<u8>> {
        let file = self.open(File::options().read(true))?;
        let rest = (file.metadata().ok()?.len() as usize).checked_sub(start)?;
        let mut bytes = vec![0; len.unwrap_or(rest)];
        file.read_exact_at(&mut bytes, start as u64).ok()?;
        Some(bytes)
    }

    pub fn note(&self, sign: Sign) {
        let file = self.open(File::options().write(true));
        _ = file.map(|file| file.write_at(&[1], (SIGNS + sign as usize) as u64));
    }

    pub fn has(&self, sign: Sign) -> bool {
        self.read(SIGNS + sign as usize, Some(1)) == Some(vec![1])
    }

    /// Keeps a line back in the current job. False if that cannot be reached, or `RUST_LOG` is set.
    pub fn hold(line: &str) -> bool {
        let job = Job::current().filter(|_| std::env::var_os("RUST_LOG").is_none());
        let has_room = |file: &File| file.metadata().is_ok_and(|it| it.len() < MOST_BYTES);
        job.and_then(|job| job.open(File::options().append(true)))
            .is_some_and(|mut file| !has_room(&file) || file.write_all(line.as_bytes()).is_ok())
    }

    pub fn held(&self) -> String {
        let bytes = self.read(LINES, None).unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        String::from_iter(
            text.split_inclusive('\n')
                .filter(|it| !it.starts_with(SAID)),
        )
    }

    /// Whether no process of the job has asked this of the line before.
    pub fn is_first_to_say(&self, line: &str) -> bool {
        let entry = format!("{SAID}{:08x}\n", crc32fast::hash(line.as_bytes()));
        let first_end = || {
            let lines = self.read(LINES, None)?;
            let start = (lines.windows(entry.len())).position(|it| it == entry.as_bytes())?;
            Some((LINES + start + entry.len()) as u64)
        };
        // Of several that append at once, each sees the same entry first.
        let race = || {
            let mut file = self.open(File::options().append(true))?;
            file.write_all(entry.as_bytes()).ok()?;
            Some(file.stream_position().ok()? == first_end()?)
        };
        first_end().is_none() && race().unwrap_or(true)
    }

    /// Lets other jobs on the port find our counters, while the result is kept.
    pub fn announce(&self, port: &str) -> io::Result<UnixDatagram> {
        let name = announcement(port) + &self.name();
        UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?)
    }

    /// The sum over this job and the others that use the port now, since they are one device.
    pub fn counter(port: &str, index: usize) -> u64 {
        let sockets = fs::read("/proc/net/unix").unwrap_or_default();
        let (sockets, prefix) = (String::from_utf8_lossy(&sockets), announcement(port));
        let others = (sockets.lines()).filter_map(|line| Job::parse(line.split_once(&prefix)?.1));
        let jobs = BTreeSet::from_iter(others.chain(Job::current()));
        let tables = jobs.iter().filter_map(|job| job.read(0, Some(SIGNS)));
        let sum = |table: Vec<u8>| -> u64 {
            let column = table.as_chunks().0.iter().skip(index).step_by(COUNTERS);
            column.copied().map(u64::from_ne_bytes).sum()
        };
        tables.map(sum).sum()
    }
}

fn announcement(port: &str) -> String {
    format!("softroce-job/{port}/")
}
