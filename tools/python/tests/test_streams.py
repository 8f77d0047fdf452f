import io
import struct
from pathlib import Path

import pytest
import softroce

RING = "--stream frames,size=8,metadata=4,slots=2,va=0"


def send_frames(responder: softroce.Responder, lost: tuple[int, ...]) -> None:
    """Five frames on UC, each as two WRITEs and one with an immediate and metadata."""
    for psn in sorted(set(range(15)) - set(lost)):
        number, part = divmod(psn, 3)
        headers = struct.pack(">BBHIIQII", 0x2A + (part == 2), 0, 0xFFFF, 0x11, psn, psn % 6 * 4, 7, 4)
        responder.receive(psn, headers + (struct.pack(">I4s", number, b"meta") if part == 2 else bytes([psn]) * 4))


def test_frames_come_in_order_with_their_losses() -> None:
    responder = softroce.Responder(RING, "bth")
    send_frames(responder, lost=(4, 9, 10, 11))
    frames = responder.frames()
    assert [frame.state for frame in frames] == ["whole", "damaged", "whole", "lost", "whole"]
    assert [frame.immediate for frame in frames] == [0, 1, 2, None, 4]
    assert (frames[1].data, frames[1].missing) == (b"\3\3\3\3\0\0\0\0", [range(4, 8)])
    assert (frames[4].data, frames[4].metadata, frames[4].va) == (bytes([12] * 4 + [13] * 4), b"meta", 0)
    assert responder.frames() == []
    assert "stream.incomplete" in responder.finish()


def test_frames_that_are_not_taken_in_time_are_counted() -> None:
    responder = softroce.Responder(f"{RING} --deliver-buffer 600", "bth")
    send_frames(responder, lost=(12, 13, 14))
    assert [frame.number for frame in responder.frames()] == [0, 1]
    send_frames(responder, lost=tuple(range(12)))
    assert [(frame.number, frame.skipped) for frame in responder.frames()] == [(4, 2)]
    assert responder.finish() == set()


def test_a_delivered_file_is_read_back(tmp_path: Path) -> None:
    responder = softroce.Responder(f"{RING} --deliver {tmp_path / 'frames'}", "bth")
    send_frames(responder, lost=())
    assert responder.finish() == set()
    whole = (tmp_path / "frames").read_bytes()
    assert [frame.data[0] for frame in softroce.read_frames(io.BytesIO(whole))] == [0, 3, 6, 9, 12]
    with pytest.raises(EOFError, match="within frame 4"):
        list(softroce.read_frames(io.BytesIO(whole[:-1])))
    with pytest.raises(ValueError, match="without --deliver"):
        responder.frames()
