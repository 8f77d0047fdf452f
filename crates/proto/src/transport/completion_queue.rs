//! Completion queues. Each has its own lock, so that any thread may fill or poll it.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Completion, Event, VerbError};
use crate::rules::{Status, Violation};
use crate::sync::Mutex;

/// Names a completion queue, in all the groups of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CqId(pub(super) u32);

/// Which completion raises an event next. The later one here includes the earlier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Notify {
    /// A solicited receive, or a failure.
    Solicited,
    /// Any completion.
    Any,
}

/// A handle to a completion queue, which needs no engine to be polled. Its events are raised in
/// the engine whose completion causes them.
#[derive(Clone, Debug)]
pub struct CompletionQueue {
    id: CqId,
    state: Arc<Mutex<State>>,
}

#[derive(Debug, Default)]
struct State {
    capacity: usize,
    entries: VecDeque<Completion>,
    armed: Option<Notify>,
    overrun: bool,
}

impl CompletionQueue {
    pub(super) fn new(id: CqId, capacity: usize) -> CompletionQueue {
        let state = Arc::new(Mutex::new(State {
            capacity,
            ..State::default()
        }));
        CompletionQueue { id, state }
    }

    /// The name by which a [`QpConfig`](super::QpConfig) chooses it.
    pub fn id(&self) -> CqId {
        self.id
    }

    /// Takes the oldest completion. If it has `slots`, give it to
    /// [`Engine::free_slots`](super::Engine::free_slots) of the group that has its queue pair.
    pub fn poll(&self) -> Option<Completion> {
        self.state.lock().entries.pop_front()
    }

    /// Whether such a completion waits.
    pub fn holds(&self, is_wanted: impl FnMut(&Completion) -> bool) -> bool {
        self.state.lock().entries.iter().any(is_wanted)
    }

    /// Gives this timestamp to the completions that have come since the last call. The engine has
    /// no clock, so an owner that wants timestamps calls it after each turn.
    pub fn stamp(&self, timestamp: u64) {
        let entries = &mut self.state.lock().entries;
        let new = entries.iter_mut().rev().take_while(|it| it.timestamp == 0);
        new.for_each(|completion| completion.timestamp = timestamp);
    }

    /// Asks for one event at the next such completion.
    pub fn arm(&self, notify: Notify) {
        let mut state = self.state.lock();
        state.armed = state.armed.max(Some(notify));
    }

    /// Fails if more completions wait than would fit.
    pub fn resize(&self, capacity: usize) -> Result<(), VerbError> {
        let mut state = self.state.lock();
        state.capacity = VerbError::unless_holding(state.entries.len(), capacity)?;
        Ok(())
    }

    pub(super) fn push(
        &self,
        completion: Completion,
        events: &mut VecDeque<Event>,
    ) -> Result<(), Violation> {
        let mut state = self.state.lock();
        let capacity = state.capacity;
        if state.entries.len() >= capacity {
            if !std::mem::replace(&mut state.overrun, true) {
                events.push_back(Event::CqOverrun(self.id));
            }
            return Err(Violation::CqOverrun { capacity });
        }
        let urgent = completion.solicited || completion.status != Status::Success;
        state.entries.push_back(completion);
        let awaited = (state.armed).take_if(|notify| *notify == Notify::Any || urgent);
        if awaited.is_some() {
            events.push_back(Event::Completion(self.id));
        }
        Ok(())
    }

    /// Takes out such completions.
    pub(super) fn remove(&self, is_meant: impl Fn(&Completion) -> bool) -> Vec<Completion> {
        let entries = &mut self.state.lock().entries;
        let removed = Vec::from_iter(entries.iter().filter(|entry| is_meant(entry)).copied());
        entries.retain(|entry| !is_meant(entry));
        removed
    }
}
