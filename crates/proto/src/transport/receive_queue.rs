//! Receive queues, of one queue pair or shared.

use std::collections::VecDeque;

use super::{ReceiveRequest, VerbError};

/// Names a shared receive queue. The queue pairs that use it are all in one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SrqId(pub(super) u32);

#[derive(Debug, Default)]
pub(super) struct ReceiveQueue {
    pub capacity: usize,
    /// Each request with how many times it stands there.
    entries: VecDeque<(ReceiveRequest, u64)>,
    posted: u64,
    /// Slots that completed receives keep until they are polled.
    pub unpolled: usize,
}

impl ReceiveQueue {
    pub fn new(capacity: usize) -> ReceiveQueue {
        ReceiveQueue {
            capacity,
            ..ReceiveQueue::default()
        }
    }

    pub fn post(&mut self, request: ReceiveRequest, times: u64) -> Result<(), VerbError> {
        let (queue, depth) = ("receive", self.capacity);
        if self.entries.len() + self.unpolled >= depth {
            return Err(match self.unpolled {
                0 => VerbError::QueueFull { queue, depth },
                _ => VerbError::Unpolled { queue, depth },
            });
        }
        let times = times.min(u64::MAX - self.posted);
        if times > 0 {
            self.entries.push_back((request, times));
            self.posted += times;
        }
        Ok(())
    }

    pub fn free_slots(&mut self, count: usize) {
        self.unpolled = self.unpolled.saturating_sub(count);
    }

    pub fn posted(&self) -> u64 {
        self.posted
    }

    pub fn iter(&self) -> impl Iterator<Item = &ReceiveRequest> {
        self.entries.iter().map(|(request, _)| request)
    }

    pub fn peek(&self) -> Option<&ReceiveRequest> {
        self.entries.front().map(|(request, _)| request)
    }

    pub fn take(&mut self) -> Option<ReceiveRequest> {
        let (request, times) = self.entries.front_mut()?;
        self.posted -= 1;
        *times -= 1;
        if *times > 0 {
            Some(request.clone())
        } else {
            self.entries.pop_front().map(|(request, _)| request)
        }
    }

    /// Empties the queue. A repeated request comes out once.
    pub fn drain(&mut self) -> impl Iterator<Item = ReceiveRequest> {
        self.posted = 0;
        self.entries.drain(..).map(|(request, _)| request)
    }
}

#[derive(Debug)]
pub(super) struct SharedReceiveQueue {
    pub domain: super::DomainId,
    pub queue: ReceiveQueue,
    /// An event is raised, once, when fewer than this are left. Zero when not armed.
    pub limit: u32,
    pub users: usize,
    /// For one of XRC.
    pub number: Option<crate::wire::SrqNumber>,
}
