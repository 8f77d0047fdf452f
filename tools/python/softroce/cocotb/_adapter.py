"""Moves frames between two buses and one of softroce's ends."""

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import cocotb
from cocotb import triggers
from cocotb.triggers import Event, RisingEdge, Timer
from cocotb.utils import get_sim_time

from .._responder import Options, Responder, Start
from ._bus import Bus, Signal, log
from ._stream import FirstByte, Stream

# cocotb 2 renamed it.
_ValueChange: Any = getattr(triggers, "ValueChange", None) or triggers.Edge

# An idle bus sleeps through its clock edges. It wakes now and then, since the bench may have posted a request.
_MIN_SLEEP_NS, _MAX_SLEEP_NS = 50, 1000


class End(Protocol):
    """What is on the other side of the link: a `Responder`, a `Requester` or a `Cable`."""

    def receive(self, ns: int, frame: bytes, /) -> None: ...
    def transmit(self, ns: int, /) -> bytes | None: ...
    def next_wake(self) -> int | None: ...


class Adapter:
    """Gives `end` the frames that the design sends on `tx`, and drives the design's `rx` with those of `end`.

    Nothing moves while `reset` is high or `reset_n` is low. `on_frame` also gets each frame of the design, RoCE or not.
    It runs until `stop`, or until the test ends.
    """

    def __init__(
        self,
        end: End,
        clock: Any,
        *,
        tx: Bus,
        rx: Bus,
        reset: Any = None,
        reset_n: Any = None,
        on_frame: Callable[[bytes], object] | None = None,
    ) -> None:
        self._end, self._on_frame = end, on_frame
        levels = ((reset, "0"), (reset_n, "1"))
        self._resets = [(Signal(handle), released) for handle, released in levels if handle is not None]
        self._own_frames: deque[bytes] = deque()
        self._news = Event()
        self._sleeps = 0
        self._is_running = True
        self._rx = rx
        tx.listen()
        rx.idle()
        cocotb.start_soon(self._read(tx, RisingEdge(clock if tx.clock is None else tx.clock)))
        cocotb.start_soon(self._drive(rx, RisingEdge(clock if rx.clock is None else rx.clock)))

    def send(self, frame: bytes | bytearray) -> None:
        """Sends the design a frame of the bench's own, as soon as the bus is free."""
        self._own_frames.append(bytes(frame))
        self._news.set()

    def stop(self) -> None:
        """Leaves the buses idle."""
        self._is_running = False
        self._rx.idle()

    def _is_in_reset(self) -> bool:
        return any(signal.bits() != released for signal, released in self._resets)

    async def _read(self, bus: Bus, edge: RisingEdge) -> None:
        activity = _ValueChange(bus.activity.handle)
        while True:
            await edge
            if not self._is_running:
                return
            if self._resets and self._is_in_reset():
                bus.listen()
                continue
            frame = bus.sample()
            if frame is not None:
                self._end.receive(_now(), frame)
                if self._on_frame is not None:
                    self._on_frame(frame)
                if self._time_to_sleep() < _MAX_SLEEP_NS:
                    self._news.set()
            elif bus.is_quiet():
                await activity

    async def _drive(self, bus: Bus, edge: RisingEdge) -> None:
        await edge
        while self._is_running:
            frame = None if self._is_in_reset() else self._next_frame()
            if frame is None:
                bus.idle()
                await self._sleep()
                await edge
                continue
            for _ in bus.drive(frame):
                await edge
                if not self._is_running or self._is_in_reset():
                    break

    def _next_frame(self) -> bytes | None:
        if self._own_frames:
            return self._own_frames.popleft()
        wake, now = self._end.next_wake(), _now()
        return self._end.transmit(now) if wake is not None and wake <= now else None

    async def _sleep(self) -> None:
        if not self._own_frames and (time := self._time_to_sleep()) >= _MIN_SLEEP_NS:
            self._news.clear()
            self._sleeps += 1
            cocotb.start_soon(self._end_sleep_when_due(self._sleeps, time))
            await self._news.wait()

    async def _end_sleep_when_due(self, number: int, time: int) -> None:
        """It is a task of its own, since waiting for a timer or an event costs many times as much as for a timer."""
        longest = Timer(_MAX_SLEEP_NS, "ns")
        while time >= _MIN_SLEEP_NS and self._is_running:
            await (longest if time == _MAX_SLEEP_NS else Timer(time, "ns"))
            if number != self._sleeps:
                return
            time = self._time_to_sleep()
        self._news.set()

    def _time_to_sleep(self) -> int:
        wake = self._end.next_wake()
        return _MAX_SLEEP_NS if wake is None else min(wake - _now(), _MAX_SLEEP_NS)


class AxisResponder(Adapter):
    """A `Responder` that takes the design's frames from the stream `requests`, and drives `answers`."""

    def __init__(
        self,
        dut: Any,
        clock: Any,
        *,
        requests: str,
        answers: str,
        options: Options = "",
        starts_at: Start = "ethernet",
        first_byte: FirstByte | None = None,
    ) -> None:
        self.responder = Responder(options, starts_at, log)
        tx, rx = (Stream(dut, prefix, first_byte=first_byte) for prefix in (requests, answers))
        super().__init__(self.responder, clock, tx=tx, rx=rx)

    def read(self, rkey: int, va: int, length: int) -> bytes:
        """What a region holds."""
        return self.responder.read(rkey, va, length)

    def finish(self) -> set[str]:
        """Stops, logs the root causes, and returns the rules and causes of the errors."""
        self._is_running = False
        return self.responder.finish(_now())


def _now() -> int:
    return int(get_sim_time("ns"))
