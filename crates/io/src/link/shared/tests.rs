use super::*;
use crate::connect::cm::Transmit;
use crate::link::testbed::{self, in_namespace, ip, until, veth};
use crate::link::{Interface, PacketOptions};
use crate::transport::{Address, Outbox, Path, Route, Series};
use crate::wire::cm::{CommId, Mad, Message, PortSpace, Req, Rtu, ServiceId, SidrRep};
use crate::wire::{Bth, Envelope, Headers, Opcode, Psn, Qpn};

const HOST: IpAddr = IpAddr::V4(std::net::Ipv4Addr::LOCALHOST);

/// Processes of an interface that no other test has.
fn members<const N: usize>() -> [(Arc<Share>, SharedLink); N] {
    let place = format!("test-{:x}", fastrand::u64(..));
    std::array::from_fn(|_| {
        let share = Share::take(Some(&place)).unwrap();
        (
            Arc::clone(&share),
            SharedLink::new(share, Uplink::None).unwrap(),
        )
    })
}

fn data(qpn: u32, len: usize) -> Vec<u8> {
    let packet =
        Headers::new(Opcode::SEND_ONLY, Qpn::new(qpn), Psn::new(0)).with_payload(&vec![7; len]);
    Envelope::between(HOST, HOST).frame(&packet)
}

fn message(message: impl Into<Message>) -> Vec<u8> {
    let transmit = Transmit {
        source: HOST,
        destination: HOST,
        mad: Mad::new(1, message),
    };
    Envelope::between(HOST, HOST).frame(&transmit.packet(Psn::new(0)))
}

fn send(link: &mut dyn Link, frame: &[u8]) -> io::Result<usize> {
    let mut batch = Batch::new();
    batch.push(frame);
    link.send(&batch)
}

fn count(link: &mut SharedLink) -> usize {
    link.receive(1 << 20, &mut |_| ()).unwrap()
}

#[test]
fn each_frame_reaches_one_process() {
    let mut all = members::<3>();
    let [claimed, free] = [7174, 7175].map(|port| ServiceId::new(PortSpace::Tcp, port));
    let _claim = all[2].0.claim(claimed).unwrap().unwrap();
    assert!(all[0].0.claim(claimed).unwrap().is_none());
    let request = |service| {
        message(Req {
            service,
            ..Req::default()
        })
    };
    let reply = |id| {
        message(Rtu {
            remote_id: CommId(id),
            ..Rtu::default()
        })
    };
    for (frame, expected) in [
        (data(0x03_0011, 4), [0, 0, 1]),
        (data(0x02_0011, 4), [0, 1, 0]),
        (data(0x09_0011, 4), [0, 1, 0]),
        (request(claimed), [0, 0, 1]),
        (request(free), [1, 0, 0]),
        (reply(0x0300_0001), [0, 0, 1]),
        (reply(0x0900_0001), [1, 0, 0]),
    ] {
        send(&mut all[1].1, &frame).unwrap();
        assert_eq!(all.each_mut().map(|(_, link)| count(link)), expected);
    }
}

#[test]
fn the_next_process_answers_once_the_first_has_gone() {
    let [first, (_, mut second)] = members();
    drop(first);
    send(&mut second, &message(Req::default())).unwrap();
    assert_eq!(count(&mut second), 1);
}

#[test]
fn a_full_queue_holds_the_sender_back_and_loses_nothing() {
    let [(_, mut near), (_, mut far)] = members();
    let frame = data(0x02_0011, 4096);
    let (mut sent, mut received) = (0, 0);
    while sent < 5000 {
        match send(&mut near, &frame) {
            Ok(count) => sent += count,
            Err(error) => {
                assert_eq!(error.kind(), io::ErrorKind::WouldBlock);
                received += count(&mut far);
            }
        }
    }
    assert!(received > 0);
    received += count(&mut far) + count(&mut near) + count(&mut far);
    assert_eq!(received, sent);
}

#[test]
fn a_series_arrives_as_its_packets() {
    let [(_, mut near), (_, mut far)] = members();
    let route = Route::new(&Address::new(HOST, HOST), Qpn::new(0x02_0011), 0xc000);
    // Whoever wrote first has made itself known.
    send(&mut near, &data(0x02_0011, 4)).unwrap();
    assert_eq!(count(&mut far), 1);
    for (mtu, offered, taken) in [(4096, 15, 15), (4096, 16, 15), (256, 2, 2), (256, 300, 255)] {
        let mut bth = Bth::new(Opcode::WRITE_MIDDLE, route.dest_qpn, Psn::new(Psn::MAX));
        bth.ack_req = true;
        let payloads = near
            .reserve_series(
                &route,
                Series {
                    bth,
                    count: offered,
                },
                mtu,
            )
            .unwrap();
        (0..=255)
            .zip(payloads.chunks_mut(mtu))
            .for_each(|(byte, payload)| payload.fill(byte));
        near.commit();
        assert_eq!(near.send_packets(), taken as usize);
        let expected = (0..taken).map(|index| {
            let mut headers = Headers::new(bth.opcode, route.dest_qpn, bth.psn + index);
            headers.bth.ack_req = index + 1 == offered;
            (
                Path::along(&route),
                headers.with_payload(&vec![index as u8; mtu]),
            )
        });
        let mut arrived = Vec::new();
        far.receive_packets(1, &mut |path, parts| {
            arrived.push((*path, parts.joined().to_vec()))
        });
        assert!(arrived.into_iter().eq(expected), "{offered} of {mtu} bytes");
    }
}

/// Processes that share UDP sockets on `near`, and a host at the other end of the wire.
struct UdpBench {
    members: Vec<(Arc<Share>, SharedLink)>,
    far: PacketLink,
}

impl UdpBench {
    const FAMILIES: [[&str; 2]; 2] = [["198.18.0.2", "198.18.0.1"], ["fd18::2", "fd18::1"]];

    fn new() -> UdpBench {
        veth();
        ip("address add 198.18.0.1/24 dev near; address add fd18::1/64 dev near nodad");
        let options = PacketOptions {
            own_mac: Some(Mac([2, 0, 0, 0, 0, 2])),
            ..PacketOptions::default()
        };
        UdpBench {
            members: Vec::new(),
            far: testbed::open("far", options),
        }
    }

    fn start(&mut self) {
        let share = Share::take(Some("near")).unwrap();
        let udp = UdpLink::open_on(&Interface::find("near").unwrap(), ROCE_PORT, true).unwrap();
        let addresses = udp.addresses();
        let link = SharedLink::new(Arc::clone(&share), Uplink::Udp(Box::new(udp), addresses));
        self.members.push((share, link.unwrap()));
    }

    /// Waits until `frames` all get to one member, in both families, while only `running` run.
    /// Each has a source port of its own, so the kernel's hash alone would scatter them.
    #[track_caller]
    fn assert_reaches(&mut self, member: usize, running: &[usize], frames: &[Vec<u8>]) {
        const COPIES: u16 = 16;
        let mut round = 0;
        until(|| {
            round += 1;
            for [from, to] in Self::FAMILIES {
                for (frame, copy) in frames
                    .iter()
                    .flat_map(|frame| (0..COPIES).map(move |copy| (frame, copy)))
                {
                    let envelope = Envelope {
                        destination_mac: Mac([2, 0, 0, 0, 0, 1]),
                        source_port: round * COPIES + copy,
                        ..Envelope::between(from.parse().unwrap(), to.parse().unwrap())
                    };
                    send(
                        &mut self.far,
                        &envelope.frame(parse(frame).roce().unwrap().transport()),
                    )
                    .unwrap();
                }
            }
            let mut arrived = 0;
            // The member goes first, so what others pass on comes too late to count.
            for &index in [member]
                .iter()
                .chain(running.iter().filter(|index| **index != member))
            {
                let mut count = |got: Received<'_>| {
                    let port = parse(got.frame).roce().unwrap().udp.unwrap().source_port;
                    arrived += usize::from(index == member && port / COPIES == round);
                };
                self.members[index].1.receive(1 << 20, &mut count).unwrap();
            }
            arrived == frames.len() * Self::FAMILIES.len() * usize::from(COPIES)
        });
    }
}

#[softroce_testing::needs(namespaces)]
#[test]
fn a_stopped_process_holds_up_no_other() {
    in_namespace(|| {
        let service = ServiceId::new(PortSpace::Tcp, 7174);
        let for_slot = |slot: u32| {
            let remote_id = CommId(slot << 24 | 5);
            vec![
                data(slot << 16 | 0x11, 4),
                message(Rtu {
                    remote_id,
                    ..Rtu::default()
                }),
                message(SidrRep {
                    request_id: remote_id,
                    ..SidrRep::default()
                }),
            ]
        };
        let request = [message(Req {
            service,
            ..Req::default()
        })];
        let mut bench = UdpBench::new();
        // The second never runs.
        (0..4).for_each(|_| bench.start());
        let _claim = bench.members[2].0.claim(service).unwrap().unwrap();
        for member in [0, 2, 3] {
            bench.assert_reaches(member, &[0, 2, 3], &for_slot(member as u32 + 1));
        }
        bench.assert_reaches(2, &[0, 2, 3], &request);

        // The kernel moves the last socket to the place of the first.
        bench.members.remove(0);
        bench.assert_reaches(2, &[1, 2], &for_slot(4));
        bench.assert_reaches(1, &[1, 2], &for_slot(3));

        // A newcomer needs no help from the others, and once it stops they need none from it.
        bench.start();
        bench.assert_reaches(3, &[3], &for_slot(1));
        bench.assert_reaches(1, &[1], &[for_slot(3), request.to_vec()].concat());
    });
}
