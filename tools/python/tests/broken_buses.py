"""Each of these makes a SystemVerilog adapter stop the simulation."""

import struct

import cocotb
from test_adapters import play
from test_dpi_adapters import start
from test_package import write


async def send_gmii(dut, wire):
    await start(dut)
    await play(dut, "gmii_tx_en gmii_txd", [(1, byte) for byte in wire] + [(0, 0)])


@cocotb.test()
async def lane_order(dut):
    await start(dut)
    words = struct.unpack("<7I", write(0x100, b""))
    await play(dut, "valid lanes data last", [(1, 0xF, word, int(at == 6)) for at, word in enumerate(words)])


@cocotb.test()
async def no_end(dut):
    await start(dut)
    await play(dut, "valid first lanes", [(1, 1, 0)] * 2)


@cocotb.test()
async def start_lane(dut):
    await start(dut)
    await play(dut, "narrow_txc narrow_txd", [(0b0011, 0x5555FB07)])


@cocotb.test()
async def fcs(dut):
    await send_gmii(dut, b"\x55\xd5" + bytes(64))


@cocotb.test()
async def runt(dut):
    await send_gmii(dut, b"\x55\xd5" + bytes(63))


@cocotb.test()
async def preamble(dut):
    await send_gmii(dut, bytes(64))
