//! The flows that are being followed.

pub const MAX_FLOWS: usize = 1 << 14;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FlowId(u64);
