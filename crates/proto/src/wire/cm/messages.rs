//! The message bodies. In each, "local" means the sender of that message.
//!
//! Codes stay as they came, so that a message with a bad one can still be shown and rejected.

use std::fmt;

use super::layout::{Private, bits, bytes, layout, number_fields};
use super::{RejectReason, ServiceId, SidrStatus};
use crate::wire::{Gid, Mtu, Psn, Qpn, Transport};

/// One end's name for a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct CommId(pub u32);

impl fmt::Display for CommId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#010x}", self.0)
    }
}

/// Which message an MRA or a REJ answers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Subject {
    #[default]
    Req,
    Rep,
    Other,
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["REQ", "REP", "other"][*self as usize])
    }
}

number_fields! {
    CommId: |n| CommId(n as u32), |id| id.0.into();
    ServiceId: |n| ServiceId(n as u64), |id| id.0.into();
    RejectReason: |n| RejectReason(n as u16), |reason| reason.0.into();
    SidrStatus: |n| SidrStatus(n as u8), |status| status.0.into();
    Subject: |n| match n { 0 => Subject::Req, 1 => Subject::Rep, _ => Subject::Other },
        |subject| subject as u128;
}

layout! {
    /// Asks for a connection.
    Req {
        local_id: CommId = bytes(0, 4);
        ece_vendor: u32 = bytes(5, 3);
        service: ServiceId = bytes(8, 8);
        guid: u64 = bytes(16, 8);
        qkey: u32 = bytes(28, 4);
        qpn: Qpn = bytes(32, 3);
        responder_resources: u8 = bytes(35, 1);
        initiator_depth: u8 = bytes(39, 1);
        /// How long the sender waits for a reply, as a time code.
        remote_response_timeout: u8 = bits(43, 7, 5);
        transport_code: u8 = bits(43, 2, 2);
        flow_control: bool = bits(43, 0, 1);
        /// The PSN with which the *other* side must start sending.
        starting_psn: Psn = bytes(44, 3);
        /// How long the sender may take to reply, as a time code.
        local_response_timeout: u8 = bits(47, 7, 5);
        retry_count: u8 = bits(47, 2, 3);
        pkey: u16 = bytes(48, 2);
        mtu_code: u8 = bits(50, 7, 4);
        rnr_retry: u8 = bits(50, 2, 3);
        max_retries: u8 = bits(51, 7, 4);
        srq: bool = bits(51, 3, 1);
        extended_transport: u8 = bits(51, 2, 3);
        local_lid: u16 = bytes(52, 2);
        remote_lid: u16 = bytes(54, 2);
        local_gid: Gid = bytes(56, 16);
        remote_gid: Gid = bytes(72, 16);
        flow_label: u32 = bits(88, 7, 20);
        packet_rate: u8 = bits(91, 5, 6);
        traffic_class: u8 = bytes(92, 1);
        hop_limit: u8 = bytes(93, 1);
        service_level: u8 = bits(94, 7, 4);
        subnet_local: bool = bits(94, 3, 1);
        ack_timeout: u8 = bits(95, 7, 5);
        alternate_path: Private<44> = bytes(96, 44);
        /// With RDMA-CM, an [`IpHeader`](super::IpHeader) and then the application's.
        private: Private<92> = bytes(140, 92);
    }

    /// Accepts a REQ.
    Rep {
        local_id: CommId = bytes(0, 4);
        remote_id: CommId = bytes(4, 4);
        qkey: u32 = bytes(8, 4);
        qpn: Qpn = bytes(12, 3);
        ece_vendor: u32 = bytes(15, 1), bytes(19, 1), bytes(23, 1);
        eecn: Qpn = bytes(16, 3);
        /// The PSN with which the *other* side must start sending.
        starting_psn: Psn = bytes(20, 3);
        responder_resources: u8 = bytes(24, 1);
        initiator_depth: u8 = bytes(25, 1);
        target_ack_delay: u8 = bits(26, 7, 5);
        failover: u8 = bits(26, 2, 2);
        flow_control: bool = bits(26, 0, 1);
        rnr_retry: u8 = bits(27, 7, 3);
        srq: bool = bits(27, 4, 1);
        guid: u64 = bytes(28, 8);
        private: Private<196> = bytes(36, 196);
    }

    /// Ready to use: confirms a REP.
    Rtu {
        local_id: CommId = bytes(0, 4);
        remote_id: CommId = bytes(4, 4);
        private: Private<224> = bytes(8, 224);
    }

    /// Message received: asks for more time to answer it.
    Mra {
        local_id: CommId = bytes(0, 4);
        remote_id: CommId = bytes(4, 4);
        subject: Subject = bits(8, 7, 2);
        service_timeout: u8 = bits(9, 7, 5);
        private: Private<222> = bytes(10, 222);
    }

    /// Refuses or abandons a connection.
    Rej {
        local_id: CommId = bytes(0, 4);
        remote_id: CommId = bytes(4, 4);
        subject: Subject = bits(8, 7, 2);
        info_len: u8 = bits(9, 7, 7);
        reason: RejectReason = bytes(10, 2);
        info: Private<72> = bytes(12, 72);
        private: Private<148> = bytes(84, 148);
    }

    /// Asks to disconnect.
    Dreq {
        local_id: CommId = bytes(0, 4);
        remote_id: CommId = bytes(4, 4);
        /// The recipient's.
        remote_qpn: Qpn = bytes(8, 3);
        private: Private<220> = bytes(12, 220);
    }

    /// Confirms a DREQ.
    Drep {
        local_id: CommId = bytes(0, 4);
        remote_id: CommId = bytes(4, 4);
        private: Private<224> = bytes(8, 224);
    }

    /// Asks which UD queue pair gives a service.
    SidrReq {
        request_id: CommId = bytes(0, 4);
        pkey: u16 = bytes(4, 2);
        service: ServiceId = bytes(8, 8);
        /// With RDMA-CM, an [`IpHeader`](super::IpHeader) and then the application's.
        private: Private<216> = bytes(16, 216);
    }

    /// Answers a SIDR_REQ.
    SidrRep {
        request_id: CommId = bytes(0, 4);
        status: SidrStatus = bytes(4, 1);
        info_len: u8 = bytes(5, 1);
        ece_vendor: u32 = bytes(6, 2), bytes(11, 1);
        qpn: Qpn = bytes(8, 3);
        service: ServiceId = bytes(12, 8);
        qkey: u32 = bytes(20, 4);
        info: Private<72> = bytes(24, 72);
        private: Private<136> = bytes(96, 136);
    }
}

impl Req {
    pub fn mtu(&self) -> Option<Mtu> {
        Mtu::from_code(self.mtu_code)
    }

    /// `None` for RD.
    pub fn transport(&self) -> Option<Transport> {
        match self.transport_code {
            0 => Some(Transport::Rc),
            1 => Some(Transport::Uc),
            3 if self.extended_transport == 1 => Some(Transport::Xrc),
            _ => None,
        }
    }

    /// The reverse of [`Self::transport`].
    pub fn with_transport(self, transport: Transport) -> Req {
        let (transport_code, extended_transport) = match transport {
            Transport::Uc => (1, 0),
            Transport::Xrc => (3, 1),
            _ => (0, 0),
        };
        Req {
            transport_code,
            extended_transport,
            ..self
        }
    }
}

impl Rep {
    /// Its sender's queue pair. For XRC that is in the field of the EE context.
    pub fn qpn_for(&self, req: &Req) -> Qpn {
        match req.transport() {
            Some(Transport::Xrc) => self.eecn,
            _ => self.qpn,
        }
    }

    /// The reverse of [`Self::qpn_for`].
    pub fn with_qpn_for(self, req: &Req, qpn: Qpn) -> Rep {
        match req.transport() {
            Some(Transport::Xrc) => Rep {
                eecn: qpn,
                srq: true,
                ..self
            },
            _ => Rep { qpn, ..self },
        }
    }
}

impl Rej {
    pub fn with_info<const N: usize>(self, info: [u8; N]) -> Rej {
        const { assert!(N <= 72) };
        Rej {
            info_len: N as u8,
            info: Private::new(&info).unwrap_or_default(),
            ..self
        }
    }

    /// A sender that gives up before the REP knows no remote ID, and names itself by its GUID.
    pub fn sender_guid(&self) -> Option<u64> {
        let guid = self.info.first_chunk().copied().map(u64::from_be_bytes);
        guid.filter(|_| self.reason == RejectReason::TIMEOUT && self.info_len >= 8)
    }
}
