"""Captures and single packets."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from . import _native

Capture = bytes | str | os.PathLike[str]
Several = str | Sequence[str]


@dataclass(frozen=True, repr=False)
class Report:
    """`passed` is whether the command would exit 0, and `document` what its `--json` prints."""

    passed: bool
    text: str
    document: dict[str, Any]

    def __str__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        return self.passed


def check(capture: Capture, *, qp: Several = (), mr: Several = (), allow: Several = (), expect: Several = ()) -> Report:
    """`softroce check`, on a file or on its bytes. It raises ValueError if that cannot be read."""
    return _judge(capture, False, [qp, mr, allow, expect])


def replay(
    capture: Capture, *, qp: Several = (), mr: Several = (), allow: Several = (), expect: Several = ()
) -> Report:
    """`softroce replay`, likewise."""
    return _judge(capture, True, [qp, mr, allow, expect])


def _judge(capture: Capture, replays: bool, options: list[Several]) -> Report:
    lists = [[each] if isinstance(each, str) else list(each) for each in options]
    passed, text, document = _native.judge(capture, replays, lists)
    return Report(passed, text, json.loads(document))


def icrc(frame: bytes | bytearray, starts_at: Literal["ethernet", "ip"] = "ethernet") -> bytes:
    """The right ICRC of a whole packet, in wire order. The packet's own may be any four bytes."""
    if starts_at not in ("ethernet", "ip"):
        raise ValueError(f"an ICRC needs a frame that starts at ethernet or ip, not {starts_at!r}")
    return _native.icrc(bytes(frame), starts_at == "ip")
