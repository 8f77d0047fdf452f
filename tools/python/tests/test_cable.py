"""The requester and the cable, with our own responder as the design."""

import pytest
import softroce

QP = "--qp qpn=0x11,peer-qpn=0x22,psn=0x100"
KEY, VA = 0x1234, 0x10000


def run(requester, design):
    for ns in range(0, 10_000_000, 500):
        if not requester.outstanding:
            return list(iter(requester.poll, None))
        for sender, receiver in (requester, design), (design, requester):
            if frame := sender.transmit(ns):
                receiver.receive(ns, frame)
    raise AssertionError("the requests did not complete")


@pytest.mark.parametrize(("start", "numbers"), [("ethernet", ""), ("ethernet", QP), ("bth", QP)])
def test_every_operation_completes(start, numbers):
    design = softroce.Responder(f"--ip 198.18.0.10 {numbers} --mr va={VA},len=64K,rkey={KEY}", start)
    requester = softroce.Requester(f"198.18.0.10 --ip 198.18.0.1 {numbers}", start)
    data = bytes(range(256)) * 20
    ids = [
        requester.post_write(KEY, VA, data, immediate=7),
        requester.post_read(KEY, VA, len(data)),
        requester.post_compare_swap(KEY, VA + 8192, 0, 40),
        requester.post_fetch_add(KEY, VA + 8192, 2),
        requester.post_send(b"hello"),
    ]
    done = [it for it in run(requester, design) if it.id]
    assert [(it.id, it.status, it.error) for it in done] == [(id, 0, None) for id in ids]
    assert (done[1].data, done[3].original) == (data, 40)
    assert design.read(KEY, VA, len(data)) == data
    assert requester.finish() == design.finish() == set()


def test_a_refused_request_says_why():
    design = softroce.Responder(f"{QP} --mr va={VA},len=64K,rkey={KEY}", "bth")
    requester = softroce.Requester(QP, "bth")
    requester.post_write(KEY + 1, VA, b"data")
    (done,) = run(requester, design)
    assert done.status == 10 and "nak.remote-access" in done.error
    assert requester.finish() == {"nak.remote-access"}


def test_a_bench_that_tested_nothing_does_not_pass(tmp_path):
    requester = softroce.Requester(QP, "bth")
    requester.post_send(b"unsent")
    with pytest.raises(RuntimeError, match="1 of 1 requests have not completed"):
        requester.finish()
    cable = softroce.Cable(tmp_path / "cable")
    assert (cable.wait_for_command(0), cable.attached, cable.detached) == (False, 0, 0)
    with pytest.raises(RuntimeError, match="no command"):
        cable.finish()


def test_a_cable_overwrites_nothing(tmp_path):
    (tmp_path / "notes").write_text("keep")
    with pytest.raises(ValueError, match="not a socket"):
        softroce.Cable(tmp_path / "notes")
    cable = softroce.Cable(tmp_path / "cable")
    with pytest.raises(ValueError, match="another program listens"):
        softroce.Cable(tmp_path / "cable")
    cable.close()
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]
