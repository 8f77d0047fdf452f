//! The commands and the in-process requester on a simulated bus. The design is our own responder or
//! requester here; tools/ has the tests with Verilog.

use std::io::Read;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use softroce::sim::{Cable, Completion, End, Request, Requester, Simulator, parse_start};
use softroce::verbs::{Remote, Status};

const DESIGN: &str = "198.18.0.10";
const QP: &str = "--qp qpn=0x11,peer-qpn=0x22,psn=0x100";
const REGION: &str = "--mr va=0x10000,len=1M,rkey=0x1234";
const CYCLE: Duration = Duration::from_nanos(4);
/// Bounds each loop on the wall clock.
const TIMEOUT: Duration = Duration::from_secs(120);

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}

fn responder(options: &str, start: &str) -> Simulator {
    softroce::cli::simulator(&words(&format!("--quiet {options}")), start).unwrap()
}

fn requester(options: &str, start: &str) -> Requester {
    softroce::cli::requester(&words(options), start).unwrap()
}

/// Two ends on a bus of 8 bytes a cycle.
struct Bus<A, B> {
    ends: (A, B),
    now: Duration,
    /// The frame on its way from each end, and when it will have arrived.
    under_way: [Option<(Duration, Vec<u8>)>; 2],
}

impl<A: End, B: End> Bus<A, B> {
    fn new(first: A, second: B) -> Self {
        Bus {
            ends: (first, second),
            now: Duration::ZERO,
            under_way: [None, None],
        }
    }

    fn run_until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        while !is_done(self) {
            assert!(start.elapsed() < TIMEOUT, "{}", self.ends.0.take_log());
            let (now, ends): (_, [&mut dyn End; 2]) =
                (self.now, [&mut self.ends.0, &mut self.ends.1]);
            let mut next = now + 25 * CYCLE;
            for (from, slot) in self.under_way.iter_mut().enumerate() {
                if let Some((_, frame)) = slot.take_if(|(end, _)| *end <= now) {
                    ends[1 - from].receive(now, &frame);
                }
                if slot.is_none() && ends[from].next_wake().is_some_and(|wake| wake <= now) {
                    let frame = ends[from].transmit(now);
                    *slot = frame.map(|it| (now + CYCLE * it.len().div_ceil(8) as u32, it));
                }
            }
            for (end, slot) in ends.into_iter().zip(&self.under_way) {
                let due = slot.as_ref().map(|it| it.0).or_else(|| end.next_wake());
                next = next.min(due.unwrap_or(next));
            }
            self.now = next.max(now + CYCLE);
        }
    }
}

/// A design on a cable.
struct Bench<D> {
    bus: Bus<Cable, D>,
    path: PathBuf,
    _folder: tempfile::TempDir,
}

/// A command's exit status, and all that it printed.
type Ending = (Option<i32>, String);

fn ending(mut child: Child) -> Ending {
    let mut text = String::new();
    child
        .stdout
        .take()
        .unwrap()
        .read_to_string(&mut text)
        .unwrap();
    child
        .stderr
        .take()
        .unwrap()
        .read_to_string(&mut text)
        .unwrap();
    (child.wait().unwrap().code(), text)
}

impl<D: End> Bench<D> {
    fn new(design: D, start: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a cable");
        let cable = Cable::listen(&path, parse_start(start).unwrap()).unwrap();
        Bench {
            bus: Bus::new(cable, design),
            path,
            _folder: folder,
        }
    }

    fn spawn(&self, command: &str) -> Child {
        let (program, options) = match command.strip_prefix("responder") {
            Some(options) => (env!("CARGO_BIN_EXE_softroce-responder"), options),
            None => (env!("CARGO_BIN_EXE_softroce"), command),
        };
        let mut command = Command::new(program);
        command
            .args(words(options))
            .args(["--ip", "198.18.0.1", "--sim"])
            .arg(&self.path);
        (command.stdout(Stdio::piped()).stderr(Stdio::piped()))
            .spawn()
            .unwrap()
    }

    fn attach(&mut self, command: &str) -> Child {
        let child = self.spawn(command);
        assert!(self.bus.ends.0.wait_for_command(TIMEOUT));
        child
    }

    fn finish(&mut self, mut child: Child) -> Ending {
        self.bus
            .run_until(|bus| bus.ends.0.attached() == 0 && child.try_wait().unwrap().is_some());
        ending(child)
    }

    fn run(&mut self, command: &str) -> Ending {
        let child = self.attach(command);
        self.finish(child)
    }
}

#[track_caller]
fn assert_ends((status, text): Ending, expected: i32, part: &str) {
    assert!(
        status == Some(expected) && text.contains(part),
        "{status:?}\n{text}"
    );
}

#[test]
fn commands_come_and_go_and_measure_in_simulator_time() {
    let mut bench = Bench::new(responder(&format!("--ip {DESIGN}"), "ethernet"), "ethernet");
    assert_ends(
        bench.run(&format!("ping {DESIGN} -C 2 -S 5000")),
        0,
        "ping 1, intact",
    );
    let (status, text) = bench.run(&format!("bench write_bw {DESIGN} -R --json"));
    let document: serde_json::Value = serde_json::from_str(&text).expect(&text);
    // The bus carries 16 Gb/s, headers included.
    let rate = document["results"][0]["gigabits_per_second"]
        .as_f64()
        .unwrap();
    assert!(status == Some(0) && (8.0..16.0).contains(&rate), "{text}");
    assert_eq!(bench.bus.ends.0.detached(), 2);
    assert_eq!(bench.bus.ends.1.finish(bench.bus.now), Ok(vec![]));
}

#[test]
fn frames_may_start_at_any_header() {
    for start in ["ethernet", "ip", "bth"] {
        let mut bench = Bench::new(
            responder(&format!("--ip {DESIGN} {QP} {REGION}"), start),
            start,
        );
        let ending = bench.run(&format!(
            "bench write_bw {DESIGN} {QP} {REGION} -s 3000 --check"
        ));
        assert_ends(ending, 0, "data checked");
        assert_eq!(bench.bus.ends.1.finish(bench.bus.now), Ok(vec![]));
    }
}

#[test]
fn a_design_with_only_cm_is_benched_and_pinged() {
    let mut bench = Bench::new(
        responder(&format!("--ip {DESIGN} {REGION}"), "ethernet"),
        "ethernet",
    );
    assert_ends(
        bench.run(&format!("bench write_bw {DESIGN} -R {REGION} --check")),
        0,
        "data checked",
    );
    assert_ends(
        bench.run(&format!("ping {DESIGN} {REGION}")),
        0,
        "ping 2, intact",
    );
}

#[test]
fn the_whole_probe_takes_few_cycles_and_the_simulation_s_end_fails_no_case() {
    let design = responder(&format!("--ip {DESIGN} {REGION}"), "ethernet");
    let mut bench = Bench::new(design, "ethernet");
    let probe = format!("probe {DESIGN} -R {REGION} -m 1024");
    assert_ends(bench.run(&probe), 0, " 0 failed");
    // Three minutes of a core that runs 12,000 cycles a second.
    let time = bench.bus.now;
    assert!(time < CYCLE * 12_000 * 180, "{time:?}");

    let child = bench.attach(&probe);
    bench.bus.run_until(|bus| bus.now > time + time / 2);
    bench.bus.ends.0.close();
    let ended = ending(child);
    assert!(!ended.1.contains("FAIL"), "{}", ended.1);
    assert_ends(ended, 2, "has ended");
    let refused = ending(bench.spawn(&format!("probe {DESIGN}")));
    assert_ends(refused, 2, "no TCP handshake");
}

#[test]
fn a_simulation_that_stands_still_causes_no_retransmission() {
    let mut bench = Bench::new(
        responder(&format!("--ip {DESIGN} {QP} {REGION}"), "ethernet"),
        "ethernet",
    );
    // Eight of these timeouts are 2 ms.
    let child = bench.attach(&format!("bench write_bw {DESIGN} {QP} {REGION} -s 4K -u 6"));
    bench.bus.run_until(|bus| {
        bus.under_way[0]
            .as_ref()
            .is_some_and(|it| it.1.len() > 1024)
    });
    std::thread::sleep(Duration::from_millis(100));
    assert_ends(bench.finish(child), 0, "4096");
    let design = &mut bench.bus.ends.1;
    assert_eq!(design.finish(bench.bus.now), Ok(vec![]));
    let log = design.take_log();
    assert!(
        log.contains("40 executed") && log.contains("0 duplicate"),
        "{log}"
    );
}

#[test]
fn a_simulation_that_races_ahead_causes_no_false_silence() {
    let design = responder(&format!("--ip {DESIGN} {QP} {REGION}"), "ip");
    let mut bench = Bench::new(design, "ip");
    let probe = format!("probe {DESIGN} {QP} {REGION} --case write-only --wait 1ms");
    let child = bench.attach(&probe);
    bench.bus.run_until(|bus| {
        let is_idle = bus.under_way[0].is_none();
        bus.now += Duration::from_micros(10) * u32::from(is_idle);
        !is_idle
    });
    assert_ends(bench.finish(child), 0, "1 passed, 0 failed");
}

#[test]
fn a_silent_design_is_named_when_the_retries_are_over() {
    let deaf = format!("--ip {DESIGN} {QP} --fault drop,every=1,again=100");
    let mut bench = Bench::new(responder(&deaf, "ethernet"), "ethernet");
    let ending = bench.run(&format!("ping {DESIGN} {QP} {REGION} -u 11"));
    assert_ends(ending, 1, "[retry.exceeded]");
}

#[test]
fn what_is_in_the_way_is_named() {
    let mut bench = Bench::new(
        responder(&format!("--ip {DESIGN} {QP} {REGION}"), "ethernet"),
        "ethernet",
    );
    assert_ends(bench.run("ping 198.18.0.11"), 1, "did not answer ARP");
    assert!(
        bench.bus.now < Duration::from_millis(20),
        "{:?}",
        bench.bus.now
    );
    assert_ends(
        ending(bench.spawn(&format!("bench write_bw {DESIGN}"))),
        2,
        "no TCP handshake",
    );

    let first = bench.attach(&format!(
        "bench write_bw {DESIGN} {QP} {REGION} -n 100000000"
    ));
    let mut second = bench.spawn(&format!("ping {DESIGN}"));
    bench
        .bus
        .run_until(|_| second.try_wait().unwrap().is_some());
    assert_ends(ending(second), 2, "give this one another --ip");

    bench.bus.ends.0.close();
    assert_ends(ending(first), 2, "has ended");
    assert_ends(
        ending(bench.spawn(&format!("ping {DESIGN}"))),
        2,
        "start the test bench first",
    );
}

fn completions<A: End>(bus: &mut Bus<A, Requester>) -> Vec<Completion> {
    bus.run_until(|bus| bus.ends.1.outstanding() == 0);
    std::iter::from_fn(|| bus.ends.1.poll()).collect()
}

#[test]
fn the_responder_serves_a_design_until_the_simulation_ends() {
    let options = format!("198.18.0.1 --ip {DESIGN} {QP}");
    let mut bench = Bench::new(requester(&options, "ethernet"), "ethernet");
    let child = bench.attach(&format!("responder {QP} {REGION} --fault drop,nth=2"));
    let write = Request::Write(Remote::new(0x10000, 0x1234), vec![7; 5000], None);
    bench.bus.ends.1.post(write).unwrap();
    assert_eq!(completions(&mut bench.bus)[0].status, Status::Success);
    bench.bus.ends.0.close();
    assert_ends(ending(child), 0, "5 executed");
}

#[test]
fn a_short_frame_is_padded_as_on_a_wire() {
    let mut requester = requester(&format!("{DESIGN} --ip 198.18.0.1 {QP}"), "ethernet");
    let arp = requester.transmit(Duration::ZERO).unwrap();
    assert_eq!((&arp[12..14], &arp[42..]), (&[8, 6][..], &[0; 18][..]));
}

#[test]
fn the_requester_has_every_operation() {
    for (start, numbers) in [("ethernet", QP), ("ip", QP), ("bth", QP), ("ethernet", "")] {
        let design = responder(&format!("--ip {DESIGN} {numbers} {REGION}"), start);
        let options =
            format!("{DESIGN} --ip 198.18.0.1 {numbers} --fault drop,dir=out,op=write,nth=3");
        let mut bus = Bus::new(design, requester(&options, start));
        let (at, data) = (
            Remote::new(0x10000, 0x1234),
            Vec::from_iter((0..5000).map(|it| it as u8)),
        );
        let requests = [
            Request::Write(at, data.clone(), Some(9)),
            Request::Read(at, 5000),
            Request::CompareSwap(at.offset(8192), 0, 40),
            Request::FetchAdd(at.offset(8192), 2),
            Request::Read(at.offset(8192), 8),
            Request::Read(Remote::new(0x10000, 0x4321), 8),
            Request::Send(Vec::new(), None),
        ];
        requests
            .into_iter()
            .for_each(|it| _ = bus.ends.1.post(it).unwrap());
        let done = completions(&mut bus);
        let statuses = Vec::from_iter(done.iter().map(|it| (it.id, it.status as u8)));
        assert_eq!(
            statuses,
            [(1, 0), (2, 0), (3, 0), (4, 0), (5, 0), (6, 10), (7, 5)],
            "{done:?}"
        );
        assert_eq!(done[1].data, data);
        assert_eq!(done[3].data, 40u64.to_ne_bytes());
        assert_eq!(done[4].data, 42u64.to_ne_bytes());
        assert_eq!(bus.ends.1.finish().unwrap().len(), 1);
    }
}

#[test]
fn the_requester_gets_the_designs_messages_and_immediates() {
    let design = requester(
        "198.18.0.1 --ip 198.18.0.10 --qp qpn=0x22,peer-qpn=0x11,psn=0,send-psn=0x100",
        "ethernet",
    );
    let mut bus = Bus::new(
        requester(
            &format!("{DESIGN} --ip 198.18.0.1 {QP} {REGION}"),
            "ethernet",
        ),
        design,
    );
    // The second takes in more messages than there are receives.
    bus.ends
        .1
        .post(Request::Write(
            Remote::new(0x10004, 0x1234),
            b"written".into(),
            Some(5),
        ))
        .unwrap();
    (0..10).for_each(|it| {
        _ = bus
            .ends
            .1
            .post(Request::Send(vec![it; 2000], None))
            .unwrap()
    });
    assert!(
        completions(&mut bus)
            .iter()
            .all(|it| it.status == Status::Success)
    );
    let ours = &mut bus.ends.0;
    let received = Vec::from_iter(std::iter::from_fn(|| ours.poll()));
    assert_eq!(
        (received.len(), received[0].immediate, received[0].len),
        (11, Some(5), 7)
    );
    assert_eq!(
        (received[10].id, &received[10].data[..]),
        (0, &[9; 2000][..])
    );
    let (region, offset) = ours.locate(0x1234, 0x10004).unwrap();
    assert_eq!(region.to_vec(offset, 7).unwrap(), b"written");
}

#[test]
fn a_requester_whose_design_is_silent_does_not_pass() {
    let options = format!("{DESIGN} --ip 198.18.0.1 {QP} --mac 02:00:00:00:00:01");
    let deaf = || {
        responder(
            &format!("--ip {DESIGN} {QP} --fault drop,every=1,again=100"),
            "ethernet",
        )
    };
    let mut bus = Bus::new(deaf(), requester(&options, "ethernet"));
    bus.ends.1.post(Request::Send(vec![1], None)).unwrap();
    assert_eq!(completions(&mut bus)[0].status, Status::RetryExceeded);
    assert_eq!(bus.ends.1.finish(), Ok(vec!["retry.exceeded".to_owned()]));

    let mut unfinished = requester(&options, "ethernet");
    unfinished.post(Request::Send(vec![1], None)).unwrap();
    assert_eq!(
        unfinished.finish(),
        Err("1 of 1 requests have not completed".to_owned())
    );
}
