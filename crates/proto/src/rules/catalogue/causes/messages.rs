//! Mistakes in lengths, opcodes, GIDs and ports.

topic! {
    LengthOtherMtu {
        id: "length.other-mtu", rules: &[Rule::LengthPathMtu, Rule::ResponseLength, Rule::PsnDuplicate],
        summary: "the two ends have different path MTUs",
        fix: "Give both ends the same path MTU, and one that the link carries.",
    }
    LengthNotSegmented {
        id: "length.not-segmented", rules: &[Rule::LengthPathMtu, Rule::ResponseLength],
        summary: "a long message is sent in one packet",
        fix: "Segment it into First, Middle and Last packets of the path MTU.",
    }
    LengthDmaPerPacket {
        id: "length.dma-per-packet", rules: &[Rule::LengthDma],
        summary: "the DMA length is that of one packet",
        fix: "Put the length of the whole message in the First packet's RETH.",
    }
    LengthDmaCountsHeaders {
        id: "length.dma-counts-headers", rules: &[Rule::LengthDma],
        summary: "the DMA length counts more than the payload",
        fix: "Count the payload alone: no headers, pad or ICRC.",
    }
    LengthDmaByteSwapped {
        id: "length.dma-byte-swapped", rules: &[Rule::LengthDma],
        summary: "the DMA length is byte-swapped",
        fix: "Send its high byte first.",
    }
    LengthPadMissing {
        id: "length.pad-missing", rules: &[Rule::LengthPad],
        summary: "the payload is not padded to a multiple of four bytes",
        fix: "Add the zero bytes after the payload, and put their count in bits 5 and 4 of BTH byte 1.",
    }
    LengthPadNotCounted {
        id: "length.pad-not-counted", rules: &[Rule::LengthDma],
        summary: "the pad is sent, but the BTH's pad count does not say so",
        fix: "Put (-length) mod 4 in bits 5 and 4 of BTH byte 1.",
    }
    LengthUdpMiscounted {
        id: "length.udp-miscounted", rules: &[Rule::LengthUdp],
        summary: "the UDP length counts the wrong parts",
        fix: "Count the UDP header, the packet and the ICRC, and nothing else.",
    }
    OpcodeNoFirst {
        id: "opcode.no-first", rules: &[Rule::OpcodeSequence],
        summary: "a message begins with a Middle or Last",
        fix: "Begin with First, or send Only if the message fits one packet.",
    }
    OpcodeNoLast {
        id: "opcode.no-last", rules: &[Rule::OpcodeSequence],
        summary: "a message is not ended before the next begins",
        fix: "Send its later packets as Middle and its final one as Last, or send Only if it fits one packet.",
    }
    OpcodeRethRepeated {
        id: "opcode.reth-repeated", rules: &[Rule::OpcodeSequence],
        summary: "a Middle or Last packet carries a RETH",
        fix: "Send the RETH in the First packet alone.",
    }
    OpcodeUcToRc {
        id: "opcode.uc-to-rc", rules: &[Rule::OpcodeTransport],
        summary: "UC opcodes are sent to an RC queue pair",
        fix: "Clear 0x20 in the opcode, or make the peer UC (perftest: -c UC).",
    }
    OpcodeRcToUc {
        id: "opcode.rc-to-uc", rules: &[Rule::OpcodeTransport],
        summary: "RC opcodes are sent to a UC queue pair",
        fix: "Add 0x20 to the opcode, or make the peer RC.",
    }
    RnrRetryEarly {
        id: "rnr.retry-early", rules: &[Rule::RnrNoReceive],
        summary: "the sender retransmits before the RNR timer has expired",
        fix: "Wait at least the time that the NAK's low five bits give.",
    }
    GidOtherSource {
        id: "gid.other-source", rules: &[Rule::GidMismatch],
        summary: "the packets come from a different address than was announced",
        fix: "Announce the GID of the address that sends.",
    }
    GidOtherDestination {
        id: "gid.other-destination", rules: &[Rule::GidMismatch],
        summary: "the packets go to a different address than the peer announced",
        fix: "Send to the address in the peer's GID, which need not be that of the handshake.",
    }
    GidMixedFamilies {
        id: "gid.mixed-families", rules: &[Rule::GidMismatch],
        summary: "one GID is an IPv4 address and the other an IPv6 one",
        fix: "Choose GID indexes of the same family on both sides. IPv4 is ::ffff:a.b.c.d.",
    }
    UdpSourceOnly {
        id: "udp.source-only", rules: &[Rule::UdpPort],
        summary: "the RoCE port is only the source port",
        fix: "Do not swap the ports in a response: every packet goes to the RoCE port.",
    }
    UdpByteSwapped {
        id: "udp.byte-swapped", rules: &[Rule::UdpPort],
        summary: "the destination port is byte-swapped",
        fix: "Send its high byte first.",
    }
    UdpChecksumWrong {
        id: "udp.checksum-wrong", rules: &[Rule::UdpChecksum],
        summary: "the UDP checksum is wrong as well",
        fix: "Send a UDP checksum of 0.",
    }
}
