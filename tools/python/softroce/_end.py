"""What a design's bus is joined to."""

import logging
import os
import shlex
from collections.abc import Sequence
from typing import Literal

from . import _native

Options = str | Sequence[str | os.PathLike[str]]
Start = Literal["ethernet", "ip", "bth"]


def words(options: Options) -> list[str]:
    return shlex.split(options) if isinstance(options, str) else [os.fspath(word) for word in options]


class End:
    """A `Responder`, a `Requester` or a `Cable`. Times are nanoseconds, and never go back.

    Frames that start at the BTH have no ICRC. After an internal error of softroce, every call raises RuntimeError.
    """

    def __init__(self, simulator: _native.Simulator, log: logging.Logger | None) -> None:
        self._simulator = simulator
        self._log = log or logging.getLogger("softroce")
        self._pass_log()

    def receive(self, ns: int, frame: bytes | bytearray) -> None:
        """Takes one frame from the design."""
        self._simulator.receive(ns, bytes(frame))
        self._pass_log()

    def transmit(self, ns: int) -> bytes | None:
        """The next frame that is due at this time. Call it when the bus is free to send one."""
        frame = self._simulator.transmit(ns)
        self._pass_log()
        return frame

    def next_wake(self) -> int | None:
        """When to call `transmit` next, unless a frame is received before."""
        return self._simulator.next_wake()

    def finish(self, ns: int = 0) -> set[str]:
        """Logs the root causes and the summary, and returns the rules and causes of the errors.

        It raises RuntimeError if nothing was tested, so that an idle design does not pass.
        """
        try:
            return set(self._simulator.finish(ns))
        finally:
            self._pass_log()

    def _pass_log(self) -> None:
        for line in self._simulator.take_log().splitlines():
            self._log.info("%s", line)


class EndWithMemory(End):
    """An end that has the regions of `--mr`."""

    def read(self, rkey: int, va: int, length: int) -> bytes:
        """What a region of ours holds."""
        return self._simulator.read(rkey, va, length)

    def write(self, rkey: int, va: int, data: bytes | bytearray) -> None:
        """Fills a part of a region of ours, for the design to READ."""
        self._simulator.write(rkey, va, bytes(data))
