//! Clients of perftest's and rping's servers, and of hardware that has fixed numbers.
//!
//! They are written on the safe verbs API, as a user's program would be.

pub mod control;
mod perftest;
mod ping;
mod runs;

use std::time::Duration;

use anyhow::{Context, Result, bail};
pub use perftest::{Bench, Connect, Progress};
pub use ping::{Ping, Pong};
pub use runs::Figures;

use super::verbs::{Access, Attributes, Device, Domain, QpOptions, QueuePair};
use crate::connect::spec::{Declared, QpSpec, RegionSpec};
use crate::wire::timeout_of;

/// How long a peer may stay silent.
pub const PEER_TIMEOUT: Duration = Duration::from_secs(30);

/// [`PEER_TIMEOUT`] by the device's clock.
fn peer_timeout(device: &Device) -> Duration {
    device.runtime().scaled(PEER_TIMEOUT)
}

/// How long a completion may take. It outlasts the retries, whose failure says more than a timeout.
fn completion_timeout(runtime: &softroce_io::Runtime, ack_timeout: u8) -> Duration {
    runtime.scaled(PEER_TIMEOUT) + 16 * timeout_of(ack_timeout)
}

/// The responder's numbers, as it was given them: `qpn` is its own, and `peer-qpn` is ours.
/// With no queue pair, it is connected by CM, and has no handshake beyond that.
#[derive(Clone, Debug)]
pub struct Fixed {
    pub qps: Vec<QpSpec>,
    pub region: Option<RegionSpec>,
}

impl Fixed {
    /// `None` if nothing is declared.
    pub fn of(declared: Declared) -> Result<Option<Fixed>> {
        match (&declared.qps[..], &declared.regions[..]) {
            ([], []) => Ok(None),
            (_, [_, _, ..]) => bail!("give one --mr, the region to use"),
            _ => Ok(Some(Fixed {
                region: declared.regions.into_iter().next(),
                qps: declared.qps,
            })),
        }
    }
}

/// Our end of a queue pair that has no handshake.
pub(crate) fn fixed_qp(
    domain: &Domain,
    options: QpOptions,
    spec: &QpSpec,
    base: Attributes,
) -> Result<QueuePair, crate::verbs::Error> {
    let qp = domain.create_qp(&options.qpn(spec.peer_qpn.value()))?;
    let attributes = (base.peer_qpn(spec.qpn.value()))
        .mtu(spec.mtu.unwrap_or(QpSpec::DEFAULT_MTU))
        .send_psn(spec.psn.value())
        .receive_psn(spec.send_psn.unwrap_or_default().value())
        .initiator_depth(spec.read_depth)
        .access(Access::REMOTE);
    qp.activate(&attributes)?;
    Ok(qp)
}

/// Fails at the first byte that differs.
fn same_data(what: &str, actual: &[u8], expected: &[u8]) -> Result<()> {
    super::probe::same_bytes(what, actual, expected).context(Mismatch)
}

/// Marks the error of a check of the data.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the data is wrong")]
pub struct Mismatch;
