"""Each mistake of a verbs program is named. tools/verbs/test runs this under softroce run."""

import contextlib
import errno
import os
import re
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
from pyverbs.srq import SRQ, SrqAttr, SrqInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR

WRITABLE = e.IBV_ACCESS_LOCAL_WRITE | e.IBV_ACCESS_REMOTE_WRITE
OWN_GID = "0000:0000:0000:0000:0000:ffff:c612:0001"


def path(gid=OWN_GID, index=1, is_global=1):
    return AHAttr(port_num=1, is_global=is_global, gr=GlobalRoute(dgid=GID(gid), sgid_index=index))


def message(**options):
    return SendWR(num_sge=1, sg=[SGE(0, 0, 0)], **options)


def receive():
    return RecvWR(num_sge=1, sg=[SGE(0, 0, 0)])


class Case(unittest.TestCase):
    def setUp(self):
        self.context = Context(name="softroce0")
        self.addCleanup(self.context.close)
        self.pd, self.cq = PD(self.context), CQ(self.context, 16)

    @contextlib.contextmanager
    def listening(self):
        """Gives a function that returns softroce's lines so far."""
        with tempfile.TemporaryFile() as log:
            saved = os.dup(2)
            os.dup2(log.fileno(), 2)
            try:
                yield lambda: re.findall("^softroce: .*", os.pread(log.fileno(), 1 << 20, 0).decode(), re.MULTILINE)
            finally:
                os.dup2(saved, 2)
                os.close(saved)

    @contextlib.contextmanager
    def says(self, *signs):
        with self.listening() as lines:
            yield
            self.until(lambda: any(all(sign in line for sign in signs) for line in lines()), lines)

    def until(self, condition, why=str):
        deadline = time.monotonic() + 30
        while not (result := condition()):
            self.assertLess(time.monotonic(), deadline, why())
            os.sched_yield()
        return result

    def completion(self, cq=None):
        return self.until(lambda: (cq or self.cq).poll()[1])[0]

    @contextlib.contextmanager
    def fails_with(self, code, *signs):
        with self.says(*signs), self.assertRaises(PyverbsRDMAError) as caught:
            yield
        self.assertEqual(caught.exception.error_code, code)

    def qp(self, qp_type=e.IBV_QPT_RC, receive_cq=None):
        return QP(self.pd, QPInitAttr(qp_type=qp_type, scq=self.cq, rcq=receive_cq or self.cq, cap=QPCap()))

    def connect(self, qp, peer, access=WRITABLE, ah_attr=None, **more):
        attributes = QPAttr(port_num=1)
        attributes.qp_access_flags, attributes.dest_qp_num = access, peer.qp_num
        attributes.path_mtu, attributes.timeout = e.IBV_MTU_1024, 20
        attributes.ah_attr = ah_attr or path()
        for name, value in more.items():
            setattr(attributes, name, value)
        qp.to_rts(attributes)


class Explanations(Case):
    def write(self, qp_access=WRITABLE, region_access=WRITABLE, key_error=0):
        near, far = self.pair = self.qp(), self.qp()
        self.connect(near, far)
        self.connect(far, near, qp_access)
        source, self.target = MR(self.pd, 64, 0), MR(self.pd, 64, region_access)
        request = SendWR(opcode=e.IBV_WR_RDMA_WRITE, num_sge=1, sg=[SGE(source.buf, 64, source.lkey)])
        request.set_wr_rdma(self.target.rkey ^ key_error, self.target.buf)
        near.post_send(request)
        return self.completion().status

    def send(self, sq_psn=0, rq_psn=0):
        near, far = self.pair = self.qp(), self.qp()
        self.connect(near, far, sq_psn=sq_psn, timeout=14, retry_cnt=7, rnr_retry=7)
        self.connect(far, near, rq_psn=rq_psn, min_rnr_timer=12)
        near.post_send(message())
        return far

    def test_an_sq_psn_just_behind_succeeds_and_the_receiver_says_that_nothing_was_done(self):
        with self.says("1 behind rq_psn 0x000065", "not executed", "psn.start-behind"):
            self.send(sq_psn=100, rq_psn=101)
            self.assertEqual(self.completion().status, e.IBV_WC_SUCCESS)

    def test_an_sq_psn_ahead_is_named_on_both_sides(self):
        with self.says("20 ahead of rq_psn 0x000050", "psn.start-ahead"):
            self.send(sq_psn=100, rq_psn=80)
        with self.says("status 12", "rq_psn is 0x000050, while sq_psn is 0x000064"):
            self.completion()

    def test_an_endless_rnr_loop_is_named_once_on_each_side(self):
        with self.listening() as lines:
            far = self.send()
            self.until(lambda: len(lines()) >= 2, lines)
            far.post_recv(receive())
            self.assertEqual([self.completion().status for _ in range(2)], [e.IBV_WC_SUCCESS] * 2)
            signs = [("[rnr.no-receive]" in line, "rnr_retry is 7" in line) for line in lines()]
        self.assertEqual(sorted(signs), [(True, False), (True, True)])

    def test_a_short_rnr_wait_is_quiet(self):
        with self.listening() as lines:
            far = self.send()
            for _ in range(100):
                self.assertEqual(self.cq.poll()[0], 0)
            far.post_recv(receive())
            self.assertEqual([self.completion().status for _ in range(2)], [e.IBV_WC_SUCCESS] * 2)
            self.assertEqual(lines(), [])

    def test_a_deregistered_region_is_named_as_target_and_as_source(self):
        for side, status in [(0, e.IBV_WC_LOC_PROT_ERR), (1, e.IBV_WC_REM_ACCESS_ERR)]:
            near, far = self.qp(), self.qp()
            self.connect(near, far)
            self.connect(far, near)
            source, target = regions = MR(self.pd, 64, 0), MR(self.pd, 64, WRITABLE)
            request = SendWR(opcode=e.IBV_WR_RDMA_WRITE, num_sge=1, sg=[SGE(source.buf, 64, source.lkey)])
            request.set_wr_rdma(target.rkey, target.buf)
            regions[side].close()
            with self.says("rkey.deregistered", "ibv_dereg_mr"):
                near.post_send(request)
                self.assertEqual(self.completion().status, status)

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


class Slots(Case):
    """As on a ConnectX, only polling frees a queue's slots."""

    def setUp(self):
        super().setUp()
        self.arrivals = CQ(self.context, 64)

    def pair(self, srq=None):
        cap = QPCap(max_send_wr=4, max_recv_wr=8)
        shape = QPInitAttr(qp_type=e.IBV_QPT_RC, scq=self.cq, rcq=self.arrivals, srq=srq, cap=cap, sq_sig_all=0)
        near, far = QP(self.pd, shape), QP(self.pd, shape)
        self.connect(near, far)
        self.connect(far, near)
        return near, far

    def deliver(self, near, far, *flags):
        for flag in flags:
            far.post_recv(receive())
            near.post_send(message(send_flags=flag))
            self.completion(self.arrivals)

    def test_unsignaled_sends_fill_the_queue_until_a_reset(self):
        near, far = self.pair()
        self.deliver(near, far, 0, 0, 0, 0)
        with self.fails_with(errno.ENOMEM, "ibv_post_send", "full for good", "IBV_SEND_SIGNALED"):
            near.post_send(message())
        for qp, peer in [(near, far), (far, near)]:
            qp.modify(QPAttr(qp_state=e.IBV_QPS_RESET), e.IBV_QP_STATE)
            self.connect(qp, peer)
        self.deliver(near, far, 0, 0, 0, 0)

    def test_a_completion_frees_the_slots_up_to_its_own(self):
        near, far = self.pair()
        self.deliver(near, far, 0, e.IBV_SEND_SIGNALED, 0, e.IBV_SEND_SIGNALED)
        with self.fails_with(errno.ENOMEM, "send queue is full", "ibv_poll_cq"):
            near.post_send(message())
        for _ in range(3):
            self.completion()
            self.deliver(near, far, 0, e.IBV_SEND_SIGNALED)
            self.assertRaises(PyverbsRDMAError, near.post_send, message())

    def test_a_flush_frees_the_unsignaled_sends_before_it(self):
        near, far = self.pair()
        self.deliver(near, far, 0, 0, 0)
        near.modify(QPAttr(qp_state=e.IBV_QPS_ERR), e.IBV_QP_STATE)
        near.post_send(message(wr_id=9))
        self.assertRaises(PyverbsRDMAError, near.post_send, message())
        self.until(lambda: self.completion().wr_id == 9)
        for _ in range(4):
            near.post_send(message())

    def fill_and_use(self, queue, depth, near):
        for _ in range(depth):
            queue.post_recv(receive())
        near.post_send(message())
        self.completion()
        with self.fails_with(errno.ENOMEM, f"receive queue is full: it holds {depth} ", "ibv_poll_cq"):
            queue.post_recv(receive())

    def test_a_receive_keeps_its_slot_until_it_is_polled(self):
        near, far = self.pair()
        self.fill_and_use(far, 8, near)
        self.completion(self.arrivals)
        far.post_recv(receive())

    def test_destroying_a_qp_gives_its_slots_back_to_the_srq(self):
        srq = SRQ(self.pd, SrqInitAttr(SrqAttr(max_wr=2)))
        near, far = self.pair(srq)
        self.fill_and_use(srq, 3, near)
        far.close()
        srq.post_recv(receive())


def read(name):
    with open(name) as file:
        return file.read()
