//! Runs the program so that its caller sees no difference, and outlives it.
//!
//! There are three processes. The first is the one that the caller knows: it passes signals on, and ends when
//! and as the program does. Its child, the keeper, is the program's parent and adopts its orphans. The keeper stays
//! until the last of them has ended, because they need its files.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::mem::zeroed;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, exit};
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{self, Pid, Signal, WaitOptions};

use super::library::Library;
use super::verdict::Verdict;
use crate::cli::exit::Exit;
use crate::launch::Launch;
use crate::launch::job::{Job, Sign};
use crate::launch::wills::JobExecutor;

/// How often the keeper looks whether the first process is stopped, which no signal tells it.
const LOOK: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 50_000_000,
};
/// For the helpers that end just after the program.
const GRACE: Duration = Duration::from_millis(300);

/// What is to be run.
#[derive(Debug)]
pub struct Plan {
    pub command: Command,
    pub library: Library,
    pub launch: Launch,
    pub verdict: Verdict,
}

/// It returns only a failure. The process must have one thread.
pub fn supervise(plan: Plan) -> io::Result<Exit> {
    let (link, far_end) = UnixStream::pair()?;
    let state = File::open("/proc/self/stat")?;
    // SAFETY: it installs no handler. If the caller ignores SIGCHLD, no status would be kept for us.
    let on_child = unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    let (signals, mask) = Signals::block(&[libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU])?;
    // SAFETY: there is no other thread.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        0 => {
            drop((link, signals));
            keep(plan, far_end, state, (mask, on_child))
        }
        keeper => {
            drop((far_end, state));
            close_inherited();
            let (status, has_ended) = relay(link, signals)?;
            if has_ended {
                _ = process::waitpid(Pid::from_raw(keeper), WaitOptions::empty());
            }
            end_as(status)
        }
    }
}

/// Sends each signal to the keeper, until that gives the program's status and says whether it has ended too.
fn relay(mut link: UnixStream, mut signals: Signals) -> io::Result<(ExitStatus, bool)> {
    loop {
        let mut both = [
            PollFd::new(&link, PollFlags::IN),
            PollFd::new(&signals.0, PollFlags::IN),
        ];
        _ = poll(&mut both, None);
        if !both[0].revents().is_empty() {
            let mut report = [0; 3];
            if link.read_exact(&mut report).is_err() {
                // Without its report, the keeper has failed and said so, or has been killed with the program.
                let status = process::wait(WaitOptions::empty())?;
                let status = status.map_or(libc::SIGKILL, |(_, status)| status.as_raw());
                return Ok((ExitStatus::from_raw(status), false));
            }
            let [low, high, has_ended] = report;
            let status = u16::from_le_bytes([low, high]).into();
            return Ok((ExitStatus::from_raw(status), has_ended == 1));
        }
        while let Some(signal) = signals.next() {
            _ = link.write_all(&[signal]);
        }
    }
}

fn end_as(status: ExitStatus) -> ! {
    let Some(signal) = status.signal() else {
        exit(status.code().unwrap_or(1))
    };
    // The program's core file is the one that counts.
    _ = process::set_dumpable_behavior(process::DumpableBehavior::NotDumpable);
    // SAFETY: the set is plain data, and the process is ending.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        let mut only = zeroed();
        libc::sigaddset(&mut only, signal);
        libc::sigprocmask(libc::SIG_UNBLOCK, &only, null_mut());
        libc::raise(signal);
    }
    // A container's first process ignores it.
    exit(128 + signal)
}

fn keep(
    mut plan: Plan,
    link: UnixStream,
    state: File,
    (mask, on_child): (libc::sigset_t, libc::sighandler_t),
) -> io::Result<Exit> {
    let (signals, _) = Signals::block(&[])?;
    let own = process::getpid();
    process::set_child_subreaper(Some(own))?;
    // `killall softroce` is for the first process.
    rustix::thread::set_name(c"run-keeper")?;
    give_up_file_capabilities()?;
    let (job, file) = Job::create()?;
    let _announced = job.announce(&plan.launch.port_name());
    let wills = JobExecutor::new(&job, &plan.launch);
    let _files = plan.library.preload(&mut plan.command, &job)?;
    let descriptor = file.as_raw_fd();
    let restore = move || {
        // SAFETY: they are given what the process had at its start.
        unsafe {
            libc::signal(libc::SIGCHLD, on_child);
            libc::sigprocmask(libc::SIG_SETMASK, &mask, null_mut());
            libc::fcntl(descriptor, libc::F_SETFD, 0);
        }
        Ok(process::set_parent_process_death_signal(Some(
            Signal::KILL,
        ))?)
    };
    // SAFETY: it makes only system calls.
    let command = unsafe { plan.command.pre_exec(restore) };
    let program = match command.env(Job::VARIABLE, job.name()).spawn() {
        Ok(child) => Pid::from_child(&child),
        Err(error) => {
            let name = command.get_program().display();
            anstream::eprintln!("error: cannot run {name}: {error}");
            exit(match error.kind() {
                io::ErrorKind::NotFound => Exit::NoSuchProgram,
                _ => Exit::CannotExecute,
            } as i32)
        }
    };
    close_inherited();
    link.set_nonblocking(true)?;
    let keeper = Keeper {
        link: Some(link),
        signals,
        state,
        program,
        status: None,
        has_children: true,
        is_stopped: false,
        is_interrupted: false,
        also_received: 0,
        wills,
        is_quiet: plan.launch.quiet,
    };
    keeper.watch(&job, &plan.verdict);
    exit(0)
}

/// The kernel hides the files of a process that `setcap` has given capabilities.
fn give_up_file_capabilities() -> io::Result<()> {
    use process::DumpableBehavior::Dumpable;
    use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
    if process::dumpable_behavior()? != Dumpable && process::getuid() == process::geteuid() {
        let mut sets = capabilities(None)?;
        (sets.effective, sets.permitted) = (CapabilitySet::empty(), CapabilitySet::empty());
        set_capabilities(None, sets)?;
        process::set_dumpable_behavior(Dumpable)?;
    }
    Ok(())
}

struct Keeper {
    /// To the first process, while that lives.
    link: Option<UnixStream>,
    signals: Signals,
    /// The first process's line in `/proc`.
    state: File,
    program: Pid,
    status: Option<ExitStatus>,
    has_children: bool,
    is_stopped: bool,
    /// A signal has come after the program's end.
    is_interrupted: bool,
    /// A bit for each signal that came to us too, and so to the whole process group, as Ctrl-C does.
    also_received: u128,
    wills: JobExecutor,
    is_quiet: bool,
}

impl Keeper {
    fn watch(mut self, job: &Job, verdict: &Verdict) {
        let mut status = loop {
            match self.status {
                Some(status) => break status,
                None => self.turn(),
            }
        };
        let (ended, must_know) = (Instant::now(), verdict.requires_traffic && status.success());
        let is_open = |keeper: &Keeper| keeper.has_children && !job.has(Sign::Moved);
        while is_open(&self) && !self.is_interrupted && (must_know || ended.elapsed() < GRACE) {
            self.turn();
        }
        let is_later = is_open(&self) && !must_know && status.success();
        if !is_later && !verdict.give(job, !status.success()) && status.success() {
            status = ExitStatus::from_raw((Exit::NoRoce as i32) << 8);
        }
        if let Some(mut link) = self.link.take() {
            let [low, high, ..] = status.into_raw().to_le_bytes();
            _ = link.write_all(&[low, high, u8::from(!self.has_children)]);
        }
        while self.has_children {
            if !is_later || !is_stderr_in_use() {
                replace_with_null(libc::STDERR_FILENO);
            }
            self.turn();
        }
        if is_later {
            verdict.give(job, false);
        }
    }

    fn turn(&mut self) {
        let mut waited = vec![PollFd::new(&self.signals.0, PollFlags::IN)];
        waited.extend(self.link.iter().map(|it| PollFd::new(it, PollFlags::IN)));
        waited.extend((self.wills.fd()).map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)));
        _ = poll(&mut waited, Some(&LOOK));
        let mut relayed = [0; 64];
        let count = self.link.as_mut().map(|link| link.read(&mut relayed));
        while let Some(signal) = self.signals.next() {
            self.also_received |= 1 << signal;
        }
        match count {
            Some(Ok(0)) => {
                self.link = None;
                self.send(libc::SIGKILL);
            }
            Some(Ok(count)) => (relayed[..count].iter()).for_each(|signal| self.pass_on(*signal)),
            _ => self.follow_stops(),
        }
        self.reap();
        if let (Err(why), false) = (self.wills.serve(), self.is_quiet) {
            anstream::eprintln!("softroce: cannot tell the peers of a killed process: {why}");
        }
    }

    fn pass_on(&mut self, signal: u8) {
        let is_for_group = self.also_received & 1 << signal != 0
            && process::getpgid(Some(self.program)) == Ok(process::getpgrp());
        self.also_received &= !(1 << signal);
        // `pkill -f` reaches both of us and not the program, and a second SIGTERM is better than none.
        if !is_for_group || c_int::from(signal) == libc::SIGTERM {
            self.send(signal.into());
        }
    }

    fn follow_stops(&mut self) {
        let mut line = [0; 64];
        _ = self.state.read_at(&mut line, 0);
        let is_stopped = line.windows(4).any(|part| part == b") T ");
        if std::mem::replace(&mut self.is_stopped, is_stopped) != is_stopped {
            self.send([libc::SIGCONT, libc::SIGSTOP][usize::from(is_stopped)]);
        }
    }

    fn send(&mut self, signal: c_int) {
        match self.status {
            // SAFETY: it takes no memory. The process has not been reaped, so the number is still its own.
            None => _ = unsafe { libc::kill(self.program.as_raw_pid(), signal) },
            Some(_) => {
                let is_harmless = [libc::SIGWINCH, libc::SIGCONT, libc::SIGSTOP].contains(&signal);
                self.is_interrupted |= !is_harmless;
            }
        }
    }

    fn reap(&mut self) {
        loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((child, status))) if child == self.program => {
                    (self.status).get_or_insert(ExitStatus::from_raw(status.as_raw()));
                }
                Ok(Some(_)) => {}
                outcome => return self.has_children = outcome.is_ok(),
            }
        }
    }
}

/// Whether a child still has our standard error. Its reader waits for the last writer, which must not be us.
fn is_stderr_in_use() -> bool {
    let of = |process: &str| fs::read_link(format!("/proc/{process}/fd/2")).ok();
    // One that is just ending has no descriptors at all.
    let is_ending = |child: &str| fs::read_link(format!("/proc/{child}/exe")).is_err();
    let children = fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
    (children.split_whitespace()).any(|child| of(child) == of("self") || is_ending(child))
}

/// Leaves the caller's descriptors to the program, so that a pipe closes when the program closes it.
fn close_inherited() {
    let entries = fs::read_dir("/proc/self/fd")
        .into_iter()
        .flatten()
        .flatten();
    let all = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    for descriptor in Vec::<c_int>::from_iter(all) {
        // SAFETY: it takes no memory. All that we open ourselves is closed on exec.
        let is_inherited = unsafe { libc::fcntl(descriptor, libc::F_GETFD) } == 0;
        if is_inherited && descriptor != libc::STDERR_FILENO {
            replace_with_null(descriptor);
        }
    }
}

fn replace_with_null(descriptor: c_int) {
    if let Ok(null) = File::options().read(true).write(true).open("/dev/null") {
        // SAFETY: the descriptor stays open, and no object of ours owns it.
        unsafe { libc::dup2(null.as_raw_fd(), descriptor) };
    }
}

/// The signals that come to this process, but for SIGCHLD, which only ends a wait.
struct Signals(File);

impl Signals {
    /// Also returns the mask from before.
    fn block(except: &[c_int]) -> io::Result<(Signals, libc::sigset_t)> {
        // SAFETY: the sets are plain data, and the new descriptor is ours alone.
        unsafe {
            let (mut set, mut before) = (zeroed(), zeroed());
            libc::sigfillset(&mut set);
            for signal in except {
                libc::sigdelset(&mut set, *signal);
            }
            libc::sigprocmask(libc::SIG_BLOCK, &set, &mut before);
            match libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
                -1 => Err(io::Error::last_os_error()),
                descriptor => Ok((Signals(File::from_raw_fd(descriptor)), before)),
            }
        }
    }

    fn next(&mut self) -> Option<u8> {
        let mut record = [0; size_of::<libc::signalfd_siginfo>()];
        loop {
            self.0.read_exact(&mut record).ok()?;
            let signal = c_int::from_ne_bytes(*record.first_chunk()?);
            if signal != libc::SIGCHLD {
                return Some(signal as u8);
            }
        }
    }
}
