"""Runs in the namespace, and sends each FLUSH on lab0 again with the ICRC that rxe wants.

rxe 6.12 drops a FLUSH whose ICRC is right: after the headers it feeds the packet, from the BTH on,
into the CRC a second time, as if that were the payload.
"""

import socket
import struct
import zlib

ETH_P_ALL = 3
FLUSH_LEN = 12 + 4 + 16 + 4
FLUSH = 0x1C


def main() -> None:
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(ETH_P_ALL)) as wire:
        wire.bind(("lab0", ETH_P_ALL))
        print("ready", flush=True)
        while True:
            frame = wire.recv(1 << 16)
            packet = frame[-FLUSH_LEN:]
            port_and_len = frame[-FLUSH_LEN - 6 : -FLUSH_LEN - 2]
            if port_and_len == struct.pack("!HH", 4791, 8 + FLUSH_LEN) and packet[0] == FLUSH:
                icrc = zlib.crc32(packet[:-4], int.from_bytes(packet[-4:], "little"))
                wire.send(frame[:-4] + icrc.to_bytes(4, "little"))


if __name__ == "__main__":
    main()
