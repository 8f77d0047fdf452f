//! The rules: facts about what was broken.

mod delivery;
mod network;
mod requests;
mod responder;
mod responses;
mod testing;

use super::Severity::{self, *};

/// The identifier, severity and texts of a [`Rule`].
#[derive(Debug)]
pub struct RuleEntry {
    pub id: &'static str,
    /// A cause may raise it.
    pub severity: Severity,
    pub summary: &'static str,
    /// What a peer does about it.
    pub effect: &'static str,
    pub fix: &'static str,
}

catalogue! {
    [delivery requests responses responder network testing]
    /// What was broken.
    Rule, RuleEntry;
}
