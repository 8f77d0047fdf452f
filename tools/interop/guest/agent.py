"""Drives rxe from inside the guest: one JSON request a line over TCP, and one reply to each.

Run it with /usr/bin/python3, which has Debian's pyverbs. src/agent.rs is the other end.
"""

import ipaddress
import json
import socket
import sys
from dataclasses import dataclass
from typing import Any

from pyverbs import enums
from pyverbs.addr import GID, AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR

Json = dict[str, Any]

QUEUE_DEPTH = 64
# The attributes that each step to INIT, RTR and RTS needs.
STEP_MASKS = {
    "RC": (0x39, 0x129181, 0x12E01),
    "UC": (0x39, 0x101181, 0x10001),
    "UD": (0x71, 0x1, 0x10001),
}
OPCODES = {"write": enums.IBV_WR_RDMA_WRITE, "read": enums.IBV_WR_RDMA_READ}


@dataclass
class Setup:
    """A queue pair, its region and its receives. Numbers are those of verbs."""

    transport: str
    state: int
    gid_index: int
    peer: str
    peer_qpn: int
    psn: int
    mtu: int
    access: int
    qkey: int
    read_depth: int
    rnr_timer: int
    region: str
    region_access: int
    foreign_region: bool
    receives: int
    receive_len: int
    bad_lkey: bool
    cq_len: int


def attributes(setup: Setup) -> QPAttr:
    peer = ipaddress.IPv6Address(setup.peer).packed.hex(":", 2)
    route = GlobalRoute(dgid=GID(peer), sgid_index=setup.gid_index, hop_limit=64)
    attr = QPAttr(path_mtu=setup.mtu)
    attr.ah_attr = AHAttr(gr=route, is_global=1, port_num=1)
    attr.qp_access_flags = setup.access
    attr.qkey = setup.qkey
    attr.dest_qp_num = setup.peer_qpn
    attr.rq_psn = attr.sq_psn = setup.psn
    attr.max_dest_rd_atomic = attr.max_rd_atomic = setup.read_depth
    attr.min_rnr_timer = setup.rnr_timer
    attr.timeout = 16
    attr.retry_cnt = attr.rnr_retry = 7
    return attr


class Endpoint:
    def __init__(self, context: Context, setup: Setup) -> None:
        self.setup = setup
        self.domain = PD(context)
        self.region_domain = PD(context) if setup.foreign_region else self.domain
        contents = bytes.fromhex(setup.region)
        self.region = MR(self.region_domain, len(contents), setup.region_access | enums.IBV_ACCESS_LOCAL_WRITE)
        self.region.write(contents, len(contents))
        self.inbox = MR(self.domain, max(1, setup.receives * setup.receive_len), enums.IBV_ACCESS_LOCAL_WRITE)
        self.cq = CQ(context, setup.cq_len)
        self.completions: list[Json] = []
        kind = getattr(enums, f"IBV_QPT_{setup.transport}")
        capacity = QPCap(max_send_wr=QUEUE_DEPTH, max_recv_wr=QUEUE_DEPTH)
        self.qp = QP(self.domain, QPInitAttr(qp_type=kind, scq=self.cq, rcq=self.cq, cap=capacity))
        self.connect()
        self.post_receives()

    def connect(self) -> None:
        attr = attributes(self.setup)
        masks = STEP_MASKS[self.setup.transport][: self.setup.state]
        for state, mask in enumerate(masks, enums.IBV_QPS_INIT):
            attr.qp_state = state
            self.qp.modify(attr, mask)

    def post_receives(self) -> None:
        size = self.setup.receive_len
        lkey = self.inbox.lkey ^ (0xFF if self.setup.bad_lkey else 0)
        for index in range(self.setup.receives):
            self.qp.post_recv(RecvWR(wr_id=index, num_sge=1, sg=[SGE(self.inbox.buf + index * size, size, lkey)]))

    def post(self, operation: str, offset: int, length: int, va: int, rkey: int) -> None:
        piece = SGE(self.region.buf + offset, length, self.region.lkey)
        request = SendWR(opcode=OPCODES[operation], num_sge=1, sg=[piece], send_flags=enums.IBV_SEND_SIGNALED)
        request.set_wr_rdma(rkey, va)
        self.qp.post_send(request)

    def progress(self) -> Json:
        """The state, and all completions so far but those that were flushed."""
        attr, _ = self.qp.query(enums.IBV_QP_STATE)
        _, done = self.cq.poll(2 * QUEUE_DEPTH)
        self.completions += [self.describe(wc) for wc in done if wc.status != enums.IBV_WC_WR_FLUSH_ERR]
        return {"in_error": attr.qp_state == enums.IBV_QPS_ERR, "completions": self.completions}

    def describe(self, wc: Any) -> Json:
        if wc.status != enums.IBV_WC_SUCCESS:
            return {"status": wc.status}
        has_data = wc.opcode == enums.IBV_WC_RECV and wc.byte_len > 0
        return {
            "status": wc.status,
            "len": wc.byte_len,
            "immediate": socket.ntohl(wc.imm_data) if wc.wc_flags & enums.IBV_WC_WITH_IMM else None,
            "data": self.inbox.read(wc.byte_len, wc.wr_id * self.setup.receive_len).hex() if has_data else "",
        }

    def memory(self) -> str:
        return bytes(self.region.read(self.region.length, 0)).hex()


class Agent:
    def __init__(self) -> None:
        self.context = Context(name="rxe0")
        self.endpoints: dict[int, Endpoint] = {}

    def answer(self, request: Json) -> object:
        command = request.pop("command")
        if command != "open":
            return getattr(self.endpoints[request.pop("qpn")], command)(**request)
        endpoint = Endpoint(self.context, Setup(**request))
        self.endpoints[endpoint.qp.qp_num] = endpoint
        return endpoint.qp.qp_num, endpoint.region.buf, endpoint.region.rkey


def main(host: str, port: int) -> None:
    agent = Agent()
    with socket.create_connection((host, port)) as connection, connection.makefile("rb") as requests:
        for line in requests:
            connection.sendall(json.dumps(agent.answer(json.loads(line))).encode() + b"\n")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
