//! UCX and libfabric under `softroce run`, in both roles against themselves on rxe.

use std::path::PathBuf;

use anyhow::ensure;

use super::programs::{Program, Ready, Side, program};
use crate::lab::repository;
use crate::table::{Row, Skip};

const FOLDER: &str = "target/stacks";
const ROUNDS: u64 = 5;

/// Tagged and active messages, put, get and an atomic, in one start of `ucx_perftest`.
fn ucx(name: &str, path: PathBuf, variables: &str) -> (PathBuf, Program) {
    let tests = repository("tools/interop/guest/ucx-tests.txt");
    let line = format!(
        "env UCX_TLS=rc_verbs,ud_verbs {variables} {} -b {} -n {ROUNDS} -w 1 -f",
        path.display(),
        tests.display()
    );
    let client = format!("{line} PEER");
    let mut ucx = program(name, &line, &client, Ready::Tcp(13337), "ucp_am_lat");
    ucx.payload = ROUNDS * (100_000 + 65_536 + 10_001);
    (path, ucx)
}

/// It checks the data that it receives.
fn libfabric(endpoint: &str, size: u64) -> (PathBuf, Program) {
    let line = format!("fi_pingpong -p verbs -e {endpoint} -I {ROUNDS} -S {size} -c");
    let (name, client) = (format!("libfabric-{endpoint}"), format!("{line} PEER"));
    let mut libfabric = program(&name, &line, &client, Ready::Tcp(47592), " =5 ");
    // rxm otherwise asks for a larger CQ than rxe has.
    libfabric.rxe_prefix = "env FI_UNIVERSE_SIZE=4";
    libfabric.payload = 2 * ROUNDS * size;
    ("/usr/bin/fi_pingpong".into(), libfabric)
}

pub fn rows() -> Vec<Row> {
    const QUICK: [&str; 2] = ["ucx-debian/server", "libfabric-rdm/client"];
    let mut debian = ucx("ucx-debian", "/usr/bin/ucx_perftest".into(), "");
    // Before 1.19, UCX drops every IPv4 datagram on a device that does not set `sl` as mlx5 does.
    debian.1.rxe_prefix = "env UCX_UD_VERBS_ETH_DGID_CHECK=n";
    let conda = repository(FOLDER).join("conda/bin/ucx_perftest");
    let stacks = [
        debian,
        // From 1.22, its fence otherwise needs a key that only mlx5 has.
        ucx("ucx-conda", conda, "UCX_FENCE_MODE=weak"),
        libfabric("msg", 65_536),
        // Large enough for the rendezvous, which READs.
        libfabric("rdm", 262_144),
        libfabric("dgram", 1024),
    ];
    let mut rows = Vec::new();
    for stack in stacks {
        for (role, sides) in [
            ("server", [Side::Ours, Side::Rxe]),
            ("client", [Side::Rxe, Side::Ours]),
        ] {
            let (path, program) = stack.clone();
            let name = format!("{}/{role}", program.name);
            let row = Row::new(format!("stacks/{name}"), move |trial| {
                let advice = format!("run 'tools/stacks/install {FOLDER}'");
                ensure!(path.is_file(), Skip(advice));
                program.run(trial, sides)
            });
            rows.push(row.quick_if(QUICK.contains(&name.as_str())));
        }
    }
    rows
}
