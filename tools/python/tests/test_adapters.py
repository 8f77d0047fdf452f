"""The cocotb adapters, on signals that a bus model or the test drives as a design would."""

import os
import subprocess
import zlib
from collections import deque
from pathlib import Path

import bus_models
import cocotb
import pytest
from cocotb.clock import Clock
from cocotb.triggers import ClockCycles, FallingEdge, RisingEdge, Timer
from cocotb.utils import get_sim_time
from simulation import simulate
from softroce import Cable, Requester, Responder
from softroce.cocotb import Adapter, AxisResponder, BusError, Gmii, Stream, Xgmii
from test_package import DECLARED, write

ACK = bytes.fromhex("1140ffff 00000022 00000100 1e000001")
REGION = "--mr va=0x10000,len=64K,rkey=0x1234"
DESIGN = f"--ip 198.18.0.10 {REGION}"


class Echo:
    """An end that returns each frame after a delay."""

    def __init__(self, delay=0):
        self.delay, self.frames, self.calls = delay, deque(), 0

    def receive(self, ns, frame):
        self.frames.append((ns + self.delay, frame))

    def transmit(self, ns):
        return self.frames.popleft()[1]

    def next_wake(self):
        self.calls += 1
        return self.frames[0][0] if self.frames else None


def command(arguments):
    return subprocess.Popen([os.environ["SOFTROCE"], *arguments.split()])


async def start(dut):
    dut.a_tvalid.value, dut.a_tfirst.value, dut.b_tready.value = 0, 0, 1
    dut.a_empty.value, dut.a_error.value = 1, 1
    cocotb.start_soon(Clock(dut.clk, 10, "ns").start())
    await FallingEdge(dut.clk)


async def play(dut, names, beats):
    """Sets the named signals to each beat's values for one cycle."""
    for beat in beats:
        await FallingEdge(dut.clk)
        for name, value in zip(names.split(), beat, strict=True):
            getattr(dut, name).value = value
    await FallingEdge(dut.clk)


async def watch(dut, valid, names, cycles=20):
    """The named signals' values in each cycle that is valid."""
    beats = []
    for _ in range(cycles):
        await RisingEdge(dut.clk)
        if "1" in str(valid.value):
            beats.append(tuple(int(getattr(dut, name).value) for name in names.split()))
    return beats


async def read(dut, bus, names, beats):
    """The frames that the bus makes of these beats."""
    bus.listen()
    frames = []
    for beat in beats:
        await play(dut, names, [beat])
        frames.append(bus.sample())
    return [frame for frame in frames if frame is not None]


@cocotb.test()
async def axi_stream_with_pauses_on_both_sides(dut):
    await start(dut)
    Adapter(Echo(), dut.clk, tx=Stream(dut, "a", stall=0.3), rx=Stream(dut, "b", stall=0.3))
    await bus_models.check_axi_stream(dut, "a", "b")


@cocotb.test()
async def gmii(dut):
    await start(dut)
    Adapter(Echo(), dut.clk, tx=Gmii(dut, "gmii_tx"), rx=Gmii(dut, "gmii_rx"))
    await bus_models.check_gmii(dut)


@cocotb.test()
async def xgmii(dut):
    await start(dut)
    for name, start_lanes in (("xgmii", {0, 4}), ("narrow", {0})):
        Adapter(Echo(), dut.clk, tx=Xgmii(dut, f"{name}_tx"), rx=Xgmii(dut, f"{name}_rx"))
        await bus_models.check_xgmii(dut, name, start_lanes)


@cocotb.test()
async def a_write_is_acknowledged_in_either_lane_order(dut):
    await start(dut)
    for first_byte, order, keep in (("low", "little", 0x0FF), ("high", "big", 0xFF0)):
        responder = AxisResponder(
            dut, dut.clk, requests="a", answers="b", options=DECLARED, starts_at="bth", first_byte=first_byte
        )
        answer = cocotb.start_soon(watch(dut, dut.b_tvalid, "b_tdata b_tkeep b_tfirst b_tlast"))
        request = write(0x100, b"data") + b"????"
        words = [int.from_bytes(request[place : place + 12], order) for place in (0, 12, 24)]
        beats = [(1, words[0], 0xFFF, 1, 0), (1, words[1], 0xFFF, 0, 0), (1, words[2], keep, 0, 1), (0, 0, 0, 0, 0)]
        await play(dut, "a_tvalid a_tdata a_tkeep a_tfirst a_tlast", beats)
        assert await answer == [
            (int.from_bytes(ACK[:12], order), 0xFFF, 1, 0),
            (int.from_bytes(ACK[12:] + bytes(8), order), 0xFFF ^ (0xFF0 if order == "little" else 0x0FF), 0, 1),
        ]
        assert responder.finish() == set()
        assert responder.read(0x1234, 0x10000, 5) == b"data\0"


@cocotb.test(timeout_time=1, timeout_unit="ms")
async def a_requester_connects_through_each_bus_and_reads_what_it_wrote(dut):
    await start(dut)
    data = bytes(range(255)) * 5
    for bus, there, back in ((Stream, "a", "b"), (Gmii, "gmii_tx", "gmii_rx"), (Xgmii, "xgmii_tx", "xgmii_rx")):
        requester, design = Requester("198.18.0.10 --ip 198.18.0.1"), Responder(DESIGN)
        adapters = [
            Adapter(requester, dut.clk, tx=bus(dut, back), rx=bus(dut, there)),
            Adapter(design, dut.clk, tx=bus(dut, there), rx=bus(dut, back)),
        ]
        for post, argument in ((requester.post_write, data), (requester.post_read, len(data))):
            # The adapter is asleep by now, and must notice the request by itself.
            await Timer(5, "us")
            post(0x1234, 0x10000, argument)
            while (completion := requester.poll()) is None:
                await Timer(1, "us")
            assert completion.error is None
        assert completion.data == data
        assert requester.finish() == design.finish() == set()
        for adapter in adapters:
            adapter.stop()


@cocotb.test()
async def a_command_reaches_the_bus_through_a_cable(dut):
    await start(dut)
    cable, design = Cable("cable"), Responder(DESIGN)
    Adapter(cable, dut.clk, tx=Xgmii(dut, "xgmii_rx"), rx=Xgmii(dut, "xgmii_tx"))
    Adapter(design, dut.clk, tx=Xgmii(dut, "xgmii_tx"), rx=Xgmii(dut, "xgmii_rx"))
    with command(f"ping 198.18.0.10 --ip 198.18.0.1 --sim cable {REGION}") as ping:
        try:
            assert cable.wait_for_command(60)
            while not cable.detached:
                await Timer(1, "us")
        finally:
            cable.close()
    assert (ping.returncode, design.finish()) == (0, set())


@cocotb.test()
async def avalon_and_litex_mark_the_last_bytes(dut):
    await start(dut)
    for prefix, names, beats in (
        ("avalon", "valid data startofpacket endofpacket empty", [(1, 0x61626364, 1, 0, 0), (1, 0x65000000, 0, 1, 3)]),
        ("litex", "valid payload_data first last payload_last_be", [(1, 0x64636261, 1, 0, 0), (1, 0x65, 0, 1, 1)]),
    ):
        names = " ".join(f"{prefix}_{name}" for name in names.split())
        assert await read(dut, Stream(dut, prefix), names, beats) == [b"abcde"]
        adapter = Adapter(Echo(), dut.clk, tx=Stream(dut, "a"), rx=Stream(dut, prefix))
        adapter.send(b"abcde")
        assert await watch(dut, getattr(dut, f"{prefix}_valid"), names) == beats
        adapter.stop()


@cocotb.test()
async def a_frame_may_end_when_valid_falls(dut):
    await start(dut)
    bus = Stream(dut, data="gmii_txd", valid=dut.gmii_tx_en, last=None)
    assert await read(dut, bus, "gmii_tx_en gmii_txd", [(1, 1), (1, 2), (0, 9), (1, 3), (0, 9)]) == [b"\1\2", b"\3"]


@cocotb.test()
async def a_frame_that_is_marked_bad_is_dropped(dut):
    await start(dut)
    beats = [(1, 1, 1, 1, 1), (1, 2, 1, 1, 0)]
    names = "a_tvalid a_tdata a_tkeep a_tlast a_tuser"
    assert await read(dut, Stream(dut, "a", error="a_tuser"), names, beats) == [b"\2"]
    assert await read(dut, Stream(dut, "a"), names, beats) == [b"\1", b"\2"]


@cocotb.test()
async def two_ports_share_their_vectors(dut):
    await start(dut)
    dut.i_tready.value, dut.o_tvalid.value = 3, 0
    for port in (0, 1):
        Adapter(Echo(), dut.clk, tx=Stream(dut, "o", port=port), rx=Stream(dut, "i", port=port))
    echoes = cocotb.start_soon(watch(dut, dut.i_tvalid, "i_tvalid i_tdata i_tkeep i_tlast"))
    await play(dut, "o_tvalid o_tdata o_tkeep o_tlast", [(3, 0x99334455, 0b0111, 3), (0, 0, 0, 0)])
    assert await echoes == [(3, 0x00334455, 0b0111, 3)]
    Adapter(Echo(), dut.clk, tx=Stream(dut, "a"), rx=Stream(dut, "i", port=1, data="array")).send(b"\1\2")
    assert await watch(dut, dut.i_tvalid, "i_tvalid second_entry") == [(2, 0x0201)]


@cocotb.test()
async def nothing_moves_in_reset_and_the_bench_sees_every_frame(dut):
    await start(dut)
    dut.rst.value, seen = 1, []
    adapter = Adapter(Echo(), dut.clk, tx=Stream(dut, "a"), rx=Stream(dut, "b"), reset=dut.rst, on_frame=seen.append)
    adapter.send(b"\7")
    beats = cocotb.start_soon(watch(dut, dut.b_tvalid, "rst b_tdata"))
    await play(dut, "rst a_tvalid a_tdata a_tkeep a_tlast", [(1, 1, 1, 1, 0), (1, 1, 2, 1, 1), (0, 1, 3, 1, 1)])
    dut.a_tvalid.value = 0
    assert (await beats, seen) == ([(0, 7), (0, 3)], [b"\3"])


@cocotb.test()
async def an_idle_adapter_sleeps_and_wakes_in_time(dut):
    await start(dut)
    end = Echo(delay=12_345)
    Adapter(end, dut.clk, tx=Stream(dut, "a"), rx=Stream(dut, "b"))
    await play(dut, "a_tvalid a_tdata a_tkeep a_tlast", [(1, 1, 1, 1), (0, 0, 0, 0)])
    due = end.frames[0][0]
    await RisingEdge(dut.b_tvalid)
    assert due <= get_sim_time("ns") <= due + 10
    assert end.calls < 50


@cocotb.test()
async def a_frame_is_taken_only_when_the_bus_is_free(dut):
    await start(dut)
    dut.b_tready.value, end = 0, Echo()
    end.frames.extend([(0, b"1"), (0, b"2")])
    Adapter(end, dut.clk, tx=Stream(dut, "a"), rx=Stream(dut, "b"))
    await ClockCycles(dut.clk, 10)
    assert len(end.frames) == 1


@cocotb.test()
async def a_wrong_description_is_named(dut):
    await Timer(1, "ns")
    for make, message in (
        (lambda: Stream(dut, "a", ready="a_trdy"), "no signal a_trdy .it has a_tready"),
        (lambda: Stream(dut, "c"), "no signal c_tvalid.*valid="),
        (lambda: Stream(dut, "o"), "choose one port"),
        (lambda: Stream(dut, "o", port=2), "no port 2"),
        (lambda: Stream(dut, "a", keep="o_tkeep"), "4 bits, but a_tdata has 12 bytes"),
        (lambda: Stream(dut, "avalon", stall=0.5).listen(), "no ready signal"),
        (lambda: Xgmii(dut, "narrow_rx", start_lanes=[4]), r"lanes \[0\] only"),
    ):
        with pytest.raises(ValueError, match=message):
            make()


def beats_of(frame, order):
    """Valid, data, keep and last of a frame that fills the beats of the bus a."""
    places = range(0, len(frame), 12)
    return [(1, int.from_bytes(frame[at : at + 12], order), 0xFFF, int(at == places[-1])) for at in places]


@cocotb.test()
async def the_wrong_lane_order_is_named(dut):
    await start(dut)
    names, request = "a_tvalid a_tdata a_tkeep a_tlast", write(0x100, b"12345678")
    for given, order, right in (("low", "big", "high"), ("high", "little", "low")):
        with pytest.raises(BusError, match=f'first_byte="{right}"'):
            await read(dut, Stream(dut, "a", first_byte=given), names, beats_of(request, order))
    beats = beats_of(request, "little") + beats_of(request, "big")
    assert len(await read(dut, Stream(dut, "a"), names, beats)) == 2


@cocotb.test()
async def a_broken_bus_is_named(dut):
    await start(dut)
    with pytest.raises(BusError, match="the 1 bytes before had no end"):
        await read(dut, Stream(dut, "a"), "a_tvalid a_tdata a_tkeep a_tfirst a_tlast", [(1, 1, 1, 1, 0)] * 2)
    unknown = cocotb.types.LogicArray("X" * 88 + "00000001")
    assert await read(dut, Stream(dut, "a"), "a_tdata a_tkeep a_tlast", [(unknown, 1, 1)]) == [b"\1"]
    with pytest.raises(BusError, match="in a beat that is valid"):
        await read(dut, Stream(dut, "a"), "a_tkeep", [(3,)])
    with pytest.raises(BusError, match="starts in lane 1"):
        await read(dut, Xgmii(dut, "narrow_tx"), "narrow_txc narrow_txd", [(0b0011, 0x5555FB07)])
    preamble = b"\x55" * 7 + b"\xd5"
    for wire, message in (
        (preamble + bytes(64), "should have 08 89 12 04"),
        (preamble + bytes(42) + zlib.crc32(bytes(42)).to_bytes(4, "little"), "46 bytes with its FCS"),
        (bytes(64), "not with a preamble"),
    ):
        beats = [(1, 0, byte) for byte in wire] + [(0, 0, 0)]
        with pytest.raises(BusError, match=message):
            await read(dut, Gmii(dut, "gmii_tx"), "gmii_tx_en gmii_tx_er gmii_txd", beats)


def test_adapters(tmp_path):
    simulate("test_adapters", "ports", [Path(__file__).with_name("ports.sv")], tmp_path)
