"""source.v with cocotb on Icarus Verilog: cocotb_bench.py FOLDER PACKETS IDLE_CYCLES RESPONDER_OPTIONS

It prints the seconds of a busy and of an idle bus, with no peer and with the responder.
"""

import sys
import time
from pathlib import Path
from typing import Any

import cocotb
from cocotb.clock import Clock
from cocotb.triggers import ClockCycles, RisingEdge, Timer, Trigger
from cocotb_tools.runner import get_runner
from softroce.cocotb import AxisResponder


async def print_seconds(name: str, trigger: Trigger) -> None:
    start = time.perf_counter()
    await trigger
    print(name, time.perf_counter() - start, flush=True)


@cocotb.test()
@cocotb.parametrize(peer=["alone", "responder"])
async def run(dut: Any, peer: str) -> None:
    packets, idle = (int(cocotb.plusargs[name]) for name in ("packets", "idle"))
    Clock(dut.clk, 10, unit="ns", impl="gpi").start()
    dut.packets.value, dut.rst.value, dut.rx_tvalid.value = packets, 1, 0
    await ClockCycles(dut.clk, 2)
    if peer == "responder":
        options = str(cocotb.plusargs["responder"])
        responder = AxisResponder(dut, dut.clk, requests="tx", answers="rx", starts_at="ip", options=options)
    dut.rst.value = 0
    await print_seconds(f"busy-{peer}", RisingEdge(dut.has_sent))
    await print_seconds(f"idle-{peer}", Timer(10 * idle, "ns"))
    if peer == "responder":
        assert responder.finish() == set() and dut.acknowledged.value == packets
        print("acknowledged", packets)


if __name__ == "__main__":
    here, runner, (folder, *values) = Path(__file__).parent, get_runner("icarus"), sys.argv[1:]
    sources = [here / "source.v", here / "../../sender/write_sender.v"]
    runner.build(sources=sources, hdl_toplevel="source", build_dir=folder)
    plusargs = [f"+{name}={value}" for name, value in zip(("packets", "idle", "responder"), values, strict=True)]
    runner.test("cocotb_bench", "source", build_dir=folder, plusargs=plusargs)
