//! How two ends learn each other's numbers. No I/O.

pub mod spec;
