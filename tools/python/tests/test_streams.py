"""The cocotb adapter on a wide bus, with tkeep and with a design that is not always ready."""

import cocotb
from cocotb.clock import Clock
from cocotb.triggers import FallingEdge
from cocotb_tools.runner import get_runner
from softroce.cocotb import AxisResponder
from test_package import DECLARED, write

PORTS = """`timescale 1ns / 1ps
module ports(input clk, input [95:0] a_tdata, b_tdata, input [11:0] a_tkeep, b_tkeep,
             input a_tvalid, a_tlast, a_tready, b_tvalid, b_tlast, b_tready);
endmodule
"""


@cocotb.test()
async def a_write_is_acknowledged(dut):
    Clock(dut.clk, 10, unit="ns").start()
    responder = AxisResponder(dut, dut.clk, requests="a", answers="b", options=DECLARED, starts_at="bth")
    request, answer = write(0x100, b"data"), b""
    for cycle in range(20):
        await FallingEdge(dut.clk)
        beat, request = request[:12], request[12:]
        dut.a_tdata.value = int.from_bytes(beat.ljust(12, b"?"), "little")
        dut.a_tkeep.value = (1 << len(beat)) - 1
        dut.a_tvalid.value, dut.a_tlast.value = int(bool(beat)), int(not request)
        dut.b_tready.value = int(cycle % 3 == 0)
        if cycle % 3 == 0 and dut.b_tvalid.value == 1:
            answer += int(dut.b_tdata.value).to_bytes(12, "little")[: int(dut.b_tkeep.value).bit_count()]
    assert answer == bytes.fromhex("1140ffff 00000022 00000100 1e000001")
    assert responder.read(0x1234, 0x10000, 5) == b"data\0"


def test_streams(tmp_path):
    (tmp_path / "ports.v").write_text(PORTS)
    runner = get_runner("icarus")
    runner.build(sources=[tmp_path / "ports.v"], hdl_toplevel="ports", build_dir=tmp_path)
    runner.test(hdl_toplevel="ports", test_module="test_streams", build_dir=tmp_path)
