"""The rxe end of what no stock tool does. src/rows/verbs/ is the other end.

Run it with /usr/bin/python3, which has Debian's pyverbs. It exits 0 only if all went as expected.
"""

import ctypes
import ipaddress
import socket
import struct
import sys
import time
from typing import Any

from agent import STEP_MASKS
from pyverbs import enums
from pyverbs.addr import AH, GID, AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.mr import MR, MW, MWBindInfo
from pyverbs.pd import PD
from pyverbs.qp import QPAttr, QPCap, QPEx, QPInitAttrEx
from pyverbs.wr import SGE, RecvWR

# IBV_ACCESS_FLUSH_GLOBAL, which the kernel knows and this libibverbs only passes on.
FLUSH_GLOBAL = 1 << 8
REMOTE = enums.IBV_ACCESS_REMOTE_WRITE | enums.IBV_ACCESS_REMOTE_READ | FLUSH_GLOBAL
# rxe hands the program the kernel's flag, which is not libibverbs' IBV_WC_WITH_INV.
WITH_INVALIDATE = 1 << 2 | enums.IBV_WC_WITH_INV
QKEY = 0x01234567
MULTICAST_QPN = 0xFFFFFF
GRH_LEN = 40
PATIENCE = 120
# Places in both ends' regions.
WRITTEN, WINDOW, WORD, INBOX, OUTBOX = 0, 256, 512, 1024, 2048


def expect(actual: object, expected: object) -> None:
    if actual != expected:
        sys.exit(f"expected {expected!r}, got {actual!r}")


def gid(address: str) -> GID:
    full = address if ":" in address else f"::ffff:{address}"
    return GID(ipaddress.IPv6Address(full).packed.hex(":", 2))


class Peer:
    def __init__(self, transport: str, operations: int, gid_index: int, address: str, qpn: int) -> None:
        context = Context(name="rxe0")
        self.domain = PD(context)
        self.region = MR(self.domain, 4096, REMOTE | enums.IBV_ACCESS_LOCAL_WRITE | enums.IBV_ACCESS_MW_BIND)
        self.cq = CQ(context, 16)
        options = QPInitAttrEx(
            qp_type=getattr(enums, f"IBV_QPT_{transport}"),
            cap=QPCap(max_send_wr=8, max_recv_wr=8),
            scq=self.cq,
            rcq=self.cq,
            pd=self.domain,
            send_ops_flags=operations,
            comp_mask=enums.IBV_QP_INIT_ATTR_PD | enums.IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        )
        self.qp = QPEx(context, options)
        route = GlobalRoute(dgid=gid(address), sgid_index=gid_index, hop_limit=64)
        self.path = AHAttr(gr=route, is_global=1, port_num=1)
        attr = QPAttr(path_mtu=enums.IBV_MTU_1024)
        attr.ah_attr, attr.dest_qp_num = self.path, qpn
        attr.qp_access_flags, attr.qkey = REMOTE, QKEY
        attr.max_dest_rd_atomic = attr.max_rd_atomic = 1
        attr.timeout, attr.retry_cnt, attr.rnr_retry = 18, 7, 7
        for state, mask in enumerate(STEP_MASKS[transport], enums.IBV_QPS_INIT):
            attr.qp_state = state
            self.qp.modify(attr, mask)
        for _ in range(4):
            self.qp.post_recv(RecvWR(num_sge=1, sg=[SGE(self.region.buf + INBOX, 256, self.region.lkey)]))

    def completion(self) -> Any:
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            for completion in self.cq.poll(1)[1]:
                expect(completion.status, enums.IBV_WC_SUCCESS)
                return completion
            time.sleep(0.005)
        sys.exit("no completion")

    def holds(self, offset: int, data: bytes) -> None:
        expect(self.region.read(len(data), offset), data)

    def run(self, operation: str, *arguments: object, data: bytes = b"", to: Any = None) -> None:
        self.qp.wr_start()
        self.qp.wr_flags = enums.IBV_SEND_SIGNALED
        getattr(self.qp, f"wr_{operation}")(*arguments)
        if to is not None:
            self.qp.wr_set_ud_addr(to, MULTICAST_QPN, QKEY)
        if data:
            self.region.write(data, len(data), OUTBOX)
            self.qp.wr_set_sge(SGE(self.region.buf + OUTBOX, len(data), self.region.lkey))
        self.qp.wr_complete()
        self.completion()


def operations(gid_index: int, address: str, qpn: int, va: int, rkey: int, window_key: int) -> None:
    """Takes each operation from softroce, and then does the same to it."""
    names = "SEND SEND_WITH_IMM SEND_WITH_INV RDMA_WRITE RDMA_WRITE_WITH_IMM BIND_MW ATOMIC_WRITE"
    wanted = sum(getattr(enums, f"IBV_QP_EX_WITH_{name}") for name in names.split())
    peer = Peer("RC", wanted, gid_index, address, qpn)
    window = MW(peer.domain, mw_type=enums.IBV_MW_TYPE_2)
    key = window.rkey ^ 1
    place = MWBindInfo(peer.region, peer.region.buf + WINDOW, 64, enums.IBV_ACCESS_REMOTE_WRITE)
    peer.run("bind_mw", window, key, place)
    print("ready", peer.qp.qp_num, peer.region.buf, peer.region.rkey, key, flush=True)

    written, sent, invalidated = (peer.completion() for _ in range(3))
    expect((written.opcode, socket.ntohl(written.imm_data)), (enums.IBV_WC_RECV_RDMA_WITH_IMM, 0x01020304))
    expect((sent.opcode, socket.ntohl(sent.imm_data), sent.byte_len), (enums.IBV_WC_RECV, 0x05060708, 4))
    # The key shares its field with the immediate.
    expect((bool(invalidated.wc_flags & WITH_INVALIDATE), invalidated.imm_data), (True, key))
    for offset, data in [(WRITTEN, b"written"), (WINDOW, b"window"), (WORD, b"8 bytes!"), (INBOX, b"last")]:
        peer.holds(offset, data)

    # pyverbs puts an immediate into network order as it posts, though not back as it polls.
    peer.run("rdma_write_imm", rkey, va + WRITTEN, 0x01020304, data=b"written")
    peer.run("send_imm", 0x05060708, data=b"sent")
    peer.run("rdma_write", window_key, va + WINDOW, data=b"window")
    peer.run("atomic_write", rkey, va + WORD, b"8 bytes!")
    peer.run("send_inv", window_key, data=b"last")
    print("completed", flush=True)
    # softroce now writes through the window that it invalidated, and is refused.
    deadline = time.monotonic() + PATIENCE
    while peer.qp.query(enums.IBV_QP_STATE)[0].qp_state != enums.IBV_QPS_ERR:
        expect(time.monotonic() < deadline, True)
        time.sleep(0.005)


def attach(qp: QPEx, group: str) -> None:
    """pyverbs has no ibv_attach_mcast, so find the `struct ibv_qp` among its object's pointers."""
    qp_num_offset = 52
    fields = (ctypes.c_void_p * (type(qp).__basicsize__ // 8)).from_address(id(qp))[2:]
    inner = next(p for p in fields if p and ctypes.c_uint32.from_address(p + qp_num_offset).value == qp.qp_num)
    verbs = ctypes.CDLL("libibverbs.so.1")
    expect(verbs.ibv_attach_mcast(ctypes.c_void_p(inner), ipaddress.IPv6Address(group).packed, 0), 0)


def multicast(gid_index: int, group: str, role: str) -> None:
    """What mckey does, for an IPv6 group, which RDMA-CM refuses."""
    peer = Peer("UD", enums.IBV_QP_EX_WITH_SEND, gid_index, group, 0)
    if role == "send":
        peer.run("send", data=b"hello from rxe", to=AH(peer.domain, attr=peer.path))
        return
    # rxe does not make the IP layer a member.
    with socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as member:
        request = ipaddress.IPv6Address(group).packed + struct.pack("I", socket.if_nametoindex("eth0"))
        member.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP, request)
        attach(peer.qp, group)
        print("receiving", flush=True)
        peer.completion()
        peer.holds(INBOX + GRH_LEN, b"hello, everyone")


if __name__ == "__main__":
    command, index, where, *rest = sys.argv[1:]
    if command == "multicast":
        multicast(int(index), where, *rest)
    else:
        operations(int(index), where, *map(int, rest))
