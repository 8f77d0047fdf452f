"""What softroce run says of a job, and that it changes nothing else. tools/verbs/test runs this."""

import signal
import subprocess
from pathlib import Path

from test_loading import Shell
from test_memory import build
from test_run import CLEAN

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
        self.quietly("softroce run -- ./program; softroce run --require-traffic -- ibv_devinfo")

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
