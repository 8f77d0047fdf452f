//! Judges a capture from a test, as `softroce check` and `softroce replay` do. It needs no privileges.
//!
//! ```
//! use softroce::offline::{Capture, Severity};
//!
//! let report = Capture::file("fixtures/rxe/write_bw.pcap").check()?;
//! assert!(report.passed(), "{report}");
//!
//! let report = Capture::file("fixtures/rxe/read_bw.pcap").replay()?;
//! assert!(report.passed() && report.replayed().unwrap().answers_compared > 0);
//!
//! let report = Capture::file("fixtures/senders/icrc-byte-swapped.pcap.gz").check()?;
//! let first = &report.findings()[0];
//! assert_eq!((first.severity, first.rule), (Severity::Error, "icrc.mismatch"));
//! assert_eq!(first.causes, ["icrc.byte-swapped"]);
//! # Ok::<(), softroce::offline::Error>(())
//! ```

#[cfg(test)]
mod coverage_tests;
pub(crate) mod links;
#[cfg(test)]
mod replay_tests;
mod report;
mod source;
#[cfg(test)]
mod tests;

use std::fmt;
use std::io::Read;
use std::net::IpAddr;
use std::path::Path;

pub use report::{Finding, Packets, Replayed, Report, Severity};

use crate::connect::spec::Declared;
use crate::diagnose::Options;
use crate::report::findings::{Policy, identifier};
use crate::wire::ROCE_PORT;
use crate::{capture, replay};
use source::Source;

/// Why a capture could not be judged. It prints the place and the cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An option is malformed.
    #[error("{0}")]
    Usage(String),
    /// The input cannot be opened, or is not a capture.
    #[error("{0}")]
    Unreadable(String),
}

/// A capture, a text dump or a waveform in any form that `softroce check` reads, and the options to judge it by.
///
/// A malformed option is reported when the capture is judged.
#[must_use]
pub struct Capture<'a> {
    source: Source<'a>,
    name: String,
    declared: Declared,
    policy: Policy,
    udp_port: u16,
    form: capture::Options,
    only: Option<IpAddr>,
    first_mistake: Option<Error>,
}

impl<'a> Capture<'a> {
    /// The capture in this file.
    pub fn file(path: impl AsRef<Path>) -> Capture<'a> {
        let path = path.as_ref();
        Capture::new(Source::File(path.to_owned()), path.display().to_string())
    }

    /// One capture that was rotated into these files, which may be given in any order.
    pub fn files(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Capture<'a> {
        let paths = Vec::from_iter(paths.into_iter().map(|path| path.as_ref().to_owned()));
        match &paths[..] {
            [only] => Capture::file(only),
            _ => Capture::new(Source::Rotated(paths), "capture".to_owned()),
        }
    }

    /// The capture whose file has these bytes.
    pub fn bytes(bytes: &'a [u8]) -> Capture<'a> {
        Capture::reader(bytes)
    }

    /// The capture that this stream gives. A replay keeps a copy in a temporary file.
    pub fn reader(stream: impl Read + Send + 'a) -> Capture<'a> {
        Capture::new(Source::Stream(Box::new(stream)), "capture".to_owned())
    }

    fn new(source: Source<'a>, name: String) -> Capture<'a> {
        Capture {
            source,
            name,
            declared: Declared::default(),
            policy: Policy::default(),
            udp_port: ROCE_PORT,
            form: capture::Options::default(),
            only: None,
            first_mistake: None,
        }
    }

    /// Declares a queue pair as `--qp` does: `qpn=0x11,peer-qpn=0x22,psn=0x100`.
    pub fn qp(mut self, spec: &str) -> Self {
        let qp = self.accept("qp", spec, spec.parse());
        self.declared.qps.extend(qp);
        self
    }

    /// Declares a memory region as `--mr` does: `va=0x10000,len=64K,rkey=0x1234`.
    pub fn mr(mut self, spec: &str) -> Self {
        let region = self.accept("mr", spec, spec.parse());
        self.declared.regions.extend(region);
        self
    }

    /// Names a rule or a cause that does not fail the report.
    pub fn allow(mut self, id: &str) -> Self {
        let id = self.accept("allow", id, identifier(id));
        self.policy.allowed.extend(id);
        self
    }

    /// Names a rule or a cause that must be found, and then does not fail the report.
    pub fn expect(mut self, id: &str) -> Self {
        let id = self.accept("expect", id, identifier(id));
        self.policy.expected.extend(id);
        self
    }

    /// Makes warnings fail the report too.
    pub fn deny_warnings(mut self) -> Self {
        self.policy.denies_warnings = true;
        self
    }

    /// Sets the UDP destination port that counts as RoCE v2, in place of 4791.
    pub fn udp_port(mut self, port: u16) -> Self {
        self.udp_port = port;
        self
    }

    /// Chooses a bus of a waveform or a table as `--bus` does: `tx_axis`, `tx_axis+rx_axis`, or
    /// `data=probe4,valid=probe0,last=probe2`.
    pub fn bus(mut self, spec: &str) -> Self {
        let bus = self.accept("bus", spec, spec.parse());
        self.form.buses.extend(bus);
        self
    }

    /// Names the clock of the buses, as `--clock` does.
    pub fn clock(mut self, signal: &str) -> Self {
        self.form.clock = Some(signal.to_owned());
        self
    }

    /// Makes a replay act only as the host with this address, as `--as` does.
    pub fn stand_in_for(mut self, address: IpAddr) -> Self {
        self.only = Some(address.to_canonical());
        self
    }

    fn accept<T>(&mut self, option: &str, text: &str, parsed: Result<T, String>) -> Option<T> {
        if let (Err(why), None) = (&parsed, &self.first_mistake) {
            self.first_mistake = Some(Error::Usage(format!("{option} '{text}': {why}")));
        }
        parsed.ok()
    }

    /// Names every mistake in the capture, with its cause.
    pub fn check(self) -> Result<Report, Error> {
        self.judge(false)
    }

    /// Checks the capture, and also gives its requests to the engine and compares the answers.
    pub fn replay(self) -> Result<Report, Error> {
        self.judge(true)
    }

    fn judge(self, replays: bool) -> Result<Report, Error> {
        let options = self.options()?;
        let mut opened = self.source.open(self.name, self.form, replays)?;
        let (mut links, mut input) = opened.analyse(&options)?;
        if replays {
            let replays = links.replay(|| opened.reader(), self.only, &mut ())?;
            let replays = replays.map_err(|error| match error {
                replay::Error::Input(error) => opened.unreadable(error),
                other => Error::Usage(other.to_string()),
            })?;
            input.replay = Some(links::total(&replays));
        }
        let report = links
            .report(&mut input)
            .map_err(|error| opened.unreadable(error))?;
        Ok(Report::new(report, input, self.policy))
    }

    fn options(&self) -> Result<Options, Error> {
        self.first_mistake.clone().map_or(Ok(()), Err)?;
        self.declared.validate().map_err(Error::Usage)?;
        Ok(Options {
            declared: self.declared.clone(),
            udp_port: self.udp_port,
        })
    }
}

impl fmt::Debug for Capture<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Capture")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}
