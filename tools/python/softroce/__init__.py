"""RoCEv2 peers for simulators, and the checks of `softroce check` for scripts."""

from ._cable import Cable
from ._end import End
from ._frames import Frame, read_frames
from ._offline import Report, check, icrc, replay
from ._requester import Completion, Requester
from ._responder import Responder

__all__ = [
    "Cable",
    "Completion",
    "End",
    "Frame",
    "Report",
    "Requester",
    "Responder",
    "check",
    "icrc",
    "read_frames",
    "replay",
]
