use super::*;
use crate::link::testbed::*;
use crate::wire::{Content, Envelope, Frame, Gid, Icmp, Icrc, Start, Vlan, Vlans};
use std::net::{IpAddr, UdpSocket};
use std::time::SystemTime;

const FAR_MAC: Mac = Mac([2, 0, 0, 0, 0, 2]);

pub fn envelope(v4: bool, tags: usize) -> Envelope {
    let ends = if v4 {
        ["198.18.0.1", "198.18.0.2"]
    } else {
        ["fd18::1", "fd18::2"]
    };
    let outer = Vlans::from(Vlan {
        tpid: 0x88a8,
        tci: 0x6007,
    });
    let vlans = [
        Vlans::NONE,
        Vlan::new(0).into(),
        outer.with(Vlan::new(9)).unwrap(),
    ];
    Envelope {
        vlans: vlans[tags],
        destination_mac: FAR_MAC,
        ..Envelope::between(ends[0].parse().unwrap(), ends[1].parse().unwrap())
    }
}

pub fn every_envelope() -> impl Iterator<Item = Envelope> {
    (0..3).flat_map(|tags| [envelope(true, tags), envelope(false, tags)])
}

fn numbered(number: u32) -> Vec<u8> {
    envelope(true, 0).frame(&number.to_be_bytes().repeat(8))
}

fn patched(mut frame: Vec<u8>, at: usize, bytes: &[u8]) -> Vec<u8> {
    frame[at..at + bytes.len()].copy_from_slice(bytes);
    frame
}

fn pair() -> (PacketLink, PacketLink) {
    veth();
    let [near, far] = ["near", "far"].map(|name| open(name, PacketOptions::default()));
    (near, far)
}

#[softroce_testing::needs(namespaces)]
#[test]
fn frames_arrive_as_they_were_sent_and_not_at_their_sender() {
    in_namespace(|| {
        let (mut near, mut far) = pair();
        let mut bystander = open("near", PacketOptions::default());
        let frames: Vec<_> = every_envelope().map(|e| e.frame(&[7; 4124])).collect();
        let before = SystemTime::now();
        send_all(&mut near, &frames);
        until(|| far.poll_event().unwrap().is_none() && is_readable(far.fd().unwrap()));
        far.receive(1, &mut |got| {
            assert_eq!(got.frame, frames[0]);
            assert!((before..=SystemTime::now()).contains(&got.time));
            assert_eq!((got.cut_from, got.checksum_offloaded), (None, false));
        })
        .unwrap();
        assert_eq!(receive_through(&mut far, &frames[5]), frames[1..]);
        send_all(&mut far, [numbered(1)]);
        assert_eq!(receive_through(&mut bystander, &numbered(1)), [numbered(1)]);
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn each_filter_takes_in_the_one_before() {
    in_namespace(|| {
        let (mut near, mut far) = pair();
        let ports = |source_port, destination_port| {
            every_envelope().map(move |e| {
                Envelope {
                    source_port,
                    destination_port,
                    ..e
                }
                .frame(&[0; 32])
            })
        };
        let v4 = |at, bytes: &[u8]| patched(numbered(0), at, bytes);
        let v6 = |next_header| patched(envelope(false, 2).frame(&[0; 32]), 28, &[next_header]);
        let with_ip_options = patched(v4(14, &[0x46]), 36, &[0, 0, 0, 0, 0x12, 0xb7]);
        let roce = ports(1, 4791).chain([v4(12, &[0x89, 0x15]), with_ip_options]);
        let (arp, swapped, later_fragment) = (v4(12, &[8, 6]), v4(12, &[0, 8]), v4(20, &[0, 9]));
        let related = ports(4791, 1)
            .chain(ports(1, 0xb712))
            .chain([
                arp,
                swapped,
                later_fragment,
                v4(14, &[0x40]),
                numbered(0)[..30].to_vec(),
                v6(17)[..64].to_vec(),
            ])
            .chain([v4(23, &[1]), v4(23, &[6]), v6(6), v6(58), v6(0)]);
        let others = ports(53, 53).chain([v4(12, &[0x88, 0xcc]), v4(23, &[47]), v6(47)]);
        let groups: [Vec<_>; 3] = [roce.collect(), related.collect(), others.collect()];
        let end = numbered(1);
        for (filter, passed) in [
            (Filter::Everything, 3),
            (Filter::Roce, 1),
            (Filter::Related, 2),
        ] {
            far.set_filter(filter).unwrap();
            send_all(&mut near, groups.concat().iter().chain([&end]));
            let expected = [groups[..passed].concat(), vec![end.clone()]].concat();
            assert_eq!(receive_through(&mut far, &end), expected, "{filter:?}");
        }
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn an_overflow_is_counted_and_placed_exactly() {
    in_namespace(|| {
        let (mut near, mut far) = pair();
        // A frame is delivered on its sender's core, so this keeps them in order.
        let mut one_core = rustix::thread::CpuSet::new();
        one_core.set(rustix::thread::sched_getcpu());
        rustix::thread::sched_setaffinity(None, &one_core).unwrap();
        let slots = far.ring_slots() as u32;
        let (mut sent, mut expected, mut gaps) = (0, 0, 0);
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..200 {
            let burst = random.u32(1..if round % 20 == 0 { 3 * slots } else { 90 });
            send_all(&mut near, (sent..sent + burst).map(numbered));
            sent += burst;
            let budget = if round >= 198 {
                usize::MAX
            } else {
                random.usize(1..100)
            };
            let mut follow = |got: Received<'_>| {
                gaps += u32::from(got.lost_before > 0);
                expected += got.lost_before as u32;
                assert_eq!(got.frame, numbered(expected));
                expected += 1;
            };
            far.receive(budget, &mut follow).unwrap();
        }
        assert_eq!(expected, sent);
        assert!(gaps > 10 && far.lost() > u64::from(slots), "{gaps} gaps");
    });
}

/// Frames that can be joined.
pub fn run_of(envelope: Envelope, packets: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let numbered = packets.iter().zip(0..).map(|(packet, number)| {
        let ip_id = envelope.ip_id.wrapping_add(number);
        Envelope { ip_id, ..envelope }.frame(packet)
    });
    numbered.collect()
}

/// Packets for one queue pair, of which the last is short.
pub fn like_packets(len: usize, count: u8) -> Vec<Vec<u8>> {
    let packet = |number| [vec![0; 12], vec![number; len - 12]].concat();
    (0..count).map(packet).chain([vec![0; 12]]).collect()
}

/// A veth leaves them joined.
pub fn send_coalesced(link: &mut PacketLink, frames: &[Vec<u8>]) {
    link.options.offload = Offload::On;
    send_all(link, frames);
    assert!(
        std::mem::replace(&mut link.options.offload, Offload::Off) == Offload::On,
        "the kernel refused"
    );
}

#[softroce_testing::needs(namespaces)]
#[test]
fn coalesced_frames_are_split_whether_or_not_they_fit_a_slot() {
    in_namespace(|| {
        let (mut near, mut far) = pair();
        for (len, count) in [(1036, 3), (4108, 15), (16, 40)] {
            for envelope in every_envelope() {
                let frames = run_of(
                    Envelope {
                        ip_id: 0xfffe,
                        ..envelope
                    },
                    &like_packets(len, count),
                );
                send_coalesced(&mut near, &frames);
                let mut got = Vec::new();
                let mut keep = |segment: Received<'_>| {
                    let parsed = Frame::parse(segment.frame, Start::Ethernet, ROCE_PORT);
                    assert_eq!(parsed.roce().unwrap().icrc(), Icrc::Good);
                    assert!(segment.checksum_offloaded);
                    got.push(segment.frame.to_vec());
                };
                until(|| far.receive(1, &mut keep).unwrap() > 0);
                assert!(got == frames, "{len} bytes in {envelope:?}");
            }
        }
    });
}

#[softroce_testing::needs(namespaces, tap)]
#[test]
fn what_the_kernel_makes_of_joined_frames_is_what_was_sent() {
    in_namespace(|| {
        let Ok(mut wire) = crate::link::TapLink::open("near", FAR_MAC) else {
            return skip("cannot make a TAP");
        };
        ip("link set near mtu 4200 addrgenmode none; link set near up");
        until(|| ip("link show near").contains("LOWER_UP"));
        let mut near = open("near", PacketOptions::default());
        let mut random = softroce_testing::seeded();
        for envelope in every_envelope() {
            let (len, count) = random.choice([(16, 150), (1036, 70), (4108, 40)]).unwrap();
            let mut frames = run_of(envelope, &like_packets(len, count));
            // Each of these must end a run, or a frame would not come out as it went in.
            for at in [
                0,
                envelope.ip_offset() + 5,
                envelope.bth_offset() - 3,
                envelope.bth_offset() - 1,
            ] {
                frames[random.usize(..usize::from(count))][at] ^= 2;
            }
            send_coalesced(&mut near, &frames);
            let mut got = Vec::new();
            until(|| {
                wire.receive(usize::MAX, &mut |frame| got.push(frame.frame.to_vec()))
                    .unwrap();
                got.len() >= frames.len()
            });
            let checksum = envelope.bth_offset() - 2;
            let changed = got.iter().zip(&frames).filter(|(got, sent)| got != sent);
            let joined = changed.inspect(|(got, sent)| {
                let mut headers = etherparse::PacketHeaders::from_ethernet_slice(sent).unwrap();
                let (mut udp, payload) =
                    (headers.transport.take().unwrap(), headers.payload.slice());
                match headers.net.unwrap() {
                    etherparse::NetHeaders::Ipv4(ip, _) => {
                        udp.update_checksum_ipv4(&ip, payload).unwrap()
                    }
                    net => udp
                        .update_checksum_ipv6(net.ipv6_ref().unwrap().0, payload)
                        .unwrap(),
                }
                let right = udp.udp().unwrap().checksum.to_be_bytes();
                assert!(
                    **got == patched(sent.to_vec(), checksum, &right)
                        && sent[checksum..][..2] == [0; 2]
                );
            });
            assert!(joined.count() > frames.len() / 2, "{envelope:?}");
        }
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn what_neither_slot_nor_queue_can_hold_is_told_of() {
    in_namespace(|| {
        let (mut near, mut far) = pair();
        sockopt::set_socket_recv_buffer_size(&far.main.socket, 0).unwrap();
        ip("link set near mtu 9000; link set far mtu 9000");
        let jumbo = envelope(true, 1).frame(&[1; 8000]);
        // The first fills the queue.
        send_all(&mut near, [&jumbo, &jumbo]);
        send_coalesced(
            &mut near,
            &run_of(envelope(true, 0), &vec![vec![0; 2000]; 7]),
        );
        send_all(&mut near, [numbered(0)]);
        let mut got = Vec::new();
        until(|| {
            far.receive(9, &mut |frame| {
                got.push((frame.cut_from, frame.lost_before))
            })
            .unwrap();
            got.len() == 5
        });
        let whole = (None, 0);
        assert_eq!(
            got,
            [whole, (Some(jumbo.len()), 0), whole, whole, (None, 5)]
        );
        assert_eq!(far.lost(), 5);
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn it_survives_a_link_that_drops_and_an_interface_that_is_recreated() {
    in_namespace(|| {
        use LinkEvent::*;
        let (mut near, mut far) = pair();
        let one = batch_of([numbered(0)]);
        for side in ["near", "far"] {
            ip(&format!("link set {side} down"));
            assert_eq!(events_through(&mut far, Down), [Down]);
            assert_eq!(
                far.send(&one).unwrap_err().kind(),
                io::ErrorKind::NetworkDown
            );
            // The kernel tells of no carrier loss that is over before it gets to it.
            events_through(&mut near, Down);
            ip(&format!("link set {side} up"));
            assert_eq!(events_through(&mut far, Up), [Up]);
            events_through(&mut near, Up);
            send_all(&mut near, [numbered(0)]);
            receive_through(&mut far, &numbered(0));
        }
        ip("link del far");
        assert_eq!(
            far.send(&one).unwrap_err().kind(),
            io::ErrorKind::NetworkDown
        );
        assert_eq!(events_through(&mut far, Removed), [Down, Removed]);
        veth();
        assert_eq!(events_through(&mut far, Up), [Recreated, Up]);
        events_through(&mut near, Recreated);
        until(|| near.poll_event().is_ok() && near.send(&one).is_ok());
        receive_through(&mut far, &numbered(0));
        assert!(ip("-details link show far").contains("promiscuity 1"));
        assert!(UdpSocket::bind("0.0.0.0:4791").is_err());
        ip("link set far mtu 1500");
        assert_eq!(
            events_through(&mut far, MtuChanged(1500)),
            [MtuChanged(1500)]
        );
        until(|| far.poll_event().unwrap().is_none() && !is_readable(far.fd().unwrap()));
    });
}

#[softroce_testing::needs(namespaces, tc)]
#[test]
fn the_sender_learns_why_a_frame_did_not_go() {
    in_namespace(|| {
        let (mut near, _far) = pair();
        let mut batch = batch_of([numbered(0), vec![0; 5000], vec![0; 3]]);
        assert_eq!(near.send(&batch).unwrap(), 1);
        for _ in 0..2 {
            batch.consume(1);
            assert_eq!(
                near.send(&batch).unwrap_err().kind(),
                io::ErrorKind::InvalidInput
            );
        }
        let queue = "qdisc add dev near root tbf rate 8bit burst 200 limit 200";
        let tc = std::process::Command::new("tc")
            .args(queue.split(' '))
            .output();
        if !tc.is_ok_and(|output| output.status.success()) {
            return skip("there is no tc, or no tbf");
        }
        let batch = batch_of((0..20).map(numbered));
        assert!(near.send(&batch).unwrap() < 20);
        assert_eq!(
            near.send(&batch).unwrap_err().kind(),
            io::ErrorKind::WouldBlock
        );
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn the_kernel_sends_port_unreachable_only_for_a_port_that_we_do_not_hold() {
    in_namespace(|| {
        let (mut near, far) = pair();
        assert!(far.port_problem().is_none());
        ip(
            "addr add 198.18.0.2/24 dev far; addr add fd18::2/64 dev far nodad; \
            neigh add 198.18.0.1 lladdr 02:00:00:00:00:01 dev far; \
            neigh add fd18::1 lladdr 02:00:00:00:00:01 dev far",
        );
        for (source, destination) in [("198.18.0.1", "198.18.0.2"), ("fd18::1", "fd18::2")] {
            let ethernet = || etherparse::PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], FAR_MAC.0);
            let datagram = |port| {
                let ip = match (source.parse().unwrap(), destination.parse().unwrap()) {
                    (IpAddr::V4(from), IpAddr::V4(to)) => {
                        ethernet().ipv4(from.octets(), to.octets(), 9)
                    }
                    (from, to) => ethernet().ipv6(Gid::from(from).0, Gid::from(to).0, 9),
                };
                let mut frame = Vec::new();
                ip.udp(1, port).write(&mut frame, &[]).unwrap();
                frame
            };
            // The first message back quotes the first datagram that was refused.
            send_all(&mut near, [datagram(4791), datagram(4792)]);
            let mut refused = Vec::new();
            until(|| {
                let mut note = |got: Received<'_>| {
                    let frame = Frame::parse(got.frame, Start::Ethernet, ROCE_PORT);
                    if let Content::Icmp(icmp @ Icmp { kind: 1 | 3, .. }) = frame.content {
                        refused.push(Frame::parse(icmp.body, Start::Ip, 4792).roce().is_some());
                    }
                };
                near.receive(9, &mut note).unwrap();
                !refused.is_empty()
            });
            assert_eq!(refused, [true]);
        }
        let second = open("far", PacketOptions::default());
        assert!(matches!(
            second.port_problem(),
            Some(Problem::PortTaken { port: 4791, .. })
        ));
    });
}

#[softroce_testing::needs(namespaces)]
#[test]
fn opening_says_what_is_missing() {
    in_namespace(|| {
        veth();
        let fix = |name| {
            PacketLink::open(name, PacketOptions::default())
                .unwrap_err()
                .fix()
                .unwrap()
        };
        assert_eq!(fix("a-name-too-long-for-linux").matches("near").count(), 1);
        let huge = PacketOptions {
            ring_bytes: usize::MAX,
            ..PacketOptions::default()
        };
        let refusal = PacketLink::open("far", huge).unwrap_err().to_string();
        assert!(refusal.contains("smaller than 4 GiB"), "{refusal}");
        let mut capabilities = rustix::thread::capabilities(None).unwrap();
        capabilities.effective = rustix::thread::CapabilitySet::empty();
        rustix::thread::set_capabilities(None, capabilities).unwrap();
        assert!(fix("far").contains("sudo setcap cap_net_raw+ep "));
    });
}
