"""Sends frames through an adapter that returns them, with the bus models of cocotbext-axi and cocotbext-eth."""

import itertools
import logging
import random

from cocotb.triggers import with_timeout
from cocotbext.axi import AxiStreamBus, AxiStreamSink, AxiStreamSource
from cocotbext.eth import GmiiFrame, GmiiSink, GmiiSource, XgmiiFrame, XgmiiSink, XgmiiSource

# They end in each lane of the widest bus.
FRAMES = [random.Random(length).randbytes(length) for length in [*range(60, 73), 300]]


async def echoes(source, sink, frames):
    for model in (source, sink):
        model.log.setLevel(logging.WARNING)
    for frame in frames:
        await source.send(frame)
    return [await with_timeout(sink.recv(), 50, "us") for _ in frames]


async def check_axi_stream(dut, tx, rx):
    source = AxiStreamSource(AxiStreamBus.from_prefix(dut, tx), dut.clk)
    sink = AxiStreamSink(AxiStreamBus.from_prefix(dut, rx), dut.clk)
    source.set_pause_generator(itertools.cycle([0, 0, 1, 1, 0]))
    sink.set_pause_generator(itertools.cycle([1, 0, 0, 1, 1, 0, 0]))
    frames = [b"1", *FRAMES]
    assert [bytes(frame.tdata) for frame in await echoes(source, sink, frames)] == frames


def check_ethernet(frames):
    assert [frame.get_payload() for frame in frames] == FRAMES
    assert all(frame.check_fcs() for frame in frames)


async def check_gmii(dut):
    source = GmiiSource(dut.gmii_txd, dut.gmii_tx_er, dut.gmii_tx_en, dut.clk)
    sink = GmiiSink(dut.gmii_rxd, dut.gmii_rx_er, dut.gmii_rx_dv, dut.clk)
    aborted = GmiiFrame.from_payload(FRAMES[0])
    aborted.error = [place == 30 for place in range(len(aborted))]
    await source.send(aborted)
    check_ethernet(await echoes(source, sink, [GmiiFrame.from_payload(frame) for frame in FRAMES]))


async def check_xgmii(dut, name, start_lanes):
    txd, txc, rxd, rxc = (getattr(dut, f"{name}_{suffix}") for suffix in ("txd", "txc", "rxd", "rxc"))
    source, sink, sent = XgmiiSource(txd, txc, dut.clk), XgmiiSink(rxd, rxc, dut.clk), []
    aborted = XgmiiFrame.from_payload(FRAMES[0])
    aborted.data[30], aborted.ctrl = 0xFE, [int(place == 30) for place in range(len(aborted))]
    await source.send(aborted)
    frames = await echoes(source, sink, [XgmiiFrame.from_payload(frame, tx_complete=sent.append) for frame in FRAMES])
    check_ethernet(frames)
    assert {frame.start_lane for frame in sent} == {frame.start_lane for frame in frames} == start_lanes
