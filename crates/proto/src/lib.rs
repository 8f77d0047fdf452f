//! RoCEv2 as a state machine, with no I/O, no clock and no thread.
//!
//! | Module | Job |
//! |---|---|
//! | [`wire`] | Headers, the ICRC and CM messages, as bytes |
//! | [`rules`] | Each rule once, as a function of a packet and of what is known, and the catalogue |
//! | [`transport`] | The engine: queue pairs, keys and memory |
//! | [`connect`] | The connection manager, the stock programs' handshakes, and numbers given as options |
//! | [`endpoint`] | All of these behind one data path, with next hops, faults and events. Start here |
//! | [`target`] | An endpoint that serves the queue pairs which it is told of, or adopts |
//! | [`pace`] | How long our own waits are in simulator time |
//! | [`prefetch`] | Cache lines that the data path asks for ahead |
//!
//! A frame goes in with its time, and the responses come out when they are asked for:
//!
//! ```
//! use softroce_proto::endpoint::{Application, Received};
//! use softroce_proto::target::{Policy, Target};
//! use softroce_proto::wire::{Envelope, Headers, Opcode, Psn, Qpn};
//! use std::time::{Duration, UNIX_EPOCH};
//!
//! let mut headers = Headers::new(Opcode::SEND_ONLY, Qpn::new(0x11), Psn::new(7));
//! headers.bth.ack_req = true;
//! let envelope = Envelope::between([198, 18, 0, 2].into(), [198, 18, 0, 1].into());
//! let frame = envelope.frame(&headers.with_payload(b"ping"));
//!
//! let (mut target, now) = (Target::new(Policy::around(&Default::default())), Duration::ZERO);
//! target.handle_frame(now, &Received::whole(&frame, UNIX_EPOCH));
//! target.poll_transmit(now, None);
//! assert_eq!(target.endpoint.flush(now, |acks, _| acks.len()), 1);
//! ```
#![forbid(unsafe_code)]

pub mod connect;
pub mod endpoint;
pub mod pace;
pub mod prefetch;
pub mod rules;
pub mod sync;
pub mod target;
pub mod transport;
pub mod wire;
