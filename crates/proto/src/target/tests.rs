use super::*;
use crate::connect::spec::RegionSpec;
use crate::endpoint::{Judgement, Received};
use crate::rules::Rule;
use crate::wire::{Envelope, Frame, Headers, Opcode, ROCE_PORT, Reth, Start};

const SENDER: [u8; 4] = [198, 18, 0, 2];
const US: [u8; 4] = [198, 18, 0, 1];
const QPN: Qpn = Qpn::new(0x11);

fn target_with(declared: Declared, change: impl FnOnce(&mut Policy)) -> Target {
    let mut policy = Policy::around(&declared);
    change(&mut policy);
    let mut target = Target::new(policy);
    let identity = Setup::Identity(Identity {
        mac: None,
        addresses: vec![US.into()],
    });
    for step in Target::steps_for(&declared).chain([identity]) {
        target.apply(&step).unwrap();
    }
    target
}

fn adopting() -> Target {
    target_with(Declared::default(), |_| ())
}

fn declared() -> Declared {
    Declared {
        qps: vec![QpSpec::new(QPN, Qpn::new(0x22), Psn::new(100))],
        regions: vec![RegionSpec::new(0x1000, 1 << 16, 7)],
        ..Declared::default()
    }
}

fn request(opcode: Opcode, psn: u32, rkey: u32, len: u32) -> Headers {
    let mut headers = Headers {
        reth: Some(Reth {
            va: 0x1000,
            rkey,
            len,
        }),
        ..Headers::new(opcode, QPN, Psn::new(psn))
    };
    headers.bth.ack_req = true;
    headers
}

fn frame_of(headers: Headers, payload_len: usize) -> Vec<u8> {
    Envelope::between(SENDER.into(), US.into())
        .frame(&headers.with_payload(&vec![0xab; payload_len]))
}

fn write(psn: u32) -> Vec<u8> {
    frame_of(request(Opcode::WRITE_ONLY, psn, 7, 8), 8)
}

impl Target {
    fn take(&mut self, bytes: &[u8]) -> Judgement {
        let frame = Frame::parse(bytes, Start::Ethernet, ROCE_PORT);
        let received = Received::whole(bytes, std::time::UNIX_EPOCH);
        self.judge_frame(
            Duration::ZERO,
            (&frame, frame.roce().unwrap()),
            &received,
            None,
        )
    }

    #[track_caller]
    fn gives(&mut self, bytes: &[u8], outcome: Outcome, rule: Option<Rule>) {
        let verdict = self.take(bytes).verdict;
        assert_eq!(
            (
                verdict.outcome,
                verdict.violation.map(|violation| violation.rule())
            ),
            (outcome, rule),
            "{verdict}"
        );
    }

    #[track_caller]
    fn executes(&mut self, bytes: &[u8]) {
        self.gives(bytes, Outcome::Executed, None);
    }

    fn answers(&mut self) -> Vec<Headers> {
        self.poll_transmit(Duration::ZERO, None);
        let headers = |bytes| {
            Frame::parse(bytes, Start::Ethernet, ROCE_PORT)
                .roce()
                .unwrap()
                .packet()
                .unwrap()
                .headers
        };
        let answers = self
            .endpoint
            .network
            .framer
            .frames
            .iter()
            .map(headers)
            .collect();
        self.endpoint.network.framer.frames.clear();
        answers
    }
}

#[test]
fn a_sender_is_adopted_from_its_first_good_packet_only() {
    let mut target = adopting();
    let mut corrupt = write(500);
    *corrupt.last_mut().unwrap() ^= 1;
    target.gives(&corrupt, Outcome::Dropped, Some(Rule::IcrcMismatch));
    target.gives(
        &frame_of(request(Opcode::WRITE_LAST, 600, 7, 8), 8),
        Outcome::Dropped,
        Some(Rule::QpnUnknown),
    );
    assert_eq!(target.qp_count(), 0);

    target.executes(&write(100));
    assert_eq!(target.answers()[0].bth.dest_qpn, QPN);
    target.gives(&write(105), Outcome::Naked, Some(Rule::PsnAhead));
}

#[test]
fn further_keys_are_adopted_unless_a_recording_says_otherwise() {
    for (adopts_one_key, outcome, rule) in [
        (false, Outcome::Executed, None),
        (true, Outcome::Naked, Some(Rule::RkeyUnknown)),
    ] {
        let mut target = target_with(Declared::default(), |it| it.adopts_one_key = adopts_one_key);
        target.executes(&write(100));
        let other_key = frame_of(request(Opcode::WRITE_ONLY, 101, 8, 8), 8);
        target.gives(&other_key, outcome, rule);
    }
}

#[test]
fn answers_to_an_adopted_sender_go_to_the_stated_qpn() {
    let mut target = target_with(Declared::default(), |policy| {
        policy.peer_qpn = Some(Qpn::new(0x77))
    });
    target.executes(&write(100));
    assert_eq!(target.answers()[0].bth.dest_qpn, Qpn::new(0x77));
}

#[test]
fn an_address_that_has_done_a_handshake_is_never_adopted() {
    let mut target = adopting();
    target.executes(&write(100));
    target.apply(&Setup::Introduced(SENDER.into())).unwrap();
    target.gives(&write(101), Outcome::Dropped, Some(Rule::QpnUnknown));
}

#[test]
fn declared_regions_bind_an_adopted_sender() {
    let mut target = target_with(
        Declared {
            qps: Vec::new(),
            ..declared()
        },
        |_| (),
    );
    target.gives(
        &frame_of(request(Opcode::WRITE_ONLY, 1, 8, 8), 8),
        Outcome::Naked,
        Some(Rule::RkeyUnknown),
    );
}

#[test]
fn adopted_memory_is_capped() {
    let mut target = target_with(Declared::default(), |policy| policy.max_memory = 4096);
    target.executes(&write(1));
    let mut elsewhere = request(Opcode::WRITE_ONLY, 2, 7, 8);
    elsewhere.reth.as_mut().unwrap().va = 1 << 40;
    target.gives(
        &frame_of(elsewhere, 8),
        Outcome::Naked,
        Some(Rule::MemoryFull),
    );
}

#[test]
fn an_adopted_senders_path_mtu_is_learned_once() {
    let mut target = adopting();
    target.executes(&frame_of(request(Opcode::WRITE_ONLY, 1, 7, 2000), 2000));
    target.executes(&frame_of(request(Opcode::WRITE_FIRST, 2, 7, 9000), 4096));
    target.gives(
        &frame_of(request(Opcode::WRITE_MIDDLE, 3, 7, 0), 1024),
        Outcome::Naked,
        Some(Rule::LengthPathMtu),
    );
}

#[test]
fn the_first_sender_becomes_the_peer_unless_its_packet_is_dropped() {
    let mut target = target_with(declared(), |_| ());
    let from = |source: [u8; 4], destination: [u8; 4], psn| {
        Envelope::between(source.into(), destination.into())
            .frame(&request(Opcode::WRITE_ONLY, psn, 7, 0).with_payload(&[]))
    };
    target.gives(
        &from([198, 18, 0, 3], [198, 18, 0, 9], 100),
        Outcome::Dropped,
        Some(Rule::GidMismatch),
    );
    target.executes(&from(SENDER, US, 100));
    target.gives(
        &from([198, 18, 0, 3], US, 101),
        Outcome::Dropped,
        Some(Rule::GidMismatch),
    );
}

#[test]
fn a_reprogrammed_sender_starts_afresh_only_after_the_link_dropped() {
    for mut target in [adopting(), target_with(declared(), |_| ())] {
        target.executes(&write(100));
        target.executes(&write(101));
        target.gives(&write(100), Outcome::Duplicate, Some(Rule::PsnDuplicate));
        target.apply(&Setup::LinkDropped).unwrap();
        target.executes(&write(100));
        target.apply(&Setup::LinkDropped).unwrap();
        target.executes(&write(101));
        target.gives(&write(100), Outcome::Duplicate, Some(Rule::PsnDuplicate));
    }
}

#[test]
fn our_own_loss_is_not_blamed_on_the_sender() {
    let mut target = target_with(declared(), |_| ());
    target.executes(&write(100));
    target.lost_frames(1);
    assert!(target.take(&write(103)).our_loss);
    target.executes(&write(101));
    assert!(!target.take(&write(103)).our_loss);
}

#[test]
fn resynchronising_skips_to_the_next_message_after_our_loss_only() {
    let mut target = target_with(declared(), |policy| policy.resynchronises = true);
    target.executes(&frame_of(request(Opcode::WRITE_FIRST, 100, 7, 4096), 1024));
    target.answers();
    target.lost_frames(1);
    target.gives(
        &frame_of(request(Opcode::WRITE_LAST, 103, 7, 0), 1024),
        Outcome::Dropped,
        Some(Rule::PsnAhead),
    );
    assert_eq!(target.answers(), []);
    target.executes(&write(104));
    target.gives(&write(110), Outcome::Naked, Some(Rule::PsnAhead));
}
