//! The responder's options.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::cli::declared::DeclaredArgs;
use crate::cli::exit::Failure;
use crate::cli::faults::HarnessArgs;
use crate::cli::marking::MarkingArgs;
use crate::cli::offload::OffloadArgs;
use crate::connect::handshake::cores::HandshakeSpec;
use crate::connect::spec::{self, Declared, StreamSpec, parse_port};
use crate::responder::{Config, Delivery, Expectation, Limits, TestName};
use crate::target::Policy;
use crate::wire::{MAX_MESSAGE, Mtu, Qpn, ROCE_PORT, Transport};

/// Answers RoCEv2 requests as a correct NIC would, and says what it did with every packet.
///
/// With no options but the interface, it stands in for the server of perftest, rping and the
/// pingpong programs, and adopts a sender that just starts sending.
#[derive(Debug, clap::Parser)]
#[command(name = "softroce-responder", version, next_help_heading = "Link")]
#[command(
    after_long_help = "Exit status, also after a signal: 0 for a clean run, 1 if a packet had an error or --count \
    or --suite was not completed, 2 for bad usage or a file that could not be written, 3 if no RoCE packet arrived."
)]
pub struct Arguments {
    /// The interface to listen on: an Ethernet one, or lo. Without CAP_NET_RAW, UDP sockets are used
    #[arg(long, short, value_name = "IF", required_unless_present_any = ["tap", "sim"])]
    pub iface: Option<String>,

    /// Be the far end of this TAP instead, which is made if it does not exist
    #[arg(long, value_name = "NAME", conflicts_with_all = ["iface", "offload"], requires = "ip")]
    pub tap: Option<String>,

    /// Attach to the simulation that listens at this path instead, and stop when it ends
    #[arg(long, value_name = "PATH", conflicts_with_all = ["iface", "tap", "offload"], requires = "ip")]
    pub sim: Option<PathBuf>,

    /// An address of our own, not the kernel's; we answer ARP, ND, ping and TCP for it
    #[arg(long, value_name = "ADDRESS", value_parser = parse_own_address)]
    pub ip: Vec<IpAddr>,

    /// Answer only this address, and others that are given likewise [default: everyone]
    #[arg(long, value_name = "ADDRESS", value_parser = spec::parse_address, value_delimiter = ',')]
    pub peer: Vec<IpAddr>,

    /// The UDP port of RoCE, for requests and answers alike
    #[arg(long, value_name = "PORT", default_value_t = ROCE_PORT, value_parser = parse_port)]
    pub udp_port: u16,

    /// The size of the receive ring, which takes up bursts
    #[arg(long, value_name = "SIZE", default_value = "128M", value_parser = |text: &str| spec::parse_size(text, u32::MAX))]
    pub ring: u32,

    /// Spread the QPs over this many threads, each with its own ring. QPN modulo N picks the thread
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=64))]
    pub threads: u32,

    /// Receive RoCE through AF_XDP, which costs the kernel less. tcpdump then does not see it
    #[arg(long)]
    pub xdp: bool,

    /// After the ring has overflowed, go on from the next message instead of asking for the lost ones
    #[arg(long)]
    pub resync: bool,

    #[command(flatten)]
    pub offload: OffloadArgs,

    #[command(flatten)]
    pub marking: MarkingArgs,

    #[command(flatten)]
    pub declared: DeclaredArgs,

    #[command(flatten)]
    pub harness: HarnessArgs,

    /// Be the host of an FPGA core, with its own set-up: feroce,ip=ADDRESS, holoscan,size=BYTES or coyote
    ///
    /// feroce: ip=, op=write|write-imm|send|send-imm|none, size=, count=, gap=, len=, psn=.
    /// holoscan: size=, ip=, slots=, payload=, sensor=, port=. coyote: len=.
    /// Each also takes qpn=, rkey= and va= in place of the numbers that we pick.
    #[arg(long, value_name = "SPEC", help_heading = CLIENTS)]
    pub handshake: Option<HandshakeSpec>,

    /// Where to take handshakes: ADDRESS, PORT or ADDRESS:PORT [default: port 18515 of the interface, unless --qp is given]
    #[arg(long, value_name = "WHERE", value_parser = parse_listen, help_heading = CLIENTS)]
    pub listen: Option<Listen>,

    /// The perftest program that clients run, such as write_bw or send_lat
    #[arg(long, value_name = "NAME", help_heading = CLIENTS)]
    test: Option<TestName>,

    /// Their message size (perftest's -s), which gives the region its end
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| spec::parse_size(text, MAX_MESSAGE), help_heading = CLIENTS)]
    size: Option<u64>,

    /// They run with -b. A SEND test shows that only once the client has sent everything
    #[arg(long, help_heading = CLIENTS)]
    bidirectional: bool,

    /// They run with --report_gbits, which one before version 6.28 does not show under --reversed
    #[arg(long, alias = "report_gbits", help_heading = CLIENTS)]
    report_gbits: bool,

    /// Their transport (perftest's -c): rc, uc or ud
    #[arg(long, value_name = "TYPE", value_parser = spec::parse_transport, help_heading = CLIENTS)]
    transport: Option<Transport>,

    /// The path MTU of adopted and pingpong senders, and the largest that others are offered
    #[arg(long, value_name = "BYTES", value_parser = spec::parse_mtu, help_heading = CLIENTS)]
    pub mtu: Option<Mtu>,

    /// An adopted sender's own QPN, to which answers go [default: the one that it sends to]
    #[arg(long, value_name = "QPN", value_parser = spec::parse_qpn, help_heading = CLIENTS)]
    pub peer_qpn: Option<Qpn>,

    /// Start each perftest region with this file's bytes
    #[arg(long, value_name = "FILE", help_heading = CLIENTS)]
    pub load: Option<PathBuf>,

    /// The most memory that clients and large regions may fill
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = |text: &str| spec::parse_size(text, u64::MAX), help_heading = CLIENTS)]
    max_memory: u64,

    /// Answer the retry of a READ's tail with a fresh First, not by going on with Middle
    #[arg(long, help_heading = CLIENTS)]
    read_retry_first: bool,

    /// Report each frame of a stream as whole, damaged or lost: messages, or frames that end with an immediate
    ///
    /// frames,size=BYTES describes a ring, with stride=, slots= and va=.
    /// metadata=BYTES at the end of a packet with an immediate are not data.
    #[arg(long, value_name = "SPEC", help_heading = STREAMS)]
    pub stream: Option<StreamSpec>,

    /// Write each frame, after a line of JSON, to a file or a pipe; - is standard output, and DIR/ gets a file for each
    #[arg(long, value_name = "PATH", help_heading = STREAMS)]
    pub deliver: Option<PathBuf>,

    /// Write only the frames' data there, with no JSON
    #[arg(long, requires = "deliver", help_heading = STREAMS)]
    pub raw: bool,

    /// How much may wait for a slow consumer, and the longest frame. Beyond that, frames are counted as our loss
    #[arg(long, value_name = "SIZE", default_value = "256M", value_parser = |text: &str| spec::parse_count(text, 1 << 40), help_heading = STREAMS)]
    pub deliver_buffer: u64,

    #[arg(skip)]
    pub delivery: Option<Delivery>,

    /// Write one JSON event a line; - is standard output
    #[arg(long, value_name = "FILE", help_heading = OUTPUT)]
    pub json: Option<PathBuf>,

    /// Record both directions as pcapng, with each verdict as its packet's comment
    #[arg(long, value_name = "FILE", help_heading = OUTPUT)]
    pub pcap: Option<PathBuf>,

    /// Write what each region holds into this directory when the region ends
    #[arg(long, value_name = "DIR", help_heading = OUTPUT)]
    pub dump: Option<PathBuf>,

    /// Print no line for a packet that breaks no rule
    #[arg(long, short, help_heading = OUTPUT)]
    pub quiet: bool,

    /// Stop after this many RoCE packets
    #[arg(long, value_name = "N", value_parser = |text: &str| spec::parse_count(text, u64::MAX), help_heading = OUTPUT)]
    count: Option<u64>,

    /// Stop after this long, such as 30, 1.5s, 200ms or 2m
    #[arg(long, value_name = "SECONDS", value_parser = spec::parse_duration, help_heading = OUTPUT)]
    duration: Option<Duration>,
}

const CLIENTS: &str = "Clients without --qp";
const STREAMS: &str = "Streams";
const OUTPUT: &str = "Output";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Listen {
    pub address: Option<IpAddr>,
    pub port: Option<u16>,
}

/// A prefix length, as `ip address` wants it, is of no use here and does no harm.
fn parse_own_address(text: &str) -> Result<IpAddr, String> {
    let without_prefix = text
        .split_once('/')
        .filter(|(_, prefix)| prefix.parse::<u8>().is_ok_and(|bits| bits <= 128));
    spec::parse_address(without_prefix.map_or(text, |(address, _)| address))
}

fn parse_listen(text: &str) -> Result<Listen, String> {
    if let Ok(both) = text.parse::<SocketAddr>() {
        return Ok(Listen {
            address: Some(both.ip()),
            port: Some(parse_port(&both.port().to_string())?),
        });
    }
    let address = spec::parse_address(text.trim_matches(['[', ']'])).map(|address| Listen {
        address: Some(address),
        port: None,
    });
    let port = |_| {
        parse_port(text.trim_start_matches(':')).map(|port| Listen {
            address: None,
            port: Some(port),
        })
    };
    address
        .or_else(port)
        .map_err(|_| "not an address, a port or ADDRESS:PORT".to_owned())
}

impl Arguments {
    /// The link's name.
    pub fn place(&self) -> String {
        let path = self.sim.as_ref().map(|path| path.display().to_string());
        (path.or(self.tap.clone()).or(self.iface.clone())).unwrap_or_default()
    }

    /// The responder that the options describe, but for its link.
    pub fn config(&mut self, mut declared: Declared) -> Result<Config, Failure> {
        if self.handshake.is_some() && !declared.is_empty() {
            return Err(
                "--handshake picks the QP and the region, so leave out --qp and --mr; \
                its qpn=, rkey= and va= set their numbers"
                    .into(),
            );
        }
        let suite;
        (declared.bench, suite) = std::mem::take(&mut self.harness).spec(&declared.bench)?;
        let read = |path: &Path| {
            std::fs::read(path).map_err(|error| format!("--load {}: {error}", path.display()))
        };
        let config = Config {
            policy: self.policy(&declared),
            declared,
            marking: self.marking.into(),
            peers: self.peer.clone(),
            suite,
            expectation: self.expectation(),
            contents: self.load.as_deref().map(read).transpose()?.map(Into::into),
            whole_frames: self.pcap.is_some(),
            handshake: self.handshake.clone(),
            stream: self.stream,
            delivery: self.delivery.clone(),
        };
        match config.needs_one_thread().filter(|_| self.threads > 1) {
            Some(why) => Err(format!("{why}, so leave out --threads").into()),
            None => Ok(config),
        }
    }

    fn policy(&self, declared: &Declared) -> Policy {
        Policy {
            udp_port: self.udp_port,
            peer_qpn: self.peer_qpn,
            mtu: self.mtu,
            resynchronises: self.resync,
            read_retry_restarts: self.read_retry_first,
            max_memory: self.max_memory,
            ..Policy::around(declared)
        }
    }

    fn expectation(&self) -> Expectation {
        Expectation {
            test: self.test,
            size: self.size,
            transport: self.transport,
            bidirectional: self.bidirectional,
            gigabits: self.report_gbits,
            ..Expectation::default()
        }
    }

    pub fn limits(&self) -> Limits {
        Limits {
            packets: self.count,
            duration: self.duration,
            ..Limits::default()
        }
    }
}
