"""Completion timestamps and ECE. tools/verbs/test runs this under softroce run."""

import time

import pyverbs.enums as e
from pyverbs.cq import CQEX, CqInitAttrEx, PollCqAttr
from pyverbs.qp import ECE
from test_explanations import Case, message, receive


class Timestamps(Case):
    def test_a_completion_has_the_time_at_which_it_was_made(self):
        flags = e.IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | e.IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK
        stamped = CQEX(self.context, CqInitAttrEx(wc_flags=flags))
        near, far = self.qp(), self.qp(receive_cq=stamped)
        self.connect(near, far)
        self.connect(far, near)
        spans = []
        for _ in range(3):
            far.post_recv(receive())
            before = self.clock()
            near.post_send(message())
            self.completion()
            spans.append((before, self.clock()))
        for index, (before, after) in enumerate(spans):
            self.assertEqual(stamped.poll_next() if index else stamped.start_poll(PollCqAttr()), 0)
            self.assertTrue(before <= stamped.read_timestamp() <= after, (spans, stamped.read_timestamp()))
            self.assertAlmostEqual(stamped.read_completion_wallclock_ns() / 1e9, time.time(), delta=60)
        stamped.end_poll()

    def clock(self):
        return self.context.query_rt_values_ex()[1]

    def test_the_clock_counts_at_the_rate_that_the_device_gives(self):
        first, start = self.clock(), time.monotonic_ns()
        self.until(lambda: time.monotonic_ns() > start + 10**7)
        milliseconds = (self.clock() - first) / self.context.query_device_ex().hca_core_clock
        self.assertTrue(10 <= milliseconds < 10**4, milliseconds)


class Ece(Case):
    def test_no_option_is_offered_or_accepted(self):
        qp, of_connectx = self.qp(), ECE(vendor_id=0x02C9, options=0x30000002)
        with self.listening() as lines:
            qp.set_ece(of_connectx)
            own = qp.query_ece()
            self.assertEqual(lines(), [])
        self.assertEqual(
            (own.vendor_id, own.options, of_connectx.options), (self.context.query_device().vendor_id, 0, 0)
        )
