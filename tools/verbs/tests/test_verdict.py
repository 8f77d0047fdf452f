"""What softroce run says of a job, and that it changes nothing else. tools/verbs/test runs this."""

import signal
import subprocess
from pathlib import Path

from test_loading import Shell
from test_memory import build
from test_run import CLEAN, UNPRIVILEGED

HEAD = r"""
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/socket.h>
#define LIST struct ibv_device **list = ibv_get_device_list(NULL);
#define OPEN LIST struct ibv_pd *pd = ibv_alloc_pd(ibv_open_device(*list));
#define PROBE OPEN ibv_reg_dmabuf_mr(pd, 0, 0, 0, -1, 0);
int shared;
void *race(void *unused) { shared++; return unused; }
"""
UNANSWERED = f"""
import sys, types
sys.path.append({str(Path(__file__).parent)!r})
from test_explanations import *
case = Case()
case.setUp()
qp, source = case.qp(), MR(case.pd, 8, 0)
case.connect(qp, types.SimpleNamespace(qp_num=0x3F0000), ah_attr=path("0000:" * 5 + "ffff:7f00:0001"), timeout=8)
data = [SGE(source.buf, int(sys.argv[1]), source.lkey)]
qp.post_send(SendWR(opcode=e.IBV_WR_RDMA_WRITE, num_sge=1, sg=data))
assert case.completion().status == e.IBV_WC_RETRY_EXC_ERR
"""
# Makes the mistake that its argument names, and ends with status 0.
MISTAKEN = f"""
import sys, types
sys.path.append({str(Path(__file__).parent)!r})
from test_explanations import *
case, mistake = Case(), sys.argv[1]
case.setUp()
near, far, region = case.qp(), case.qp(), MR(case.pd, 4096, WRITABLE)
here = path("0000:" * 5 + "ffff:7f00:0001")
peer = types.SimpleNamespace(qp_num=far.qp_num ^ 0x100) if mistake == "qpn" else far
case.connect(near, peer, ah_attr=here, timeout=12 if mistake == "qpn" else 20, rnr_retry=7 * (mistake == "late"))
case.connect(far, near, ah_attr=here, min_rnr_timer=1)
if mistake == "short":
    far.post_recv(receive())
near.post_send(SendWR(num_sge=1, sg=[SGE(region.buf, 4096, region.lkey ^ (mistake == "lkey"))]))
if mistake == "late":
    case.until(lambda: int(read("/sys/class/infiniband/softroce0/ports/1/hw_counters/out_of_buffer")) > 10)
    far.post_recv(RecvWR(num_sge=1, sg=[SGE(region.buf, 4096, region.lkey)]))
assert (case.completion().status == e.IBV_WC_SUCCESS) == (mistake == "late")
"""
VALGRIND = "valgrind --quiet --error-exitcode=99 --fair-sched=yes"


class Programs(Shell):
    @classmethod
    def setUpClass(cls):
        cls.writer = f"{build(cls, 'lost_memory')} unprotect write >/dev/null"

    def compile(self, body, options=""):
        self.quietly(f"cc -w -x c - -o program -libverbs {options}", input=f"{HEAD} int main(void) {{ {body} }}")


class Verdicts(Programs):
    def test_a_job_without_traffic_is_told_why(self):
        for body, why in [
            ("", "never loaded"),
            ("LIST listen(socket(AF_INET, SOCK_STREAM, 0), 1);", "never opened"),
            ("OPEN", "no QP was connected"),
        ]:
            self.compile(body)
            for option, status in [("", 0), ("--require-traffic", 3), ("--quiet --require-traffic", 3)]:
                done = self.shell(f"softroce run {option} -- ./program")
                self.assertRegex(done.stderr, f"^softroce: .*no RDMA traffic: .*{why}.*\n$")
                self.assertEqual(done.returncode, status)
            self.quietly("softroce run --quiet -- ./program")

    def test_listing_is_no_silent_pass(self):
        self.compile("LIST ibv_open_device(*list);")
        self.quietly("softroce run -- ./program; softroce run -- ibv_devinfo")

    def test_listing_is_not_the_traffic_that_was_required(self):
        for program in ["ibv_devinfo", "sh -c ibv_devinfo"]:
            done = self.shell(f"softroce run --require-traffic -- {program}")
            self.assertRegex(done.stderr, "^softroce: error: no RDMA traffic: the program opened softroce0.*\n$")
            self.assertEqual(done.returncode, 3)

    def test_a_late_receive_for_several_packets_is_no_fault(self):
        self.quietly("softroce run -- /usr/bin/python3 - late", input=MISTAKEN)

    def test_a_failure_is_explained_once_and_no_fallback_is_suspected(self):
        for mistake, rule in [("rnr", "rnr.retry-exceeded"), ("lkey", "lkey.invalid"), ("short", "length.receive")]:
            for option, status in [("", 0), ("--require-traffic", 3)]:
                done = self.shell(f"softroce run {option} -- /usr/bin/python3 - {mistake}", input=MISTAKEN)
                self.assertEqual((done.returncode, done.stderr.count(f"[{rule}]. Fix")), (status, 1), done.stderr)
                self.assertNotRegex(done.stderr, "no RDMA traffic|TCP")
                self.assertEqual("no request succeeded" in done.stderr, status == 3)

    def test_a_packet_for_a_qp_that_was_never_here_is_shown_only_if_the_job_fails(self):
        # With its standard error elsewhere, only held lines reach ours.
        for rest in ["", f"; {self.writer}"]:
            done = self.shell(f"softroce run -- sh -c '/usr/bin/python3 - qpn 2>own {rest}'", input=MISTAKEN)
            self.assertRegex(done.stderr, "^softroce: earlier.*qpn.unknown.*\n$")
            self.assertNotIn("softroce: refused a packet", (self.folder / "own").read_text())
        done = self.shell(f"softroce run -- sh -c '{self.writer}; /usr/bin/python3 - 0'", input=UNANSWERED)
        self.assertEqual((done.returncode, done.stderr), (0, ""))

    def test_the_udp_link_is_mentioned_once_a_job(self):
        job = "sh -c 'ibv_devinfo & ibv_devinfo & ibv_devinfo; wait; ibv_devinfo'"
        done = self.shell(f"{UNPRIVILEGED} softroce run --iface near -- {job}")
        self.assertEqual(done.stderr.count("through UDP sockets"), 1, done.stderr)

    def test_a_run_replaces_the_parts_of_the_last_one_and_no_other_file(self):
        def parts():
            return {path.name for path in self.folder.glob("[pj].*")}

        line = f"softroce run --pcap p --json j -- sh -c '{self.writer}; {self.writer}'"
        self.quietly(line)
        old = parts()
        self.assertEqual(len(old), 2)
        part = max(old)
        self.quietly(f"softroce check {part}")
        self.quietly(f"cp p p.1; cp j j.1; cp {part} p.2; cp {part} {part}.kept; echo notes >p.3; ln -s {part} p.4")
        others = parts() - old
        self.assertEqual(self.shell("softroce run --pcap p --json j -- ./missing").returncode, 127)
        self.quietly(f"softroce run --quiet --pcap p -- test -s {part}")
        self.assertEqual(parts(), old | others)
        self.quietly(line)
        self.assertEqual((parts() & (old | others), len(parts() - others)), (others, 2))

    def test_the_traffic_of_children_counts(self):
        self.quietly(f"softroce run --require-traffic -- sh -c '{self.writer}; true'")
        outlives = f"(while kill -0 $$ 2>/dev/null; do :; done; {self.writer}) &"
        self.quietly(f"softroce run --require-traffic -- sh -c '{outlives}'")

    def test_probes_are_shown_only_if_the_job_fails(self):
        self.compile("PROBE")
        self.quietly(f"softroce run -- sh -c './program; {self.writer}'")
        done = self.shell(f"softroce run -- sh -c './program; {self.writer}; exit 5'")
        self.assertRegex(done.stderr, "^softroce: earlier.*ibv_reg_dmabuf_mr.*\n$")
        self.assertEqual(done.returncode, 5)

    def test_an_unanswered_write_is_held_back_only_if_it_is_empty(self):
        for length, is_shown in [(0, False), (8, True)]:
            done = self.shell(f"softroce run -- sh -c '{self.writer}; /usr/bin/python3 - {length}'", input=UNANSWERED)
            self.assertEqual((done.returncode, "RETRY_EXC_ERR" in done.stderr), (0, is_shown), done.stderr)


class Processes(Shell):
    def start(self, script):
        words = ["softroce", "run", "--quiet", "--", "bash", "-c", f"{script}; echo ready; while read -r; do :; done"]
        process = self.enterContext(subprocess.Popen(words, env=CLEAN, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        self.addCleanup(process.kill)
        self.assertEqual(process.stdout.readline(), b"ready\n")
        return process

    def test_a_signal_reaches_the_programs_handler(self):
        process = self.start("trap 'exit 9' INT")
        process.send_signal(signal.SIGINT)
        self.assertEqual(process.wait(60), 9)

    def test_a_kill_ends_the_program_too(self):
        process = self.start(":")
        process.kill()
        self.assertEqual(process.stdout.read(), b"")

    def test_a_pipe_closes_when_the_program_closes_it(self):
        process = self.start("echo ready; exec >/dev/null")
        self.assertEqual((process.stdout.read(), process.poll()), (b"", None))


class Checkers(Programs):
    def test_a_correct_program_passes(self):
        self.quietly(f"softroce run -- {VALGRIND} {self.writer}")
        for kind in ["address", "thread", "thread -static-libtsan"]:
            program = build(type(self), "lost_memory", *f"-fsanitize={kind}".split())
            for operation in ["write", "read", "add", "receive"]:
                self.quietly(f"softroce run --require-traffic -- {program} unprotect {operation}")

    def test_the_programs_own_bugs_still_show(self):
        for body, options, prefix, sign in [
            ("int *set = malloc(4); if (*set) rand();", "", VALGRIND, "uninitialised value"),
            ("char *gone = malloc(4); free(gone); *gone = 0;", "-fsanitize=address", "", "heap-use-after-free"),
            (
                "pthread_t t; pthread_create(&t, 0, race, 0); race(0); pthread_join(t, 0);",
                "-fsanitize=thread",
                "",
                "race",
            ),
        ]:
            self.compile(f"OPEN {body}", options)
            self.assertIn(sign, self.shell(f"softroce run -- {prefix} ./program").stderr)
