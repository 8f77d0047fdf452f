//! The responder, a verbs client and the probe, on every link and in virtual time.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use softroce_io::{Attachment, LinkOptions, Place, Runtime, Sharing};
use softroce_testing::namespace::{in_namespace, ip, veth};

use crate::bench::Ping;
use crate::connect::spec::{BenchSpec, Declared};
use crate::connect::{handshake, rping};
use crate::endpoint::Medium;
use crate::link::MemoryLink;
use crate::probe::examine::{Connect, Grade, Peer, examine};
use crate::probe::{Case, Tap};
use crate::report::live::{Outputs, Terminal};
use crate::responder::{Config, Server};
use crate::verbs::raw::RawDevice;
use crate::verbs::{Device, DeviceOptions};
use crate::wire::{Mac, Mtu, Vlans};

const RESPONDER: [u8; 4] = [198, 18, 0, 1];
const CLIENT: [u8; 4] = [198, 18, 0, 2];

/// Each ping has SENDs, a READ and a WRITE of several packets, and some of those are lost.
fn ping(device: &Device, server: IpAddr) {
    let inject = |faults: &[&str]| {
        let spec = BenchSpec {
            faults: faults.iter().map(|fault| fault.parse().unwrap()).collect(),
            ..BenchSpec::default()
        };
        RawDevice::new(device.clone()).with(|driver| driver.inject(&spec));
    };
    inject(&[
        "drop,dir=in,op=write,nth=2",
        "duplicate,dir=out,op=send,nth=3",
    ]);
    let ping = Ping {
        server: SocketAddr::new(server, rping::PORT),
        source: None,
        fixed: None,
        mtu: Some(Mtu::Mtu1024),
        size: 5000,
        count: 5,
        ack_timeout: 16,
    };
    let mut pongs = 0;
    ping.run(device, &mut |_| pongs += 1).unwrap();
    let counters = device.counters();
    let gaps = counters.iter().find(|(name, _)| *name == "out_of_sequence");
    assert!(pongs == 5 && gaps.unwrap().1 > 0, "{counters:?}");
    inject(&[]);
}

/// Returns how many cases passed.
fn probe(device: &Device, server: IpAddr, names: &[&str]) -> usize {
    let peer = Peer {
        source: None,
        server: SocketAddr::new(server, handshake::PORT),
        gid: server,
        mac: None,
        mtu: Some(Mtu::Mtu256),
        marking: Default::default(),
        way: Connect::Perftest {
            verb: None,
            over_cm: true,
            transport: crate::wire::Transport::Rc,
        },
    };
    let mut cases = Case::all().unwrap();
    cases.retain(|case| names.is_empty() || names.contains(&case.name));
    let mut passed = 0;
    let wait = Some(Duration::from_secs(20));
    let result = examine((&peer, &Tap::new(device)), cases, wait, &mut |graded| {
        assert_ne!(graded.result, Grade::Fail, "{graded:?}");
        passed += usize::from(graded.result == Grade::Pass);
    });
    result.map(|()| passed).unwrap()
}

/// Plays these cases, or with none all. Returns how many passed, and the responder's recording.
fn exercise(
    runtime: &Runtime,
    [near, far]: [Attachment; 2],
    server: IpAddr,
    cases: &[&str],
) -> (usize, Vec<u8>) {
    let config = Config {
        whole_frames: true,
        ..Config::new(Declared::default())
    };
    let (responder, events) = config.build(near.path_mtu().unwrap(), runtime.seed(), near.slot);
    let responder = Server::new(responder, near, None, runtime).unwrap();
    let (stop, mut passed) = (responder.limits.signalled.clone(), 0);
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut outputs = Outputs::new(Terminal::new(std::io::sink(), true));
    (outputs.record_to(file.path(), Box::new(file.reopen().unwrap()))).unwrap();
    let clients = || {
        let device = DeviceOptions::new().start(far, runtime).unwrap();
        ping(&device, server);
        passed = probe(&device, server, cases);
        drop(device);
        stop.set(Instant::now()).unwrap();
    };
    let (ending, _) = responder.run((events, outputs), clients).unwrap();
    // The responder names what the probe did wrong on purpose.
    assert!(ending.errors.contains("icrc.mismatch"), "{ending:?}");
    (passed, fs::read(file.path()).unwrap())
}

fn in_memory(attach: impl Fn(MemoryLink, [IpAddr; 2], Mac) -> Attachment) -> [Attachment; 2] {
    let macs = [1, 2].map(|end| Mac([2, 0, 0, 0, 0, end]));
    let (near, far) = MemoryLink::pair(macs, 4200, 4096).unwrap();
    let [responder, client] = [RESPONDER, CLIENT].map(IpAddr::from);
    [
        attach(near, [responder, client], macs[1]),
        attach(far, [client, responder], macs[0]),
    ]
}

/// Each end finds the other by ARP.
fn with_frames(runtime: &Runtime) -> [Attachment; 2] {
    in_memory(|link, [own, _], _| {
        Attachment::of_own_stack(Box::new(link), (&[own], Vlans::NONE), runtime.seed()).unwrap()
    })
}

fn with_packets() -> [Attachment; 2] {
    in_memory(|link, [own, other], mac| {
        let link = Box::new(link.with_packets(vec![other]));
        Attachment::new(link, Medium::PointToPoint { peer: Some(mac) }, vec![own])
    })
}

fn open(place: Place, sharing: Sharing, own: &[[u8; 4]]) -> Attachment {
    let options = LinkOptions {
        own_addresses: own.iter().copied().map(IpAddr::from).collect(),
        ring_bytes: 4 << 20,
        ..LinkOptions::new(place, sharing)
    };
    options.open(1).unwrap().attachment
}

#[softroce_testing::needs(namespaces, tap)]
#[test]
fn the_responder_a_client_and_the_probe_work_on_every_link() {
    in_namespace(|| {
        let (runtime, usual) = (Runtime::realtime(), IpAddr::from(RESPONDER));
        let check = |ends, server| {
            let cases = ["gap-is-naked-once", "write-last-with-no-first", "bad-icrc"];
            assert_eq!(exercise(&runtime, ends, server, &cases).0, cases.len());
        };
        let named = |name: &str| Place::Interface(name.into());
        check(with_frames(&runtime), usual);
        check(with_packets(), usual);

        let udp = |host| {
            open(
                Place::Udp(vec![[127, 0, 0, host].into()]),
                Sharing::None,
                &[],
            )
        };
        check([udp(2), udp(3)], [127, 0, 0, 2].into());
        let responder = open(named("lo"), Sharing::Rest, &[]);
        let place = Place::of_process_at([127, 0, 0, 1].into()).unwrap();
        check(
            [responder, open(place, Sharing::Slot, &[])],
            [127, 0, 0, 1].into(),
        );

        veth();
        ip("address add 198.18.0.2/24 dev far");
        let responder = open(named("near"), Sharing::Rest, &[RESPONDER]);
        check([responder, open(named("far"), Sharing::Slot, &[])], usual);
        // Both have the kernel's address there.
        let ends = [Sharing::Rest, Sharing::Slot].map(|sharing| open(named("far"), sharing, &[]));
        check(ends, CLIENT.into());

        ip("link delete near");
        let responder = open(Place::Tap("tap0".into()), Sharing::Rest, &[RESPONDER]);
        ip("link set tap0 up");
        check(
            [responder, open(named("tap0"), Sharing::Slot, &[CLIENT])],
            usual,
        );

        let simulate = |seed| {
            let runtime = Runtime::simulated(seed);
            exercise(&runtime, with_frames(&runtime), usual, &[])
        };
        let first = simulate(1);
        assert!(first.0 >= 70, "{}", first.0);
        assert!(first == simulate(1), "two runs from one seed differ");
        assert!(first != simulate(2), "the seed changes nothing");
    });
}
