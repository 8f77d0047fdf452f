//! XRC: one sending queue pair reaches every shared receive queue of the peer's domain.

use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use softroce::offline::{Capture, Severity};
use softroce_testing::needs;

use super::*;

/// A shared receive queue, with a protection domain and a completion queue of its own.
struct Queue {
    srq: SharedReceiveQueue,
    cq: CompletionQueue,
    region: Region,
    number: u32,
}

impl Queue {
    fn new(device: &Device, xrc: &XrcDomain) -> Queue {
        let (domain, cq) = (device.create_domain(), device.create_cq(16).unwrap());
        let srq = xrc.create_srq(&domain, &cq, 16).unwrap();
        Queue {
            number: srq.number().unwrap(),
            region: domain.register(REGION_LEN, Access::all()).unwrap(),
            srq,
            cq,
        }
    }

    fn expect_message(&self) {
        let receive = ReceiveRequest::new(&self.region);
        self.srq.post_receive(&[receive]).unwrap();
    }

    fn arrival(&self) -> Completion {
        self.cq.wait(TIMEOUT).unwrap().into_result().unwrap()
    }
}

struct Connection {
    near: End,
    far: Device,
    target: QueuePair,
    queues: [Queue; 2],
}

impl Connection {
    /// It is made by the connection manager, and its packets carry up to 1,024 bytes.
    fn new(options: DeviceOptions) -> Connection {
        let (near, far) = options.pair().unwrap();
        let (near, xrc) = (End::new(&near, Transport::Xrc), far.create_xrc_domain());
        let (target, listener) = (xrc.create_qp().unwrap(), far.listen(0).unwrap());
        let to = SocketAddr::new(far.addresses()[0], listener.port());
        let options = CmOptions::new().mtu(Mtu::Mtu1024).ack_timeout(19);
        std::thread::scope(|scope| {
            let client = scope.spawn(|| near.qp.connect(to, &options));
            let request = listener.next_request(TIMEOUT).unwrap();
            request.accept(&target, &options).unwrap();
            client.join().unwrap().unwrap();
        });
        Connection {
            queues: [(); 2].map(|()| Queue::new(&far, &xrc)),
            near,
            far,
            target,
        }
    }

    /// Draws every opcode but those with an invalidation.
    fn tour(&self) {
        let near = &self.near;
        for (len, queue) in [5, 2500].into_iter().zip(&self.queues) {
            let run = |request: SendRequest<'_>| near.run(request.srq_number(queue.number));
            let (data, at) = (|| near.region.slice(0, len), queue.region.remote(8192));
            let bytes = near.fill(len);
            for (request, immediate) in [
                (SendRequest::send(data()), None),
                (SendRequest::send(data()).immediate(7), Some(7)),
                (SendRequest::write(data(), at).immediate(8), Some(8)),
            ] {
                queue.expect_message();
                run(request);
                let got = queue.arrival();
                let found = (got.qpn(), got.byte_len(), got.immediate());
                assert_eq!(found, (self.target.qpn(), len, immediate));
            }
            assert_eq!(queue.region.to_vec(0, len).unwrap(), bytes);
            run(SendRequest::write(data(), at));
            run(SendRequest::read(near.region.slice(4096, len), at));
            assert_eq!(near.bytes(4096, len), bytes);
            let (word, at) = (|| near.region.slice(0, 8), queue.region.remote(4096));
            run(SendRequest::fetch_add(word(), at, 5));
            run(SendRequest::compare_swap(word(), at, 5, 9));
            assert_eq!(near.bytes(0, 8), 5u64.to_ne_bytes());
            assert_eq!(queue.region.to_vec(4096, 8).unwrap(), 9u64.to_ne_bytes());
        }
    }
}

fn recorded_tour() -> (Connection, tempfile::NamedTempFile) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let connection = Connection::new(DeviceOptions::new().record(file.path()));
    connection.tour();
    connection.near.device.flush(TIMEOUT).unwrap();
    (connection, file)
}

#[test]
fn every_operation_reaches_the_queue_that_it_names_and_checks_clean() {
    let (_connection, file) = recorded_tour();
    let report = Capture::file(file.path()).check().unwrap();
    let is_clean = (report.findings().iter()).all(|it| it.severity == Severity::Note);
    assert!(
        is_clean && report.to_string().contains("41 RoCE packets"),
        "{report}"
    );
}

#[test]
fn a_queue_of_another_domain_is_out_of_reach() {
    let it = Connection::new(DeviceOptions::new());
    let foreign = Queue::new(&it.far, &it.far.create_xrc_domain());
    foreign.expect_message();
    let send = SendRequest::send_inline(b"data").srq_number(foreign.number);
    failed(
        it.near.finish(send),
        Status::RemoteAccess,
        "nak.remote-access",
    );
    dropped(&it.far, "srq.unknown");
    assert_eq!(foreign.region.to_vec(0, 4).unwrap(), [0; 4]);
}

#[test]
fn a_request_reaches_only_the_regions_of_its_queue() {
    let it = Connection::new(DeviceOptions::new());
    let [named, other] = &it.queues;
    let write = SendRequest::write_inline(b"data", other.region.remote(0));
    let done = it.near.finish(write.srq_number(named.number));
    failed(done, Status::RemoteAccess, "nak.remote-access");
    assert_eq!(other.region.to_vec(0, 4).unwrap(), [0; 4]);
}

#[test]
fn a_send_waits_for_a_receive_in_its_own_queue() {
    let it = Connection::new(DeviceOptions::new());
    let [named, other] = &it.queues;
    other.expect_message();
    let send = SendRequest::send_inline(b"early").srq_number(named.number);
    it.near.qp.post_send(&[send]).unwrap();
    dropped(&it.far, "rnr.no-receive");
    named.expect_message();
    assert_eq!(named.arrival().byte_len(), 5);
}

#[test]
fn requests_that_do_not_fit_the_queue_pair_are_refused() {
    let it = Connection::new(DeviceOptions::new());
    let send = || SendRequest::send_inline(b"data");
    let invalid = |result, words| says(result, ErrorKind::InvalidInput, words);
    invalid(it.near.qp.post_send(&[send()]), "needs an SRQ number");
    invalid(it.near.qp.post_send(&[send().srq_number(1 << 24)]), "SRQ");
    assert!(it.target.post_send(&[send().srq_number(1)]).is_err());
    let receive = ReceiveRequest::new(&it.near.region);
    assert!(it.near.qp.post_receive(&[receive]).is_err());
    let (rc, _far) = End::connected(Transport::Rc);
    invalid(rc.qp.post_send(&[send().srq_number(1)]), "only a request");
}

/// A row for each packet that passes the filter.
fn tshark(file: &Path, filter: &str, fields: &[&str]) -> Vec<Vec<String>> {
    let mut command = Command::new("tshark");
    command.args(["-o", "gui.column.format:opcode,%Cus:infiniband.bth.opcode"]);
    command.args(["-n", "-Y", filter, "-T", "fields", "-r"]);
    let fields = fields.iter().flat_map(|field| ["-e", field]);
    let output = command.arg(file).args(fields).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8(output.stdout).unwrap();
    Vec::from_iter((text.lines()).map(|line| line.split('\t').map(String::from).collect()))
}

/// tshark names XRC's opcodes and opens its CM messages, but shows the headers after the BTH as bytes.
#[needs(tshark)]
#[test]
fn tshark_reads_the_opcodes_and_the_cm_messages_as_they_are_meant() {
    let (it, file) = recorded_tour();
    let filter = "infiniband.cm.req || infiniband.cm.rep";
    let fields = ["req.transpsvctype", "req.ext_transport", "rep.localeecn"];
    let fields = fields.map(|field| format!("infiniband.cm.{field}"));
    let read = tshark(file.path(), filter, &fields.each_ref().map(String::as_str));
    let target = format!("{:#08x}", it.target.qpn());
    assert_eq!(read, [["0x03", "0x01", ""], ["", "", &target]]);

    let fields = ["_ws.col.opcode", "udp.payload", "_ws.malformed"];
    let packets = tshark(file.path(), "infiniband.bth.opcode != 100", &fields);
    // The XRCETH, and after it the address and the key of a WRITE or READ, and of an atomic.
    let [(short, short_at, short_word), (long, long_at, _)] = it.queues.each_ref().map(|queue| {
        let target = |offset| {
            let at = queue.region.remote(offset);
            format!("{:08x}{:016x}{:08x}", queue.number, at.address(), at.key())
        };
        (format!("{:08x}", queue.number), target(8192), target(4096))
    });
    for (name, headers) in [
        ("SEND Only", short.clone()),
        ("SEND Only with Immediate", format!("{short}00000007")),
        ("SEND First", long.clone()),
        ("SEND Middle", long.clone()),
        ("SEND Last", long.clone()),
        ("SEND Last with Immediate", format!("{long}00000007")),
        ("RDMA WRITE Only", format!("{short_at}00000005")),
        (
            "RDMA WRITE Only with Immediate",
            format!("{short_at}0000000500000008"),
        ),
        ("RDMA WRITE First", format!("{long_at}000009c4")),
        ("RDMA WRITE Middle", long.clone()),
        ("RDMA WRITE Last", long.clone()),
        ("RDMA WRITE Last with Immediate", format!("{long}00000008")),
        ("RDMA READ Request", format!("{short_at}00000005")),
        ("FetchAdd", format!("{short_word}{:016x}", 5)),
        ("CmpSwap", format!("{short_word}{:016x}{:016x}", 9, 5)),
        // A response has no XRCETH: its AETH, with the MSN, follows the BTH.
        ("Acknowledge", "1f000001".into()),
        ("RDMA READ response Only", "1f000005".into()),
        ("ATOMIC Acknowledge", format!("1f000006{:016x}", 0)),
        ("RDMA READ response First", "1f00000c".into()),
        ("RDMA READ response Middle", String::new()),
        ("RDMA READ response Last", "1f00000c".into()),
    ] {
        let name = format!("Extended Reliable Connection (XRC) - {name}");
        let packet = packets.iter().find(|packet| packet[0] == name);
        let after_bth = &packet.expect(&name)[1][24..];
        assert_eq!(after_bth[..headers.len()], headers, "{name}");
    }
    assert!(packets.iter().all(|packet| packet[2].is_empty()));
}
