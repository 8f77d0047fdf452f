"""XRC in stock programs, and between the processes that share a domain. tools/verbs/test runs this."""

import tempfile
import unittest

import test_run
from test_memory import build
from test_run import UNPRIVILEGED, run

HANDSHAKE = ":18515"


class Programs(unittest.TestCase):
    serve, pair = test_run.Run.serve, test_run.Run.pair

    def check(self, server, sign, client):
        with self.subTest(client), tempfile.NamedTemporaryFile() as recording:
            prefix = "softroce run --require-traffic --iface near"
            output = self.pair(
                (server, sign, client), f"{prefix} --", client_prefix=f"{prefix} --pcap {recording.name} --"
            )
            # The server of ibv_xsrq_pingpong sends without waiting for its client's RTR.
            self.assertNotRegex(output, r"softroce: (?!.*\[qp.not-ready\])")
            report, status = run(f"softroce check {recording.name}")
            self.assertEqual(status, 0, report)
            with_xrc = run(f"tshark -r {recording.name} -Y infiniband.bth.opcode>=160 -c 200")[0]
            self.assertIn("RRoCE", with_xrc)

    def test_pingpong(self):
        line = "ibv_xsrq_pingpong -g 1 -n 10"
        self.check(line, HANDSHAKE, f"{line} ADDRESS")

    def test_perftest(self):
        for program in ["send_bw -s 5000", "write_bw -s 5000 -b", "read_bw -s 5000", "atomic_bw"]:
            line = f"ib_{program} -c XRC -F -x 1 -n 10 -u 20"
            self.check(line, HANDSHAKE, f"{line} ADDRESS")

    def test_libfabric(self):
        line = "env FI_VERBS_PREFER_XRC=1 FI_OFI_RXM_USE_SRX=1 fi_pingpong -p verbs -e rdm -I 3 -S 262144 -c"
        self.check(line, ":47592", f"{line} ADDRESS")

    def test_connection_manager(self):
        self.check("rdma_xserver -c x", "/port/13f1d2f", "rdma_xclient -c x -s ADDRESS")


class SharedDomain(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.program = build(cls, "shared_xrc")

    def play(self, case, options=""):
        with tempfile.NamedTemporaryFile() as file, tempfile.NamedTemporaryFile() as other:
            line = f"timeout 100 softroce run {options} -- {self.program} {case} {file.name} {other.name}"
            output, status = run(line if "--iface" in options else f"{UNPRIVILEGED} {line}")
        self.assertEqual(status, 0, output)
        return output

    def test_requests_for_two_processes_are_executed_once_and_in_order(self):
        faults = "--fault drop,dir=both,rate=2% --fault duplicate,dir=both,rate=2% --seed 1"
        for options in ["", "--iface near", faults]:
            self.play("traffic", options)

    def test_another_process_connects_the_qp_and_keeps_it_alive(self):
        self.play("handover")

    def test_an_srq_of_another_domain_is_refused(self):
        self.assertIn("[srq.unknown]", self.play("other-file"))

    def test_the_process_of_the_srq_names_a_bad_key_and_every_handle_gets_the_event(self):
        self.assertRegex(self.play("bad-key"), r"(?s)\[rkey.unknown\].*refused by the process that has its SRQ")

    def test_a_request_for_a_killed_process_fails(self):
        self.assertIn("[srq.unknown]", self.play("guest-killed"))

    def test_the_qp_ends_with_the_process_that_made_it(self):
        self.play("owner-killed")
