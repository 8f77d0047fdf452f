import struct
import subprocess
import sys
from pathlib import Path

import pytest
import softroce

FIXTURES = Path(__file__).parents[3] / "fixtures"
DECLARED = "--qp qpn=0x11,peer-qpn=0x22,psn=0x100 --mr va=0x10000,len=64K,rkey=0x1234"


def write(psn, data):
    return struct.pack(">BBHIIQII", 0x0A, 0x40, 0xFFFF, 0x11, 1 << 31 | psn, 0x10000, 0x1234, len(data)) + data


def first_frame():
    capture = (FIXTURES / "forms/plain.pcap").read_bytes()
    return capture[40 : 40 + struct.unpack_from("<I", capture, 32)[0]]


def test_a_packet_from_its_bth_on_is_executed_and_acknowledged():
    responder = softroce.Responder(DECLARED, "bth")
    responder.receive(10, write(0x100, b"data"))
    assert responder.transmit(10) == bytes.fromhex("1140ffff 00000022 00000100 1e000001")
    assert responder.transmit(10) is None
    assert responder.finish() == set()
    assert responder.read(0x1234, 0x10000, 4) == b"data"


def test_a_panic_fails_a_bench_that_would_have_passed():
    responder = softroce.Responder(DECLARED, "bth")
    responder.receive(10, write(0x100, b"data"))
    for call in responder._simulator.panic, responder.next_wake, responder.finish:
        with pytest.raises(RuntimeError, match=r"internal error of softroce.*on purpose"):
            call()


def test_an_answer_is_due_in_the_time_of_the_simulator():
    responder = softroce.Responder(f"{DECLARED} --fault delay,op=ack,by=5us", "bth")
    responder.receive(1000, write(0x100, b"data"))
    assert (responder.transmit(5999), responder.next_wake()) == (None, 6000)
    assert responder.transmit(6000)[0] == 0x11


def test_an_ethernet_sender_is_adopted_and_its_mistake_named(caplog):
    caplog.set_level("INFO")
    responder, frame = softroce.Responder(), first_frame()
    responder.receive(0, frame[:-4] + frame[-4:][::-1])
    assert "icrc.byte-swapped" in responder.finish()
    assert "dropped [icrc.mismatch]" in caplog.text


def test_mistakes_of_the_caller_are_exceptions():
    with pytest.raises(ValueError, match="psn is missing"):
        softroce.Responder("--qp qpn=0x11,peer-qpn=0x22")
    with pytest.raises(ValueError, match="not all in that region"):
        softroce.Responder(DECLARED).read(0x1234, 0x1FFFF, 2)
    with pytest.raises(RuntimeError, match="no RoCE packet"):
        softroce.Responder().finish()
    with pytest.raises(ValueError, match="cannot open"):
        softroce.check("absent.pcap")


def test_the_icrc_is_that_of_a_recorded_frame():
    frame = first_frame()
    assert softroce.icrc(frame[:-4] + bytes(4)) == softroce.icrc(frame[14:], "ip") == frame[-4:]


def test_what_was_not_checked_is_no_clean_pass(tmp_path):
    capture = (FIXTURES / "forms/plain.pcap").read_bytes()
    assert softroce.check(capture[:-8]).status == 0
    assert softroce.check(capture[:-8], deny_warnings=True).status == 1
    assert softroce.check(capture[:82], expect="check.incomplete").status == 3
    (tmp_path / "b").write_bytes(capture[:130])
    (tmp_path / "a").write_bytes(capture[:24] + capture[130:])
    report = softroce.replay(sorted(tmp_path.iterdir()), deny_warnings=True)
    assert report and [file["frames"] for file in report.document["input"]["files"]] == [1, 2]


def test_captures_are_checked_and_replayed():
    faulty = FIXTURES / "senders/icrc-byte-swapped.pcap.gz"
    report = softroce.check(faulty.read_bytes())
    assert not report and report.document["findings"][0]["causes"] == ["icrc.byte-swapped"]
    assert softroce.check(faulty, expect="icrc.byte-swapped")
    assert softroce.replay(FIXTURES / "rxe/read_bw.pcap").document["replay"]["answers_compared"] == 15


def test_the_command_runs_a_verbs_program():
    command = [Path(sys.executable).with_name("softroce"), "run", "--"]
    assert "softroce0" in subprocess.check_output([*command, "ibv_devices"], text=True)
    assert subprocess.run([*command, "sh", "-c", "exit 7"], check=False).returncode == 7
