//! Rules for connection set-up, the network and the capture.

topic! {
    CmRejected {
        id: "cm.rejected", severity: Error,
        summary: "The connection manager refused a connection.",
        effect: "The program gets RDMA_CM_EVENT_REJECTED, with the reason as its status.",
        fix: "For reason 8, start the server first, and check its port and address. For reason 26, lower the MTU of the client's interface, from which Linux takes the path MTU, or raise the server's.",
    }
    UdpChecksum {
        id: "udp.checksum", severity: Warning,
        summary: "The UDP checksum is not zero.",
        effect: "rxe verifies it, and drops the packet if it is wrong. What a ConnectX does is not known; it sends 0 itself.",
        fix: "Send 0, over IPv6 too: the ICRC already protects the packet.",
    }
    UdpUnreachable {
        id: "udp.unreachable", severity: Note,
        summary: "A host replied to a RoCE packet with ICMP port unreachable.",
        effect: "Its kernel has no RoCE device or listener on that port. A program that reads raw frames there still gets the packet.",
        fix: "Check that the peer has RoCE v2 enabled on that interface.",
    }
    IpDfClear {
        id: "ip.df-clear", severity: Warning,
        summary: "The IPv4 don't-fragment flag is clear.",
        effect: "A router may fragment the packet, and RoCE packets are never reassembled. What a ConnectX does with the flag clear is not known.",
        fix: "Set the flag, before computing the ICRC.",
    }
    BthNoAckRequest {
        id: "bth.no-ack-request", severity: Warning,
        summary: "No request asks for an acknowledgement.",
        effect: "A responder need not acknowledge a SEND or WRITE without AckReq, so silence says nothing about success.",
        fix: "Set the top bit of BTH byte 8 in the last packet of each message.",
    }
    BthMigReq {
        id: "bth.mig-req", severity: Note,
        summary: "MigReq is 0.",
        effect: "A ConnectX sends 1 and rxe sends 0. Both accept 0.",
        fix: "Nothing needs to change.",
    }
    CnpSent {
        id: "cnp.sent", severity: Note,
        summary: "A receiver sent congestion notifications.",
        effect: "The sender slows down that queue pair. A ConnectX may also send one with a NAK.",
        fix: "Nothing needs to change.",
    }
    PfcPause {
        id: "pfc.pause", severity: Note,
        summary: "A port sent pause frames (802.3x) or priority flow control frames (PFC).",
        effect: "Its neighbour stops sending, for all traffic or for the paused priorities. A few are normal on a lossless network.",
        fix: "Nothing needs to change unless traffic stalls.",
    }
    PfcStall {
        id: "pfc.stall", severity: Warning,
        summary: "A flow stalled while pause frames were being sent.",
        effect: "Throughput falls. If the pause lasts longer than the sender's retries, its request completes with status 12.",
        fix: "Find out why the port that sends the pause frames cannot drain its buffer: a slow receiver, a congested link behind it, or a buffer that is too small.",
    }
    CmMalformed {
        id: "cm.malformed", severity: Error,
        summary: "A connection management message cannot be used.",
        effect: "Linux drops it silently, or rejects the connection.",
        fix: "Send a 256-byte datagram that begins 01 07 02 03, with a path MTU code from 1 to 5 in a REQ.",
    }
    CmUnknownId {
        id: "cm.unknown-id", severity: Error,
        summary: "A connection management message has a communication ID that matches no connection.",
        effect: "Linux drops it silently. The connection is never made, or never closed.",
        fix: "Copy the Local Communication ID of the peer's message into the Remote Communication ID of the reply, and keep your own ID for the whole connection.",
    }
    CmUnanswered {
        id: "cm.unanswered", severity: Error,
        summary: "A connection request was retransmitted and got no reply.",
        effect: "The program gets RDMA_CM_EVENT_UNREACHABLE once its retries are exhausted.",
        fix: "Check that the peer has RoCE v2 and a GID for that address, and that its reply has a route back.",
    }
    HandshakeMalformed {
        id: "handshake.malformed", severity: Warning,
        summary: "A test tool's handshake has a message that cannot be parsed.",
        effect: "A stock peer waits forever or exits. softroce learns no parameters after that message.",
        fix: "Write each message whole and at its exact length.",
    }
    TransportNotAnalysed {
        id: "transport.not-analysed", severity: Note,
        summary: "The opcode is of RD, DC or a vendor's transport.",
        effect: "Only the frame and the ICRC are checked.",
        fix: "Nothing needs to change if that transport is meant. RC opcodes are below 0x20.",
    }
    CaptureLoss {
        id: "capture.loss", severity: Note,
        summary: "Packets that were on the wire are not in the capture.",
        effect: "They could not be checked. It is not a fault of the sender.",
        fix: "Capture with a larger buffer, or at a lower rate.",
    }
    CaptureReordered {
        id: "capture.reordered", severity: Note,
        summary: "Packets are stored out of order, and no peer sent a NAK.",
        effect: "They are judged by their PSNs.",
        fix: "Nothing needs to change.",
    }
    CaptureDuplicate {
        id: "capture.duplicate", severity: Note,
        summary: "The capture holds some packets twice.",
        effect: "A mirror of two ports, or a capture on several interfaces, does that. The copies are not counted as retransmissions.",
        fix: "Nothing needs to change.",
    }
    CaptureCoalesced {
        id: "capture.coalesced", severity: Note,
        summary: "One captured frame holds several packets.",
        effect: "Segmentation offload does that on the sending or receiving host. They are split and judged one by one.",
        fix: "Nothing needs to change.",
    }
}
