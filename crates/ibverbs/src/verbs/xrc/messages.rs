//! What the processes that share an XRC domain tell each other, and the thread that listens.

use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use softroce::verbs::raw::Driver;
use softroce_io::link::Mesh;
use softroce_proto::transport::{QpChange, QpStatus, Relay, XrcDomainId};
use softroce_proto::wire::Qpn;

use super::{Registry, targets};
use crate::adapter::Adapter;
use crate::failure::{Result, invalid, refuse, void};
use crate::signals::without_signals;

/// What is asked of the process that made an XRC receive QP.
#[derive(Serialize, Deserialize)]
pub enum Call {
    Open(XrcDomainId),
    Modify(QpChange),
    Query,
}

/// The QP after the call, or why that is invalid.
pub type Reply = std::result::Result<QpStatus, String>;

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// Its packet follows it.
    Relay(Relay),
    Call(u64, Qpn, Call),
    Reply(u64, Reply),
    /// Undoes one [`Call::Open`].
    Close(Qpn),
    /// An asynchronous event, by its number in verbs.
    Event(Qpn, u32),
}

/// The calls that await their replies, each with the slot that it went to.
#[derive(Default)]
pub struct Calls {
    made: u64,
    waiting: FxHashMap<u64, (u8, Sender<Reply>)>,
}

impl Registry {
    pub(super) fn send(&self, slot: u8, message: &Message) {
        if let Some(mesh) = self.mesh
            && let Ok(mut bytes) = postcard::to_extend(message, Vec::new())
        {
            if let Message::Relay(relay) = message {
                bytes.extend(&relay.packet);
            }
            mesh.send(slot, &bytes);
        }
    }

    pub fn relay(&self, slot: u8, relay: Relay) {
        self.send(slot, &Message::Relay(relay));
    }
}

/// Starts listening, if this process does not yet.
pub fn mesh(adapter: &'static Adapter) -> Result<&'static Mesh> {
    let mut registry = adapter.registry();
    if let Some(mesh) = registry.xrc.mesh {
        return Ok(mesh);
    }
    let mesh: &Mesh = Box::leak(Box::new(Mesh::open(adapter.launched.share.clone())?));
    let listen = move || loop {
        let messages = mesh.receive();
        void("XRC", || {
            adapter.with(|driver| {
                for (slot, bytes) in messages {
                    match bytes {
                        Some(bytes) => _ = take(adapter, driver, slot, &bytes),
                        None => take_departure(adapter, driver, slot),
                    }
                }
            })
        });
    };
    without_signals(|| {
        std::thread::Builder::new()
            .name("softroce-xrc".into())
            .spawn(listen)
    })?;
    Ok(registry.xrc.mesh.insert(mesh))
}

fn take(adapter: &Adapter, driver: &mut Driver, slot: u8, bytes: &[u8]) -> Option<()> {
    let (message, rest) = postcard::take_from_bytes(bytes).ok()?;
    match message {
        Message::Relay(mut relay) => {
            relay.packet = rest.to_vec();
            driver.take_relay(relay);
        }
        Message::Call(id, qpn, call) => {
            let reply = targets::serve(adapter, driver, (slot, qpn), call);
            adapter
                .registry()
                .xrc
                .send(slot, &Message::Reply(id, reply));
        }
        Message::Reply(id, reply) => {
            let (_, caller) = adapter.registry().xrc.calls.waiting.remove(&id)?;
            caller.send(reply).ok()?;
        }
        Message::Close(qpn) => {
            targets::release(adapter, driver, qpn, |holders| holders.remove_one_of(slot))
        }
        Message::Event(qpn, event_type) => adapter.registry().xrc.raise(qpn, event_type),
    }
    Some(())
}

fn take_departure(adapter: &Adapter, driver: &mut Driver, slot: u8) {
    driver.endpoint.engine.handle_departure(slot);
    (adapter.registry().xrc.calls.waiting).retain(|_, (callee, _)| *callee != slot);
    targets::forget_process(adapter, driver, slot);
}

/// Asks the process that made `qpn`, and waits for its reply.
pub fn call(adapter: &Adapter, qpn: Qpn, call: Call) -> Result<QpStatus> {
    const TIMEOUT: Duration = Duration::from_secs(30);
    let (sender, reply) = mpsc::channel();
    let mut registry = adapter.registry();
    let calls = &mut registry.xrc.calls;
    calls.made += 1;
    let id = calls.made;
    calls.waiting.insert(id, (qpn.slot(), sender));
    registry.xrc.send(qpn.slot(), &Message::Call(id, qpn, call));
    drop(registry);
    match reply.recv_timeout(TIMEOUT) {
        Ok(reply) => reply.or_else(invalid),
        Err(mpsc::RecvTimeoutError::Disconnected) => invalid(format!(
            "no running process of this user has QP {qpn}; an XRC receive QP ends with the process that made it"
        )),
        Err(mpsc::RecvTimeoutError::Timeout) => refuse(
            libc::ETIMEDOUT,
            format!(
                "the process that made QP {qpn} has not responded for {TIMEOUT:?}; it may be stopped"
            ),
        ),
    }
}
