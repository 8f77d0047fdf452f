"""responder_core.v on a cable, with cocotb on Icarus Verilog. Usage: bench.py +cable=PATH [+bug=N]"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import cocotb
from cocotb.clock import Clock
from cocotb.triggers import ClockCycles, Timer
from cocotb_tools.runner import get_runner
from softroce import Cable
from softroce.cocotb import Adapter, Stream


@cocotb.test()
async def serve(dut: Any) -> None:
    Clock(dut.clk, 4, unit="ns", impl="gpi").start()
    dut.bug.value, dut.rst.value = int(cocotb.plusargs.get("bug", 0)), 1
    await ClockCycles(dut.clk, 2)
    cable = Cable(str(cocotb.plusargs["cable"]), log=cocotb.log)
    Adapter(cable, dut.clk, tx=Stream(dut, "tx"), rx=Stream(dut, "rx"), reset=dut.rst)
    dut.rst.value = 0
    # The clock stands still while no command is attached, and ten such minutes end the simulation.
    while cable.wait_for_command(600):
        while cable.attached:
            await Timer(1, "us")
        await Timer(2, "us")
    cable.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        runner, top = get_runner("icarus"), "responder_core"
        runner.build(sources=[Path(__file__).with_name(f"{top}.v")], hdl_toplevel=top, build_dir=folder)
        results = str(Path(folder, "results.xml"))
        runner.test("bench", top, build_dir=folder, test_dir=Path.cwd(), results_xml=results, plusargs=sys.argv[1:])
