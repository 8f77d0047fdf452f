"""What programs rely on in a NIC. tools/verbs/test runs this under softroce run, on a link with MTU 1500."""

import types

import pyverbs.enums as e
from pyverbs.addr import AH
from pyverbs.mr import MR
from pyverbs.qp import QPAttr
from pyverbs.wr import SGE, RecvWR, SendWR
from test_explanations import OWN_GID, WRITABLE, Case, message, path, receive


def arrival(case):
    """The next completion of a receive."""
    while not (done := case.completion()).opcode & e.IBV_WC_RECV:
        pass
    return done


class Datagrams(Case):
    def test_sl_tells_the_ip_version(self):
        qp, inbox = self.qp(e.IBV_QPT_UD), MR(self.pd, 64, WRITABLE)
        qp.to_rts(QPAttr(port_num=1))
        for gid, index, sl in (OWN_GID, 1, 2), ("fd18:0000:0000:0000:0000:0000:0000:0001", 2, 1):
            qp.post_recv(RecvWR(num_sge=1, sg=[SGE(inbox.buf, 64, inbox.lkey)]))
            request, handle = message(), AH(self.pd, attr=path(gid, index))
            request.set_wr_ud(handle, qp.qp_num, 0)
            qp.post_send(request)
            self.assertEqual(arrival(self).sl, sl)


class Camera(Case):
    """The host of Holoscan's sensor bridge: path MTU 4096, no peer QPN, IOVA 0, and receives without buffers."""

    def write(self, length):
        camera, host = self.pair = self.qp(e.IBV_QPT_UC), self.qp(e.IBV_QPT_UC)
        self.connect(host, types.SimpleNamespace(qp_num=0), path_mtu=e.IBV_MTU_4096)
        self.connect(camera, host, path_mtu=e.IBV_MTU_4096)
        self.frame, self.ring = MR(self.pd, length, 0), MR(self.pd, length, WRITABLE | e.IBV_ACCESS_ZERO_BASED)
        self.frame.write("x" * length, length)
        empty = receive()
        empty.num_sge = 0
        host.post_recv(empty)
        data = [SGE(self.frame.buf, length, self.frame.lkey)]
        request = SendWR(opcode=e.IBV_WR_RDMA_WRITE_WITH_IMM, num_sge=1, sg=data)
        request.set_wr_rdma(self.ring.rkey, 0)
        camera.post_send(request)

    def test_packets_that_fit_the_link_arrive(self):
        with self.listening() as lines:
            self.write(1408)
            done = arrival(self)
            self.assertEqual(lines(), [])
        self.assertEqual((done.status, done.opcode), (e.IBV_WC_SUCCESS, e.IBV_WC_RECV_RDMA_WITH_IMM))
        self.assertEqual(self.ring.read(1408, 0), b"x" * 1408)

    def test_a_packet_that_does_not_fit_is_explained(self):
        with self.says("does not fit a link with MTU 1500", "path MTU 4096 needs a link MTU of 4192", "active_mtu"):
            self.write(4096)
