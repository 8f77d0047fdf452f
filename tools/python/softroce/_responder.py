"""The responder in simulator time."""

import logging

from . import _native
from ._end import EndWithMemory, Options, Start, words

__all__ = ["Options", "Responder", "Start"]


class Responder(EndWithMemory):
    """`softroce-responder` with no link and no clock. It takes that program's options, and logs what it prints."""

    def __init__(self, options: Options = "", starts_at: Start = "ethernet", log: logging.Logger | None = None) -> None:
        super().__init__(_native.Simulator.responder(words(options), starts_at), log)

    @property
    def suite_finished(self) -> bool:
        """Whether `--suite` has run its last scenario."""
        return self._simulator.is_suite_finished()
