//! What the project's own programs, tools and benchmarks need. It may change in any release.

pub use crate::cli::{softroce, softroce_responder};
