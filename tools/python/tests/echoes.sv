// The SystemVerilog adapters. Each returns the frames that it gets.
`timescale 1ns / 1ps
`define ECHO(frames) always @(frames.count) if (frames.count != 0) frames.send(frames.frame, frames.length);
module echoes
  import softroce_pkg::*;
(
    input clk, rst,
    input [95:0] a_tdata, input [11:0] a_tkeep, input a_tvalid, a_tlast, output a_tready,
    output [95:0] b_tdata, output [11:0] b_tkeep, output b_tvalid, b_tlast, input b_tready,

    // The same beats go to three more streams.
    input [31:0] data, input [3:0] lanes, input valid, first, last,
    output [38:0] high_keep, last_be, output [36:0] empty,

    input [7:0] gmii_txd, input gmii_tx_en, gmii_tx_er, output [7:0] gmii_rxd, output gmii_rx_dv, gmii_rx_er,
    input [63:0] xgmii_txd, input [7:0] xgmii_txc, output [63:0] xgmii_rxd, output [7:0] xgmii_rxc,
    input [31:0] narrow_txd, input [3:0] narrow_txc, output [31:0] narrow_rxd, output [3:0] narrow_rxc
);
  // It gets no RoCE packet, and so stays silent.
  chandle handle = softroce_open("--quiet", "ethernet");

  softroce_axis #(.Bytes(12), .StallPercent(30)) axis (
      .clk, .responder(handle),
      .s_tdata(a_tdata), .s_tkeep(a_tkeep), .s_tvalid(a_tvalid), .s_tlast(a_tlast), .s_tready(a_tready),
      .m_tdata(b_tdata), .m_tkeep(b_tkeep), .m_tvalid(b_tvalid), .m_tlast(b_tlast), .m_tready(b_tready));
  `ECHO(axis.stream.frames)

`define STREAM(name, out, bits) name ( \
      .clk, .rst, .handle, .s_data(data), .s_lanes(lanes[bits-1:0]), .s_valid(valid), .s_first(first), .s_last(last), \
      .s_ready(), .m_data(out[31:0]), .m_lanes(out[32+:bits]), .m_last(out[32+bits]), .m_first(out[33+bits]), \
      .m_valid(out[34+bits]), .m_ready(1'b1)); \
  `ECHO(name.frames)
  softroce_stream #(.Bytes(4), .FirstByteHigh(1)) `STREAM(high_keep_stream, high_keep, 4)
  softroce_stream #(.Bytes(4), .Lanes("last_be")) `STREAM(last_be_stream, last_be, 4)
  softroce_stream #(.Bytes(4), .Lanes("empty")) `STREAM(empty_stream, empty, 2)

  softroce_gmii gmii (
      .rst, .handle, .tx_clk(clk), .txd(gmii_txd), .tx_en(gmii_tx_en), .tx_er(gmii_tx_er),
      .rx_clk(clk), .rxd(gmii_rxd), .rx_dv(gmii_rx_dv), .rx_er(gmii_rx_er));
  `ECHO(gmii.line.frames)
  softroce_xgmii xgmii (
      .rst, .handle, .tx_clk(clk), .txd(xgmii_txd), .txc(xgmii_txc), .rx_clk(clk), .rxd(xgmii_rxd), .rxc(xgmii_rxc));
  `ECHO(xgmii.line.frames)
  softroce_xgmii #(.Bytes(4)) narrow (
      .rst, .handle, .tx_clk(clk), .txd(narrow_txd), .txc(narrow_txc), .rx_clk(clk), .rxd(narrow_rxd), .rxc(narrow_rxc));
  `ECHO(narrow.line.frames)
endmodule
