//! A queue pair's attributes, and which of them each change of state needs and allows.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{CqId, DomainId, SrqId, VerbError, XrcDomainId};
use crate::rules::{Access, QpState};
use crate::wire::{Mtu, Psn, Qpn, RnrTimer, Transport, timeout_of};

/// What is fixed when a queue pair is made.
#[derive(Clone, Copy, Debug)]
pub struct QpConfig {
    pub transport: Transport,
    pub domain: DomainId,
    /// Without a completion queue, completions are not kept.
    pub send_cq: Option<CqId>,
    pub receive_cq: Option<CqId>,
    pub send_depth: usize,
    pub receives: ReceiveSource,
}

/// Where a queue pair takes its receives from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReceiveSource {
    Own {
        depth: usize,
    },
    Shared(SrqId),
    /// Whichever queue of this domain each request names. The queue pair is an XRC target, and
    /// does not send. Any other XRC queue pair only sends.
    Xrc(XrcDomainId),
}

impl QpConfig {
    /// That of an XRC target.
    pub fn xrc_target(domain: XrcDomainId) -> QpConfig {
        QpConfig {
            transport: Transport::Xrc,
            domain: DomainId::default(),
            send_cq: None,
            receive_cq: None,
            send_depth: 0,
            receives: ReceiveSource::Xrc(domain),
        }
    }

    /// `None` unless it is an XRC target's.
    pub fn xrc_domain(&self) -> Option<XrcDomainId> {
        match self.receives {
            ReceiveSource::Xrc(domain) => Some(domain),
            _ => None,
        }
    }
}

/// The two ends of a path, as an address handle holds them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    pub local: IpAddr,
    pub peer: IpAddr,
    /// Its ECN bits are not used.
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub flow_label: u32,
}

impl Address {
    pub const fn new(local: IpAddr, peer: IpAddr) -> Address {
        Address {
            local,
            peer,
            traffic_class: 0,
            hop_limit: 64,
            flow_label: 0,
        }
    }

    pub fn validate(&self) -> Result<(), VerbError> {
        match *self {
            Address { peer, .. } if peer.is_unspecified() => Err(VerbError::ZeroGid),
            Address { local, peer, .. } if local.is_ipv4() != peer.is_ipv4() => {
                Err(VerbError::MixedFamilies { local, peer })
            }
            _ => Ok(()),
        }
    }
}

/// Declares the attributes three times over: as values, as optional changes, and as a mask.
macro_rules! attributes {
    ($($(#[$doc:meta])* $field:ident: $type:ty = $default:expr, $flag:ident = $bit:literal;)*) => {
        /// What `ibv_modify_qp` sets.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub struct QpAttributes {
            $($(#[$doc])* pub $field: $type,)*
        }

        /// What perftest would choose.
        impl Default for QpAttributes {
            fn default() -> Self {
                QpAttributes { $($field: $default,)* }
            }
        }

        /// A change of state and attributes. What is `None` stays.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        pub struct QpChange {
            pub state: Option<QpState>,
            /// The change is refused unless the queue pair is in this state.
            pub current_state: Option<QpState>,
            $(pub $field: Option<$type>,)*
        }

        bitflags::bitflags! {
            /// Named and numbered as in verbs.
            #[derive(Clone, Copy, Debug, PartialEq, Eq)]
            struct Mask: u32 {
                const CUR_STATE = 1 << 1;
                $(const $flag = 1 << $bit;)*
            }
        }

        impl QpChange {
            fn mask(&self) -> Mask {
                let mut mask = Mask::empty();
                mask.set(Mask::CUR_STATE, self.current_state.is_some());
                $(mask.set(Mask::$flag, self.$field.is_some());)*
                mask
            }

            pub fn applied_to(&self, attributes: &QpAttributes) -> QpAttributes {
                QpAttributes { $($field: self.$field.unwrap_or(attributes.$field),)* }
            }
        }
    };
}

const NOWHERE: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);

attributes! {
    /// Raise an event once the send queue has drained.
    notify_drained: bool = false, EN_SQD_ASYNC_NOTIFY = 2;
    /// What the peer may do.
    access: Access = Access::empty(), ACCESS_FLAGS = 3;
    pkey_index: u16 = 0, PKEY_INDEX = 4;
    port: u8 = 1, PORT = 5;
    qkey: u32 = 0, QKEY = 6;
    address: Address = Address::new(NOWHERE, NOWHERE), AV = 7;
    mtu: Mtu = Mtu::Mtu1024, PATH_MTU = 8;
    /// An ACK is awaited for 4.096 us times 2 to this power; 0 means for ever.
    timeout: u8 = 14, TIMEOUT = 9;
    retry_count: u8 = 7, RETRY_CNT = 10;
    /// 7 means without limit.
    rnr_retry: u8 = 7, RNR_RETRY = 11;
    /// The first PSN expected from the peer.
    receive_psn: Psn = Psn::new(0), RQ_PSN = 12;
    /// How many of our READs and atomics may be outstanding.
    initiator_depth: u8 = 1, MAX_QP_RD_ATOMIC = 13;
    /// The wait that our RNR NAKs ask for.
    rnr_timer: RnrTimer = RnrTimer::USUAL, MIN_RNR_TIMER = 15;
    send_psn: Psn = Psn::new(0), SQ_PSN = 16;
    /// How many of the peer's READs and atomics may be outstanding.
    responder_depth: u8 = 1, MAX_DEST_RD_ATOMIC = 17;
    peer_qpn: Qpn = Qpn::new(0), DEST_QPN = 20;
}

impl QpAttributes {
    pub const RNR_RETRY_FOREVER: u8 = 7;

    /// rxe and mlx5 round both depths up to a power of two, so a peer that was given the same
    /// number as we were may use that many.
    pub(super) fn reads_served(&self) -> u32 {
        match self.responder_depth {
            0 => 0,
            depth => u32::from(depth).next_power_of_two(),
        }
    }

    pub fn ack_timeout(&self) -> Option<Duration> {
        (self.timeout > 0).then(|| timeout_of(self.timeout))
    }

    /// Checks the values themselves, for a queue pair that is to be in `state`.
    pub fn validate(&self, transport: Transport, state: QpState) -> Result<(), VerbError> {
        let limits = [
            ("the timeout", self.timeout.into(), 31),
            ("the retry count", self.retry_count.into(), 7),
            ("the RNR retry count", self.rnr_retry.into(), 7),
            ("the P_Key index", self.pkey_index.into(), 0),
        ];
        if let Some((name, actual, max)) = limits.into_iter().find(|(_, actual, max)| actual > max)
        {
            return Err(VerbError::TooLarge { name, max, actual });
        }
        if self.port != 1 {
            return Err(VerbError::NoSuchPort(self.port));
        }
        if !transport.is_connected()
            || matches!(state, QpState::Reset | QpState::Init | QpState::Error)
        {
            return Ok(());
        }
        self.address.validate()?;
        match self.address.peer {
            peer if peer.is_multicast() => Err(VerbError::ConnectedToGroup(peer)),
            _ => Ok(()),
        }
    }

    /// Whether a link of this MTU carries full packets. Like a NIC, `Engine::modify_qp` does not
    /// ask: a queue pair whose messages are short works all the same.
    pub fn check_fits(&self, link: Mtu) -> Result<(), VerbError> {
        match self.mtu {
            asked if asked > link => Err(VerbError::MtuTooLarge { asked, link }),
            _ => Ok(()),
        }
    }
}

/// The attributes that a step requires, and the further ones that it allows.
fn step(config: &QpConfig, from: QpState, to: QpState) -> Option<(Mask, Mask)> {
    use QpState::*;
    let transport = config.transport;
    let only_if = |holds: bool, mask: Mask| if holds { mask } else { Mask::empty() };
    let rc = |mask| only_if(transport.is_reliable(), mask);
    let connected = |mask| only_if(transport.is_connected(), mask);
    let access = if transport.is_connected() {
        Mask::ACCESS_FLAGS
    } else {
        Mask::QKEY
    };
    let port = Mask::PKEY_INDEX | Mask::PORT;
    let sending = Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY | Mask::MAX_QP_RD_ATOMIC;
    let responding = Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER;
    let path = Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN;
    let while_running = Mask::CUR_STATE | access | rc(Mask::MIN_RNR_TIMER);
    let none = Mask::empty();
    // As in Linux, each end of XRC may set what only the other end uses.
    let unused = match config.xrc_domain() {
        Some(_) => sending - Mask::TIMEOUT,
        None => only_if(transport == Transport::Xrc, responding),
    };
    let (required, optional) = match (from, to) {
        (Reset, Error) => return None,
        (_, Reset | Error) => (none, none),
        (Reset, Init) => (port | access, none),
        (Init, Init) => (none, port | access),
        (Init, ReadyToReceive) => (connected(path) | rc(responding), Mask::PKEY_INDEX | access),
        (ReadyToReceive, ReadyToSend) => (Mask::SQ_PSN | rc(sending), while_running),
        (ReadyToSend | SendDrained | SendError, ReadyToSend) => (none, while_running),
        (ReadyToSend, SendDrained) => (none, Mask::EN_SQD_ASYNC_NOTIFY),
        (SendDrained, SendDrained) => (
            none,
            Mask::PKEY_INDEX | access | connected(Mask::AV) | rc(Mask::PORT | sending | responding),
        ),
        _ => return None,
    };
    Some((required - unused, optional | (required & unused)))
}

impl QpChange {
    pub fn to(state: QpState) -> QpChange {
        QpChange {
            state: Some(state),
            ..QpChange::default()
        }
    }

    /// The state that the change leads to, if it is allowed and complete.
    pub(super) fn target(&self, config: &QpConfig, from: QpState) -> Result<QpState, VerbError> {
        let transport = config.transport;
        if let Some(assumed) = self.current_state.filter(|assumed| *assumed != from) {
            return Err(VerbError::NotInState {
                assumed,
                actual: from,
            });
        }
        let to = self.state.unwrap_or(from);
        let (required, optional) =
            step(config, from, to).ok_or(VerbError::NoSuchTransition { from, to })?;
        let names = |mask: Mask| {
            mask.iter_names()
                .map(|(name, _)| name)
                .collect::<Vec<_>>()
                .join(", ")
        };
        let (missing, forbidden) = (required - self.mask(), self.mask() - required - optional);
        if !missing.is_empty() {
            return Err(VerbError::MissingAttributes {
                transport,
                from,
                to,
                names: names(missing),
            });
        }
        if !forbidden.is_empty() {
            return Err(VerbError::ForbiddenAttributes {
                transport,
                from,
                to,
                names: names(forbidden),
            });
        }
        Ok(to)
    }
}
