"""write_sender.v against softroce, with cocotb on Icarus Verilog. Run it with pytest."""

import struct
from pathlib import Path

import cocotb
from cocotb.clock import Clock
from cocotb.triggers import ClockCycles, First, RisingEdge, Timer
from cocotb_tools.runner import get_runner
from softroce.cocotb import AxisResponder

HERE = Path(__file__).parent
BUGS = [line.split() for line in (HERE / "bugs.txt").read_text().splitlines()]


async def run(dut, bug):
    Clock(dut.clk, 10, unit="ns").start()
    dut.bug.value = bug
    dut.rst.value = 1
    await ClockCycles(dut.clk, 2)
    responder = AxisResponder(
        dut,
        dut.clk,
        requests="tx",
        answers="rx",
        starts_at="ip",
        options=["--quiet", "--config", HERE / "responder.toml"],
    )
    dut.rst.value = 0
    await First(RisingEdge(dut.done), RisingEdge(dut.failed), Timer(400, unit="us"))
    return responder


@cocotb.test()
async def the_right_core_gets_every_byte_through(dut):
    responder = await run(dut, bug=0)
    assert responder.finish() == set()
    assert dut.done.value == 1
    assert responder.read(0x1234, 0x7F12_3456_0000, 16384) == struct.pack("<4096I", *range(4096))


@cocotb.test()
@cocotb.parametrize((("bug", "name"), BUGS))
async def each_bug_is_named(dut, bug, name):
    responder = await run(dut, int(bug))
    assert name in responder.finish()


def test_sender(tmp_path):
    runner = get_runner("icarus")
    runner.build(sources=[HERE / "write_sender.v"], hdl_toplevel="write_sender", build_dir=tmp_path)
    runner.test(hdl_toplevel="write_sender", test_module="test_sender", build_dir=tmp_path)
