//! Sees to it that a connection ends at its peer if this process is killed.
//!
//! A peer on this host holds the message itself. For any other, `softroce run` does.

use std::collections::BTreeMap;
use std::io;

use softroce::launch::job::Job;
use softroce::launch::wills::JobExecutor;
use softroce::verbs::raw::Driver;
use softroce_io::link::{Executor, Will};
use softroce_proto::connect::cm::Transmit;
use softroce_proto::wire::cm::CommId;

use crate::adapter::Adapter;
use crate::failure::{hold, void};
use crate::signals::without_signals;

#[derive(Default)]
pub struct Wills {
    /// By the names of their executors.
    given: BTreeMap<String, Will>,
    is_executor: bool,
}

/// Follows each change of a connection's state, before the message that tells the peer of it leaves.
pub fn update(adapter: &Adapter, driver: &Driver, id: CommId) {
    let message = driver.endpoint.management.manager.last_message_of(id);
    let wills = &mut adapter.registry().cm.wills;
    let mut attempt = || {
        let name = message.and_then(|message| wills.executor_for(adapter, &message));
        for (executor, will) in &mut wills.given {
            match message.filter(|_| name.as_ref() == Some(executor)) {
                Some(message) => will.set(id, &message)?,
                None => will.remove(id)?,
            }
        }
        match message.is_some() && !std::mem::replace(&mut wills.is_executor, true) {
            true => become_executor(adapter),
            false => Ok(()),
        }
    };
    if let Err(error) = attempt() {
        hold(format_args!(
            "if a process is killed, its peers may get no disconnect event: {error}"
        ));
    }
}

impl Wills {
    /// The first that can be reached. It has a will of ours afterwards.
    fn executor_for(&mut self, adapter: &Adapter, message: &Transmit) -> Option<String> {
        let (share, [slot, ..]) = (
            &adapter.launched.share,
            message.mad.message.ids().1.0.to_be_bytes(),
        );
        let is_local = adapter.gids().index_of(message.destination).is_some();
        if is_local && slot == share.slot() {
            return None;
        }
        let of_job = Job::current().map(|job| JobExecutor::name(&job));
        let mut names = is_local
            .then(|| share.name_of(slot))
            .into_iter()
            .chain(of_job);
        names.find(|name| {
            self.given.get(name).is_some_and(Will::is_held)
                || Will::give_to(name)
                    .map(|will| self.given.insert(name.clone(), will))
                    .is_ok()
        })
    }

    /// The process has sent the messages itself.
    pub fn revoke(&mut self) {
        // Otherwise the peers get them twice, which does no harm.
        (std::mem::take(&mut self.given).into_values()).for_each(|will| _ = will.revoke());
    }
}

fn become_executor(adapter: &Adapter) -> io::Result<()> {
    let share = &adapter.launched.share;
    let mut executor = Executor::open(&share.name_of(share.slot()), true)?;
    let serve = move || {
        while let Ok(messages) = executor.collect(true) {
            if let Some(adapter) = Adapter::current().filter(|_| !messages.is_empty()) {
                void("disconnecting", || relay(adapter, messages));
            }
        }
        // The program may have closed our descriptors, and their numbers may now be its own.
        std::mem::forget(executor);
    };
    let thread = std::thread::Builder::new().name("softroce-wills".into());
    without_signals(|| thread.spawn(serve)).map(drop)
}

/// Any user can leave us a will, so nothing of it goes to another host.
fn relay(adapter: &Adapter, mut messages: Vec<Transmit>) {
    messages.retain(|message| adapter.gids().index_of(message.destination).is_some());
    adapter.with(|driver| driver.endpoint.management.manager.relay(messages));
}
