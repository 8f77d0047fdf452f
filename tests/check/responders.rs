//! The mistakes of an open FPGA core's responder, in recordings of its simulation.

use super::{ids, json, run};

#[softroce_testing::needs(shared)]
#[test]
fn the_mistakes_of_liteeth_are_named() {
    let Some(folder) = softroce_testing::shared("captures/cores") else {
        return;
    };
    let path = |case: &str| format!("{}/liteeth-{case}.pcap", folder.display());
    for (case, expected) in [
        ("gap-is-naked-once", "nak-psn duplicate-ack"),
        ("message-resumes-after-a-gap", "nak-psn duplicate-ack"),
        ("bad-icrc", "icrc-unchecked duplicate-ack"),
        ("write-with-each-pad", "write-spills"),
    ] {
        let report = json(&path(case)).0;
        let all = [ids(&report, "error"), ids(&report, "warning")].concat();
        let named = Vec::from_iter(all.iter().filter_map(|id| id.strip_prefix("responder.")));
        assert_eq!(named.join(" "), expected, "{case}: {report}");
    }
    let (text, exit) = run(&path("gap-is-naked-once"), &[]);
    assert!(exit == 1 && text.contains("frame 14"), "{text}");
    assert!(!text.contains("went back as it should"), "{text}");
}
