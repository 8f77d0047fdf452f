"""The buses between a MAC and a PHY, whose frames have a preamble and an FCS."""

import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from ._bus import Bus, BusError, Name, Signals

_PREAMBLE = b"\x55" * 7 + b"\xd5"
_MIN_FRAME, _GAP = 60, 12
_IDLE, _START, _TERMINATE = 0x07, 0xFB, 0xFD


def _fcs(frame: bytes) -> bytes:
    return zlib.crc32(frame).to_bytes(4, "little")


def _on_wire(frame: bytes) -> bytes:
    frame = frame.ljust(_MIN_FRAME, b"\0")
    return _PREAMBLE + frame + _fcs(frame)


class _Phy(Bus):
    _arriving: bytearray | None = None
    _is_marked_bad = False

    def listen(self) -> None:
        self._arriving, self._is_marked_bad = None, False

    def _end_frame(self) -> bytes | None:
        wire, is_bad = bytes(self._arriving or b""), self._is_marked_bad
        self.listen()
        if is_bad:
            self.drop_marked_frame(len(wire))
            return None
        rest = wire.lstrip(b"\x55")
        if rest[:1] != b"\xd5":
            raise BusError(f"{self.name}: a frame starts with {wire[:8].hex(' ')}, not with a preamble")
        frame, fcs = rest[1:-4], rest[-4:]
        if len(frame) < _MIN_FRAME:
            raise BusError(f"{self.name}: a frame has {len(rest) - 1} bytes with its FCS; a NIC drops those under 64")
        if fcs != _fcs(frame):
            raise BusError(f"{self.name}: a frame has the FCS {fcs.hex(' ')}, and should have {_fcs(frame).hex(' ')}")
        return frame


class Gmii(_Phy):
    """GMII. The prefix "gmii_tx" finds gmii_txd, gmii_tx_en and gmii_tx_er; `enable` may also end in dv."""

    def __init__(
        self, dut: Any, prefix: str = "", *, data: Name = ..., enable: Name = ..., error: Name = ..., clock: Any = None
    ) -> None:
        find = Signals(dut, prefix)
        self._data = find.required("data", data, ["d", "data"])
        self._enable = self.activity = find.required("enable", enable, ["en", "dv"])
        self._error = find.optional(error, ["er"])
        self.name, self.clock = self._data.name, clock
        if self._data.width != 8:
            raise BusError(f"{self.name} has {self._data.width} bits, and GMII has 8")

    def is_quiet(self) -> bool:
        return self._arriving is None

    def sample(self) -> bytes | None:
        if not self._enable.is_high():
            return None if self._arriving is None else self._end_frame()
        if self._arriving is None:
            self._arriving = bytearray()
        self._arriving.append(self._data.number())
        self._is_marked_bad |= self._error is not None and self._error.is_high()
        return None

    def idle(self) -> None:
        for signal in (self._data, self._enable, self._error):
            if signal is not None:
                signal.drive(0)

    def drive(self, frame: bytes) -> Iterator[None]:
        self._enable.drive(1)
        for byte in _on_wire(frame):
            self._data.drive(byte)
            yield
        self.idle()
        yield from itertools.repeat(None, _GAP)


class Xgmii(_Phy):
    """XGMII of 32 to 512 bits. The prefix "xgmii_tx" finds xgmii_txd and xgmii_txc.

    Frames to the design start in each of `start_lanes` in turn: by default in lanes 0 and 4 of a 64-bit bus, and else
    in lane 0. Frames from the design may start in any fourth lane.
    """

    def __init__(
        self,
        dut: Any,
        prefix: str = "",
        *,
        data: Name = ...,
        control: Name = ...,
        start_lanes: Sequence[int] = (),
        clock: Any = None,
    ) -> None:
        find = Signals(dut, prefix)
        self._data = find.required("data", data, ["d", "data"])
        self._control = self.activity = find.required("control", control, ["c", "ctl", "ctrl"])
        self.name, self.clock = self._data.name, clock
        self._lanes = self._control.width
        if self._lanes not in (4, 8, 16, 32, 64) or self._data.width != 8 * self._lanes:
            raise BusError(f"{self.name} has {self._data.width} bits and {self._lanes} control bits, so it is no XGMII")
        if not set(start_lanes) <= set(range(0, self._lanes, 4)):
            raise ValueError(f"a frame on {self.name} can start in lanes {list(range(0, self._lanes, 4))} only")
        self._start_lanes = itertools.cycle(start_lanes or ((0, 4) if self._lanes == 8 else (0,)))

    def is_quiet(self) -> bool:
        # A start has data lanes behind it, so the control bits change.
        return self._arriving is None

    def sample(self) -> bytes | None:
        if self._arriving is None and (self._control.bits() + self._data.bits()).strip("01"):
            return None  # Not yet reset.
        control, word = self._control.number(), self._data.number().to_bytes(self._lanes, "little")
        if control == 0 and self._arriving is not None:
            self._arriving += word
            return None
        frame = None
        for lane, byte in enumerate(word):
            is_control = control >> lane & 1
            if self._arriving is None:
                if is_control and byte == _START:
                    if lane % 4:
                        raise BusError(f"{self.name}: a frame starts in lane {lane}, which is no multiple of 4")
                    self._arriving = bytearray(_PREAMBLE[:1])
            elif not is_control:
                self._arriving.append(byte)
            else:
                self._is_marked_bad = byte != _TERMINATE
                frame = self._end_frame()
        return frame

    def idle(self) -> None:
        self._drive_word(bytes([_IDLE]) * self._lanes, (1 << self._lanes) - 1)

    def drive(self, frame: bytes) -> Iterator[None]:
        lanes, lead, body = self._lanes, next(self._start_lanes), _on_wire(frame)[1:]
        wire = bytes([_IDLE] * lead + [_START]) + body + bytes([_TERMINATE] + [_IDLE] * (_GAP - 1))
        control = ~((1 << len(body)) - 1 << lead + 1)
        for start in range(0, len(wire), lanes):
            word = wire[start : start + lanes].ljust(lanes, bytes([_IDLE]))
            self._drive_word(word, control >> start & (1 << lanes) - 1)
            yield

    def _drive_word(self, word: bytes, control: int) -> None:
        self._data.drive(int.from_bytes(word, "little"))
        self._control.drive(control)
