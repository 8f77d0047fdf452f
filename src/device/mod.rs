//! Runs the engine on a link.

pub mod framer;
pub mod management;

pub mod faults;
pub mod target;

pub mod responder;

pub mod inspection;
pub mod notes;
pub mod probe;
pub mod replay;

pub mod shadow;
pub mod verbs;

pub mod clients;
pub mod doctor;
pub mod examine;
