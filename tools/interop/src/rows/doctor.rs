//! `softroce doctor` with rxe as the peer, and beside a real rxe device.

use anyhow::{Result, ensure};

use crate::lab::{IPV4, IPV6, Network};
use crate::process::build_dir;
use crate::table::Row;
use crate::trial::Trial;

pub fn rows() -> Vec<Row> {
    let row = |network: Network| {
        Row::new(format!("doctor/{}", network.name), move |trial| {
            both_ways(trial, network)
        })
        .quick_if(network == IPV6)
    };
    [IPV4, IPV6].map(row).into()
}

fn both_ways(
    trial: &Trial<'_>,
    Network {
        host,
        guest,
        gid_index,
        ..
    }: Network,
) -> Result<()> {
    let of_rxe = trial
        .host(&format!("softroce doctor --iface lab0 --peer {guest}"))?
        .succeed()?;
    let program = build_dir()?.join("softroce");
    let mut in_guest = trial.guest(&format!(
        "{} doctor --iface eth0 --peer {host}",
        program.display()
    ))?;
    ensure!(
        in_guest.wait()?.code() == Some(1),
        "a peer with no RoCE is no error"
    );
    let of_host = in_guest.output()?;
    for (report, expected) in [
        (&of_rxe, "RoCE v2 works both ways"),
        (&of_rxe, "enough for path MTU 4096"),
        (&of_rxe, "no server listens"),
        (&of_host, "rxe device rxe0 is on eth0"),
        (
            &of_host,
            &format!("on rxe0 port 1 use GID index {gid_index},"),
        ),
        (&of_host, "it refuses UDP port 4791"),
    ] {
        ensure!(report.contains(expected), "it did not say '{expected}'");
    }
    Ok(())
}
