//! Mistakes in QPNs, PSNs, keys and addresses.

topic! {
    QpnOwnSide {
        id: "qpn.own-side", rules: QPN,
        summary: "the destination QPN is the sender's own",
        fix: "Send the QPN that the peer announced.",
    }
    QpnTruncated {
        id: "qpn.truncated", rules: QPN,
        summary: "the QPN is truncated to 16 bits",
        fix: "Keep all 24 bits.",
    }
    QpnByteSwapped {
        id: "qpn.byte-swapped", rules: QPN,
        summary: "the QPN is byte-swapped",
        fix: "Send its high byte first.",
    }
    QpnShifted {
        id: "qpn.shifted", rules: QPN,
        summary: "the QPN is shifted in its field",
        fix: "Put its 24 bits in BTH bytes 5 to 7.",
    }
    QpnDecimal {
        id: "qpn.decimal", rules: QPN,
        summary: "the QPN's digits were read in the wrong base",
        fix: "Handshakes and tools print it in hex.",
    }
    QpnStale {
        id: "qpn.stale", rules: QPN,
        summary: "the QPN is that of an earlier connection",
        fix: "Load the new QPN for every connection.",
    }
    QpnReserved {
        id: "qpn.reserved", rules: QPN,
        summary: "the QPN is reserved: 0 does not exist in RoCE, 1 takes only management datagrams, and 0xffffff is for multicast",
        fix: "Send the QPN that the peer announced.",
    }
    PsnStartOtherSide {
        id: "psn.start-other-side", rules: PSN,
        summary: "the sender starts at the PSN of the other direction",
        fix: "In perftest and pingpong each side starts at the PSN that it announced itself. With CM it starts at the one that the peer announced.",
    }
    PsnStartBehind {
        id: "psn.start-behind", rules: PSN,
        summary: "the sender starts behind the agreed PSN, so its requests are acknowledged and never executed",
        fix: "Start at exactly the agreed PSN.",
    }
    PsnStartZero {
        id: "psn.start-zero", rules: PSN,
        summary: "the sender starts at PSN 0, not at the agreed one",
        fix: "Start at the agreed PSN, or agree on 0.",
    }
    PsnStale {
        id: "psn.stale", rules: PSN,
        summary: "the sender continues with the PSNs of an earlier connection",
        fix: "Load the new first PSN for every connection.",
    }
    PsnPerMessage {
        id: "psn.per-message", rules: PSN,
        summary: "the PSN is incremented once per message",
        fix: "Add one for every packet.",
    }
    PsnNeverAdvances {
        id: "psn.never-advances", rules: PSN,
        summary: "every packet has the same PSN",
        fix: "Add one for every packet.",
    }
    PsnReadNotReserved {
        id: "psn.read-not-reserved", rules: PSN,
        summary: "a READ took one PSN, not one for each packet of its response",
        fix: "After a READ add ceil(length / path MTU), at least 1.",
    }
    RkeyByteSwapped {
        id: "rkey.byte-swapped", rules: RKEY,
        summary: "the R_Key is byte-swapped",
        fix: "Send its high byte first.",
    }
    RkeyTruncated {
        id: "rkey.truncated", rules: RKEY,
        summary: "the R_Key is truncated",
        fix: "Keep all 32 bits.",
    }
    RkeyZero {
        id: "rkey.zero", rules: RKEY,
        summary: "the R_Key is 0",
        fix: "Look for a register that is never loaded from the set-up.",
    }
    RkeyOwnSide {
        id: "rkey.own-side", rules: RKEY,
        summary: "the R_Key is the sender's own",
        fix: "Send the key that the peer announced.",
    }
    RkeyStale {
        id: "rkey.stale", rules: RKEY,
        summary: "the R_Key is that of an earlier connection",
        fix: "Load the new key for every connection.",
    }
    RkeyDeregistered {
        id: "rkey.deregistered", rules: RKEY,
        summary: "the key's region was deregistered before the request arrived",
        fix: "Call ibv_dereg_mr only when the peer has finished with the region.",
    }
    VaTruncated {
        id: "va.truncated", rules: VA,
        summary: "the address lacks its high bits",
        fix: "Keep all 64 bits.",
    }
    VaHalvesSwapped {
        id: "va.halves-swapped", rules: VA,
        summary: "the two 32-bit halves of the address are swapped",
        fix: "Send the high half first.",
    }
    VaByteSwapped {
        id: "va.byte-swapped", rules: VA,
        summary: "the address is byte-swapped",
        fix: "Send its high byte first.",
    }
    VaOffset {
        id: "va.offset", rules: VA,
        summary: "an offset into the region is sent as the address",
        fix: "Add the region's address.",
    }
    VaOverrun {
        id: "va.overrun", rules: VA,
        summary: "the message runs past the end of the region",
        fix: "Wrap earlier, send less, or register more.",
    }
    PsnStartAhead {
        id: "psn.start-ahead", rules: PSN,
        summary: "the sender starts ahead of the agreed PSN",
        fix: "Start at exactly the agreed PSN.",
    }
    PsnByteSwapped {
        id: "psn.byte-swapped", rules: PSN,
        summary: "the PSN is byte-swapped",
        fix: "Send its high byte first.",
    }
    PsnTruncated {
        id: "psn.truncated", rules: PSN,
        summary: "the PSN is counted in 16 bits",
        fix: "Keep all 24 bits.",
    }
    PsnRestarted {
        id: "psn.restarted", rules: PSN,
        summary: "the sender restarted its PSNs, and the responder did not",
        fix: "Reset both queue pairs together, or continue from the last PSN.",
    }
    PsnNakIgnored {
        id: "psn.nak-ignored", rules: &[Rule::PsnAhead],
        summary: "the sender does not go back to the PSN in a sequence NAK",
        fix: "Retransmit every packet from that PSN on, with the same PSNs.",
    }
    PsnSkips {
        id: "psn.skips", rules: &[Rule::PsnAhead],
        summary: "the sender skips PSNs",
        fix: "Add exactly one for every packet of a SEND or a WRITE.",
    }
    ReadKeepsLength {
        id: "read.keeps-length", rules: &[Rule::ReadResume],
        summary: "the resumed READ keeps the DMA length of the original READ",
        fix: "Ask only for the remaining bytes.",
    }
    ReadKeepsAddress {
        id: "read.keeps-address", rules: &[Rule::ReadResume],
        summary: "the resumed READ keeps the address of the original READ",
        fix: "Advance the address past the bytes that have arrived.",
    }
    RnrAbandoned {
        id: "rnr.abandoned", rules: &[Rule::RecoveryNoResend],
        summary: "after an RNR NAK the sender retransmits only the refused request",
        fix: "Retransmit every request from the NAK's PSN on: the responder dropped them all.",
    }
    LengthLinkMtu {
        id: "length.link-mtu", rules: &[Rule::RetryExceeded],
        summary: "the MTU of a link on the path is too small for the path MTU",
        fix: "Raise the MTU of both interfaces and of every switch between them, or lower the path MTU at both ends: 1024 fits a 1500-byte link.",
    }
    VaOwnSide {
        id: "va.own-side", rules: VA,
        summary: "the address is in the sender's own region",
        fix: "Send the address that the peer announced.",
    }
    VaStale {
        id: "va.stale", rules: VA,
        summary: "the address is that of an earlier connection",
        fix: "Load the new address for every connection.",
    }
}
