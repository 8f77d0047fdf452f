//! What a test may need from the machine. The macros' build script includes this file too.

use std::path::Path;
use std::process::Command;

/// The name in `#[needs(..)]`, what it means, and a shell command that succeeds if it is there.
#[rustfmt::skip]
pub const NEEDS: [(&str, &str, &str); 11] = [
    ("shared", "the public captures in ../shared", "test -d ../shared/captures/hardware"),
    ("namespaces", "a network namespace with a veth pair", "$UNSHARE ip link add near type veth peer name far"),
    ("tap", "access to /dev/net/tun", "$UNSHARE ip tuntap add near mode tap"),
    ("tc", "tc and the tbf qdisc", "$UNSHARE tc qdisc add dev lo root tbf rate 8bit burst 200 limit 200"),
    ("xdp", "root, ethtool, and Linux 6.6 with AF_XDP", "test $(id -u) = 0 && command -v ethtool && grep -q ^XDP /proc/net/protocols && (echo 6.6; uname -r) | sort -CV"),
    ("tshark", "tshark and editcap", "command -v tshark && command -v editcap"),
    ("compressors", "gzip, zstd, xz and lz4", "for p in gzip zstd xz lz4; do command -v $p || exit; done"),
    ("dump_programs", "xxd, hexdump and od", "for p in xxd hexdump od; do command -v $p || exit; done"),
    ("verilog", "Icarus Verilog and Verilator", "command -v iverilog && command -v verilator"),
    ("ghdl", "GHDL", "command -v ghdl"),
    ("verbs_headers", "cc, libibverbs-dev and librdmacm-dev", "cc -fsyntax-only -include rdma/rdma_cma.h -x c /dev/null"),
];

/// Runs one of the commands of [`NEEDS`] in the root of the repository.
pub fn is_met(command: &str, repository: &Path) -> bool {
    let prelude = r#"PATH=$PATH:/usr/sbin:/sbin UNSHARE="unshare --net"
        [ "$(id -u)" = 0 ] || UNSHARE="$UNSHARE --user --map-root-user""#;
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("{prelude}\n{command}")]);
    let output = shell.current_dir(repository).output();
    output.is_ok_and(|output| output.status.success())
}
