//! The C compiler checks our layouts and numbers against the system's headers.

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Output, Stdio};

use softroce::verbs::{Access, QpState, Status};

use super::*;

const HEADERS: &str = "#include <stddef.h>\n#include <rdma/rdma_cma.h>\n";

fn compile(source: &str) -> std::io::Result<Output> {
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-x", "c", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let mut input = compiler.stdin.take().expect("it is piped");
    input.write_all(source.as_bytes())?;
    drop(input);
    compiler.wait_with_output()
}

/// What the tables do not list: the unions' members, and the numbers that the engine shares with C.
fn further_facts() -> Vec<(String, usize)> {
    let in_target = |path, offset| {
        let base = offset_of!(ibv_send_wr, wr);
        (
            format!("offsetof(struct ibv_send_wr, wr.{path})"),
            base + offset,
        )
    };
    let in_attr_ex = |field, offset| {
        (
            format!("offsetof(struct ibv_device_attr_ex, {field})"),
            offset,
        )
    };
    let mut facts = vec![
        in_target("rdma.rkey", offset_of!(ibv_send_rdma, rkey)),
        in_target(
            "atomic.compare_add",
            offset_of!(ibv_send_atomic, compare_add),
        ),
        in_target("atomic.swap", offset_of!(ibv_send_atomic, swap)),
        in_target("atomic.rkey", offset_of!(ibv_send_atomic, rkey)),
        in_target("ud.remote_qpn", offset_of!(ibv_send_ud, remote_qpn)),
        in_target("ud.remote_qkey", offset_of!(ibv_send_ud, remote_qkey)),
        in_attr_ex("completion_timestamp_mask", TIMESTAMP_MASK_OFFSET),
        in_attr_ex("hca_core_clock", CORE_CLOCK_OFFSET),
        in_attr_ex("device_cap_flags_ex", DEVICE_CAP_FLAGS_EX_OFFSET),
        in_attr_ex("odp_caps", ODP_CAPS_OFFSET),
        in_attr_ex("xrc_odp_caps", XRC_ODP_CAPS_OFFSET),
        in_attr_ex("phys_port_cnt_ex", PHYS_PORT_CNT_EX_OFFSET),
        (
            "IBV_ACCESS_MW_BIND".into(),
            Access::BIND_WINDOW.bits() as usize,
        ),
        ("IBV_QPS_SQE".into(), QpState::SendError as usize),
    ];
    let rights = (Access::LOCAL_WRITE | Access::REMOTE).iter_names();
    facts.extend(rights.map(|(name, right)| (format!("IBV_ACCESS_{name}"), right.bits() as usize)));
    let statuses = [
        Status::LocalProtection,
        Status::Flushed,
        Status::RemoteAccess,
        Status::RnrRetryExceeded,
    ];
    facts.extend(statuses.map(|status| (format!("IBV_WC_{}", status.name()), status as usize)));
    facts
}

#[softroce_testing::needs(verbs_headers)]
#[test]
fn layouts_and_numbers_are_those_of_the_headers() {
    if !compile(HEADERS).is_ok_and(|output| output.status.success()) {
        let notice = "skipped: the layout test needs cc, libibverbs-dev and librdmacm-dev\n";
        // Past the harness, which hides what a passing test prints.
        return std::io::stderr().write_all(notice.as_bytes()).unwrap();
    }
    let constants =
        (constants::CONSTANTS.iter()).map(|(name, value)| (name.to_string(), *value as usize));
    let facts = [
        verbs::layouts(),
        operations::layouts(),
        cm::layouts(),
        further_facts(),
    ];
    let assertion = |(fact, ours)| {
        format!("_Static_assert({fact} == {ours}, \"we take {fact} for {ours}\");\n")
    };
    let assertions = String::from_iter(facts.into_iter().flatten().chain(constants).map(assertion));
    let output = compile(&(HEADERS.to_owned() + &assertions)).unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
