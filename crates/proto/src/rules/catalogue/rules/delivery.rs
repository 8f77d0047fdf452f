//! Rules that decide whether a packet reaches its queue pair.

topic! {
    MacWrong {
        id: "mac.wrong", severity: Error,
        summary: "The frame is not addressed to the receiver's MAC.",
        effect: "A NIC discards it before any counter or capture sees it.",
        fix: "Resolve the peer's MAC by ARP or ND, or set it in the sender.",
    }
    GidRoceV1 {
        id: "gid.roce-v1", severity: Warning,
        summary: "The packet is RoCE v1: a GRH over EtherType 0x8915, with no IP or UDP.",
        effect: "A RoCE v2 queue pair never sees it, and it does not cross a router. softroce reports it and does not respond.",
        fix: "Choose a GID index whose type is RoCE v2; on a ConnectX that is usually 3 for IPv4.",
    }
    GidZero {
        id: "gid.zero", severity: Error,
        summary: "A side announced a GID of all zeros.",
        effect: "On Ethernet the peer has no address to send to, and its transition to RTR fails.",
        fix: "Give the tool a GID index: -x for perftest, -g for the pingpong programs.",
    }
    GidLinkLocal {
        id: "gid.link-local", severity: Warning,
        summary: "A side announced a link-local GID (fe80::).",
        effect: "It works only on one link, over IPv6, and only if the peer uses a link-local GID too. It usually means that GID index 0 or 1 was taken by default.",
        fix: "Choose the GID index that holds the interface's IP address.",
    }
    GidMismatch {
        id: "gid.mismatch", severity: Error,
        summary: "The packet's addresses are not those that the queue pair was connected with.",
        effect: "A connected queue pair drops it silently.",
        fix: "Send from the address that was announced as the GID, to the address that the peer announced.",
    }
    ArpUnanswered {
        id: "arp.unanswered", severity: Error,
        summary: "No host replies to ARP or neighbour discovery for the peer's address.",
        effect: "A host cannot move its queue pair to RTR, and sends nothing, until it has the peer's MAC.",
        fix: "Reply to ARP in the device, or add a static entry: ip neigh replace ADDRESS lladdr MAC dev IF.",
    }
    IpChecksum {
        id: "ip.checksum", severity: Error,
        summary: "The IPv4 header checksum is wrong.",
        effect: "The packet is dropped silently.",
        fix: "Compute the checksum last, over the header as it is sent.",
    }
    IpFragment {
        id: "ip.fragment", severity: Error,
        summary: "The packet is an IP fragment.",
        effect: "RoCE packets are never reassembled.",
        fix: "Set the don't-fragment flag, clear the more-fragments flag and the offset, and use a path MTU that the link carries.",
    }
    IpOptions {
        id: "ip.options", severity: Error,
        summary: "The IP header has options or extension headers.",
        effect: "rxe expects UDP right after a plain header, so its ICRC check fails. What a ConnectX does is not known.",
        fix: "Send a plain 20-byte IPv4 or 40-byte IPv6 header.",
    }
    IpTtl {
        id: "ip.ttl", severity: Error,
        summary: "The TTL or hop limit is 0.",
        effect: "No host may send such a packet, and no router forwards it.",
        fix: "Send a TTL of 64.",
    }
    LengthIp {
        id: "length.ip", severity: Error,
        summary: "The IP length does not fit the frame.",
        effect: "The packet is dropped silently.",
        fix: "IPv4's length counts its own header, UDP, the packet and the ICRC. IPv6's counts the same without its own header.",
    }
    LengthUdp {
        id: "length.udp", severity: Error,
        summary: "The UDP length disagrees with the IP length.",
        effect: "The receiver finds the ICRC by the length, so the packet is dropped silently.",
        fix: "UDP length = 8 + headers + payload + pad + 4 for the ICRC.",
    }
    UdpPort {
        id: "udp.port", severity: Error,
        summary: "The packet looks like RoCE but does not go to UDP port 4791.",
        effect: "The NIC hands it to the host as ordinary UDP.",
        fix: "Send to destination port 4791 (0x12b7, high byte first), also in responses.",
    }
    IcrcMismatch {
        id: "icrc.mismatch", severity: Error,
        summary: "The invariant CRC is wrong.",
        effect: "The packet is dropped silently: no NAK, and often no counter. Wireshark does not check it.",
        fix: "Compute CRC-32 over eight 0xff bytes and the packet from its IP header to its pad, with the variant fields set to ones, and send the low byte first.",
    }
    LengthHeaders {
        id: "length.headers", severity: Error,
        summary: "The packet is too short for the headers that its opcode requires.",
        effect: "It is dropped silently.",
        fix: "Send every header of the opcode, and count them and the ICRC in the IP and UDP lengths.",
    }
    BthVersion {
        id: "bth.version", severity: Error,
        summary: "The BTH's version is not 0.",
        effect: "The packet is dropped silently.",
        fix: "Clear the low four bits of BTH byte 1.",
    }
    QpnUnknown {
        id: "qpn.unknown", severity: Error,
        summary: "No queue pair has the destination QPN.",
        effect: "The packet is dropped silently.",
        fix: "Put the receiver's QPN, all 24 bits, in BTH bytes 5 to 7.",
    }
    OpcodeTransport {
        id: "opcode.transport", severity: Error,
        summary: "The opcode is for a different transport than that of the queue pair.",
        effect: "The packet is dropped silently.",
        fix: "The opcode's top three bits give the transport: 0x00 RC, 0x20 UC, 0x60 UD. Make both ends the same type.",
    }
    QpNotReady {
        id: "qp.not-ready", severity: Error,
        summary: "The queue pair is not yet in a state that accepts this packet.",
        effect: "The packet is dropped silently.",
        fix: "Finish the handshake before sending: the receiver must have reached RTR.",
    }
    QpInError {
        id: "qp.in-error", severity: Error,
        summary: "The queue pair is in the error state.",
        effect: "It drops everything silently until it is reset. The fault that put it there came earlier.",
        fix: "Fix the first fault, and connect again.",
    }
    PkeyMismatch {
        id: "pkey.mismatch", severity: Error,
        summary: "The P_Key is not that of the queue pair's partition.",
        effect: "The packet is dropped silently.",
        fix: "Send 0xffff in BTH bytes 2 and 3.",
    }
    QkeyMismatch {
        id: "qkey.mismatch", severity: Error,
        summary: "The datagram's Q_Key is not that of the receiving queue pair.",
        effect: "The packet is dropped silently.",
        fix: "Send the receiver's Q_Key: 0x11111111 for perftest and pingpong, 0x01234567 for RDMA-CM, 0x80010000 for QP 1.",
    }
}
