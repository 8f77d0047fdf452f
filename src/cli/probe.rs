//! `softroce probe`: right and wrong packets to a responder under test, one rule at a time.

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use super::declared::DeclaredArgs;
use super::exit::{Exit, Failure, Outcome, print};
use super::link::LinkArgs;
use super::output::Outputs;
use crate::connect::handshake::{self, Verb};
use crate::connect::spec::{self, Declared};
use crate::diagnose::counted;
use crate::probe::examine::{Connect, Grade, Graded, Peer, examine};
use crate::probe::{Case, Tap};
use crate::report::findings::json;
use crate::report::junit;
use crate::responder::TestName;
use crate::rules::Rule;
use crate::verbs::DeviceOptions;
use crate::wire::{Mac, Mtu, Transport};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The responder's address. Nothing is sent to any other
    #[arg(value_parser = spec::parse_address, required_unless_present = "list")]
    peer: Option<IpAddr>,

    /// The stock server's test, such as write_bw [default: a server that allows everything]
    #[arg(long, value_name = "NAME", conflicts_with_all = ["qp", "mr"])]
    test: Option<TestName>,

    /// rc, or uc or ud against `ib_send_lat` with the same -c, and -s 8192 on UC or the MTU on UD [default: rc]
    #[arg(long, short = 'c', value_name = "TYPE", value_parser = spec::parse_transport, conflicts_with_all = ["qp", "mr"])]
    transport: Option<Transport>,

    /// Connect by RDMA-CM: as perftest's -R does, or with --mr, plainly
    #[arg(long, short = 'R', conflicts_with = "qp")]
    cm: bool,

    /// The port of the handshake or of CM
    #[arg(long, short, value_name = "PORT", default_value_t = handshake::PORT, value_parser = spec::parse_port)]
    port: u16,

    /// Its GID, if that is another of its addresses than the handshake's
    #[arg(long, value_name = "ADDRESS", value_parser = spec::parse_address, conflicts_with = "cm")]
    gid: Option<IpAddr>,

    /// Its MAC, if it answers no ARP
    #[arg(long, value_name = "MAC")]
    mac: Option<Mac>,

    /// The largest path MTU to offer [default: what the link carries]
    #[arg(long, short, value_name = "BYTES", value_parser = spec::parse_mtu)]
    mtu: Option<Mtu>,

    /// With --qp: a shell command that makes its queue pairs fresh after a case that is fatal or fails
    #[arg(long, value_name = "COMMAND", requires = "qp")]
    reset: Option<String>,

    /// Run only these cases
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    case: Vec<String>,

    /// The longest that a response may take [default: 2s, or with --sim what suits the bus]
    #[arg(long, value_name = "TIME", value_parser = spec::parse_duration)]
    wait: Option<Duration>,

    /// Print the names of the cases, and send nothing
    #[arg(long)]
    list: bool,

    /// Print one JSON document
    #[arg(long)]
    json: bool,

    /// Also write the results as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,

    /// Record both directions as pcapng, with each packet's case as its comment
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,

    #[command(flatten)]
    link: LinkArgs,

    #[command(flatten)]
    declared: DeclaredArgs,
}

impl Args {
    fn cases(&self) -> Result<Vec<Case<'static>>, Failure> {
        let mut cases = Case::all()?;
        let is_it = |name: &String, case: &Case<'_>| case.name.eq_ignore_ascii_case(name);
        if let Some(name) =
            (self.case.iter()).find(|name| !cases.iter().any(|case| is_it(name, case)))
        {
            return Err(format!("--case {name}: there is no such case; --list names them").into());
        }
        for case in &mut cases {
            case.is_asked_for = self.case.iter().any(|name| is_it(name, case));
        }
        cases.retain(|case| case.is_asked_for || self.case.is_empty());
        Ok(cases)
    }

    fn way(&self, declared: Declared) -> Result<Connect, Failure> {
        let Declared { qps, regions, .. } = declared;
        let transport = self.transport.unwrap_or(Transport::Rc);
        let mut verb = self.test.map(|test| test.verb);
        if transport == Transport::Rc {
            if self.test.is_some_and(|test| test.latency) {
                return Err("--test: on RC the probe needs a bandwidth test's server".into());
            }
        } else if self.cm || (self.test).is_some_and(|it| !it.latency || it.verb != Verb::Send) {
            return Err(format!("on {transport} the probe needs send_lat, without -R").into());
        } else {
            verb = Some(Verb::Send);
        }
        let is_probed = |it| [Transport::Rc, Transport::Uc, Transport::Ud].contains(&it);
        if !is_probed(transport) || !qps.iter().all(|qp| is_probed(qp.transport)) {
            return Err("the probe is for RC, UC and UD queue pairs".into());
        }
        let needs_region = qps.iter().any(|qp| qp.transport == Transport::Rc);
        Ok(match (&regions[..], qps.is_empty()) {
            ([], true) => {
                if !self.cm {
                    self.link.refuse_tcp()?;
                }
                Connect::Perftest {
                    verb,
                    over_cm: self.cm,
                    transport,
                }
            }
            ([region], true) if self.cm => Connect::Cm(region.clone()),
            (all, false) if all.len() == 1 || all.is_empty() && !needs_region => Connect::Fixed {
                qps,
                region: all.first().cloned(),
                reset: self.reset.clone(),
            },
            _ => {
                return Err(
                    "give one --mr, with --qp or --cm; or neither, for perftest's handshake".into(),
                );
            }
        })
    }
}

pub fn run(mut args: Args) -> Outcome {
    let cases = args.cases()?;
    let Some(address) = args.peer.filter(|_| !args.list) else {
        print(|out| {
            cases
                .iter()
                .try_for_each(|case| writeln!(out, "{}", case.name))
        })?;
        return Ok(Exit::Clean);
    };
    let gid = args.gid.unwrap_or(address);
    if gid.is_multicast() || gid.is_unspecified() {
        return Err(format!("{gid} is not the address of one peer").into());
    }
    let mut outputs = Outputs::default();
    let declared = std::mem::take(&mut args.declared).load_sparing(&mut outputs)?;
    let peer = Peer {
        source: args.link.source(),
        server: SocketAddr::new(address, args.port),
        gid,
        mac: args.mac,
        mtu: args.mtu,
        marking: args.link.marking.into(),
        way: args.way(declared)?,
    };
    let junit = outputs.open("--junit", args.junit.as_deref())?;
    let recording = outputs.open("--pcap", args.pcap.as_deref())?;
    let device = args.link.open(
        gid,
        DeviceOptions::new()
            .peer_mac(args.mac)
            .segmentation_offload(false),
    )?;
    let tap = Tap::new(&device);
    if let Some(file) = recording {
        tap.record(file.begin()?)?;
    }
    let mut results = Vec::new();
    let ending = examine((&peer, &tap), cases, args.wait, &mut |graded| {
        if !args.json {
            // A failure to print shows again below.
            print(|out| write_row(out, &graded)).ok();
        }
        results.push(graded);
    });
    let error = ending
        .and(tap.finish())
        .err()
        .map(|error| format!("{error:#}"));
    if let Some(error) = error.as_ref().filter(|_| results.is_empty()) {
        return Err(error.into());
    }
    let count = |grade| {
        results
            .iter()
            .filter(|graded| graded.result == grade)
            .count()
    };
    let [pass, fail, observed, skipped] =
        [Grade::Pass, Grade::Fail, Grade::Observed, Grade::Skipped].map(count);
    let counts =
        serde_json::json!({ "pass": pass, "fail": fail, "observed": observed, "skipped": skipped });
    let document =
        serde_json::json!({ "version": 1, "counts": counts, "cases": results, "error": error });
    print(|out| match args.json {
        true => json::write(out, &document),
        false => write_mistakes(out, &results).and_then(|()| {
            let rest = format!("{observed} observed, {skipped} skipped");
            writeln!(out, "{pass} passed, {fail} failed, {rest}")
        }),
    })?;
    if let Some(file) = junit {
        file.write(|out| suite(&peer, &results, error.as_deref()).write(out))?;
    }
    match error {
        Some(error) => Err(error.into()),
        None if fail > 0 => Ok(Exit::Faults),
        None if pass + observed == 0 => Err("no case could be played".into()),
        None => Ok(Exit::Clean),
    }
}

fn write_row(out: &mut dyn Write, graded: &Graded) -> io::Result<()> {
    let result = ["pass", "FAIL", "observed", "skipped"][graded.result as usize];
    let row = format!("{result:<9}{:<42} {}", graded.case, graded.message);
    writeln!(out, "{}", row.trim_end())
}

/// One mistake often fails many cases.
fn write_mistakes(out: &mut dyn Write, results: &[Graded]) -> io::Result<()> {
    for &rule in Rule::ALL {
        let cases = Vec::from_iter(results.iter().filter(|it| it.mistake == Some(rule)));
        if let Some(first) = cases.first() {
            let (entry, count) = (rule.entry(), counted(cases.len() as u64, "case"));
            writeln!(out, "\nerror[{rule}]: {count}, first {}", first.case)?;
            writeln!(out, "  {}\n  fix: {}", entry.summary, entry.fix)?;
        }
    }
    Ok(())
}

fn suite(peer: &Peer, results: &[Graded], error: Option<&str>) -> junit::Suite {
    let case = |graded: &Graded| {
        let verdict = match graded.result {
            Grade::Pass | Grade::Observed => junit::Verdict::Passed,
            Grade::Fail => junit::Verdict::Failed(graded.message.clone()),
            Grade::Skipped => junit::Verdict::Skipped(graded.message.clone()),
        };
        junit::Case::new(graded.case, verdict, &graded.message)
    };
    let broken_off = error
        .map(|why| junit::Case::new("the run ends", junit::Verdict::Failed(why.to_owned()), ""));
    junit::Suite {
        name: format!("softroce probe {}", peer.gid),
        cases: results.iter().map(case).chain(broken_off).collect(),
        text: String::new(),
    }
}
