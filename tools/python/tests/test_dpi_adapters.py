"""The SystemVerilog adapters in Verilator, against the same bus models as the cocotb adapters."""

import os
import re
from pathlib import Path

import bus_models
import cocotb
import pytest
from cocotb.clock import Clock
from cocotb.triggers import FallingEdge
from simulation import simulate
from test_adapters import play, watch

HERE = Path(__file__).parent
DPI = HERE.parents[1] / "dpi"


async def start(dut):
    # The bus models list the signals. For a port that was not named before, Verilator 5.006 then gives a copy.
    for name in re.findall(r"\w+", (HERE / "echoes.sv").read_text()):
        hasattr(dut, name)
    cocotb.start_soon(Clock(dut.clk, 10, "ns").start())
    await FallingEdge(dut.clk)


@cocotb.test()
async def axi_stream_with_pauses_on_both_sides(dut):
    await start(dut)
    await bus_models.check_axi_stream(dut, "a", "b")


@cocotb.test()
async def gmii(dut):
    await start(dut)
    await bus_models.check_gmii(dut)


@cocotb.test()
async def xgmii(dut):
    await start(dut)
    await bus_models.check_xgmii(dut, "xgmii", {0, 4})
    await bus_models.check_xgmii(dut, "narrow", {0})


@cocotb.test()
async def the_last_bytes_are_marked_in_three_ways(dut):
    await start(dut)
    for name, bits, whole, part, kept in (
        ("high_keep", 4, 0b1111, 0b1000, 0x55000000),
        ("last_be", 4, 0b0000, 0b0010, 0x00007788),
        ("empty", 2, 0, 1, 0x55667700),
    ):
        echoes = cocotb.start_soon(watch(dut, getattr(dut, name), name))
        # The first beat is forgotten in the reset.
        beats = [(0, 1, 1, 0, whole, 9), (1, 0, 0, 0, 0, 0)]
        beats += [(0, 1, 1, 0, whole, 0x11223344), (0, 1, 0, 1, part, 0x55667788), (0, 0, 0, 0, 0, 0)]
        await play(dut, "rst valid first last lanes data", beats)
        valid = [beat for (beat,) in await echoes if beat >> 34 + bits]
        assert valid == [(0b110 << bits | whole) << 32 | 0x11223344, (0b101 << bits | part) << 32 | kept]


def test_dpi_adapters(tmp_path, capfd):
    sources = [*(DPI / f"softroce_{name}.sv" for name in ("pkg", "axis", "phy")), HERE / "echoes.sv"]
    library = Path(os.environ["SOFTROCE_DPI"])
    link = ["-LDFLAGS", f"{library} -Wl,-rpath,{library.parent}", "-CFLAGS", "-O0"]
    runner = simulate("test_dpi_adapters", "echoes", sources, tmp_path, "verilator", link)
    for case, message in (
        ("lane_order", "set FirstByteHigh to 0"),
        ("no_end", "the 4 bytes before had no end"),
        ("start_lane", "starts in lane 1"),
        ("fcs", "has a wrong FCS"),
        ("runt", "63 bytes with its FCS"),
        ("preamble", "preamble has the byte 00"),
    ):
        with pytest.raises(SystemExit):
            runner.test(hdl_toplevel="echoes", test_module="broken_buses", testcase=case, build_dir=tmp_path)
        assert message in capfd.readouterr().out
