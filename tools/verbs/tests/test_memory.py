"""Registered memory that a program takes away, and on-demand paging. tools/verbs/test runs this."""

import subprocess
import tempfile
import unittest
from pathlib import Path

from test_run import CLEAN, UNPRIVILEGED

SUCCESS, LOCAL_PROTECTION, REMOTE_ACCESS = 0, 4, 10
OPERATIONS = dict.fromkeys(["write", "read", "add"], REMOTE_ACCESS)
OPERATIONS |= dict.fromkeys(["gather", "scatter", "receive"], LOCAL_PROTECTION)
CAUSES = {
    "munmap": "unmapped",
    "reuse": "unmapped",
    "syscall": "unmapped",
    "shmdt": "unmapped",
    "race": "unmapped",
    "replace": "replaced",
    "mremap": "moved",
    "discard": "discarded",
    "read-only": "protected",
    "no-access": "protected",
    "free": "freed",
    "free-large": "freed",
    "free-and-trim": "freed",
    "realloc": "freed",
    "realloc-large": "freed",
}
HARMLESS = ["unmap-other-page", "calls-that-fail", "grow-in-place", "unprotect", "discard-shared", "register-again"]
HARMLESS += ["free-and-cache", "dlsym", "fork"]


def build(case, name, *options):
    """Compiles a C program of this folder."""
    folder = case.enterClassContext(tempfile.TemporaryDirectory())
    source, program = Path(__file__).with_name(f"{name}.c"), f"{folder}/{name}"
    subprocess.run(["cc", "-w", source, "-o", program, "-pthread", "-lrdmacm", "-libverbs", *options], check=True)
    return program


class Memory(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.program = build(cls, "lost_memory")

    def check(self, arguments, status, cause=None, memory="untouched", program=None):
        with self.subTest(arguments):
            line = f"{UNPRIVILEGED} softroce run -- {program or self.program} {arguments}"
            done = subprocess.run(line.split(), env=CLEAN, capture_output=True, text=True, timeout=120, check=False)
            self.assertEqual(done.returncode, 0, done.stderr)
            key, *outcome = done.stdout.split()
            self.assertEqual(outcome, [str(status), memory], done.stderr)
            if cause:
                self.assertRegex(done.stderr, f"softroce: .*region {key}.*was {cause}.*memory.lost")
            else:
                self.assertEqual(done.stderr, "")

    def test_each_way_to_lose_memory_is_named(self):
        for how, cause in CAUSES.items():
            self.check(f"{how} write", REMOTE_ACCESS, cause)

    def test_each_operation_fails_on_lost_memory(self):
        for operation, status in OPERATIONS.items():
            self.check(f"reuse {operation}", status, "unmapped")

    def test_memory_that_is_still_there_is_used(self):
        for how in HARMLESS:
            self.check(f"{how} write", SUCCESS, memory="written" if how == "register-again" else "untouched")
        for operation in ["read", "gather"]:
            self.check(f"read-only {operation}", SUCCESS)

    def test_on_demand_paging_follows_the_mapping(self):
        for kind in ["odp", "implicit"]:
            for operation, status in OPERATIONS.items():
                memory = "untouched" if operation in ("read", "gather") else "written"
                self.check(f"reuse {operation} {kind}", SUCCESS, memory=memory)
                self.check(f"no-access {operation} {kind}", status, "not mapped")

    def test_under_valgrind_and_the_sanitizers(self):
        programs = [f"valgrind --quiet --error-exitcode=99 --fair-sched=yes {self.program}"]
        programs += [build(type(self), "lost_memory", f"-fsanitize={kind}") for kind in ["address", "thread"]]
        # The program's bug is a race with the device, as far as ThreadSanitizer can tell.
        programs[-1] = f"env TSAN_OPTIONS=report_bugs=0 {programs[-1]}"
        for program in programs:
            self.check("reuse write", REMOTE_ACCESS, "unmapped", program=program)
