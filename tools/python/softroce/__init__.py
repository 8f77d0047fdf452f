"""A RoCEv2 responder for simulators, and the checks of `softroce check` for scripts."""

from ._offline import Report, check, icrc, replay
from ._responder import Responder

__all__ = ["Report", "Responder", "check", "icrc", "replay"]
