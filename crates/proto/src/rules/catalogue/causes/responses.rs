//! Mistakes in responses.

topic! {
    ResponseNextPsn {
        id: "response.next-psn", rules: &[Rule::ResponseUnasked],
        summary: "the ACK carries the PSN that the responder expects next",
        fix: "Acknowledge with the PSN of the request itself. Only a sequence NAK carries the next.",
    }
    ReplayAnswer {
        id: "replay.answer", rules: &[Rule::ReplayDiffers],
        summary: "the recorded response differs in meaning from softroce's",
        fix: "Look first at any other finding on this request. If there is none, the responder may have had fewer access flags or a shorter region than softroce assumes: give them with --qp and --mr.",
    }
    ReplayData {
        id: "replay.data", rules: &[Rule::ReplayDiffers],
        summary: "the recorded data is not what earlier requests left in that memory",
        fix: "Check the responder's memory path, unless its own program changed those bytes.",
    }
    ReplayMsn {
        id: "replay.msn", rules: &[Rule::ReplayDiffers],
        summary: "the recorded MSN is not the number of completed messages",
        fix: "Count each message once, when its last packet is executed, and no duplicate.",
    }
    ReplayUnanswered {
        id: "replay.unanswered", rules: &[Rule::ReplayDiffers],
        summary: "a request that needs a response never got one",
        fix: "Respond to every READ and atomic, and to every packet with AckReq.",
    }
    ReplayVerdict {
        id: "replay.verdict", rules: &[Rule::ReplayDiffers],
        summary: "the live responder that made this recording judged the packet differently",
        fix: "Compare the two releases, and whether the recording was edited.",
    }
}
