"""The ways to wait for a completion event. tools/verbs/test runs this."""

import unittest

from test_memory import build
from test_run import UNPRIVILEGED, run


class Waiting(unittest.TestCase):
    def test_each_event_comes_once_and_a_wait_ends_as_a_read_does(self):
        program = build(self, "waiting")
        for way in "mixed", "threads", "non-blocking", "signal", "cancel":
            with self.subTest(way):
                self.assertEqual(run(f"{UNPRIVILEGED} softroce run -- {program} {way}"), ("2000 events\n", 0))
