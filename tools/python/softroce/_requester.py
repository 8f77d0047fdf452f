"""A requester in simulator time."""

import logging
import sys
from dataclasses import dataclass

from . import _native
from ._end import EndWithMemory, Options, Start, words


@dataclass(frozen=True)
class Completion:
    """How a request ended, or with the id 0, a SEND or an immediate from the design."""

    id: int
    status: int
    """As in ibv_wc: 0 is success."""
    error: str | None
    """Why it failed."""
    data: bytes
    """What a READ or a SEND brought."""
    length: int
    immediate: int | None

    @property
    def original(self) -> int:
        """The value before an atomic."""
        return int.from_bytes(self.data, sys.byteorder)


class Requester(EndWithMemory):
    """One RC or UC queue pair towards the design. Each post returns the id of its completion, and never waits."""

    def __init__(self, options: Options = "", starts_at: Start = "ethernet", log: logging.Logger | None = None) -> None:
        super().__init__(_native.Simulator.requester(words(options), starts_at), log)

    def post_write(self, rkey: int, va: int, data: bytes | bytearray, immediate: int | None = None) -> int:
        return self._simulator.post_write(rkey, va, bytes(data), immediate)

    def post_send(self, data: bytes | bytearray, immediate: int | None = None) -> int:
        return self._simulator.post_send(bytes(data), immediate)

    def post_read(self, rkey: int, va: int, length: int) -> int:
        return self._simulator.post_read(rkey, va, length)

    def post_fetch_add(self, rkey: int, va: int, add: int) -> int:
        return self._simulator.post_atomic(rkey, va, add, None)

    def post_compare_swap(self, rkey: int, va: int, expected: int, desired: int) -> int:
        return self._simulator.post_atomic(rkey, va, desired, expected)

    def poll(self) -> Completion | None:
        """The oldest completion."""
        fields = self._simulator.poll()
        return None if fields is None else Completion(*fields)

    @property
    def outstanding(self) -> int:
        """How many requests have not completed."""
        return self._simulator.outstanding()
