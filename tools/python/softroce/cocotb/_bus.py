"""What all buses share: finding signals by name, and reading and driving them."""

import difflib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

log = logging.getLogger("cocotb.softroce")
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)

Name = Any
"""A signal's name or handle. With `...` it is looked for after the prefix, and `None` says that there is none."""


class BusError(ValueError):
    """The design broke the rules of its bus, or the bus is not as it was described."""


def _reader(handle: Any) -> Callable[[], str]:
    """`value` wraps the simulator's text in an object, which takes longer than reading it."""
    read: Callable[[], str] | None = getattr(getattr(handle, "_handle", None), "get_signal_val_binstr", None)
    if read is None or isinstance(handle.value, int):
        return lambda: str(handle.value)
    return read


class Signal:
    """One signal of the design."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.name: str = handle._name
        self.width = len(handle)
        self._driven: int | None = None
        self.bits = _reader(handle)
        """Returns them as text, since a bit may be X."""

    def is_high(self) -> bool:
        return "1" in self.bits()

    def number(self) -> int:
        return self.parse(self.bits())

    def parse(self, bits: str) -> int:
        """The value of some of its bits, which must all be 0 or 1."""
        if bits.strip("01"):
            raise BusError(f"{self.name} is {self.bits()} in a beat that is valid")
        return int(bits, 2)

    def drive(self, value: int) -> None:
        # A write costs far more than a comparison.
        if value != self._driven:
            self._driven = value
            self._write(int(value))

    def _write(self, value: int) -> None:
        self.handle.value = value


class _Slice(Signal):
    """One port's bits of a vector that holds all ports."""

    def __init__(self, handle: Any, port: int, ports: int) -> None:
        super().__init__(handle)
        self.width //= ports
        self._start = (ports - 1 - port) * self.width
        self._all_bits = self.bits
        self.bits = lambda: self._all_bits()[self._start : self._start + self.width]

    def _write(self, value: int) -> None:
        # A write is not seen at once, so two ports that write in one step would undo each other.
        driven = _driven_slices.setdefault(self.handle, {})
        driven[self._start] = f"{value:0{self.width}b}"
        bits = [bit if bit == "1" else "0" for bit in self._all_bits()]
        for start, part in driven.items():
            bits[start : start + len(part)] = part
        self.handle.value = int("".join(bits), 2)


_driven_slices: dict[Any, dict[int, str]] = {}


class Signals:
    """Finds the signals of one bus."""

    def __init__(self, dut: Any, prefix: str, port: int | None = None) -> None:
        self._dut, self._prefix, self._port = dut, prefix, port
        self._ports: int | None = None

    def required(self, role: str, given: Name, suffixes: Sequence[str]) -> Signal:
        signal = self.optional(given, suffixes)
        if signal is None:
            usual = f"{self._prefix}_{suffixes[0]}"
            raise BusError(f"{self._missing(usual)}; name the bus's {role} signal with {role}=")
        return signal

    def optional(self, given: Name, suffixes: Sequence[str]) -> Signal | None:
        if given is ...:
            names = (self._prefix + joint + suffix for suffix in suffixes for joint in ("_", ""))
            given = next((name for name in names if hasattr(self._dut, name)), None)
        if isinstance(given, str):
            if not hasattr(self._dut, given):
                raise BusError(self._missing(given))
            given = getattr(self._dut, given)
        return None if given is None else self._of_port(given)

    def _of_port(self, handle: Any) -> Signal:
        if self._port is None:
            return Signal(handle)
        # The first signal to be looked up has one bit for each port.
        self._ports = self._ports or len(handle)
        if not 0 <= self._port < self._ports:
            raise BusError(f"{handle._name} has no port {self._port}: it has {self._ports}")
        is_array = type(handle).__name__ in ("ArrayObject", "NonHierarchyIndexableObject")
        return Signal(handle[self._port]) if is_array else _Slice(handle, self._port, self._ports)

    def _missing(self, name: str) -> str:
        similar = difflib.get_close_matches(name, [child._name for child in self._dut])
        return f"{self._dut._name} has no signal {name}" + (f" (it has {', '.join(similar)})" if similar else "")


class Bus(ABC):
    """One direction of a link. An `Adapter` either reads it or drives it."""

    name: str
    clock: Any
    """Its own clock, or None for the adapter's."""
    activity: Signal
    """Changes before a frame begins."""

    @abstractmethod
    def listen(self) -> None:
        """Gets ready to read, and forgets a frame that has begun."""

    @abstractmethod
    def sample(self) -> bytes | None:
        """Reads one clock cycle, and returns the frame that ends in it."""

    @abstractmethod
    def is_quiet(self) -> bool:
        """Whether `sample` has nothing to do until `activity` changes."""

    @abstractmethod
    def idle(self) -> None:
        """Drives no frame."""

    @abstractmethod
    def drive(self, frame: bytes) -> Iterator[None]:
        """Drives a frame, and yields to wait for each clock edge."""

    def drop_marked_frame(self, length: int) -> None:
        log.warning("%s: the design marked a frame of %d bytes as bad, so it is dropped", self.name, length)
