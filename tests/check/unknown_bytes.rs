//! X and Z on a bus, in waveforms, tables and logs.

use softroce_proto::wire::{Envelope, Headers, Opcode, Psn, Qpn};

use super::run;

/// Three SENDs of 90 bytes, with zeros as the payload, in beats of 8 bytes: the data in hex, tkeep
/// and tlast. The lanes behind each packet are X, and so is byte `unknown` of the second.
fn beats(unknown: Option<usize>) -> Vec<(String, u8, u8)> {
    let envelope = Envelope::between([198, 18, 0, 10].into(), [198, 18, 0, 1].into());
    let mut beats = Vec::new();
    for psn in 0..3 {
        let mut headers = Headers::new(Opcode::SEND_ONLY, Qpn::new(0x11), Psn::new(psn));
        headers.bth.ack_req = true;
        let frame = envelope.frame(&headers.with_payload(&[0; 32]));
        for start in (0..frame.len()).step_by(8) {
            let lane = |at| match frame.get(at).filter(|_| psn != 1 || unknown != Some(at)) {
                Some(byte) => format!("{byte:02x}"),
                None => "xx".to_owned(),
            };
            let left = frame.len() - start;
            let data = (start..start + 8).rev().map(lane).collect();
            beats.push((data, 0xff >> (8 - left.min(8)), u8::from(left <= 8)));
        }
    }
    beats
}

fn dump(form: &str, unknown: Option<usize>) -> String {
    let head = match form {
        "table" => "tdata,tkeep,tvalid,tlast\n",
        "table without tkeep" => "tdata,tvalid,tlast\n",
        "log" => "",
        _ => {
            "$timescale 1ns $end\n$scope module tb $end\n$var wire 1 c clk $end\n\
              $var wire 64 d m_tdata $end\n$var wire 8 k m_tkeep $end\n\
              $var wire 1 v m_tvalid $end\n$var wire 1 l m_tlast $end\n\
              $upscope $end\n$enddefinitions $end\n"
        }
    };
    let idle = ("x".repeat(16), 0xff, 0);
    let beats = beats(unknown).into_iter().map(|beat| (beat, 1));
    let rows = beats.chain([(idle, 0)]).enumerate();
    let bits = |digit: char| {
        digit
            .to_digit(16)
            .map_or("xxxx".into(), |it| format!("{it:04b}"))
    };
    let rows = rows.map(|(index, ((data, keep, last), valid))| match form {
        "table" => format!("{data},{keep:02x},{valid},{last}\n"),
        "table without tkeep" => format!("{data},{valid},{last}\n"),
        "log" => format!("tvalid={valid} tdata={data} tkeep={keep:02x} tlast={last}\n"),
        _ => {
            let (time, data) = (4 * index, String::from_iter(data.chars().map(bits)));
            format!(
                "#{time}\n0c\nb{data} d\nb{keep:b} k\n{valid}v\n{last}l\n#{}\n1c\n",
                time + 2
            )
        }
    });
    head.to_owned() + &String::from_iter(rows)
}

#[test]
fn only_a_valid_byte_that_is_unknown_is_an_error() {
    for form in ["table", "table without tkeep", "log", "waveform"] {
        let check = |unknown| run("-", dump(form, unknown).as_bytes());
        let (text, exit) = check(None);
        assert!(exit == 0 && text.contains("ICRC: 3 good"), "{form}: {text}");
        // The EtherType, the payload, the last lane of a beat, and the ICRC's end.
        for byte in [12, 60, 63, 89] {
            let (text, exit) = check(Some(byte));
            let place = match (form, 12 + byte / 8) {
                ("waveform", beat) => format!("{} ns", 4 * beat + 2),
                ("log", beat) => format!("line {}", beat + 1),
                (_, beat) => format!("line {}", beat + 2),
            };
            let says = |what: &str| text.contains(what);
            assert!(
                exit == 1
                    && says("error[data.unknown]")
                    && says(&format!("byte {byte}, at {place}"))
                    && says("ICRC: 2 good")
                    && !says("icrc.mismatch")
                    && (form != "waveform" || says("on tb.m_tdata")),
                "{form}, byte {byte}: {text}"
            );
        }
    }
}

#[test]
fn a_waveform_that_is_cut_before_its_first_packet_says_so() {
    let whole = dump("waveform", None);
    let head = &whole[..whole.find("#0").unwrap()];
    for (tail, sign) in [
        ("b01", "ends in the middle of a line"),
        ("#16", "ends in the middle of a line"),
        ("#", "ends in the middle of a line"),
        ("", "may be cut short"),
    ] {
        let (text, exit) = run(
            "-",
            format!("{head}#0\n0c\n0v\n#140\n1c\n{tail}").as_bytes(),
        );
        assert!(exit == 2 && text.contains(sign), "{tail}: {text}");
    }
}
