//! What people and programs read.

pub mod decode;
pub mod explain;

pub mod live;
