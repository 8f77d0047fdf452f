//! How two ends learn each other's numbers. No I/O.
