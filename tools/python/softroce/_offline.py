"""Captures and single packets."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from . import _native

Capture = bytes | str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Several = str | Sequence[str]


@dataclass(frozen=True, repr=False)
class Report:
    """`passed` is whether the command would exit 0, and `document` what its `--json` prints.

    `status` is its exit status: 0 for a pass, 1 for a failure, 3 if nothing could be judged.
    """

    passed: bool
    text: str
    document: dict[str, Any]
    status: int

    def __str__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        return self.passed


def check(
    capture: Capture,
    *,
    qp: Several = (),
    mr: Several = (),
    allow: Several = (),
    expect: Several = (),
    deny_warnings: bool = False,
    bus: Several = (),
    clock: str | None = None,
) -> Report:
    """`softroce check`, on a file, its bytes, or a list of the files of a rotated capture.

    The file may be a waveform, whose buses `bus` and `clock` choose as `--bus` and `--clock` do.
    It raises ValueError if they cannot be read.
    """
    return _judge(capture, False, [qp, mr, allow, expect, bus, clock or ()], deny_warnings)


def replay(
    capture: Capture,
    *,
    qp: Several = (),
    mr: Several = (),
    allow: Several = (),
    expect: Several = (),
    deny_warnings: bool = False,
    bus: Several = (),
    clock: str | None = None,
) -> Report:
    """`softroce replay`, likewise."""
    return _judge(capture, True, [qp, mr, allow, expect, bus, clock or ()], deny_warnings)


def _judge(capture: Capture, replays: bool, options: list[Several], deny_warnings: bool) -> Report:
    lists = [[each] if isinstance(each, str) else list(each) for each in options]
    status, text, document = _native.judge(capture, replays, lists, deny_warnings)
    return Report(status == 0, text, json.loads(document), status)


def icrc(frame: bytes | bytearray, starts_at: Literal["ethernet", "ip"] = "ethernet") -> bytes:
    """The right ICRC of a whole packet, in wire order. The packet's own may be any four bytes."""
    if starts_at not in ("ethernet", "ip"):
        raise ValueError(f"an ICRC needs a frame that starts at ethernet or ip, not {starts_at!r}")
    return _native.icrc(bytes(frame), starts_at == "ip")
