//! An analyser's report for the terminal, as JSON and as JUnit cases, and whether it passes.

pub mod cases;
pub mod json;
mod policy;
pub mod terminal;

pub use policy::{Policy, identifier};

/// What the reader of the input has to say besides the packets.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct Input {
    pub name: String,
    /// What was assumed about its form.
    pub guesses: Vec<String>,
    /// What was cut off, left unused or lost.
    pub notes: Vec<String>,
}
