"""The responder in simulator time."""

import io
import logging

from . import _native
from ._end import EndWithMemory, Options, Start, words
from ._frames import Frame, read_frames

__all__ = ["Options", "Responder", "Start"]


class Responder(EndWithMemory):
    """`softroce-responder` with no link and no clock. It takes that program's options, and logs what it prints."""

    def __init__(self, options: Options = "", starts_at: Start = "ethernet", log: logging.Logger | None = None) -> None:
        super().__init__(_native.Simulator.responder(words(options), starts_at), log)

    def frames(self) -> list[Frame]:
        """The frames of `--stream` or `--handshake` that have ended since the last call, in order."""
        return list(read_frames(io.BytesIO(self._simulator.take_frames())))

    @property
    def suite_finished(self) -> bool:
        """Whether `--suite` has run its last scenario."""
        return self._simulator.is_suite_finished()
