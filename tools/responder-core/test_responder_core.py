"""`probe`, `bench` and a stock verbs program against responder_core.v, through the cable.

Run it with pytest, after `cargo build --package softroce --package softroce-verbs --package softroce-dpi`.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

HERE = Path(__file__).parent
TARGET = HERE.parents[1] / os.environ.get("CARGO_TARGET_DIR", "target")
BUGS = [line.split() for line in (HERE / "bugs.txt").read_text().splitlines()]
CORE = "198.18.0.10"
REGION = "-R --mr va=0x10000,len=64K,rkey=0x1234"
LINK = "--sim cable --ip 198.18.0.1"
TIMEOUT = 600
# The others are about a rule that the requester breaks, and `check` names that rule.
NAMED_BY_CHECK = {"1", "2", "3", "4", "5"}

Start = Callable[[str], None]


def softroce(arguments: str, status: int | None = 0) -> str:
    command = [str(TARGET / "debug/softroce"), *arguments.split()]
    done = subprocess.run(command, check=False, capture_output=True, text=True, timeout=TIMEOUT)
    assert status in (None, done.returncode), done.stdout + done.stderr
    return done.stdout


def probe(options: str, status: int) -> Any:
    return json.loads(softroce(f"probe {CORE} {LINK} {REGION} --json --pcap probe.pcapng {options}", status))


def mistakes_in_the_recording() -> set[str]:
    findings = json.loads(softroce("check --json probe.pcapng", None))["findings"]
    return {finding["rule"] for finding in findings if finding["rule"].startswith("responder.")}


@pytest.fixture(scope="session", params=["icarus", "verilator"])
def simulator(request: pytest.FixtureRequest) -> list[str]:
    if request.param == "icarus":
        return [sys.executable, str(HERE / "bench.py")]
    subprocess.run([HERE / "build-verilator"], check=True)
    return [str(TARGET / "responder-core/Vbench")]


@pytest.fixture
def start(simulator: list[str], tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Start]:
    """Starts the core with a bug, and waits until its cable listens."""
    monkeypatch.chdir(tmp_path)
    started: list[subprocess.Popen[bytes]] = []

    def start(bug: str) -> None:
        command, end = [*simulator, "+cable=cable", f"+bug={bug}"], time.monotonic() + TIMEOUT
        started.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0))
        while not Path("cable").exists():
            assert started[-1].poll() is None and time.monotonic() < end, "the simulation did not start"
            time.sleep(0.02)

    yield start
    for simulation in started:
        if simulation.poll() is None:
            os.killpg(simulation.pid, signal.SIGKILL)
        simulation.wait()


def test_the_right_core_passes_the_probe(start: Start) -> None:
    start("0")
    assert probe("-m 256", status=0)["counts"]["pass"] >= 55
    assert mistakes_in_the_recording() == set()


def test_the_right_core_serves_bench_and_a_stock_program(start: Start) -> None:
    start("0")
    for test in ("write_bw", "read_bw"):
        assert "data checked" in softroce(f"bench {test} {CORE} {LINK} {REGION} -m 1024 -s 3001 -n 4 --check")
    assert "rdma_client: end 0" in softroce(f"run {LINK} -- rdma_client -s {CORE}")


@pytest.mark.parametrize(("bug", "name", "case"), BUGS)
def test_each_bug_is_named(start: Start, simulator: list[str], bug: str, name: str, case: str) -> None:
    start(bug)
    # Only Verilator has the time for every case.
    cases = "" if simulator[0].endswith("Vbench") else f"--case {case},read-of-exactly-the-mtu"
    mistakes = {it["case"]: it["mistake"] for it in probe(f"-m 256 {cases}", status=1)["cases"]}
    assert mistakes[case] == name and set(mistakes.values()) == {name, None}
    assert mistakes_in_the_recording() == ({name} if bug in NAMED_BY_CHECK else set())
