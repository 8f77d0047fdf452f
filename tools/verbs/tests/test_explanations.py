"""Each mistake of a verbs program is named. tools/verbs/test runs this under softroce run."""

import contextlib
import errno
import os
import select
import subprocess
import tempfile
import time
import unittest

import pyverbs.enums as e
from pyverbs.addr import AH, GID, AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.pyverbs_error import PyverbsRDMAError
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, SendWR

WRITABLE = e.IBV_ACCESS_LOCAL_WRITE | e.IBV_ACCESS_REMOTE_WRITE
OWN_GID = "0000:0000:0000:0000:0000:ffff:c612:0001"


def path(gid=OWN_GID, index=1, is_global=1):
    return AHAttr(port_num=1, is_global=is_global, gr=GlobalRoute(dgid=GID(gid), sgid_index=index))


class Explanations(unittest.TestCase):
    def setUp(self):
        self.context = Context(name="softroce0")
        self.addCleanup(self.context.close)
        self.pd, self.cq = PD(self.context), CQ(self.context, 16)

    @contextlib.contextmanager
    def says(self, *signs):
        with tempfile.TemporaryFile() as log:
            saved = os.dup(2)
            os.dup2(log.fileno(), 2)
            try:
                yield
            finally:
                os.dup2(saved, 2)
                os.close(saved)
            log.seek(0)
            lines = [line for line in log.read().decode().splitlines() if line.startswith("softroce: ")]
        self.assertTrue(any(all(sign in line for sign in signs) for line in lines), lines)

    @contextlib.contextmanager
    def fails_with(self, code, *signs):
        with self.says(*signs), self.assertRaises(PyverbsRDMAError) as caught:
            yield
        self.assertEqual(caught.exception.error_code, code)

    def qp(self, qp_type=e.IBV_QPT_RC):
        return QP(self.pd, QPInitAttr(qp_type=qp_type, scq=self.cq, rcq=self.cq, cap=QPCap()))

    def connect(self, qp, peer, access=WRITABLE, ah_attr=None):
        attributes = QPAttr(port_num=1)
        attributes.qp_access_flags, attributes.dest_qp_num = access, peer.qp_num
        attributes.path_mtu, attributes.timeout = e.IBV_MTU_1024, 20
        attributes.ah_attr = ah_attr or path()
        qp.to_rts(attributes)

    def write(self, qp_access=WRITABLE, region_access=WRITABLE, key_error=0):
        near, far = self.pair = self.qp(), self.qp()
        self.connect(near, far)
        self.connect(far, near, qp_access)
        source, self.target = MR(self.pd, 64, 0), MR(self.pd, 64, region_access)
        request = SendWR(opcode=e.IBV_WR_RDMA_WRITE, num_sge=1, sg=[SGE(source.buf, 64, source.lkey)])
        request.set_wr_rdma(self.target.rkey ^ key_error, self.target.buf)
        near.post_send(request)
        deadline = time.monotonic() + 30
        while not (completions := self.cq.poll()[1]):
            self.assertLess(time.monotonic(), deadline)
        return completions[0].status

    def test_a_right_write_succeeds(self):
        self.assertEqual(self.write(), e.IBV_WC_SUCCESS)

    def test_a_qp_without_remote_write(self):
        with self.says("[access.qp]", "write"):
            self.assertEqual(self.write(qp_access=e.IBV_ACCESS_REMOTE_READ), e.IBV_WC_REM_INV_REQ_ERR)

    def test_a_region_without_remote_write(self):
        with self.says("[access.mr]", "write"):
            self.assertEqual(self.write(region_access=e.IBV_ACCESS_LOCAL_WRITE), e.IBV_WC_REM_ACCESS_ERR)

    def test_a_wrong_key_is_named_on_both_sides_and_raises_an_event(self):
        with self.says("[rkey.unknown]"):
            self.assertEqual(self.write(key_error=0x100), e.IBV_WC_REM_ACCESS_ERR)
        with self.says("REM_ACCESS_ERR", "[nak.remote-access]"):
            self.write(key_error=0x100)
        event = self.context.get_async_event()
        event.ack()
        self.assertEqual(event.event_type, e.IBV_EVENT_QP_ACCESS_ERR)

    def test_wrong_gids_in_an_address_handle(self):
        with self.fails_with(errno.EINVAL, "ibv_create_ah", "GID is zero"):
            AH(self.pd, attr=path(":".join(["0000"] * 8)))
        with self.fails_with(errno.EINVAL, "not both IPv4 or both IPv6", "1 is 198.18.0.1"):
            AH(self.pd, attr=path(index=2))
        with self.fails_with(errno.EINVAL, "sgid_index is 9"):
            AH(self.pd, attr=path(index=9))
        with self.fails_with(errno.ETIMEDOUT, "198.18.0.77", "[arp.unanswered]"):
            AH(self.pd, attr=path(OWN_GID[:-2] + "4d"))

    def test_no_grh_at_rtr(self):
        qp = self.qp()
        with self.fails_with(errno.EINVAL, "ibv_modify_qp", "is_global is 0"):
            self.connect(qp, qp, ah_attr=path(is_global=0))

    def test_a_missing_attribute(self):
        with self.fails_with(errno.EINVAL, "from RESET to INIT needs", "ACCESS_FLAGS"):
            self.qp().modify(QPAttr(qp_state=e.IBV_QPS_INIT), e.IBV_QP_STATE | e.IBV_QP_PORT | e.IBV_QP_PKEY_INDEX)

    def test_a_ud_send_with_no_destination_qpn(self):
        qp, handle, source = self.qp(e.IBV_QPT_UD), AH(self.pd, attr=path()), MR(self.pd, 8, 0)
        request = SendWR(num_sge=1, sg=[SGE(source.buf, 8, source.lkey)])
        qp.to_rts(QPAttr(port_num=1))
        request.set_wr_ud(handle, 0, 0x11111111)
        with self.fails_with(errno.EINVAL, "ibv_post_send", "destination QPN is 0"):
            qp.post_send(request)

    def test_rping_to_an_address_with_no_route(self):
        with self.says("rdma_resolve_addr", "no route", "198.19.0.1"):
            self.assertNotEqual(
                subprocess.run(["rping", "-c", "-a", "198.19.0.1"], timeout=30, check=False).returncode, 0
            )

    def test_rping_to_an_address_with_no_listener(self):
        with self.says("198.18.0.1:7174", "nobody listens on that port"):
            self.assertNotEqual(
                subprocess.run(["rping", "-c", "-a", "198.18.0.1"], timeout=30, check=False).returncode, 0
            )

    def test_it_can_be_switched_off(self):
        line = "softroce run --quiet -- rping -c -a 198.19.0.1"
        self.assertNotIn(b"softroce", subprocess.run(line.split(), capture_output=True, timeout=30, check=False).stderr)

    def test_an_idle_device_stops_waking(self):
        def wakeups():
            tasks = (
                f"/proc/self/task/{task}/status" for task in os.listdir("/proc/self/task") if int(task) != os.getpid()
            )
            return [line for task in tasks for line in read(task).splitlines() if "ctxt_switches" in line]

        self.write()
        for _ in range(30):
            before = wakeups()
            select.select([], [], [], 0.5)
            if before and wakeups() == before:
                return
        self.fail("the device's threads keep waking")


def read(name):
    with open(name) as file:
        return file.read()
