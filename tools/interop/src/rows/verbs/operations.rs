//! The operations that no stock tool uses, in both directions. guest/verbs_peer.py is the other end.

use anyhow::{Result, bail, ensure};
use softroce::verbs::*;

use super::{Setting, nothing_refused, python_peer};
use crate::lab;
use crate::process::Process;
use crate::trial::Trial;
use crate::wait::TIMEOUT;

// Places in both ends' regions.
const WRITTEN: usize = 0;
const WINDOW: usize = 256;
const WORD: usize = 512;
const INBOX: usize = 1024;

pub fn both_ways(trial: &Trial<'_>, setting: Setting) -> Result<()> {
    let script = lab::repository("tools/interop/guest/reseal_flush.py");
    let mut resealer = trial.host(&format!("/usr/bin/python3 {}", script.display()))?;
    resealer.wait_for_line("ready")?;
    trial.note("FLUSH only to rxe, and resealed with its wrong ICRC");
    let device = setting.open(trial)?;
    let (domain, sends, receives) = (
        device.create_domain(),
        device.create_cq(16)?,
        device.create_cq(16)?,
    );
    let qp = domain.create_qp(&QpOptions::new(Transport::Rc, &sends).receive_cq(&receives))?;
    let region = domain.register(4096, Access::all())?;
    let window = domain.create_window(WindowKind::Type2)?;
    let (bind, own_window) = window.bind(&region, WINDOW, 64, Access::REMOTE_WRITE);
    qp.post_receive(&vec![ReceiveRequest::new(region.slice(INBOX, 256)); 3])?;

    let (index, address, start) = (
        setting.network.gid_index,
        setting.address(),
        region.remote(0),
    );
    let ours = format!(
        "{} {} {} {}",
        qp.qpn(),
        start.address(),
        start.key(),
        own_window.key()
    );
    let mut peer = python_peer(trial, &format!("operations {index} {address} {ours}"))?;
    let (peer_qpn, memory, peer_window) = numbers_of(&mut peer)?;
    let path = Attributes::new()
        .address(setting.guest()?)
        .peer_qpn(peer_qpn);
    qp.activate(
        &path
            .access(Access::REMOTE)
            .mtu(Mtu::Mtu1024)
            .ack_timeout(20),
    )?;

    let run = |request| {
        qp.post_send(&[request])?;
        sends.wait(TIMEOUT)?.into_result()
    };
    let through_window = SendRequest::write_inline(b"window", peer_window);
    for request in [
        bind,
        SendRequest::write_inline(b"written", memory.offset(WRITTEN)).immediate(0x0102_0304),
        SendRequest::send_inline(b"sent").immediate(0x0506_0708),
        through_window.clone(),
        SendRequest::atomic_write(*b"8 bytes!", memory.offset(WORD)),
        SendRequest::flush(memory, Some(64), Access::FLUSH_GLOBAL),
        SendRequest::flush(memory, None, Access::FLUSH_GLOBAL),
        SendRequest::send_inline(b"last").invalidating(peer_window.key()),
    ] {
        run(request)?;
    }
    check_arrivals(&receives, &region, own_window)?;
    nothing_refused(&device)?;

    // The refusal flushes rxe's last SEND, unless rxe has taken our ACK of it by then.
    peer.wait_for_line("completed")?;
    let refused = run(through_window);
    ensure!(
        refused
            .as_ref()
            .is_err_and(|error| error.rule() == Some("nak.remote-access")),
        "{refused:?}"
    );
    peer.succeed().map(drop)
}

/// Its QPN, region and window.
fn numbers_of(peer: &mut Process) -> Result<(u32, Remote, Remote)> {
    peer.wait_for_line("ready")?;
    let output = peer.output()?;
    let words = output
        .split_whitespace()
        .skip_while(|word| *word != "ready")
        .skip(1);
    let numbers: Vec<u64> = words.map_while(|word| word.parse().ok()).collect();
    let [qpn, va, rkey, window_key] = numbers[..] else {
        bail!("not four numbers: {output}");
    };
    let window = Remote::new(va, window_key as u32).offset(WINDOW);
    Ok((qpn as u32, Remote::new(va, rkey as u32), window))
}

fn check_arrivals(cq: &CompletionQueue, region: &Region, window: Remote) -> Result<()> {
    for expected in [
        (WorkKind::ReceiveWrite, Some(0x0102_0304), None),
        (WorkKind::Receive, Some(0x0506_0708), None),
        (WorkKind::Receive, None, Some(window.key())),
    ] {
        let got = cq.wait(TIMEOUT)?.into_result()?;
        ensure!(
            (got.kind(), got.immediate(), got.invalidated()) == expected,
            "{got:?}"
        );
    }
    for (offset, data) in [
        (WRITTEN, "written"),
        (WINDOW, "window"),
        (WORD, "8 bytes!"),
        (INBOX, "last"),
    ] {
        ensure!(
            region.to_vec(offset, data.len())? == data.as_bytes(),
            "'{data}' did not arrive"
        );
    }
    Ok(())
}
