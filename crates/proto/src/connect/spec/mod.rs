//! Numbers that the user states: `--qp`, `--mr`, `--fault` and the configuration file.

mod bench;
mod config;
mod faults;
mod fields;
mod pattern;
mod selector;
mod stream;
#[cfg(test)]
mod tests;

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

pub use bench::{BenchSpec, Profile, SenderSpec};
pub use config::Declared;
pub use faults::{FaultKind, FaultSpec};
pub(crate) use fields::{Fields, parse_name};
pub use fields::{
    access_letters, parse_access, parse_address, parse_count, parse_duration, parse_mtu,
    parse_number, parse_port, parse_psn, parse_qpn, parse_size, parse_transport,
};
pub use pattern::{PatternKind, PatternOrigin, PatternSpec, Word};
pub use selector::{Class, Direction, Selector};
pub use stream::{Ring, StreamSpec};

use crate::rules::Access;
use crate::wire::{MAX_MESSAGE, Mtu, Psn, Qpn, RnrTimer, Transport};

/// One queue pair of the responder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QpSpec {
    pub qpn: Qpn,
    pub peer_qpn: Qpn,
    /// The first PSN expected from the peer.
    pub psn: Psn,
    /// Without it, the first sender becomes the peer.
    pub peer: Option<IpAddr>,
    pub transport: Transport,
    /// Without it, a responder takes [`Self::DEFAULT_MTU`] and a checker infers it.
    pub mtu: Option<Mtu>,
    /// How many receives are ever posted. Without it, they never run out.
    pub receives: Option<u64>,
    /// Without it, any message fits.
    pub receive_len: Option<u32>,
    pub access: Access,
    pub send_psn: Option<Psn>,
    pub qkey: u32,
    pub read_depth: u8,
    pub rnr_timer: RnrTimer,
}

impl QpSpec {
    pub const DEFAULT_MTU: Mtu = Mtu::Mtu1024;
    /// That of perftest and the pingpong programs.
    pub const DEFAULT_QKEY: u32 = 0x1111_1111;
    /// A ConnectX-6 allows no more.
    pub const DEFAULT_READ_DEPTH: u8 = 16;

    /// An RC queue pair that allows everything.
    pub fn new(qpn: Qpn, peer_qpn: Qpn, psn: Psn) -> QpSpec {
        QpSpec {
            qpn,
            peer_qpn,
            psn,
            peer: None,
            transport: Transport::Rc,
            mtu: None,
            receives: None,
            receive_len: None,
            access: Access::REMOTE,
            send_psn: None,
            qkey: Self::DEFAULT_QKEY,
            read_depth: Self::DEFAULT_READ_DEPTH,
            rnr_timer: RnrTimer::USUAL,
        }
    }

    const KEYS: &[&str] = &[
        "qpn",
        "peer-qpn",
        "psn",
        "peer",
        "type",
        "mtu",
        "recv",
        "access",
        "recv-len",
        "send-psn",
        "qkey",
        "read-depth",
        "rnr-timer",
    ];

    /// Reads what [`fmt::Display`] wrote. A faulty client may have announced a reserved QPN.
    pub fn with_any_peer_qpn(text: &str) -> Result<QpSpec, String> {
        QpSpec::read(&Fields::from_option(text, Self::KEYS)?, parse_any_qpn)
    }

    fn from_fields(fields: &Fields) -> Result<QpSpec, String> {
        QpSpec::read(fields, parse_qpn)
    }

    fn read(fields: &Fields, peer_qpn: fn(&str) -> Result<Qpn, String>) -> Result<QpSpec, String> {
        let transport = fields
            .optional("type", parse_transport)?
            .unwrap_or(Transport::Rc);
        let qpn = fields.required("qpn", parse_qpn)?;
        let defaults = match transport {
            // A datagram queue pair has no one peer and checks no PSN.
            Transport::Ud => QpSpec::new(
                qpn,
                fields.optional("peer-qpn", peer_qpn)?.unwrap_or_default(),
                fields.optional("psn", parse_psn)?.unwrap_or_default(),
            ),
            // Nothing is sent to the peer, so hosts that only receive leave its number at 0.
            Transport::Uc => QpSpec::new(
                qpn,
                fields
                    .optional("peer-qpn", parse_any_qpn)?
                    .unwrap_or_default(),
                fields.required("psn", parse_psn)?,
            ),
            _ => QpSpec::new(
                qpn,
                fields.required("peer-qpn", peer_qpn)?,
                fields.required("psn", parse_psn)?,
            ),
        };
        let timer = |text: &str| parse_number(text, 31).map(RnrTimer::new);
        Ok(QpSpec {
            transport,
            peer: fields.optional("peer", parse_address)?,
            mtu: fields.optional("mtu", parse_mtu)?,
            receives: fields.optional("recv", |text| parse_size(text, u64::MAX))?,
            receive_len: fields
                .optional("recv-len", |text| parse_size(text, MAX_MESSAGE as u32))?,
            access: fields
                .optional("access", fields::parse_access)?
                .unwrap_or(defaults.access),
            send_psn: fields.optional("send-psn", parse_psn)?,
            qkey: fields
                .optional("qkey", |text| parse_number(text, u32::MAX))?
                .unwrap_or(defaults.qkey),
            read_depth: fields
                .optional("read-depth", |text| parse_number(text, u8::MAX))?
                .unwrap_or(defaults.read_depth),
            rnr_timer: fields
                .optional("rnr-timer", timer)?
                .unwrap_or(defaults.rnr_timer),
            ..defaults
        })
    }
}

fn parse_any_qpn(text: &str) -> Result<Qpn, String> {
    parse_number(text, Qpn::MAX).map(Qpn::new)
}

impl FromStr for QpSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<QpSpec, String> {
        QpSpec::from_fields(&Fields::from_option(text, Self::KEYS)?)
    }
}

/// As `--qp` takes it.
impl fmt::Display for QpSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let QpSpec {
            qpn,
            peer_qpn,
            psn,
            transport,
            qkey,
            read_depth,
            ..
        } = self;
        let (access, rnr_timer) = (fields::access_letters(self.access), self.rnr_timer.code());
        write!(
            f,
            "qpn={qpn},peer-qpn={peer_qpn},psn={psn},type={transport},access={access}"
        )?;
        write!(
            f,
            ",qkey={qkey:#x},read-depth={read_depth},rnr-timer={rnr_timer}"
        )?;
        let optional = [
            ("peer", self.peer.map(|peer| peer.to_string())),
            ("mtu", self.mtu.map(|mtu| mtu.to_string())),
            ("recv", self.receives.map(|count| count.to_string())),
            ("recv-len", self.receive_len.map(|len| len.to_string())),
            ("send-psn", self.send_psn.map(|psn| psn.to_string())),
        ];
        let mut given = optional
            .iter()
            .filter_map(|(name, value)| Some((name, value.as_ref()?)));
        given.try_for_each(|(name, value)| write!(f, ",{name}={value}"))
    }
}

/// One memory region of the responder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RegionSpec {
    pub va: u64,
    pub len: u64,
    pub rkey: u32,
    pub access: Access,
    /// The region starts with this file's bytes.
    pub load: Option<PathBuf>,
    /// The region is written here at the end.
    pub dump: Option<PathBuf>,
}

impl RegionSpec {
    const KEYS: &[&str] = &["va", "len", "rkey", "access", "load", "dump"];

    /// A region that allows everything.
    pub fn new(va: u64, len: u64, rkey: u32) -> RegionSpec {
        RegionSpec {
            va,
            len,
            rkey,
            access: Access::REMOTE,
            load: None,
            dump: None,
        }
    }

    fn from_fields(fields: &Fields) -> Result<RegionSpec, String> {
        let path = |text: &str| Ok(PathBuf::from(text));
        let region = RegionSpec {
            va: fields.required("va", |text| parse_size(text, u64::MAX))?,
            len: fields.required("len", |text| parse_size(text, u64::MAX))?,
            rkey: fields.required("rkey", |text| parse_number(text, u32::MAX))?,
            access: fields
                .optional("access", fields::parse_access)?
                .unwrap_or(Access::REMOTE),
            load: fields.optional("load", path)?,
            dump: fields.optional("dump", path)?,
        };
        match region
            .len
            .checked_sub(1)
            .map(|last| region.va.checked_add(last))
        {
            None => Err("len=0: a region holds at least one byte".to_owned()),
            Some(None) => {
                Err("va and len reach past the end of the 64-bit address space".to_owned())
            }
            Some(Some(_)) => Ok(region),
        }
    }
}

impl FromStr for RegionSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<RegionSpec, String> {
        RegionSpec::from_fields(&Fields::from_option(text, Self::KEYS)?)
    }
}

/// As `--mr` takes it, without its files.
impl fmt::Display for RegionSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let RegionSpec { va, len, rkey, .. } = self;
        let access = fields::access_letters(self.access);
        write!(f, "va={va:#x},len={len},rkey={rkey:#x},access={access}")
    }
}
