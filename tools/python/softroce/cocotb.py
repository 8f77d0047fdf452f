"""The responder on two AXI-Streams of a design under cocotb."""

import logging
from typing import Any

import cocotb
from cocotb.simtime import get_sim_time
from cocotb.triggers import RisingEdge

from ._responder import Options, Responder, Start

__all__ = ["AxisResponder"]


class _Stream:
    """The signals PREFIX_tdata, _tvalid and _tlast, and if they are there, _tkeep and _tready."""

    def __init__(self, dut: Any, prefix: str) -> None:
        self.data, self.valid, self.last = (getattr(dut, f"{prefix}_{name}") for name in ("tdata", "tvalid", "tlast"))
        self.keep = getattr(dut, f"{prefix}_tkeep", None)
        self.ready = getattr(dut, f"{prefix}_tready", None)
        self.lanes = len(self.data) // 8

    def kept_bytes(self) -> bytes:
        # As text, since a lane that is not kept may hold X.
        bits = str(self.data.value)
        keep = "1" * self.lanes if self.keep is None else str(self.keep.value)
        lanes = [bits[8 * place : 8 * place + 8] for place in reversed(range(self.lanes)) if keep[place] == "1"]
        if not set("".join(lanes)) <= {"0", "1"}:
            raise ValueError(f"{self.data._name} is {bits} in a beat that is valid")
        return bytes(int(lane, 2) for lane in lanes)


class AxisResponder:
    """Takes the design's frames from the stream `requests`, and drives `answers`.

    The byte in lane 0 is the first on the wire. It runs until the test ends.
    """

    def __init__(
        self,
        dut: Any,
        clock: Any,
        *,
        requests: str,
        answers: str,
        options: Options = "",
        starts_at: Start = "ethernet",
    ) -> None:
        log = logging.getLogger("cocotb.softroce")
        if log.level == logging.NOTSET:
            log.setLevel(logging.INFO)
        self.responder = Responder(options, starts_at, log)
        self._requests, self._answers = _Stream(dut, requests), _Stream(dut, answers)
        self._arriving = bytearray()
        self._leaving = b""
        self._is_driving = False
        self._answers.valid.value = 0
        if self._requests.ready is not None:
            self._requests.ready.value = 1
        self._task = cocotb.start_soon(self._run(RisingEdge(clock)))

    def read(self, rkey: int, va: int, length: int) -> bytes:
        """What a region holds."""
        return self.responder.read(rkey, va, length)

    def finish(self) -> set[str]:
        """Stops, logs the root causes, and returns the rules and causes of the errors."""
        self._task.cancel()
        return self.responder.finish(_now())

    async def _run(self, edge: RisingEdge) -> None:
        while True:
            await edge
            if self._requests.valid.value == 1:
                self._take_beat()
            ready = self._answers.ready
            if not self._is_driving or ready is None or ready.value == 1:
                self._drive_beat()

    def _take_beat(self) -> None:
        self._arriving += self._requests.kept_bytes()
        if self._requests.last.value == 1:
            self.responder.receive(_now(), self._arriving)
            self._arriving.clear()

    def _drive_beat(self) -> None:
        stream, wake = self._answers, self.responder.next_wake()
        if not self._leaving and wake is not None and wake <= _now():
            self._leaving = self.responder.transmit(_now()) or b""
        beat, self._leaving = self._leaving[: stream.lanes], self._leaving[stream.lanes :]
        if self._is_driving != bool(beat):
            self._is_driving = bool(beat)
            stream.valid.value = int(self._is_driving)
        if beat:
            stream.data.value = int.from_bytes(beat, "little")
            stream.last.value = int(not self._leaving)
            if stream.keep is not None:
                stream.keep.value = (1 << len(beat)) - 1


def _now() -> int:
    return int(get_sim_time("ns"))
