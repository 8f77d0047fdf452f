"""The frames of a stream, as `softroce-responder --deliver` writes them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Literal


@dataclass(frozen=True)
class Frame:
    """One frame, or a run of `count` lost ones. `data` has zeros in the `missing` ranges."""

    number: int
    state: Literal["whole", "damaged", "lost", "partial"]
    data: bytes = field(repr=False)
    immediate: int | None
    missing: list[range]
    metadata: bytes = field(repr=False)
    cause: str | None
    count: int
    skipped: int
    """How many frames before this one were left out because they were not read in time."""
    qpn: int
    source: str
    source_qpn: int | None
    va: int | None
    time: float


def read_frames(file: IO[bytes]) -> Iterator[Frame]:
    """Yields each frame of a file or pipe of `--deliver` as it comes. It raises EOFError if the last is cut off."""
    for line in file:
        if not line.startswith(b"{"):
            raise ValueError("this is not what --deliver writes without --raw")
        if not line.endswith(b"\n"):
            raise EOFError("the stream ends within a frame's description")
        fields = json.loads(line)
        data = bytearray()
        # A pipe without a buffer gives it in parts.
        while len(data) < fields["len"]:
            part = file.read(fields["len"] - len(data))
            if not part:
                raise EOFError(f"the stream ends within frame {fields['number']}")
            data += part
        yield Frame(
            data=bytes(data),
            missing=[range(*ends) for ends in fields["missing"]],
            metadata=bytes.fromhex(fields.get("metadata", "")),
            skipped=fields.get("skipped", 0),
            va=int(fields["va"], 16) if "va" in fields else None,
            **{name: fields[name] for name in ("number", "state", "count", "qpn", "source", "time")},
            **{name: fields.get(name) for name in ("immediate", "cause", "source_qpn")},
        )
