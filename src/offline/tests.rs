use super::*;

const SWAPPED: &str = "fixtures/senders/icrc-byte-swapped.pcap.gz";

#[test]
fn bytes_give_the_text_and_the_document_of_the_command() {
    let bytes = std::fs::read(SWAPPED).unwrap();
    let report = Capture::bytes(&bytes).check().unwrap();
    assert!(!report.passed() && report.has("ICRC.byte-swapped") && report.findings()[0].fails);
    assert_eq!(report.packets().icrc_bad, 5);
    assert!(report.to_string().contains("\nerror[icrc.mismatch]: 5 of"));
    let document: serde_json::Value = serde_json::from_str(&report.to_json()).unwrap();
    assert_eq!(document["findings"][0]["causes"][0], "icrc.byte-swapped");
}

#[test]
fn what_is_expected_passes_only_when_it_is_found() {
    let passes = |capture: Capture<'_>| capture.check().unwrap().passed();
    assert!(passes(Capture::file(SWAPPED).expect("icrc.byte-swapped")));
    assert!(passes(Capture::file(SWAPPED).allow("icrc.mismatch")));
    assert!(!passes(
        Capture::file("fixtures/senders/correct.pcap.gz").expect("icrc.mismatch")
    ));
}

#[test]
fn a_capture_without_packets_does_not_pass() {
    let header = &std::fs::read("fixtures/forms/plain.pcap").unwrap()[..24];
    assert!(!Capture::bytes(header).check().unwrap().passed());
}

#[test]
fn bad_options_and_bad_input_are_errors_that_name_the_place() {
    let error = Capture::file(SWAPPED)
        .qp("qpn=1x")
        .allow("nonsense")
        .check();
    assert!(matches!(error, Err(Error::Usage(why)) if why.starts_with("qp 'qpn=1x': ")));
    let error = Capture::file("absent.pcap").check();
    assert!(matches!(error, Err(Error::Unreadable(why)) if why.starts_with("absent.pcap: cannot")));
}
