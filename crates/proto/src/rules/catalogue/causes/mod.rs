//! The causes: mistakes that explain a broken rule. Each is a hypothesis that `diagnose` tests.

mod captures;
mod frames;
mod messages;
mod numbers;
mod responses;

use super::Rule;

/// The identifier and texts of a [`Cause`].
#[derive(Debug)]
pub struct CauseEntry {
    pub id: &'static str,
    /// The rules that this mistake breaks.
    pub rules: &'static [Rule],
    /// Completes "cause: ...".
    pub summary: &'static str,
    pub fix: &'static str,
}

const MAC: &[Rule] = &[Rule::MacWrong];
const ICRC: &[Rule] = &[Rule::IcrcMismatch];
const QPN: &[Rule] = &[Rule::QpnUnknown];
const PSN: &[Rule] = &[Rule::PsnAhead, Rule::PsnDuplicate];
const RKEY: &[Rule] = &[Rule::RkeyUnknown];
const VA: &[Rule] = &[Rule::VaOutOfRange];
const INCOMPLETE: &[Rule] = &[Rule::CheckIncomplete];

catalogue! {
    [frames numbers messages responses captures]
    /// The mistake behind a broken rule.
    Cause, CauseEntry;
}
