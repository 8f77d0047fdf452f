#!/usr/bin/env python3
"""Runs real RDMA stacks under `softroce run`, in a network namespace of its own.

A row passes if its programs succeed, softroce prints nothing, and the recordings hold the data and no error.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ADDRESS = "198.18.0.1"
MIB = 1 << 20
TIMEOUT = 120
NETWORK = f"""ip link add near mtu 4200 type veth peer name far mtu 4200 && ip address add {ADDRESS}/24 dev near &&
    for name in lo near far; do ip link set $name up; done && exec "$@" --inside"""
FORCE_UCX = "UCX_TLS=rc_verbs,ud_verbs,self"


@dataclass
class Row:
    name: str
    command: str
    # A pattern in the command's output.
    sign: str
    # The bytes of payload that the recordings must hold. None for a program that only lists devices.
    least: int | None = None
    server: str | None = None
    # In the output of ss, once the server waits.
    listens: str = ""
    is_quick: bool = True
    # In each line that softroce may print, about a bug of the stack's.
    names: str | None = None


class Failed(Exception):
    pass


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Failed(complaint)


def tools(conda: Path) -> Iterator[Row]:
    yield Row("debian ibstat", "ibstat", "(?s)softroce0.*State: Active")
    yield Row("debian ibstatus", "ibstatus", "(?s)softroce0.*4: ACTIVE")
    yield Row("conda ibv_devices", f"{conda}/ibv_devices", "softroce0")
    yield Row("conda ibv_devinfo", f"{conda}/ibv_devinfo -v", "(?s)softroce0.*PORT_ACTIVE.*RoCE v2")
    for kind in ["rc", "uc", "ud", "srq"]:
        line = f"{conda}/ibv_{kind}_pingpong -g 1 -n 100 -s 1024"
        yield Row(f"conda ibv_{kind}_pingpong", f"{line} 127.0.0.1", "usec/iter", 100 * 1024, line, ":18515")
    line = f"{conda}/ibv_rc_pingpong -g 1 -n 100 -s 1024 -t"
    yield Row("conda timestamps", f"{line} 127.0.0.1", "Max receive.* cycles = [1-9]", 1024, line, ":18515")
    line = f"{conda}/ibv_xsrq_pingpong -g 1 -n 100 -s 1024"
    # Its server sends without waiting for the client's RTR.
    yield Row("conda ibv_xsrq_pingpong", f"{line} 127.0.0.1", "success", 100 * 1024, line, ":18515", names="not-ready")
    for name, server, client, port, sign in [
        ("rping", "-s -C 2", "-c -a 127.0.0.1 -C 2 -v", "1061c06", "ping data: rdma-ping-1"),
        ("rstream", "-T v -S 9000 -C 3 -I 2", "-T v -S 9000 -C 3 -I 2 -s 127.0.0.1", "1061d2f", "custom"),
        ("ucmatose", "", "-s 127.0.0.1", "1061d2f", "return status 0"),
        ("udaddy", "", "-s 127.0.0.1", "1111c06", "return status 0"),
    ]:
        yield Row(f"conda {name}", f"{conda}/{name} {client}", sign, 200, f"{conda}/{name} {server}", f"/port/{port}")


def ucx(source: str, folder: Path) -> Iterator[Row]:
    yield Row(f"{source} ucx_info", f"{folder}/ucx_info -d", "(?s)Transport: rc_verbs.*Transport: ud_verbs")
    perftest = f"env UCX_TLS=rc_verbs,ud_verbs {folder}/ucx_perftest"
    sizes = {"tag_lat": 8, "tag_bw": 1000000, "ucp_put_bw": 65536, "ucp_get": 8, "ucp_fadd": 8, "ucp_am_lat": 8}
    for test, size in sizes.items():
        count = 5 if size > 65536 else 50
        client = f"{perftest} 127.0.0.1 -t {test} -s {size} -n {count} -w 2 -f"
        name, sign = f"{source} ucx_perftest {test}", rf"(?m)^\s+{count}\s"
        yield Row(name, client, sign, count * size, perftest, ":13337", names="UCX_FENCE_MODE=weak")


def libfabric() -> Iterator[Row]:
    yield Row("debian fi_info", "fi_info -p verbs", "domain: softroce0")
    for kind, largest, size in [("msg", "1m", MIB), ("rdm", "1m", MIB), ("dgram", "1k", 1024)]:
        line = f"fi_pingpong -p verbs -e {kind} -I 3 -c"
        yield Row(f"debian fi_pingpong {kind}", f"{line} {ADDRESS}", rf"{largest} +3 +=3", 6 * size, line, ":47592")


def mpi(conda: Path) -> Iterator[Row]:
    mpirun = "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none"
    ofi = "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include 'verbs;ofi_rxm' --mca btl self,tcp --mca osc pt2pt"
    over_ucx = f"--mca pml ucx --mca osc ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x {FORCE_UCX}"
    for name, ranks, options in [("libfabric", 3, ofi), ("libfabric", 8, ofi), ("ucx", 2, over_ucx)]:
        line = f"{mpirun} -n {ranks} {options} ../openmpi"
        yield Row(f"debian openmpi {name} {ranks}", line, f"(?s)(: ok.*){{{ranks}}}", 8 * MIB, is_quick=ranks < 8)
    for name, options in [("libfabric", "ofi FI_PROVIDER='verbs;ofi_rxm'"), ("ucx", f"ucx {FORCE_UCX}")]:
        line = f"env MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_CH4_NETMOD={options} {conda}/mpiexec -n 2 ../mpich"
        yield Row(f"conda mpich {name}", line, "(?s)(: ok.*){2}", 8 * MIB)


def wheels(python: Path) -> Iterator[Row]:
    line = f"{python} {HERE}/transfer.py"
    yield Row("wheel mooncake", f"{line} mooncake", "(?s)Found 1 HCAs.*the data arrived", MIB, is_quick=False)
    yield Row("wheel nixl", f"env {FORCE_UCX} {line} nixl", "the data arrived", MIB, is_quick=False)


def output_of(*words: str | Path) -> str:
    return subprocess.run(words, capture_output=True, text=True, check=True).stdout


def play(row: Row, softroce: Path, folder: Path) -> None:
    processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(role: str, line: str) -> subprocess.Popen[bytes]:
        options = ["--require-traffic", "--pcap", f"{role}.pcapng"] if row.least else []
        with open(folder / f"{role}.log", "wb") as log:
            words = [str(softroce), "run", *options, "--", *shlex.split(line)]
            processes[role] = subprocess.Popen(words, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        return processes[role]

    deadline = time.monotonic() + TIMEOUT
    try:
        if row.server:
            server = start("server", row.server)
            while row.listens not in output_of("ss", "-nl"):
                require(server.poll() is None and time.monotonic() < deadline, "the server does not listen")
        start("client", row.command)
        for role, process in reversed(processes.items()):
            require(process.wait(deadline - time.monotonic()) == 0, f"the {role}'s status is {process.returncode}")
    finally:
        for process in processes.values():
            process.terminate()
    logs = [(folder / f"{role}.log").read_text(errors="replace") for role in processes]
    require(re.search(row.sign, logs[-1]), f"the output lacks {row.sign}")
    for line in re.findall("softroce: .*", "".join(logs)):
        require(row.names and row.names in line, "softroce printed a line")


def check_recordings(row: Row, softroce: Path, folder: Path) -> int:
    recordings = list(folder.glob("*.pcapng*"))
    size = sum(path.stat().st_size for path in recordings)
    # Both ends record each packet.
    require(size >= 2 * (row.least or 0), f"the recordings have only {size} bytes")
    for path in recordings:
        # libfabric connects from both sides at once, and rejects one. UCX's last WRITE may find its peer gone.
        habits = {"libfabric": "cm.rejected", "ucx": "retry.exceeded", "nixl": "retry.exceeded"}
        allowed = [f"--allow={rule}" for stack, rule in habits.items() if stack in row.name]
        report = subprocess.run([softroce, "check", *allowed, path], capture_output=True, text=True, check=False)
        require(report.returncode == 0, f"{path.name}: {report.stdout}{report.stderr}")
    return size


def check_symbols(ours: Path, program: Path) -> None:
    """We export all that the libraries of this program do, under the same versions."""

    def exports(library: str | Path) -> set[str]:
        return set(re.findall(r" (\S+@\S+)", output_of("nm", "-D", "--defined-only", library).replace("@@", "@")))

    libraries = re.findall(r"=> (\S+lib(?:ibverbs|rdmacm)\S+)", output_of("ldd", program))
    missing = set().union(*map(exports, libraries)) - exports(ours)
    require(len(libraries) == 2 and not missing, f"of {libraries}, we lack {sorted(missing)}")


def compile_programs(conda: Path, work: Path) -> None:
    source = HERE / "collectives.c"
    output_of("mpicc.openmpi", "-O2", source, "-o", work / "openmpi")
    output_of(conda / "mpicc", "-cc=gcc", "-O2", source, "-o", work / "mpich", f"-Wl,-rpath,{conda.parent}/lib")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what tools/stacks/install has filled")
    parser.add_argument("--programs", type=Path, default=HERE.parents[1] / "target/debug", help="softroce's")
    parser.add_argument("--quick", action="store_true", help="run only the rows that CI runs")
    parser.add_argument("--rows", default="", metavar="REGEX", help="run only the rows whose name matches")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.inside:
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", "sh", "-c", NETWORK, "sh", *sys.argv])

    folder, softroce = arguments.folder.resolve(), arguments.programs.resolve() / "softroce"
    conda, debian = folder / "conda/bin", Path("/usr/bin")
    for programs in debian, conda:
        check_symbols(softroce.with_name("libsoftroce_verbs.so"), programs / "rping")
    rows = [*tools(conda), *ucx("debian", debian), *ucx("conda", conda), *libfabric(), *mpi(conda)]
    rows += wheels(folder / "wheels/bin/python")
    rows = [row for row in rows if re.search(arguments.rows, row.name) and (row.is_quick or not arguments.quick)]
    require(rows, "no row matches")
    failures = 0
    with tempfile.TemporaryDirectory() as work:
        compile_programs(conda, Path(work))
        for row in rows:
            with tempfile.TemporaryDirectory(dir=work) as name:
                began, scratch = time.monotonic(), Path(name)
                try:
                    play(row, softroce, scratch)
                    outcome = f"ok, {check_recordings(row, softroce, scratch):,} bytes recorded"
                except (Failed, subprocess.TimeoutExpired) as failure:
                    failures += 1
                    logs = (path.read_text(errors="replace")[-4000:] for path in sorted(scratch.glob("*.log")))
                    outcome = "\n".join([f"FAILED: {failure}", *logs])
                print(f"{row.name:36} {time.monotonic() - began:5.1f} s  {outcome}", flush=True)
    print(f"{len(rows) - failures} of {len(rows)} rows passed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
