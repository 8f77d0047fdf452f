"""Buses with valid and ready: AXI-Stream, Avalon-ST, LiteX streams and their like."""

import itertools
import random
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from .._native import are_lanes_reversed
from ._bus import Bus, BusError, Name, Signals, log

FirstByte = Literal["low", "high"]

_LONG_WAIT = 100_000
_LANE_CHECKS = 4


class Stream(Bus):
    """A stream whose signals begin with `prefix`, or are named one by one.

    `keep`, `last_be` or `empty` says which lanes hold bytes. `first_byte` is the lane that is first on the wire: "low"
    unless the bus has `empty`. With `last=None`, a frame ends when valid falls. `port` picks one entry of signals that
    have one for each port. `stall` is the share of cycles in which softroce is not ready, or sends no beat; or it is
    one truth value for each cycle. `gap` is the number of idle cycles after each frame to the design.
    """

    def __init__(
        self,
        dut: Any,
        prefix: str = "",
        *,
        data: Name = ...,
        valid: Name = ...,
        ready: Name = ...,
        first: Name = ...,
        last: Name = ...,
        keep: Name = ...,
        last_be: Name = ...,
        empty: Name = ...,
        error: Name = ...,
        first_byte: FirstByte | None = None,
        port: int | None = None,
        stall: float | Iterable[bool] = 0,
        gap: int = 0,
        clock: Any = None,
    ) -> None:
        find = Signals(dut, prefix, port)
        self._valid = self.activity = find.required("valid", valid, ["tvalid", "valid"])
        self._data = find.required("data", data, ["tdata", "data", "payload_data"])
        is_axi = "tdata" in self._data.name
        if is_axi or (not prefix and data is not ...):
            # Then a signal such as PREFIX_empty or PREFIX_error is no part of the bus.
            last_be, empty, error = (None if name is ... else name for name in (last_be, empty, error))
        self._last = None if last is None else find.required("last", last, ["tlast", "last", "eop", "endofpacket"])
        self._ready = find.optional(ready, ["tready", "ready"])
        self._first = find.optional(first, ["tfirst"] if is_axi else ["first", "sop", "startofpacket"])
        self._keep = find.optional(keep, ["tkeep", "keep"])
        self._last_be = find.optional(last_be, ["last_be", "payload_last_be"])
        self._empty = find.optional(empty, ["empty", "mty"])
        self._error = find.optional(error, ["error", "payload_error"])
        # Designs mean many things by tuser, so it is never read unless it is given as `error`.
        self._user = find.optional(..., ["tuser"])
        self.name, self.clock = self._data.name, clock
        self._lanes = self._data.width // 8
        self._check_widths()

        if first_byte not in (None, "low", "high"):
            raise ValueError(f'first_byte is "low" or "high", not {first_byte!r}')
        self._is_high_first = first_byte == "high" or (first_byte is None and self._empty is not None)
        self._stalls, self._can_stall = _stalls(stall, self.name), stall != 0
        self._gap = max(gap, self._last is None)
        self._arriving = bytearray()
        self._is_marked_bad = self._is_valid = False
        self._is_ready = True
        self._lane_checks = _LANE_CHECKS

    def _check_widths(self) -> None:
        if self._data.width % 8:
            raise BusError(f"{self.name} has {self._data.width} bits, which is no whole number of bytes")
        if self._valid.width != 1:
            raise BusError(f"{self._valid.name} has {self._valid.width} bits; choose one port with port=")
        for mask in (self._keep, self._last_be):
            if mask is not None and mask.width != self._lanes:
                raise BusError(f"{mask.name} has {mask.width} bits, but {self.name} has {self._lanes} bytes")

    def listen(self) -> None:
        if self._can_stall and self._ready is None:
            raise BusError(f"{self.name} has no ready signal, so it cannot stall; name one with ready=")
        self._arriving.clear()
        self._is_marked_bad = False
        self._set_ready(True)

    def _set_ready(self, is_ready: bool) -> None:
        self._is_ready = is_ready
        if self._ready is not None:
            self._ready.drive(is_ready)

    def is_quiet(self) -> bool:
        return self._is_ready and not self._is_valid and not self._arriving

    def sample(self) -> bytes | None:
        self._is_valid, was_ready = "1" in self._valid.bits(), self._is_ready
        if self._can_stall:
            self._set_ready(not next(self._stalls))
        if not self._is_valid:
            return self._end_frame() if self._last is None and self._arriving else None
        if not was_ready:
            return None
        # A missing start is no error: LiteX streams have `first`, and many never set it.
        if self._arriving and self._first is not None and self._first.is_high():
            raise BusError(f"{self._first.name} starts a frame, but the {len(self._arriving)} bytes before had no end")
        is_last = self._last is not None and self._last.bits() != "0" and self._last.number() == 1
        self._arriving += self._read_lanes(is_last)
        if self._error is not None and self._error.is_high():
            self._is_marked_bad = True
        return self._end_frame() if is_last else None

    def _read_lanes(self, is_last: bool) -> bytes:
        lanes, bits = self._lanes, self._data.bits()
        is_full = not is_last if self._keep is None else not self._keep.bits().strip("1")
        if is_full or (kept := self._kept_lanes(is_last)) == (1 << lanes) - 1:
            return self._data.parse(bits).to_bytes(lanes, "big" if self._is_high_first else "little")
        # A lane that is not kept may hold X.
        places = [8 * (lanes - 1 - lane) for lane in range(lanes) if kept >> lane & 1]
        beat = bytes(self._data.parse(bits[place : place + 8]) for place in places)
        return beat[::-1] if self._is_high_first else beat

    def _kept_lanes(self, is_last: bool) -> int:
        if self._keep is not None:
            return self._keep.number()
        count = self._lanes
        if is_last and self._empty is not None:
            count -= self._empty.number()
            if count < 1:
                raise BusError(f"{self._empty.name} is {self._empty.number()}, but a beat has {self._lanes} bytes")
        elif is_last and self._last_be is not None and (mark := self._last_be.number()):
            count = self._lanes + 1 - (mark & -mark).bit_length() if self._is_high_first else mark.bit_length()
        return self._first_lanes(count)

    def _first_lanes(self, count: int) -> int:
        return (1 << count) - 1 << (self._lanes - count if self._is_high_first else 0)

    def _end_frame(self) -> bytes | None:
        frame, is_bad = bytes(self._arriving), self._is_marked_bad
        self._arriving.clear()
        self._is_marked_bad = False
        if is_bad:
            self.drop_marked_frame(len(frame))
            return None
        if self._lane_checks:
            self._check_lane_order(frame)
        return frame

    def _check_lane_order(self, frame: bytes) -> None:
        """Only until a frame looks right: a later one that looks wrong is the design's mistake."""
        is_reversed = are_lanes_reversed(frame, self._lanes)
        if is_reversed:
            other = "low" if self._is_high_first else "high"
            raise BusError(
                f"{self.name}: the lanes are in the other order, since the frame has a header only when each beat is "
                f'turned around. If the design is meant to be so, give both buses first_byte="{other}"'
            )
        self._lane_checks = self._lane_checks - 1 if is_reversed is None else 0

    def idle(self) -> None:
        for signal in (self._valid, self._first, self._last, self._error, self._user):
            if signal is not None:
                signal.drive(0)

    def drive(self, frame: bytes) -> Iterator[None]:
        lanes, was_middle = self._lanes, False
        for start in range(0, len(frame), lanes):
            # Without `last`, a pause would end the frame.
            while self._can_stall and (start == 0 or self._last is not None) and next(self._stalls):
                was_middle = False
                self.idle()
                yield
            beat, is_first, is_last = frame[start : start + lanes], start == 0, start + lanes >= len(frame)
            self._data.drive(int.from_bytes(beat.ljust(lanes, b"\0"), "big" if self._is_high_first else "little"))
            if is_last or not was_middle:
                self._drive_controls(len(beat), is_first, is_last)
            was_middle = not is_first
            yield
            waited = 0
            while self._ready is not None and not self._ready.is_high():
                waited += 1
                if waited == _LONG_WAIT:
                    log.warning("%s has been low for %d cycles, and a frame is waiting", self._ready.name, waited)
                yield
        for _ in range(self._gap):
            self.idle()
            yield

    def _drive_controls(self, count: int, is_first: bool, is_last: bool) -> None:
        lanes = self._lanes
        self._valid.drive(1)
        for signal, value in (
            (self._first, is_first),
            (self._last, is_last),
            (self._keep, self._first_lanes(count)),
            (self._last_be, is_last << (lanes - count if self._is_high_first else count - 1)),
            (self._empty, lanes - count),
        ):
            if signal is not None:
                signal.drive(value)


def _stalls(stall: float | Iterable[bool], seed: str) -> Iterator[bool]:
    if isinstance(stall, Iterable):
        return itertools.chain(stall, itertools.repeat(False))
    if not 0 <= stall < 1:
        raise ValueError(f"stall is a share of the cycles, from 0 to under 1, not {stall}")
    chance = random.Random(seed)
    return (chance.random() < stall for _ in itertools.count())
