use super::tests::{envelope, every_envelope, like_packets, run_of, send_coalesced};
use super::*;
use crate::link::testbed::*;
use crate::wire::Envelope;

fn agreeing(name: &str) -> PacketLink {
    let options = PacketOptions {
        offload: Offload::Agreed,
        takes_long_frames: true,
        ..PacketOptions::default()
    };
    open(name, options)
}

/// Two links, and a program at the far end that is not softroce.
fn pair() -> [PacketLink; 3] {
    veth();
    ip("address add 198.18.0.2/24 dev far; address add fd18::2/64 dev far nodad");
    let everything = PacketOptions {
        filter: Filter::Everything,
        ..PacketOptions::default()
    };
    [agreeing("near"), agreeing("far"), open("far", everything)]
}

/// Sends a run, and says whether it arrived joined and how many questions came with it. The links
/// have then taken each other's messages.
fn send_run([near, far, other]: &mut [PacketLink; 3], envelope: Envelope) -> (bool, usize) {
    let (frames, mark) = (
        run_of(envelope, &like_packets(268, 4)),
        envelope.frame(b"mark"),
    );
    send_all(near, &frames);
    send_all(near, [&mark]);
    let is_roce = |frame: &Vec<u8>| frames.contains(frame);
    assert!(Vec::from_iter(receive_through(far, &mark).into_iter().filter(is_roce)) == frames);
    until(|| far.receive(1, &mut |_| ()).is_ok() && far.agreements.outbox.is_empty());
    send_all(far, [&mark]);
    receive_through(near, &mark);
    let (mut is_joined, mut questions, mut has_all) = (false, 0, false);
    let mut look = |got: Received<'_>| {
        is_joined |= got.checksum_offloaded && got.frame == frames[0];
        questions += usize::from(got.frame.starts_with(&agreement::GROUP.0));
        got.frame == mark
    };
    until(|| (other.receive(1, &mut |got| has_all |= look(got)).is_ok()) && has_all);
    (is_joined, questions)
}

#[softroce_testing::needs(namespaces)]
#[test]
fn frames_are_joined_only_while_softroce_says_yes() {
    in_namespace(|| {
        let (mut links, mut now) = (pair(), SystemTime::UNIX_EPOCH);
        let mut wait = |links: &mut [PacketLink; 3], milliseconds| {
            now += Duration::from_millis(milliseconds);
            links[0].set_time(now);
        };
        for envelope in every_envelope() {
            wait(&mut links, 5000);
            assert_eq!(send_run(&mut links, envelope), (false, 1));
            assert_eq!(links[0].take_agreement().unwrap().0, envelope.destination);
            assert_eq!(links[1].take_agreement().unwrap().0, envelope.source);
            assert_eq!(send_run(&mut links, envelope), (true, 0));
            wait(&mut links, 15);
            assert_eq!(send_run(&mut links, envelope), (true, 1));
            while links.iter_mut().any(|it| it.take_agreement().is_some()) {}
        }
        links[1] = open("far", PacketOptions::default());
        wait(&mut links, 25);
        assert_eq!(send_run(&mut links, envelope(false, 0)), (false, 1));
        assert_eq!(send_run(&mut links, envelope(false, 0)), (false, 0));
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn nothing_is_joined_for_what_may_be_hardware() {
    in_namespace(|| {
        let (mut links, usual) = (pair(), envelope(true, 0));
        let behind_router = Envelope {
            destination: [198, 18, 7, 7].into(),
            ..usual
        };
        let with_a_maker_s_mac = Envelope {
            destination_mac: Mac([0x0c, 0x42, 0xa1, 0, 0, 2]),
            ..usual
        };
        for (envelope, questions) in [(behind_router, 1), (with_a_maker_s_mac, 0)] {
            assert_eq!(send_run(&mut links, envelope), (false, questions));
            assert_eq!(send_run(&mut links, envelope), (false, 0));
        }
        // A bridge stands for any interface that may lead to a wire.
        ip("link add wire mtu 4200 type bridge; link set near master wire; link set wire up");
        until(|| ip("link show wire").contains("LOWER_UP"));
        links[0] = agreeing("wire");
        let frames = run_of(usual, &like_packets(268, 4));
        send_all(&mut links[0], &frames);
        send_all(&mut links[0], [usual.frame(b"mark")]);
        let seen = receive_through(&mut links[2], &usual.frame(b"mark"));
        assert!(!seen.iter().any(|it| it.starts_with(&agreement::GROUP.0)));
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn joined_frames_do_not_hide_a_small_mtu() {
    in_namespace(|| {
        let mut links = pair();
        ip("link set far mtu 1500");
        for _ in 0..2 {
            assert_eq!(send_run(&mut links, envelope(true, 0)), (false, 0));
        }
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn frames_that_the_other_end_of_a_veth_drops_are_given_up() {
    in_namespace(|| {
        let [mut near, ..] = pair();
        ip("link set far mtu 1500");
        let [long, short] =
            [4108, 16].map(|len| batch_of([envelope(true, 0).frame(&vec![0; len])]));
        let mut refusal = None;
        assert_eq!(
            near.send(&long).unwrap_err().kind(),
            io::ErrorKind::WouldBlock
        );
        until(|| {
            refusal = near.send(&long).err();
            refusal.as_ref().unwrap().kind() == io::ErrorKind::InvalidInput
        });
        assert!(refusal.unwrap().to_string().contains("MTU"));
        assert_eq!(near.send(&short).unwrap(), 1);
        assert_eq!(
            near.send(&long).unwrap_err().kind(),
            io::ErrorKind::InvalidInput
        );
        ip("link set far mtu 4200");
        assert_eq!(near.send(&long).unwrap(), 1);
        ip("link set far mtu 1500");
        assert_eq!(
            near.send(&long).unwrap_err().kind(),
            io::ErrorKind::WouldBlock
        );
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn long_frames_and_others_arrive_in_order() {
    in_namespace(|| {
        let mut links = pair();
        send_run(&mut links, envelope(true, 0));
        let ([mut near, mut far, _], mut random) = (links, softroce_testing::seeded());
        let mut sent = Vec::new();
        for _ in 0..40 {
            let (len, count) = random
                .choice([(4108, 15), (4108, 2), (1036, 60), (16, 0)])
                .unwrap();
            let envelope = Envelope {
                ip_id: sent.len() as u16,
                ..envelope(true, 0)
            };
            let frames = run_of(envelope, &like_packets(len, count));
            send_coalesced(&mut near, &frames);
            sent.extend(frames);
        }
        assert!(far.long.as_ref().unwrap().ring.next_arrival().is_some());
        let mut got = Vec::new();
        until(|| {
            far.receive(7, &mut |it| got.push(it.frame.to_vec()))
                .unwrap();
            got.len() >= sent.len()
        });
        assert!(got == sent);
    });
}
