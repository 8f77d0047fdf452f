//! Rules that tests and analyses apply: recovery, data and replay.

topic! {
    RecoveryNoResend {
        id: "recovery.no-resend", severity: Error,
        summary: "A sender never retransmitted a packet that was lost or refused.",
        effect: "The connection hangs. After a sequence NAK or an RNR NAK, the responder has dropped every later request too.",
        fix: "Retransmit everything from the NAK's PSN on. Without a NAK, go back to the oldest unacknowledged PSN when the ACK timer expires.",
    }
    RecoveryWrongPsn {
        id: "recovery.wrong-psn", severity: Error,
        summary: "After a NAK, a sender resumed beyond the PSN that was asked for.",
        effect: "The gap stays, and a responder sends no second NAK for it.",
        fix: "Resume at the NAK's own PSN: it names the first packet that is missing, not the last that arrived.",
    }
    RecoveryOtherData {
        id: "recovery.other-data", severity: Error,
        summary: "A PSN was retransmitted with different headers or a different payload.",
        effect: "A responder that has the first copy acknowledges the second and discards it. Memory has wrong data, with no error.",
        fix: "Keep each packet's address and data until it is acknowledged, and rewind them with the PSN.",
    }
    RecoveryTooEarly {
        id: "recovery.too-early", severity: Error,
        summary: "A sender retransmitted before the RNR timer had expired, or before an ACK timeout that is declared as fixed.",
        effect: "Its retries are exhausted before the responder can be ready.",
        fix: "Wait for at least the time that the RNR NAK's code specifies, or the ACK timeout.",
    }
    RecoveryNakIgnored {
        id: "recovery.nak-ignored", severity: Error,
        summary: "A sender retransmitted only at its ACK timeout, although it had received a sequence NAK.",
        effect: "It works, but each loss costs a whole timeout.",
        fix: "Retransmit as soon as NAK 0x60 arrives.",
    }
    RecoveryTooMany {
        id: "recovery.too-many", severity: Error,
        summary: "A sender retransmitted more often than its retry count allows or, with adaptive retransmission, for too long.",
        effect: "It never notices a dead peer.",
        fix: "Count the retries since the last progress, and move the queue pair to the error state when they are exhausted.",
    }
    RecoveryGaveUp {
        id: "recovery.gave-up", severity: Error,
        summary: "A sender gave up before it had used all its retries, or the total time that they allow.",
        effect: "A short outage ends the connection.",
        fix: "Reload the retry counter whenever an ACK acknowledges a new packet.",
    }
    RecoveryAfterFatal {
        id: "recovery.after-fatal", severity: Error,
        summary: "A sender retransmitted a request after a fatal NAK.",
        effect: "The responder is in the error state and stays silent, so the real fault is reported as a timeout.",
        fix: "Move the queue pair to the error state on NAK 0x61, 0x62 and 0x63.",
    }
    RecoveryStalled {
        id: "recovery.stalled", severity: Error,
        summary: "A sender stopped sending after an injected fault that needed no retransmission, or right after its retransmission.",
        effect: "The connection hangs.",
        fix: "Treat an ACK as covering every earlier PSN, ignore duplicate responses, and do not wait for credits to send WRITEs.",
    }
    DataCorrupt {
        id: "data.corrupt", severity: Error,
        summary: "A payload has bytes that appear nowhere in the pattern.",
        effect: "The ICRC was correct, so the data was already wrong when the ICRC was computed.",
        fix: "Check the data path before the CRC, and that --pattern describes the sender's data.",
    }
    DataMisplaced {
        id: "data.misplaced", severity: Error,
        summary: "A payload is a piece of the pattern, and belongs at another address.",
        effect: "Correct data is written to the wrong address.",
        fix: "Look for a lost or repeated bus word, and for an address that does not advance with the data.",
    }
    DataUnknown {
        id: "data.unknown", severity: Error,
        summary: "In a simulation, valid bytes of a packet are X or Z.",
        effect: "Hardware sends some value there, which may differ from run to run. The ICRC may or may not match it.",
        fix: "Trace the data signal back from that beat, to a register with no reset, a memory that was never written, or a net with no driver or two.",
    }
    StreamIncomplete {
        id: "stream.incomplete", severity: Error,
        summary: "A frame of a stream is damaged or lost, and the responder lost nothing itself.",
        effect: "On UC and UD nothing is sent again. If the packet with the immediate arrives, a NIC completes the frame with old bytes in its holes.",
        fix: "Look for drops in the sender, the cable and the switches. If no PSN is missing, check the sender's addresses and lengths against --stream.",
    }
    StreamOutsideRing {
        id: "stream.outside-ring", severity: Warning,
        summary: "Packets were executed, and their data lies in no slot of the stream's ring.",
        effect: "It is in no frame and is not delivered. That is harmless for a pointer or a doorbell.",
        fix: "Make va=, size=, stride= and slots= of --stream agree with the sender.",
    }
    StreamUndelivered {
        id: "stream.undelivered", severity: Warning,
        summary: "Frames arrived and were not delivered, which is our loss and not the sender's.",
        effect: "They are counted, and the next frame that is delivered says how many were left out.",
        fix: "Read the frames faster, slow the sender down, or raise --deliver-buffer.",
    }
    DataUnwritten {
        id: "data.unwritten", severity: Error,
        summary: "Bytes that the pattern should fill were never written.",
        effect: "The region keeps its old contents there.",
        fix: "Check how the address advances from message to message.",
    }
    ReplayDiffers {
        id: "replay.differs", severity: Error,
        summary: "The recorded responder did not do what softroce does with the same requests.",
        effect: "Either it is wrong, or the capture does not show how it was set up. The report shows softroce's response as the expected one.",
        fix: "Give its set-up with --qp and --mr, or fix the responder.",
    }
    CheckLimit {
        id: "check.limit", severity: Warning,
        summary: "A limit of the analysis was reached.",
        effect: "The report may be incomplete.",
        fix: "Check a part of the traffic at a time.",
    }
    HandshakeFailed {
        id: "handshake.failed", severity: Error,
        summary: "A handshake is malformed, was aborted, or got no reply.",
        effect: "A stock server prints a message that it could not exchange data, and exits.",
        fix: "Send each message whole and in order, and wait for its reply before the next.",
    }
    HandshakeUnsupported {
        id: "handshake.unsupported", severity: Error,
        summary: "A client asks for a test that softroce does not support.",
        effect: "The client is refused at once. This is a limit of softroce, not a fault of the client.",
        fix: "Run the client without the option that the message names.",
    }
    CheckIncomplete {
        id: "check.incomplete", severity: Warning,
        summary: "Something that may be RoCE could not be checked.",
        effect: "Those packets may have errors that are not reported.",
        fix: "Capture whole packets, with no drops.",
    }
    ReplayDumpIncomplete {
        id: "replay.dump-incomplete", severity: Warning,
        summary: "A dump lacks bytes that were written, or has bytes that the recorded responder did not store.",
        effect: "The dump differs from what the real responder's memory held.",
        fix: "Do not rely on the ranges that are named. If packets are missing, capture whole packets, with no drops.",
    }
}
