//! Which findings fail a run.

use crate::diagnose::{Finding, Report};
use crate::rules::{Cause, Rule, Severity};

#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// These do not fail it.
    pub allowed: Vec<&'static str>,
    /// These do not fail it either, but their absence does.
    pub expected: Vec<&'static str>,
    pub denies_warnings: bool,
}

/// The catalogue's spelling of a rule or a cause.
pub fn identifier(text: &str) -> Result<&'static str, String> {
    let text = text.trim();
    let id = Rule::from_id(text).map(Rule::id);
    id.or(Cause::from_id(text).map(Cause::id))
        .ok_or_else(|| "no rule or cause has this name; `softroce explain` lists them".to_owned())
}

impl Policy {
    /// A rule excuses its findings. Causes excuse one only if all of its causes are named.
    pub fn excuses(&self, finding: &Finding) -> bool {
        let is_named = |id: &str| self.allowed.contains(&id) || self.expected.contains(&id);
        let mut causes = finding.causes.iter().map(|reason| reason.cause.id());
        is_named(finding.rule.id())
            || finding
                .refused
                .is_some_and(|refused| is_named(refused.rule().id()))
            || !finding.causes.is_empty() && causes.all(is_named)
    }

    pub fn fails(&self, finding: &Finding) -> bool {
        let least = if self.denies_warnings {
            Severity::Warning
        } else {
            Severity::Error
        };
        finding.severity >= least && !self.excuses(finding)
    }

    /// What was expected and not found.
    pub fn missing(&self, report: &Report) -> Vec<&'static str> {
        let is_found = |id: &&str| {
            report
                .findings
                .iter()
                .any(|f| f.ids().any(|found| found == *id))
        };
        self.expected
            .iter()
            .copied()
            .filter(|id| !is_found(id))
            .collect()
    }

    /// Without RoCE, an input passes only if what was wrong with it was expected.
    pub fn is_vacuous(&self, report: &Report) -> bool {
        report.packets.roce == 0 && self.expected.is_empty()
    }

    pub fn passes(&self, report: &Report) -> bool {
        self.missing(report).is_empty() && !report.findings.iter().any(|f| self.fails(f))
    }
}
