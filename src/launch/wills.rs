//! `softroce run` tells the peers on other hosts when a process of its job is killed.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::Launch;
use super::job::Job;
use crate::connect::cm::Transmit;
use crate::link::Executor;

/// For finding the next hop to a peer.
const SEND_TIMEOUT: Duration = Duration::from_secs(1);

/// Holds the wills of a job's processes. It opens the device only while it has something to send.
#[derive(Debug)]
pub struct JobExecutor {
    /// `None` after an error.
    executor: Option<Executor>,
    launch: Launch,
}

impl JobExecutor {
    pub fn name(job: &Job) -> String {
        format!("job {}", job.name())
    }

    pub fn new(job: &Job, launch: &Launch) -> JobExecutor {
        // A simulation goes on without a command that has gone, and expects no other.
        let open = || Executor::open(&JobExecutor::name(job), false).ok();
        JobExecutor {
            executor: launch.simulator.is_none().then(open).flatten(),
            launch: Launch {
                quiet: true,
                json: None,
                pcap: None,
                faults: Vec::new(),
                ..launch.clone()
            },
        }
    }

    /// Readable when [`Self::serve`] has work.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.executor.as_ref().map(AsFd::as_fd)
    }

    /// Sends the messages of the processes that have ended since the last call.
    pub fn serve(&mut self) -> Result<(), String> {
        let Some(mut executor) = self.executor.take() else {
            return Ok(());
        };
        let messages = executor.collect(false).map_err(|error| error.to_string())?;
        self.executor = Some(executor);
        match messages.is_empty() {
            true => Ok(()),
            false => self.send(messages),
        }
    }

    fn send(&self, mut messages: Vec<Transmit>) -> Result<(), String> {
        let device = self.launch.open()?.device;
        // A program may have chosen another interface than its job's.
        let own = device.device().addresses();
        messages.retain(|message| own.contains(&message.source));
        device.with(|driver| driver.endpoint.management.manager.relay(messages));
        (device.device().flush(SEND_TIMEOUT)).map_err(|error| error.to_string())
    }
}
