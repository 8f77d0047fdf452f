//! Mistakes in MAC addresses and the ICRC.

topic! {
    MacZero {
        id: "mac.zero", rules: MAC,
        summary: "a MAC address is 00:00:00:00:00:00",
        fix: "Set the sender's own MAC, and set or resolve the peer's, before the first packet.",
    }
    MacGroup {
        id: "mac.group", rules: MAC,
        summary: "a broadcast or multicast MAC is used in place of a unicast MAC",
        fix: "Use the peer's own MAC, and check the byte order: the first byte of a unicast MAC is even.",
    }
    MacOwn {
        id: "mac.own", rules: MAC,
        summary: "the destination MAC is the sender's own",
        fix: "Send to the MAC of the peer or of the router. On a host, check that the route to the peer leaves through this interface.",
    }
    IcrcByteSwapped {
        id: "icrc.byte-swapped", rules: ICRC,
        summary: "the ICRC is byte-swapped",
        fix: "Send its low byte first.",
    }
    IcrcNotInverted {
        id: "icrc.not-inverted", rules: ICRC,
        summary: "the ICRC lacks its final inversion",
        fix: "Send the complement of the CRC register.",
    }
    IcrcBitReversed {
        id: "icrc.bit-reversed", rules: ICRC,
        summary: "the bits in each byte of the ICRC are reversed",
        fix: "Send each byte of the reflected CRC without reversing its bits.",
    }
    IcrcNotReflected {
        id: "icrc.not-reflected", rules: ICRC,
        summary: "the CRC is computed most significant bit first",
        fix: "Use the reflected CRC-32 of Ethernet and zlib: polynomial 0xedb88320, each byte's lowest bit first.",
    }
    IcrcCrc32c {
        id: "icrc.crc32c", rules: ICRC,
        summary: "the CRC uses the polynomial of CRC-32C (Castagnoli)",
        fix: "Use the CRC-32 of Ethernet and zlib, polynomial 0xedb88320. CRC-32C belongs to iWARP, iSCSI and the x86 crc32 instruction.",
    }
    IcrcWrongSeed {
        id: "icrc.wrong-seed", rules: ICRC,
        summary: "the CRC starts from the wrong value",
        fix: "Start from 0xffffffff and feed eight 0xff bytes, or start from 0xdebb20e3 and leave them out.",
    }
    IcrcNoPrefix {
        id: "icrc.no-prefix", rules: ICRC,
        summary: "the eight 0xff bytes before the IP header are left out",
        fix: "Feed eight 0xff bytes into the CRC first. They are never sent.",
    }
    IcrcZeroPrefix {
        id: "icrc.zero-prefix", rules: ICRC,
        summary: "the eight bytes before the IP header are zeros",
        fix: "Make them 0xff.",
    }
    IcrcUnmaskedTtl {
        id: "icrc.unmasked-ttl", rules: ICRC,
        summary: "the TTL or hop limit goes into the CRC as sent",
        fix: "Feed 0xff in its place.",
    }
    IcrcUnmaskedTos {
        id: "icrc.unmasked-tos", rules: ICRC,
        summary: "the TOS or traffic class goes into the CRC as sent",
        fix: "Feed ones in place of DSCP and ECN.",
    }
    IcrcUnmaskedIpChecksum {
        id: "icrc.unmasked-ip-checksum", rules: ICRC,
        summary: "the IPv4 checksum goes into the CRC as sent",
        fix: "Feed 0xffff in its place.",
    }
    IcrcUnmaskedUdpChecksum {
        id: "icrc.unmasked-udp-checksum", rules: ICRC,
        summary: "the UDP checksum goes into the CRC as sent",
        fix: "Feed 0xffff in its place, even when it is 0.",
    }
    IcrcUnmaskedBth {
        id: "icrc.unmasked-bth", rules: ICRC,
        summary: "BTH byte 4 goes into the CRC as sent",
        fix: "Feed 0xff in its place.",
    }
    IcrcUnmaskedFlowLabel {
        id: "icrc.unmasked-flow-label", rules: ICRC,
        summary: "the IPv6 flow label goes into the CRC as sent",
        fix: "Feed ones in place of its 20 bits.",
    }
    IcrcMaskedWithZeros {
        id: "icrc.masked-with-zeros", rules: ICRC,
        summary: "the variant fields go into the CRC as zeros",
        fix: "Set them to ones.",
    }
    IcrcStartsAtBth {
        id: "icrc.starts-at-bth", rules: ICRC,
        summary: "the CRC starts at the BTH",
        fix: "Start with eight 0xff bytes, then the IP header.",
    }
    IcrcIncludesEthernet {
        id: "icrc.includes-ethernet", rules: ICRC,
        summary: "the CRC covers the Ethernet header",
        fix: "Replace the Ethernet header and any VLAN tag with eight 0xff bytes.",
    }
    IcrcIsFcs {
        id: "icrc.is-fcs", rules: ICRC,
        summary: "the ICRC is an Ethernet FCS: a plain CRC of the frame",
        fix: "The ICRC is a second CRC, before the FCS, with its own prefix and masks.",
    }
    IcrcPadExcluded {
        id: "icrc.pad-excluded", rules: ICRC,
        summary: "the CRC leaves out the pad",
        fix: "Feed the pad bytes too.",
    }
    IcrcBeforePad {
        id: "icrc.before-pad", rules: ICRC,
        summary: "the ICRC sits before the pad",
        fix: "Send payload, pad, then the ICRC.",
    }
    IcrcLastBeat {
        id: "icrc.last-beat", rules: ICRC,
        summary: "the CRC covers a whole number of bus words, not the packet's own length",
        fix: "Feed only the valid bytes of the last beat.",
    }
    IcrcStaleLanes {
        id: "icrc.stale-lanes", rules: ICRC,
        summary: "the CRC also covers old data in the unused lanes of the last beat",
        fix: "Feed only the bytes that tkeep marks as valid.",
    }
    IcrcIpIdChanged {
        id: "icrc.ip-id-changed", rules: ICRC,
        summary: "the IPv4 ID changed after the ICRC was computed",
        fix: "The ICRC covers the ID: set its final value before computing.",
    }
    IcrcUdpPortChanged {
        id: "icrc.udp-port-changed", rules: ICRC,
        summary: "the UDP source port changed after the ICRC was computed",
        fix: "The ICRC covers both ports: set their final values before computing, and keep NAT and port rewriting off the path.",
    }
    IcrcIpFlagsChanged {
        id: "icrc.ip-flags-changed", rules: ICRC,
        summary: "the IPv4 flags changed after the ICRC was computed",
        fix: "The ICRC covers the flags: set don't-fragment before computing.",
    }
    IcrcIpLengthChanged {
        id: "icrc.ip-length-changed", rules: ICRC,
        summary: "a length field changed after the ICRC was computed",
        fix: "Compute over the final IP and UDP lengths, which count the ICRC itself.",
    }
    IcrcConstant {
        id: "icrc.constant", rules: ICRC,
        summary: "different packets carry the same ICRC",
        fix: "Compute it for each packet. No NIC can be told to ignore it.",
    }
    IcrcAbsent {
        id: "icrc.absent", rules: ICRC,
        summary: "the packet has no room for an ICRC",
        fix: "Append four bytes after the pad, and count them in the IP and UDP lengths.",
    }
    IcrcNotInLength {
        id: "icrc.not-in-length", rules: ICRC,
        summary: "the ICRC follows the datagram, but the lengths do not count it",
        fix: "Add its four bytes to the IP and UDP lengths, before computing it.",
    }
}
