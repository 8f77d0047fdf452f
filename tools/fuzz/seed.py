"""Makes each target's first inputs, in the folder that it is given, from the project's fixtures."""

import struct
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LONGEST = 6000
OPTIONS = [
    "qpn=0x11,peer-qpn=0x22,psn=0x100,peer=fd18::1,type=uc,mtu=1024,recv=2,access=rwa,recv-len=4K,rnr-timer=12",
    "va=0x10000,len=64K,rkey=0x1234,access=rw",
    "reorder,places=2,by=1.5ms,dir=both,op=first,qpn=3,rate=1%,count=all,again=2",
    "nak,code=remote-access,nth=2,every=3",
    "prbs,order=7,seed=1,from=message,va=1,len=2M",
    "retry=7,rnr-retry=7,timeout=14,patience=5s",
    "status=10 vendor_err=136 nak 0x62 icrc.byte-swapped\n00000000 00008813 08000143 0000fed0",
]


def ipv4_frames(capture: bytes) -> Iterator[bytes]:
    at = 24
    while at < len(capture):
        (length,) = struct.unpack_from("<I", capture, at + 8)
        frame, at = capture[at + 16 : at + 16 + length], at + 16 + length
        if frame[12:14] == b"\x08\x00":
            yield frame


def framed(frames: list[bytes]) -> bytes:
    return b"".join(struct.pack(">BH", 10, len(frame)) + frame for frame in frames)


def seeds() -> Iterator[tuple[str, bytes]]:
    for path in sorted((ROOT / "fixtures").glob("*/*")):
        data = path.read_bytes()
        yield "check", data
        if path.suffix in (".txt", ".csv"):
            yield "guess", data
            yield from (("text", bytes([choice]) + data) for choice in range(256))
        else:
            yield from (("captures", data), ("analysis", data))
    yield from (("options", text.encode()) for text in OPTIONS)
    yield "options", (ROOT / "tools/sender/responder.toml").read_bytes()
    for path in sorted([*(ROOT / "fixtures/rxe").glob("*.pcap"), *(ROOT / "fixtures/mistakes").glob("*.pcap")]):
        frames = list(ipv4_frames(path.read_bytes()))
        for source in sorted({frame[26:30] for frame in frames}):
            own = [frame for frame in frames if frame[26:30] == source]
            packets = [frame[42:-4] for frame in own if frame[23] == 17]
            for setup in [*range(4), *range(8, 32, 8)]:
                yield "frames", bytes([setup]) + framed(packets)
                yield "frames", bytes([setup + 4]) + framed(own)
            yield "handshakes", b"\x20" + b"".join(f[34 + 4 * (f[46] >> 4) :] for f in own if f[23] == 6)


if __name__ == "__main__":
    for number, (target, data) in enumerate(seeds()):
        Path(sys.argv[1], target, f"seed-{number}").write_bytes(data[:LONGEST])
