//! Rules for responses, and for how a request ends.

topic! {
    ResponseStale {
        id: "response.stale", severity: Note,
        summary: "The response is for a PSN that was already acknowledged.",
        effect: "The requester ignores it. This is normal after a retransmission.",
        fix: "Nothing needs to change.",
    }
    ResponseUnasked {
        id: "response.unasked", severity: Error,
        summary: "The response is for a PSN that was never sent.",
        effect: "A correct requester ignores it, and then times out. rxe accepts it.",
        fix: "Acknowledge with the PSN of the request, not with the next one or with a counter of the responder's own.",
    }
    ResponseMissing {
        id: "response.missing", severity: Note,
        summary: "A response skips a READ or atomic response that has not arrived.",
        effect: "The requester treats it as an implied NAK and retransmits from the missing PSN.",
        fix: "Nothing needs to change if the packet was lost on the way.",
    }
    ResponseOpcode {
        id: "response.opcode", severity: Error,
        summary: "The response is of the wrong kind for its request.",
        effect: "The request completes with status 7 and the queue pair goes to the error state.",
        fix: "Respond to a SEND or WRITE with an Acknowledge, to an atomic with an Atomic Acknowledge, and to a READ with Only, or First, Middle..., Last.",
    }
    ResponseLength {
        id: "response.length", severity: Error,
        summary: "A READ response carries too much or too little data.",
        effect: "The request completes with status 1 and the queue pair goes to the error state.",
        fix: "Fill every response but the last to the path MTU, and give both ends the same path MTU.",
    }
    AethReserved {
        id: "aeth.reserved", severity: Error,
        summary: "The AETH's syndrome is reserved.",
        effect: "Some requesters ignore the packet, and rxe moves the queue pair to the error state.",
        fix: "Send 0x1f for a plain ACK.",
    }
    NakInvalidRequest {
        id: "nak.invalid-request", severity: Error,
        summary: "The responder refused a request with NAK 0x61.",
        effect: "The request completes with status 9, and both queue pairs go to the error state.",
        fix: "Check the responder's qp_access_flags, that both ends have the same path MTU, the size of the receive buffer, and the READ depth.",
    }
    NakRemoteAccess {
        id: "nak.remote-access", severity: Error,
        summary: "The responder refused a request with NAK 0x62.",
        effect: "The request completes with status 10, and both queue pairs go to the error state.",
        fix: "Check the R_Key, that the range lies inside the region, and the region's access flags.",
    }
    NakRemoteOperation {
        id: "nak.remote-operation", severity: Error,
        summary: "The responder failed a request with NAK 0x63.",
        effect: "The request completes with status 11, and both queue pairs go to the error state.",
        fix: "Look at the responder's side: usually the L_Key or address of its receive WQE is wrong.",
    }
    RetryExceeded {
        id: "retry.exceeded", severity: Error,
        summary: "A request was retransmitted until the retry count ran out, and was never acknowledged.",
        effect: "It completes with status 12, and the queue pair goes to the error state.",
        fix: "Check the peer's QPN, GID and first PSN, that its queue pair is in RTR or RTS, and that the link carries the path MTU.",
    }
    MessageUnfinished {
        id: "message.unfinished", severity: Warning,
        summary: "The sender stopped in the middle of a message.",
        effect: "The responder waits for the Last packet forever. A part of the data is in memory, and nothing completes.",
        fix: "Look for what stalls the sender: an empty FIFO, back-pressure, or a window that waits for an ACK which no packet asked for.",
    }
    ReadResume {
        id: "read.resume", severity: Error,
        summary: "A READ that resumes at a later PSN does not ask for the rest of the original.",
        effect: "The responder returns the wrong bytes or too many, or refuses the request.",
        fix: "For each PSN that is skipped, add one path MTU to the address and subtract one path MTU from the DMA length.",
    }
    UcLost {
        id: "uc.lost", severity: Error,
        summary: "The PSNs of a UC flow have a gap.",
        effect: "UC never retransmits, so the messages in the gap are lost, and the sender is not told. It is a warning where the capture may have lost the packets.",
        fix: "Look for drops in the sender, the cable and the switches, and check that the PSN rises by one for each packet.",
    }
    RnrRetryExceeded {
        id: "rnr.retry-exceeded", severity: Error,
        summary: "The responder still had no receive WQE posted when the RNR retry count ran out.",
        effect: "It completes with status 13, and the queue pair goes to the error state.",
        fix: "Post receive WQEs earlier, or set rnr_retry to 7, which means unlimited.",
    }
}
