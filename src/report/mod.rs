//! What people and programs read.

pub mod decode;
pub mod explain;

pub mod findings;
pub mod junit;
pub mod live;
