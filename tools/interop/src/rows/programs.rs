//! Debian's verbs programs under `softroce run`: against themselves, and in both roles against rxe.

use anyhow::{Result, ensure};

use crate::lab::{IPV4, IPV6, Network};
use crate::process::{Process, build_dir};
use crate::table::Row;
use crate::trial::Trial;

const TCP: u32 = 0x106 << 16;
const UDP: u32 = 0x111 << 16;
const GROUP: &str = "239.18.0.1";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Ours,
    Rxe,
}

/// How to tell that a server is ready.
#[derive(Clone, Copy)]
pub(super) enum Ready {
    Tcp(u16),
    /// The service ID: the port space, and the port.
    Cm(u32),
    Prints(&'static str),
}

/// In the command lines, `OWN` and `PEER` stand for the two addresses, and `GID` for the index.
#[derive(Clone)]
pub(super) struct Program {
    pub name: String,
    server: String,
    client: String,
    ready: Ready,
    /// What the client prints when it has worked.
    sign: &'static str,
    network: Network,
    loss: u8,
    /// What stands before `softroce run`.
    prefix: &'static str,
    /// What stands before the program in the guest.
    pub rxe_prefix: &'static str,
    /// The bytes of payload that our side's recording must hold.
    pub payload: u64,
    /// How many idle programs share our interface.
    bystanders: u16,
}

pub(super) fn program(
    name: &str,
    server: &str,
    client: &str,
    ready: Ready,
    sign: &'static str,
) -> Program {
    Program {
        name: name.into(),
        server: server.into(),
        client: client.into(),
        ready,
        sign,
        network: IPV4,
        loss: 0,
        prefix: "",
        rxe_prefix: "",
        payload: 0,
        bystanders: 0,
    }
}

/// Its handshake goes over IPv4, whatever the GID.
fn symmetric(name: &str, line: &str, ready: Ready, sign: &'static str) -> Program {
    program(name, line, &format!("{line} PEER4"), ready, sign)
}

fn programs() -> Vec<Program> {
    let pingpong = |kind: &str, suffix: &str, options: &str| {
        let line = format!("ibv_{kind}_pingpong -g GID -c {options}");
        symmetric(
            &format!("{kind}_pingpong{suffix}"),
            &line,
            Ready::Tcp(18515),
            "iters in",
        )
    };
    let perftest = |test: &str, suffix: &str, options: &str| {
        let ready = if options.contains("-R") {
            Ready::Cm(TCP | 18515)
        } else {
            Ready::Tcp(18515)
        };
        symmetric(
            &format!("{test}{suffix}"),
            &format!("ib_{test} -F -x GID {options}"),
            ready,
            "#iterations",
        )
    };
    let rping = |name, count| {
        let options = format!("-V -v -S 5001 -C {count}");
        program(
            name,
            &format!("rping -s -a OWN {options}"),
            &format!("rping -c -a PEER {options}"),
            Ready::Cm(TCP | 7174),
            "rdma-ping-19",
        )
    };
    let mckey = format!("mckey -m {GROUP} -b OWN");
    let mut all = vec![
        pingpong("rc", "", "-n 50"),
        pingpong("rc", "-events", "-n 50 -e -N"),
        pingpong("uc", "", "-n 50"),
        pingpong("ud", "", "-n 50"),
        pingpong("srq", "", "-n 64"),
        Program {
            network: IPV6,
            ..pingpong("ud", "-ipv6", "-n 50")
        },
        rping("rping", 20),
        Program {
            bystanders: 3,
            ..rping("rping-shared", 20)
        },
        Program {
            bystanders: 3,
            prefix: "setpriv --bounding-set -all --inh-caps -all",
            ..rping("rping-udp-shared", 20)
        },
        Program {
            network: IPV6,
            ..rping("rping-ipv6", 20)
        },
        program(
            "rstream",
            "rstream -T v -S 200000 -C 3 -I 2",
            "rstream -T v -S 200000 -C 3 -I 2 -s PEER",
            Ready::Cm(TCP | 7471),
            "custom",
        ),
        program(
            "riostream",
            "riostream -T v -S 20000 -C 3 -I 2",
            "riostream -T v -S 20000 -C 3 -I 2 -s PEER",
            Ready::Cm(TCP | 7471),
            "custom",
        ),
        program(
            "ucmatose",
            "ucmatose -c 3",
            "ucmatose -c 3 -s PEER",
            Ready::Cm(TCP | 7471),
            "return status 0",
        ),
        program(
            "udaddy",
            "udaddy",
            "udaddy -s PEER",
            Ready::Cm(UDP | 7174),
            "return status 0",
        ),
        program(
            "mckey",
            &format!("stdbuf -oL {mckey}"),
            // It exits without waiting for its sends, so rxe's worker must come before it.
            &format!("chrt --idle 0 {mckey} -s"),
            Ready::Prints("receiving data"),
            "return status 0",
        ),
        program(
            "qperf",
            "qperf",
            "qperf PEER -cm1 -t 1 -to 30 rc_lat rc_rdma_read_lat rc_rdma_write_bw quit",
            Ready::Tcp(19765),
            "bw  =",
        ),
        Program {
            network: IPV6,
            ..perftest("write_bw", "-ipv6", "-n 40 -s 10001")
        },
        Program {
            loss: 2,
            ..perftest("write_bw", "-loss", "-n 600 -s 2000 -m 1024 -t 4 -u 16")
        },
        Program {
            loss: 2,
            ..perftest("read_bw", "-loss", "-n 600 -s 2000 -m 1024 -t 4 -u 16")
        },
    ];
    for operation in ["write", "read", "send", "atomic"] {
        let options = if operation == "atomic" {
            "-n 40 -u 20"
        } else {
            "-n 40 -u 20 -s 10001"
        };
        all.push(perftest(&format!("{operation}_bw"), "", options));
        all.push(perftest(&format!("{operation}_lat"), "", options));
        all.push(perftest(
            &format!("{operation}_bw"),
            "-cm",
            &format!("{options} -R --use_old_post_send"),
        ));
    }
    all
}

pub fn rows() -> Vec<Row> {
    const QUICK: [&str; 8] = [
        "rstream/client",
        "rc_pingpong-events/server",
        "ud_pingpong/client",
        "rping-udp-shared/server",
        "udaddy/client",
        "read_bw-cm/client",
        "write_lat/self",
        "ucmatose/self",
    ];
    let mut rows = vec![Row::new("run/devices", devices).quick()];
    for program in programs() {
        let roles = [
            ("self", [Side::Ours; 2]),
            ("server", [Side::Ours, Side::Rxe]),
            ("client", [Side::Rxe, Side::Ours]),
        ];
        // The lab loses nothing between two programs of the host.
        for (role, sides) in roles.into_iter().skip(usize::from(program.loss > 0)) {
            let (name, program) = (format!("{}/{role}", program.name), program.clone());
            let row = Row::new(format!("run/{name}"), move |trial| {
                program.run(trial, sides)
            });
            rows.push(row.quick_if(QUICK.contains(&name.as_str())));
        }
    }
    rows
}

fn run_command() -> Result<String> {
    Ok(format!(
        "{}/softroce run --iface lab0",
        build_dir()?.display()
    ))
}

fn devices(trial: &Trial<'_>) -> Result<()> {
    for (line, sign) in [
        ("ibv_devices", "softroce0"),
        ("ibv_devinfo -v", "::ffff:198.18.0.1, RoCE v2"),
    ] {
        let output = trial
            .host(&format!("{} -- {line}", run_command()?))?
            .succeed()?;
        ensure!(output.contains(sign), "{line} does not show {sign}");
        check_silence(&output)?;
    }
    Ok(())
}

/// Neither we nor the loader have anything to say about a program that works.
fn check_silence(output: &str) -> Result<()> {
    // qperf does destroy its CQ and its PD before its QP, which fails on any device.
    let expected = ["it is in use", "it is still used", "through UDP sockets"];
    let is_deserved = |line: &str| expected.iter().any(|words| line.contains(words));
    let complaint = (output.lines())
        .find(|line| (line.starts_with("softroce:") && !is_deserved(line)) || line.contains(".so"));
    ensure!(
        complaint.is_none(),
        "it printed: {}",
        complaint.unwrap_or_default()
    );
    Ok(())
}

impl Program {
    fn start(
        &self,
        trial: &Trial<'_>,
        line: &str,
        own: Side,
        peer: Side,
        options: &str,
    ) -> Result<Process> {
        let address = |network: Network, side| {
            if side == Side::Ours {
                network.host
            } else {
                network.guest
            }
        };
        let line = (line
            .replace("PEER4", address(IPV4, peer))
            .replace("PEER", address(self.network, peer)))
        .replace("OWN", address(self.network, own))
        .replace("GID", &self.network.gid_index.to_string());
        match own {
            Side::Ours => trial.host(&format!(
                "{} {} {options} -- {line}",
                self.prefix,
                run_command()?
            )),
            Side::Rxe => trial.guest(&format!("{} {line}", self.rxe_prefix)),
        }
    }

    fn await_server(&self, trial: &Trial<'_>, server: &mut Process, side: Side) -> Result<()> {
        let (list, sign) = match (self.ready, side) {
            (Ready::Prints(line), _) => return server.wait_for_line(line),
            (Ready::Tcp(port), Side::Rxe) => return trial.await_listener(server, false, port),
            (Ready::Cm(service), Side::Rxe) => {
                return trial.await_listener(server, true, service as u16);
            }
            (Ready::Tcp(port), Side::Ours) => ("-ltn", format!(":{port} ")),
            (Ready::Cm(service), Side::Ours) => ("-xa", format!("/port/{service:x}")),
        };
        server.wait_for("its listener", |_| {
            Ok(trial
                .lab
                .control(&["host", "ss", list])?
                .contains(&sign)
                .then_some(()))
        })
    }

    pub fn run(&self, trial: &Trial<'_>, [serving, asking]: [Side; 2]) -> Result<()> {
        let mut bystanders = Vec::new();
        for port in 1..=self.bystanders {
            let idle = Program {
                ready: Ready::Cm(TCP | u32::from(port)),
                ..self.clone()
            };
            let mut bystander = idle.start(
                trial,
                &format!("rping -s -p {port}"),
                Side::Ours,
                Side::Ours,
                "",
            )?;
            idle.await_server(trial, &mut bystander, Side::Ours)?;
            bystanders.push(bystander);
        }
        let mut server =
            self.start(trial, &self.server, serving, asking, "--pcap server.pcapng")?;
        self.await_server(trial, &mut server, serving)?;
        if self.loss > 0 {
            trial.lab.lose(self.loss)?;
        }
        let output = self
            .start(trial, &self.client, asking, serving, "--pcap client.pcapng")?
            .succeed()?;
        ensure!(
            output.contains(self.sign),
            "the client did not print '{}'",
            self.sign
        );
        // A stock rping server counts the client's disconnect as its own failure.
        if self.name.starts_with("rping") {
            server.wait()?;
            check_silence(&server.output()?)?;
        } else {
            check_silence(&server.succeed()?)?;
        }
        check_silence(&output)?;
        if self.loss > 0 {
            trial.note(trial.lab.lost_both_ways()?);
        }
        let recording = if asking == Side::Ours {
            "client"
        } else {
            "server"
        };
        let recording = format!("{recording}.pcapng");
        let size = trial.file(&recording).metadata()?.len();
        ensure!(size > self.payload, "{recording} has only {size} bytes");
        trial
            .host(&format!("softroce check {recording}"))?
            .succeed()
            .map(drop)
    }
}
