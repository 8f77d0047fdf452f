//! Rules for requests, and for the memory and queues that they use.

topic! {
    PsnAhead {
        id: "psn.ahead", severity: Note,
        summary: "The PSN is ahead of the one that the responder expects.",
        effect: "The responder sends NAK 0x60 once, with the expected PSN, and drops every request until that PSN arrives. After a lost packet this is normal recovery; it is an error when the sender numbers its packets wrongly or does not go back.",
        fix: "Start at the agreed PSN, add one per packet, and retransmit from the PSN in the NAK.",
    }
    PsnDuplicate {
        id: "psn.duplicate", severity: Note,
        summary: "The PSN is behind the one that the responder expects.",
        effect: "A SEND or WRITE is acknowledged and not executed. A READ is executed again, and an atomic gets its saved result, if the responder still remembers them. After a lost response this is normal; it is an error when the packet was never sent before.",
        fix: "Start at the agreed PSN, and add one per packet.",
    }
    OpcodeReserved {
        id: "opcode.reserved", severity: Error,
        summary: "The opcode is reserved.",
        effect: "An RC responder sends NAK 0x61 and moves the queue pair to the error state. UC and UD drop the packet.",
        fix: "Use a defined opcode, such as 0x0a for an RC WRITE Only.",
    }
    OpcodeSequence {
        id: "opcode.sequence", severity: Error,
        summary: "The packets of a message are not First, Middle..., Last, or a single Only.",
        effect: "An RC responder sends NAK 0x61 and moves the queue pair to the error state. UC drops the message.",
        fix: "Send Only for a message that fits one packet, and otherwise First, any Middles and Last, with nothing between them.",
    }
    AccessQp {
        id: "access.qp", severity: Error,
        summary: "The responder's queue pair does not allow the operation.",
        effect: "rxe sends NAK 0x61 (invalid request, status 9), not 0x62, and moves the queue pair to the error state. Which NAK a ConnectX sends is not known.",
        fix: "Set the flag for this operation in qp_access_flags when the responder's queue pair goes to INIT.",
    }
    ReadDepth {
        id: "read.depth", severity: Error,
        summary: "More READs and atomics are outstanding than the responder allows.",
        effect: "It sends NAK 0x61 and moves the queue pair to the error state.",
        fix: "Set the responder's max_dest_rd_atomic to 1 or more, and the requester's max_rd_atomic no higher than that.",
    }
    RnrNoReceive {
        id: "rnr.no-receive", severity: Warning,
        summary: "A SEND, or a WRITE with immediate, found no receive WQE posted.",
        effect: "An RC responder sends an RNR NAK, and the requester waits and tries again. UC and UD drop the message.",
        fix: "Post receive WQEs before the peer sends.",
    }
    LengthPathMtu {
        id: "length.path-mtu", severity: Error,
        summary: "The payload does not fit the path MTU.",
        effect: "An RC responder sends NAK 0x61 and moves the queue pair to the error state. The path MTU is not on the wire: both ends must be given the same value.",
        fix: "Fill First and Middle packets to exactly the path MTU, and put no more than that in a Last or Only.",
    }
    LengthPayload {
        id: "length.payload", severity: Error,
        summary: "The packet carries a payload that its opcode does not have.",
        effect: "An RC responder sends NAK 0x61 and moves the queue pair to the error state.",
        fix: "End a READ request, an atomic or an ACK with the ICRC, right after its headers. An ATOMIC WRITE has exactly eight bytes.",
    }
    SrqUnknown {
        id: "srq.unknown", severity: Error,
        summary: "An XRC request names no shared receive queue of the queue pair's XRC domain, or another than its message began with.",
        effect: "softroce sends NAK 0x62 (remote access, status 10) and moves the queue pair to the error state. A NIC's NAK may differ.",
        fix: "Send the SRQ number that the receiver announced, in every packet of a request.",
    }
    RkeyUnknown {
        id: "rkey.unknown", severity: Error,
        summary: "The R_Key belongs to no region that this queue pair may use.",
        effect: "An RC responder sends NAK 0x62 (remote access, status 10) and moves the queue pair to the error state.",
        fix: "Send the key that the responder announced for this connection, high byte first.",
    }
    AccessMr {
        id: "access.mr", severity: Error,
        summary: "The memory region does not allow the operation.",
        effect: "An RC responder sends NAK 0x62 (remote access, status 10) and moves the queue pair to the error state.",
        fix: "Register the region with the remote access flag, such as IBV_ACCESS_REMOTE_WRITE.",
    }
    VaOutOfRange {
        id: "va.out-of-range", severity: Error,
        summary: "The addresses are not all inside the key's region.",
        effect: "An RC responder sends NAK 0x62 (remote access, status 10) and moves the queue pair to the error state. The whole message is checked at its first packet.",
        fix: "Send the region's 64-bit address plus the offset, and stay inside its length.",
    }
    LengthPad {
        id: "length.pad", severity: Error,
        summary: "Payload and pad do not add up to a multiple of four bytes.",
        effect: "An RC responder sends NAK 0x61 and moves the queue pair to the error state.",
        fix: "Add (-length) mod 4 zero bytes after the payload, and put that count in bits 5 and 4 of BTH byte 1.",
    }
    LengthDma {
        id: "length.dma", severity: Error,
        summary: "A WRITE's payload does not add up to the DMA length in its RETH.",
        effect: "An RC responder sends NAK 0x61 and moves the queue pair to the error state.",
        fix: "Put the length of the whole message in the RETH: payload only, of all its packets, at most 2^31.",
    }
    LengthReceive {
        id: "length.receive", severity: Error,
        summary: "The SEND is longer than the receive buffer that was posted for it.",
        effect: "An RC responder sends NAK 0x61 and moves the queue pair to the error state. UC and UD drop the message.",
        fix: "Post larger receive buffers. For UD the buffer needs 40 bytes more than the message.",
    }
    VaUnaligned {
        id: "va.unaligned", severity: Error,
        summary: "An atomic's address is not a multiple of 8.",
        effect: "The responder sends NAK 0x61 and moves the queue pair to the error state.",
        fix: "Align the 64-bit word.",
    }
    RkeyNotInvalidated {
        id: "rkey.not-invalidated", severity: Error,
        summary: "The key cannot be invalidated.",
        effect: "The queue pair goes to the error state.",
        fix: "Invalidate only the key of a type 2 memory window that is bound to this queue pair.",
    }
    LkeyInvalid {
        id: "lkey.invalid", severity: Error,
        summary: "A local buffer of a work request is not covered by its L_Key.",
        effect: "The request completes with status 4 and the queue pair goes to the error state. If it was a receive, the peer gets NAK 0x63.",
        fix: "Use the key of a region that holds the whole buffer, is in the queue pair's protection domain and, if data is written to it, allows local write.",
    }
    MemoryLost {
        id: "memory.lost", severity: Error,
        summary: "A program under `softroce run` unmapped, freed or protected memory that is still registered, and a request then used it.",
        effect: "The memory is not touched, and the queue pair goes to the error state. A local buffer gives status 4, and a peer's WRITE, READ or atomic gets NAK 0x62. A NIC would use the old, pinned pages and report success.",
        fix: "Wait for the work that uses the buffer, and call ibv_dereg_mr, before the memory is given up. A registration cache must drop its entry then.",
    }
    MemoryFull {
        id: "memory.full", severity: Error,
        summary: "softroce's sparse memory is used up.",
        effect: "It sends NAK 0x63 and moves the queue pair to the error state. This is a limit of softroce, not a fault of the sender.",
        fix: "Raise --max-memory, or let the sender use fewer addresses.",
    }
    CqOverrun {
        id: "cq.overrun", severity: Error,
        summary: "A completion queue overflowed.",
        effect: "The completion is lost, and the queue pair goes to the error state.",
        fix: "Poll more often, or make the queue as deep as all the work that can complete into it.",
    }
    WindowBind {
        id: "window.bind", severity: Error,
        summary: "A memory window could not be bound.",
        effect: "The request completes with status 6 and the queue pair goes to the error state.",
        fix: "Bind to a range inside a region of the same protection domain that allows binding.",
    }
}
