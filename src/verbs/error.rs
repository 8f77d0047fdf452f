//! Why something failed.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::advice;
use crate::connect::cm::{self, Ending};
use crate::endpoint::{Unreachable, management};
use crate::link::Problem;
use crate::rules::{Rule, Violation};
use crate::transport::VerbError;

pub(super) type Result<T> = std::result::Result<T, Error>;

/// What a program can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The arguments are wrong, or do not suit the object's state.
    InvalidInput,
    /// A work queue is full: take completions, and post again.
    QueueFull,
    /// The port, address, QPN or key is taken.
    InUse,
    /// The process lacks a privilege.
    PermissionDenied,
    /// There is no route to the peer, or it does not answer.
    Unreachable,
    /// The peer refused a connection or a lookup.
    Rejected,
    /// The connection has ended.
    Disconnected,
    /// Nothing happened in the time that was given.
    TimedOut,
    /// A packet or a work request broke a rule, which [`Error::rule`] names.
    Protocol,
    /// The host failed us: an interface, a socket or a file.
    System,
}

/// Why a call, a work request or a connection failed, or why a packet was dropped.
///
/// `Display` gives all of it on one line. The wording may change; kinds and rules do not.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    evidence: String,
    rule: Option<Rule>,
    fix: Option<String>,
    private_data: Vec<u8>,
    posted: usize,
}

impl Error {
    /// What sort of failure it is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The identifier of the rule behind it, such as `rkey.unknown`, which `softroce explain` takes.
    pub fn rule(&self) -> Option<&str> {
        self.0.rule.map(Rule::id)
    }

    /// What happened, with the values.
    pub fn evidence(&self) -> &str {
        &self.0.evidence
    }

    /// What to change, where the evidence does not already say. It names calls and attributes as
    /// libibverbs does.
    pub fn fix(&self) -> Option<&str> {
        let of_rule = || self.0.rule.and_then(advice::for_rule);
        self.0.fix.as_deref().or_else(of_rule)
    }

    /// What the peer sent with its rejection, padded with zeros. Empty for other errors.
    pub fn private_data(&self) -> &[u8] {
        &self.0.private_data
    }

    /// When a list of work requests is refused: how many were posted before the one at fault.
    pub fn posted(&self) -> usize {
        self.0.posted
    }

    pub(super) fn new(kind: ErrorKind, evidence: impl ToString) -> Error {
        Error(Arc::new(Details {
            kind,
            evidence: evidence.to_string(),
            rule: None,
            fix: None,
            private_data: Vec::new(),
            posted: 0,
        }))
    }

    pub(super) fn invalid(evidence: impl ToString) -> Error {
        Error::new(ErrorKind::InvalidInput, evidence)
    }

    pub(super) fn timed_out(what: &str, after: Duration) -> Error {
        Error::new(ErrorKind::TimedOut, format!("{what} in {after:?}"))
    }

    /// For `map_err`: "cannot `action`".
    pub(super) fn system<E: Into<std::io::Error>>(action: &str) -> impl FnOnce(E) -> Error {
        move |cause| {
            let cause = cause.into();
            Error::new(kind_of(&cause), format!("cannot {action}: {cause}"))
        }
    }

    fn edited(mut self, edit: impl FnOnce(&mut Details)) -> Error {
        edit(Arc::make_mut(&mut self.0));
        self
    }

    pub(super) fn with_rule(self, rule: Rule) -> Error {
        self.edited(|details| details.rule = Some(rule))
    }

    /// Takes the place of the rule's general advice.
    pub(super) fn with_fix(self, fix: impl Into<Option<&'static str>>) -> Error {
        self.edited(|details| details.fix = fix.into().map(str::to_owned))
    }

    /// Puts it in front of the one that it has.
    pub(super) fn with_first_fix(self, first: Option<String>) -> Error {
        match first
            .zip(self.fix())
            .map(|(first, fix)| format!("{first} {fix}"))
        {
            Some(both) => self.edited(|details| details.fix = Some(both)),
            None => self,
        }
    }

    pub(super) fn after_posting(self, posted: usize) -> Error {
        self.edited(|details| details.posted = posted)
    }

    /// Puts what was being done in front of the evidence.
    pub(super) fn during(self, context: impl fmt::Display) -> Error {
        self.edited(|details| details.evidence = format!("{context}: {}", details.evidence))
    }

    /// Adds a likely cause, whose fix then takes the place of the general one.
    pub(super) fn because(self, cause: Option<Error>) -> Error {
        let Some(cause) = cause else {
            return self;
        };
        self.edited(|details| {
            details.evidence = format!("{}; {}", details.evidence, cause.0);
            details.fix = cause.fix().map(str::to_owned).or(details.fix.take());
        })
    }

    pub(super) fn of_violation(violation: Violation) -> Error {
        Error::new(ErrorKind::Protocol, violation)
            .with_rule(violation.rule())
            .with_fix(advice::for_violation(violation))
    }

    pub(super) fn of_ending(ending: &Ending) -> Error {
        let error = |kind| Error::new(kind, ending);
        let fix = match ending {
            Ending::Rejected { reason, .. } => advice::for_rejection(*reason),
            _ => None,
        };
        match ending {
            Ending::Rejected { private, .. } | Ending::LookupFailed { private, .. } => {
                (error(ErrorKind::Rejected)
                    .with_rule(Rule::CmRejected)
                    .with_fix(fix))
                .edited(|details| details.private_data.clone_from(private))
            }
            Ending::Unanswered { .. } => {
                error(ErrorKind::Unreachable).with_rule(Rule::CmUnanswered)
            }
            _ => error(ErrorKind::Disconnected),
        }
    }
}

fn kind_of(cause: &std::io::Error) -> ErrorKind {
    match cause.kind() {
        std::io::ErrorKind::PermissionDenied => ErrorKind::PermissionDenied,
        _ => ErrorKind::System,
    }
}

/// The inner layers' errors. It is not `From`, which would promise their types.
pub(super) trait Explain {
    fn explain(self) -> Error;
}

impl Explain for VerbError {
    fn explain(self) -> Error {
        let error = |kind| Error::new(kind, &self);
        match self {
            VerbError::QueueFull { .. } => error(ErrorKind::QueueFull),
            VerbError::QpnTaken(_) | VerbError::KeyTaken(_) => error(ErrorKind::InUse),
            _ => error(ErrorKind::InvalidInput),
        }
    }
}

impl Explain for cm::Error {
    fn explain(self) -> Error {
        match self {
            cm::Error::AlreadyListening => Error::new(ErrorKind::InUse, self),
            _ => Error::invalid(self),
        }
    }
}

impl Explain for management::Error {
    fn explain(self) -> Error {
        match self {
            management::Error::Manager(error) => error.explain(),
            management::Error::Engine(error) => error.explain(),
        }
    }
}

impl Explain for Problem {
    fn explain(self) -> Error {
        let kind = match &self {
            Problem::NoRawPermission { .. } => ErrorKind::PermissionDenied,
            Problem::PortTaken { .. } | Problem::UdpPortTaken { .. } => ErrorKind::InUse,
            Problem::NoRoute { .. } | Problem::NeighbourSilent { .. } => ErrorKind::Unreachable,
            Problem::NoSuchInterface { .. }
            | Problem::NotEthernet { .. }
            | Problem::NotLocal { .. }
            | Problem::BadOwnAddress { .. } => ErrorKind::InvalidInput,
            Problem::System { cause, .. } => kind_of(cause),
            _ => ErrorKind::System,
        };
        Error::new(kind, &self).edited(|details| {
            details.fix = self.fix();
            details.rule =
                matches!(self, Problem::NeighbourSilent { .. }).then_some(Rule::ArpUnanswered);
        })
    }
}

impl Explain for Unreachable {
    fn explain(self) -> Error {
        Error::new(ErrorKind::Unreachable, &self.message).edited(|details| {
            details.fix = self.fix;
            details.rule = self.is_silent.then_some(Rule::ArpUnanswered);
        })
    }
}

impl fmt::Display for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.evidence)?;
        self.rule.map_or(Ok(()), |rule| write!(f, " [{rule}]"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)?;
        self.fix().map_or(Ok(()), |fix| write!(f, ". Fix: {fix}"))
    }
}

/// Reads as a sentence too, since this is what `unwrap` and a failing `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl std::error::Error for Error {}

/// A QPN or a PSN.
pub(super) fn within_24_bits(name: &str, value: u32) -> Result<u32> {
    let too_large = || Error::invalid(format!("{name} is {value:#x}, and has only 24 bits"));
    (value < 1 << 24).then_some(value).ok_or_else(too_large)
}
