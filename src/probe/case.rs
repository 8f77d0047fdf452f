//! The cases as they are written, before they are fitted to a responder.

use anyhow::{Context, Result, ensure};

use super::parse;
use super::script::Script;
use crate::wire::Mtu;

const FILES: [&str; 7] = [
    include_str!("cases/operations.txt"),
    include_str!("cases/sequence.txt"),
    include_str!("cases/delivery.txt"),
    include_str!("cases/duplicates.txt"),
    include_str!("cases/refusals.txt"),
    include_str!("cases/unreliable.txt"),
    include_str!("cases/optional.txt"),
];

/// One case of the probe, as its file has it.
#[derive(Clone, Debug)]
pub struct Case<'a> {
    pub name: &'a str,
    /// Why softroce and rxe answer differently.
    pub differs: Option<&'a str>,
    /// Why it must not be sent to rxe.
    pub not_on_rxe: Option<&'a str>,
    /// Why a right responder may answer differently, although rxe does not.
    pub open: Option<&'a str>,
    /// The user has named it.
    pub is_asked_for: bool,
    lines: Vec<&'a str>,
}

/// Whose answers a script expects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Ours,
    Rxe,
}

impl<'a> Case<'a> {
    pub fn all() -> Result<Vec<Case<'static>>> {
        let files: Result<Vec<_>> = FILES.into_iter().map(Case::read).collect();
        Ok(files?.concat())
    }

    pub fn read(text: &'a str) -> Result<Vec<Case<'a>>> {
        let is_code = |line: &&str| !line.is_empty() && !line.starts_with('#');
        let lines: Vec<&str> = text.lines().map(str::trim).filter(is_code).collect();
        (lines.chunk_by(|_, next| !next.starts_with("case ")))
            .map(Case::from_lines)
            .collect()
    }

    fn from_lines(lines: &[&'a str]) -> Result<Case<'a>> {
        let name = lines[0].strip_prefix("case ");
        let reason = |mark| lines.iter().find_map(|line| line.strip_prefix(mark));
        let case = Case {
            name: name.with_context(|| format!("expected 'case NAME', not '{}'", lines[0]))?,
            differs: reason("differs: "),
            not_on_rxe: reason("not-on-rxe: "),
            open: reason("open: "),
            is_asked_for: false,
            lines: lines[1..].to_vec(),
        };
        let fit = Fit::new(Mtu::Mtu256);
        let sides_differ = case.script(Side::Ours, &fit)? != case.script(Side::Rxe, &fit)?;
        ensure!(
            case.differs.is_some() == sides_differ,
            "case {}: 'differs:' goes with a difference, and a difference with it",
            case.name
        );
        Ok(case)
    }

    /// From the lines that are for everyone, and those that are marked for `side`.
    pub fn script(&self, side: Side, fit: &Fit) -> Result<Script> {
        let lines = self
            .lines
            .iter()
            .filter_map(|line| match (line.split_once(": "), side) {
                (Some(("ours", rest)), Side::Ours) | (Some(("rxe", rest)), Side::Rxe) => Some(rest),
                (Some(("ours" | "rxe" | "differs" | "not-on-rxe" | "open", _)), _) => None,
                _ => Some(*line),
            });
        parse::script(lines, fit).with_context(|| format!("case {}", self.name))
    }
}

/// What the words of a case stand for on one responder.
#[derive(Clone, Debug)]
pub struct Fit {
    pub mtu: Mtu,
    pub region_len: u64,
    /// The start of the region, or all of it.
    pub contents: Vec<u8>,
    pub health_check: HealthCheck,
}

/// The harmless request with which a queue pair shows that it works.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HealthCheck {
    Write,
    Read,
    Atomic,
    Send,
}

impl Fit {
    /// Cases are written for this MTU.
    const WRITTEN_MTU: i128 = 256;
    /// Unless they count from its end, cases stay within so many packets of a region's start.
    pub(super) const WINDOW_PACKETS: usize = 3;
    /// Of a responder's memory. A WRITE of whole words works even without byte enables.
    pub(super) const WIDEST_WORD: usize = 64;

    /// With a region that we fill ourselves.
    pub fn new(mtu: Mtu) -> Fit {
        let contents = pattern('m', 8 * mtu.bytes() as usize);
        Fit {
            mtu,
            region_len: contents.len() as u64,
            contents,
            health_check: HealthCheck::Write,
        }
    }

    /// Keeps a length's distance from the nearest multiple of the MTU.
    pub(super) fn scaled(&self, len: i128) -> i128 {
        let packets = (len + Self::WRITTEN_MTU / 2 - 1) / Self::WRITTEN_MTU;
        len + packets * (i128::from(self.mtu.bytes()) - Self::WRITTEN_MTU)
    }

    /// The aligned word that health checks use, and cases leave alone.
    pub(super) fn pulse_offset(&self) -> usize {
        let window = Self::WINDOW_PACKETS * self.mtu.bytes() as usize;
        window - Self::WIDEST_WORD
    }
}

/// Bytes that are the same in every run, and differ from place to place and from name to name.
pub fn pattern(name: char, len: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(name.into());
    (0..len).map(|_| random.u8(..)).collect()
}
