"""A cable from the design to softroce's commands."""

import logging
import os

from . import _native
from ._end import End, Start


class Cable(End):
    """Listens at `path` for the commands that are run with `--sim`. They come and go while the simulation runs."""

    def __init__(
        self, path: str | os.PathLike[str], starts_at: Start = "ethernet", log: logging.Logger | None = None
    ) -> None:
        super().__init__(_native.Simulator.cable(path, starts_at), log)

    def wait_for_command(self, seconds: float) -> bool:
        """Holds the simulation until a command is attached, or for this long on the wall clock. Says whether one is."""
        try:
            return self._simulator.wait_for_command(seconds)
        finally:
            self._pass_log()

    @property
    def attached(self) -> int:
        """How many commands are attached."""
        return self._simulator.commands()[0]

    @property
    def detached(self) -> int:
        """How many commands have come and gone."""
        return self._simulator.commands()[1]

    def close(self) -> None:
        """Removes the socket. Commands that are attached see the simulation end, as they do when its process ends."""
        self._simulator.close_cable()
