//! Flow tracking and root causes, for captures and live traffic alike.

pub mod icrc;
