//! A responder's mistakes, as `probe` and `check` name them.

topic! {
    ResponderNakPsn {
        id: "responder.nak-psn", severity: Error,
        summary: "A sequence NAK does not carry the PSN that the responder expects.",
        effect: "The requester takes every earlier packet as acknowledged and never sends the missing one again. One lost packet ends the connection.",
        fix: "Put the expected PSN in NAK 0x60, not the PSN of the request that came.",
    }
    ResponderNakRepeated {
        id: "responder.nak-repeated", severity: Error,
        summary: "The responder sent more than one sequence NAK for one gap.",
        effect: "Each NAK costs the requester a retry, so one lost packet can use them all up.",
        fix: "After NAK 0x60, drop later requests silently until the expected PSN arrives.",
    }
    ResponderNakCode {
        id: "responder.nak-code", severity: Error,
        summary: "The responder refused a request in the wrong way.",
        effect: "The requester reports the wrong status, or fails where it should retransmit.",
        fix: "Send NAK 0x61 for a malformed request and NAK 0x62 for a wrong key or address, with the request's PSN. Drop a packet silently if it does not belong to the queue pair.",
    }
    ResponderDuplicateAck {
        id: "responder.duplicate-ack", severity: Warning,
        summary: "The ACK of a duplicate does not carry the newest PSN that was executed.",
        effect: "A requester that has lost an ACK must send every later packet again before it learns that they arrived.",
        fix: "Acknowledge a duplicate SEND or WRITE with the expected PSN minus one, not with the duplicate's own PSN.",
    }
    ResponderDuplicateExecuted {
        id: "responder.duplicate-executed", severity: Error,
        summary: "The responder executed a duplicate WRITE or atomic.",
        effect: "A retransmission overwrites newer data, or an atomic takes effect twice.",
        fix: "Only acknowledge a duplicate SEND or WRITE, and give a duplicate atomic its saved result.",
    }
    ResponderIcrcUnchecked {
        id: "responder.icrc-unchecked", severity: Warning,
        summary: "The responder accepted a packet whose ICRC is wrong.",
        effect: "Data that was damaged on the way is stored and acknowledged.",
        fix: "Check the ICRC before anything is stored or sent, and drop the packet silently if it is wrong.",
    }
    ResponderAcceptsInvalid {
        id: "responder.accepts-invalid", severity: Error,
        summary: "The responder accepted a request that it must drop or refuse.",
        effect: "A requester's mistake goes unnoticed, and may overwrite memory that was never offered.",
        fix: "Add the check of the rule that the request breaks.",
    }
    ResponderRefusesValid {
        id: "responder.refuses-valid", severity: Error,
        summary: "The responder refused or dropped a valid request.",
        effect: "A correct requester fails, or its message is lost.",
        fix: "Look for a check that is too strict, and for a key, length or receive that is not as the options say.",
    }
    ResponderSilent {
        id: "responder.silent", severity: Error,
        summary: "A request that needs a response did not get one.",
        effect: "The requester waits for its timeout, and fails with status 12 if its retransmissions get none either.",
        fix: "Respond to every READ, atomic and packet with AckReq, also to a duplicate, and send a NAK for the first request after a gap.",
    }
    ResponderAfterFatal {
        id: "responder.after-fatal", severity: Error,
        summary: "The responder went on serving after its own fatal NAK.",
        effect: "Requests that the requester reports as flushed may have been executed.",
        fix: "Move the queue pair to the error state with NAK 0x61, 0x62 or 0x63, and drop every later packet.",
    }
    ResponderMsn {
        id: "responder.msn", severity: Error,
        summary: "The MSN in a response is not the number of completed messages.",
        effect: "A requester that uses credits miscounts the receives that are left.",
        fix: "Count each message once, when its last packet is executed, and no duplicate.",
    }
    ResponderWriteSpills {
        id: "responder.write-spills", severity: Error,
        summary: "A WRITE changed bytes beside those that it addressed.",
        effect: "Neighbouring data is destroyed, with no error.",
        fix: "Use byte enables in the first and last memory word of a WRITE, and do not store the pad.",
    }
    ResponderData {
        id: "responder.data", severity: Error,
        summary: "A response has other data than the requests before it left in that memory.",
        effect: "The requester gets wrong data, with no error.",
        fix: "Check the address and the byte order on the paths to and from memory.",
    }
    ResponderWrongResponse {
        id: "responder.wrong-response", severity: Error,
        summary: "A response has the wrong opcode, PSN or length, or a requester would drop it.",
        effect: "The requester fails, or ignores the response and times out.",
        fix: "Compare it with the expected response in the message. UC and UD never respond.",
    }
}
