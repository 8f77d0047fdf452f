"""softroce run and the library, with Debian's programs. tools/verbs/test runs this."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

BUILT = Path(shutil.which("softroce")).parent
CLEAN = {name: value for name, value in os.environ.items() if not name.startswith(("SOFTROCE", "LD_"))}
UNPRIVILEGED = "setpriv --bounding-set -all --inh-caps -all"
VALGRIND = "valgrind --quiet --error-exitcode=99 --fair-sched=yes --leak-check=full --errors-for-leak-kinds=definite"
VALGRIND += " --show-leak-kinds=definite"
# Each server with its sign in ss, and its client. ADDRESS is the server's.
PINGPONG = ("ibv_rc_pingpong -g 1 -n 30 -c", ":18515", "ibv_rc_pingpong -g 1 -n 30 -c ADDRESS")
UCMATOSE = ("ucmatose -c 4", "/port/1061d2f", "ucmatose -c 4 -s ADDRESS")
UDADDY = ("udaddy", "/port/1111c06", "udaddy -s ADDRESS")
RPING = ("rping -s -a ADDRESS -C 3", "/port/1061c06", "rping -c -a ADDRESS -C 3 -V")
SHARED_QUEUE = ("ibv_srq_pingpong -g 1 -e -n 32 -q 2", ":18515", "ibv_srq_pingpong -g 1 -e -n 32 -q 2 ADDRESS")
NEW_POSTING = (f"{PINGPONG[0]} -N", ":18515", f"{PINGPONG[2]} -N")


def start(line, stdout=subprocess.PIPE, **options):
    return subprocess.Popen(line.split(), env=CLEAN, stdout=stdout, stderr=subprocess.STDOUT, **options)


def run(line):
    process = start(line)
    return process.communicate(timeout=120)[0].decode(), process.returncode


class Programs(unittest.TestCase):
    def serve(self, line, sign, **options):
        server = start(line, **options)
        self.addCleanup(server.kill)
        deadline = time.monotonic() + 60
        while sign not in run("ss -nl")[0]:
            self.assertLess(time.monotonic(), deadline, line)
            if server.poll() is not None:
                self.fail(server.communicate()[0].decode())
        return server

    def pair(self, program, prefix, address="198.18.0.1", client_prefix=None):
        server_line, sign, client_line = (part.replace("ADDRESS", address) for part in program)
        server = self.serve(f"{prefix} {server_line}", sign)
        output, status = run(f"{client_prefix or prefix} {client_line}")
        self.assertEqual(status, 0, output)
        output += server.communicate(timeout=120)[0].decode()
        self.assertEqual(server.returncode, 0, output)
        return output


class Run(Programs):
    def test_programs_reach_each_other_with_no_interface_and_no_rights(self):
        for program in [PINGPONG, UCMATOSE, UDADDY]:
            self.assertNotIn("softroce:", self.pair(program, f"{UNPRIVILEGED} softroce run --", "127.0.0.1"))

    def test_without_rights_an_interface_is_used_through_udp_and_that_is_said(self):
        output = self.pair(UCMATOSE, f"{UNPRIVILEGED} softroce run --iface near --")
        self.assertIn("through UDP sockets", output)

    def test_the_status_and_signals_are_the_programs(self):
        self.assertEqual(run("softroce run -- false")[1], 1)
        self.assertEqual(run("softroce run -- no-such-program")[1], 127)
        server = self.serve("softroce run -- rping -s", "/port/1061c06")
        server.terminate()
        server.communicate()
        self.assertEqual(server.returncode, -signal.SIGTERM)

    def test_bad_options_get_one_line(self):
        for options, sign in [
            ("--iface nowhere", "nowhere"),
            ("--fault nonsense", "nonsense"),
            ("--json -", "file"),
        ]:
            output, status = run(f"softroce run {options} -- true")
            self.assertEqual((status, output.count("\n"), sign in output), (2, 1, True), output)

    def test_a_missing_library_says_how_to_build_it(self):
        with tempfile.TemporaryDirectory() as folder:
            output, status = run(f"{shutil.copy(BUILT / 'softroce', folder)} run -- true")
        self.assertEqual((status, "cargo build" in output), (2, True), output)

    def test_faults_are_survived_and_marked_in_both_reports(self):
        with tempfile.TemporaryDirectory() as folder:
            options = f"--json {folder}/j --pcap {folder}/p --fault drop,op=request,nth=9 --fault drop,dir=out,nth=30"
            self.pair(PINGPONG, "softroce run --iface near --", client_prefix=f"softroce run --iface near {options} --")
            events = [json.loads(line) for line in Path(folder, "j").read_text().splitlines()]
            report, status = run(f"softroce check {folder}/p")
        dropped = {event.get("outbound", False) for event in events if event.get("injected") == "drop"}
        self.assertEqual(
            (dropped, events[-1]["event"], events[-1]["outcomes"]["executed"] > 0), ({True, False}, "summary", True)
        )
        self.assertEqual((status, "injected faults" in report), (0, True), report)

    def test_the_faults_that_need_the_engine_work_too(self):
        with tempfile.TemporaryDirectory() as folder:
            options = f"--json {folder}/j --fault rnr,op=send,nth=2 --fault cnp,nth=1 --fault wrap,before=1"
            self.pair(RPING, "softroce run --", "127.0.0.1", client_prefix=f"softroce run {options} --")
            events = [json.loads(line) for line in Path(folder, "j").read_text().splitlines()]
        self.assertLessEqual({"rnr", "cnp"}, {event.get("injected") for event in events})
        self.assertLessEqual({0xFFFFFF, 0}, {event["psn"] for event in events if event.get("outcome") == "executed"})

    def test_every_import_is_there(self):
        for program in ["rping", "ib_write_bw", "qperf", "ibv_devinfo"]:
            self.assertNotRegex(
                run(f"softroce run -- ldd -r {shutil.which(program)}")[0], "undefined|not found|version"
            )

    def test_valgrind_finds_nothing_at_the_boundary(self):
        # A pingpong gives up after 0.5 s, which a peer under valgrind may need. The responder waits longer.
        responder = self.serve("softroce-responder --iface lo --quiet", ":18515")
        for _, _, client in [NEW_POSTING, SHARED_QUEUE]:
            output, status = run(f"softroce run -- {VALGRIND} {client.replace('ADDRESS', '127.0.0.1')}")
            self.assertEqual(status, 0, output)
        responder.terminate()
        responder.communicate()
        for program in [UCMATOSE, UDADDY, RPING]:
            self.pair(program, f"softroce run -- {VALGRIND}", "127.0.0.1")
