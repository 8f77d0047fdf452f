//! Why a capture cannot be checked whole.

topic! {
    CaptureCutPackets {
        id: "capture.cut-packets", rules: INCOMPLETE,
        summary: "the capture holds only the start of these packets",
        fix: "Capture with no snap length (tcpdump -s 0), and turn off truncation in the mirror or tap.",
    }
    CaptureNoIpHeader {
        id: "capture.no-ip-header", rules: INCOMPLETE,
        summary: "the packets begin at the BTH, and the ICRC also covers the IP and UDP headers",
        fix: "Dump the packets from the Ethernet or IP header on.",
    }
    CaptureCutFile {
        id: "capture.cut-file", rules: INCOMPLETE,
        summary: "the file ends in the middle of a record, or is damaged",
        fix: "Stop the capture cleanly, and copy the file whole.",
    }
    CaptureDrops {
        id: "capture.drops", rules: INCOMPLETE,
        summary: "the capturing side says that it dropped packets",
        fix: "Capture with a larger buffer (tcpdump -B), or at a lower rate.",
    }
    CaptureUnusedLines {
        id: "capture.unused-lines", rules: INCOMPLETE,
        summary: "lines or bus beats that look like data belong to no packet",
        fix: "Correct or remove the lines that are named.",
    }
    CaptureUnreadable {
        id: "capture.unreadable", rules: INCOMPLETE,
        summary: "frames have a link type, a header or a trailer that softroce cannot read",
        fix: "Look at the frames that are named, or capture on the Ethernet interface that carries the RoCE traffic.",
    }
}
