"""Writes 1 MiB from one process to another with a transfer engine: transfer.py mooncake|nixl."""

import ctypes
import multiprocessing
import random
import sys
from multiprocessing.connection import Connection

ADDRESS = "198.18.0.1"
DATA = random.Random(0).randbytes(1 << 20)


def mooncake(peer: Connection, start: int, is_source: bool) -> None:
    from mooncake.engine import TransferEngine

    engine = TransferEngine()
    assert engine.initialize(ADDRESS, "P2PHANDSHAKE", "rdma", "softroce0") == 0
    assert engine.register_memory(start, len(DATA)) == 0
    peer.send((f"{ADDRESS}:{engine.get_rpc_port()}", start))
    name, target = peer.recv()
    if is_source:
        assert engine.transfer_sync_write(name, start, target, len(DATA)) == 0
    meet(peer)


def nixl(peer: Connection, start: int, is_source: bool) -> None:
    from nixl_cu12._api import nixl_agent

    agent = nixl_agent(f"agent-{is_source}")
    agent.register_memory([(start, len(DATA), 0, "")], "DRAM")
    peer.send((agent.get_agent_metadata(), start))
    metadata, target = peer.recv()
    if is_source:
        lists = [agent.get_xfer_descs([(at, len(DATA), 0)], "DRAM") for at in (start, target)]
        request = agent.initialize_xfer("WRITE", *lists, agent.add_remote_agent(metadata))
        state = agent.transfer(request)
        while state == "PROC":
            state = agent.check_xfer_state(request)
        assert state == "DONE", state
        request.release()
    meet(peer)


def meet(peer: Connection) -> None:
    peer.send(None)
    peer.recv()


def play(engine: str, peer: Connection, is_source: bool) -> None:
    buffer = ctypes.create_string_buffer(DATA if is_source else b"", len(DATA))
    {"mooncake": mooncake, "nixl": nixl}[engine](peer, ctypes.addressof(buffer), is_source)
    assert buffer.raw == DATA


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    target = context.Process(target=play, args=(sys.argv[1], far, False), daemon=True)
    target.start()
    far.close()
    play(sys.argv[1], near, True)
    target.join()
    assert target.exitcode == 0
    print("the data arrived")
