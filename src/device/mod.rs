//! Runs the engine on a link.

mod framer;
mod management;

pub mod target;

pub mod responder;
