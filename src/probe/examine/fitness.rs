//! Whether a case can be played to a responder as it is.

use super::connect::{Connector, Offer};
use crate::probe::{Case, Quirk, Script, Setup};
use crate::rules::{Access, QpState};
use crate::wire::{Operation, Psn, Transport};

/// The PSN at which a case must have a fresh queue pair, if it must.
pub fn own_first_psn(script: &Script) -> Option<Psn> {
    Some(script.setup.psn).filter(|psn| *psn != Setup::USUAL_PSN || script.is_first)
}

/// How likely a case is to end the RC queue pair of a right responder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Risk {
    None,
    /// Right responders differ, so one may refuse it.
    Open,
    Atomics,
    Extension,
    Fatal,
    /// It is not even graded.
    FatalAndOpen,
}

pub fn risk(case: &Case<'_>, script: &Script) -> Risk {
    let is_open = case.open.or(case.not_on_rxe).or(case.differs).is_some();
    let mut opcodes = script.steps.iter().map(|it| it.request.headers.bth.opcode);
    match script.ends_in_error {
        _ if script.setup.transport != Transport::Rc => Risk::None,
        true if is_open => Risk::FatalAndOpen,
        true => Risk::Fatal,
        false if opcodes.any(|it| it.operation() == Operation::AtomicWrite) => Risk::Extension,
        false if script.has_atomics() => Risk::Atomics,
        false if is_open => Risk::Open,
        false => Risk::None,
    }
}

fn needs_own_headers(quirk: &Quirk) -> bool {
    use Quirk::*;
    !matches!(quirk, BadIcrc | CongestionMark | ReservedBits | Unpadded)
}

/// Why it cannot be played.
pub fn obstacle(case: &Case<'_>, script: &Script, connector: &Connector<'_>) -> Option<String> {
    let (setup, usual) = (&script.setup, Setup::default());
    let Some(offer) = connector.offer(setup.transport) else {
        return Some(format!("it needs a queue pair of type {}", setup.transport));
    };
    let requests = || script.steps.iter().map(|step| &step.request);
    let is_special = setup.state != QpState::ReadyToSend
        || setup.foreign_region
        || setup.bad_lkey
        || setup.cq_len != usual.cq_len
        || setup.read_depth != usual.read_depth
        || setup.receive_len != 4 * setup.mtu.bytes()
        || ![0, usual.receives].contains(&setup.receives);
    let reach = 3 * u64::from(
        connector
            .declared_mtu(setup.transport)
            .unwrap_or(setup.mtu)
            .bytes(),
    );
    let reasons = [
        (
            case.not_on_rxe.is_some() && !case.is_asked_for,
            "it may crash a kernel's responder, so it runs only if --case names it",
        ),
        (
            requests().any(|request| request.quirks.contains(&Quirk::OtherDestination)),
            "it sends to another address",
        ),
        (
            !requests().all(|request| request.suits(&connector.ends)),
            "it is about IPv4",
        ),
        (
            connector.is_on_udp && requests().flat_map(|it| &it.quirks).any(needs_own_headers),
            "it needs headers that a UDP socket cannot send: give --iface, with CAP_NET_RAW",
        ),
        (
            setup.transport != Transport::Rc
                && requests().any(|request| request.quirks.contains(&Quirk::OtherSource)),
            "its reply would go to another address",
        ),
        (is_special, "it needs a responder that is set up for it"),
        (
            own_first_psn(script).is_some() && !connector.picks_psn(),
            "it must choose the first PSN",
        ),
        (
            script.needs_bounds && offer.region_len.is_none(),
            "it needs the region's exact bounds, from --mr",
        ),
        (
            offer.usable_len() < reach,
            "it needs a region of three path MTUs",
        ),
        (
            script.word.is_some()
                && !offer.allows(Access::REMOTE_ATOMIC)
                && setup.access.contains(Access::REMOTE_ATOMIC)
                && setup.region_access.contains(Access::REMOTE_ATOMIC),
            "it needs remote atomic",
        ),
    ];
    let plain = reasons.into_iter().find(|(applies, _)| *applies);
    (plain.map(|(_, why)| why.to_owned())).or_else(|| other_rights(script, &offer))
}

fn other_rights(script: &Script, offer: &Offer) -> Option<String> {
    let setup = &script.setup;
    // On UC, memory shows what became of a WRITE, and the SEND after it need not arrive.
    let is_uc_write = setup.transport == Transport::Uc && script.writes();
    let steps = script.steps.iter().filter(|step| {
        let is_send = step.request.headers.bth.opcode.operation() == Operation::Send;
        !(step.is_closing || is_uc_write && is_send)
    });
    steps.map(|step| &step.request.headers).find_map(|headers| {
        let needed = Access::needed_by(headers);
        // A right that the queue pair lacks is never looked for in the region.
        let meets =
            |qp: Access, region: Access| (qp.contains(needed), (qp & region).contains(needed));
        let wanted = meets(setup.access, setup.region_access);
        let takes_receive =
            headers.bth.opcode.takes_receive() || headers.bth.opcode.operation() == Operation::Send;
        match wanted {
            _ if takes_receive && offer.has_receives != Some(setup.receives > 0) => Some(format!(
                "it needs {} receives",
                if setup.receives > 0 { "posted" } else { "no" }
            )),
            _ if wanted == meets(offer.qp_access, offer.region_access) => None,
            (true, true) => Some(format!("it needs {needed}")),
            (true, false) => Some(format!("it needs a region without {needed}")),
            (false, _) => Some(format!("it needs a queue pair without {needed}")),
        }
    })
}
