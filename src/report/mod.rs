//! What people and programs read.

pub mod annotated;
pub mod decode;
pub mod doctor;
pub mod explain;
pub mod html;

pub mod findings;
pub mod junit;
pub mod live;
pub mod log;
