// Adapters for the buses between a MAC and a PHY. tx signals come from the design, and rx signals go to it.
// They need softroce_axis.sv, and a handle whose frames start at "ethernet".
`timescale 1ns / 1ps
/* verilator lint_off DECLFILENAME */
// The variables that these models assign with = are their own.
/* verilator lint_off BLKSEQ */

// Adds and checks the preamble, the padding and the FCS, a byte at a time.
module softroce_wire (
    input chandle handle
);
  localparam int Preamble = 8, MinFrame = 60, Fcs = 4;
  // What the CRC register holds after a frame and its right FCS.
  localparam bit [31:0] Residue = 32'hdebb20e3;

  softroce_frames frames (.handle);
  bit in_preamble = 1, is_marked_bad = 0;
  bit [31:0] crc_in = '1, crc_out;
  int length = 0, padded = 0;

  function automatic bit [31:0] crc32(input bit [31:0] crc, input bit [7:0] value);
    crc ^= 32'(value);
    for (int i = 0; i < 8; i++) crc = (crc >> 1) ^ (crc[0] ? 32'hedb88320 : 0);
    return crc;
  endfunction

  function automatic void forget();
    frames.forget();
    in_preamble = 1;
    is_marked_bad = 0;
    crc_in = '1;
  endfunction

  function automatic void add(input logic [7:0] value, input bit is_bad);
    is_marked_bad |= is_bad;
    if (!in_preamble) begin
      frames.add(value);
      crc_in = crc32(crc_in, value);
    end else if (value == 8'hd5) in_preamble = 0;
    else if (value !== 8'h55 && !is_marked_bad) $fatal(1, "softroce: %m: a frame's preamble has the byte %h", value);
  endfunction

  function automatic void finish();
    if (is_marked_bad) frames.drop_marked();
    else if (frames.arrived < MinFrame + Fcs) begin
      $fatal(1, "softroce: %m: a frame has %0d bytes with its FCS; a NIC drops those under 64", frames.arrived);
    end else if (crc_in != Residue) $fatal(1, "softroce: %m: a frame of %0d bytes has a wrong FCS", frames.arrived);
    else frames.deliver(Fcs);
    forget();
  endfunction

  // The length on the wire of the next frame that is due, or 0.
  function automatic int fetch();
    length = frames.fetch();
    if (length == 0) return 0;
    padded  = length < MinFrame ? MinFrame : length;
    crc_out = '1;
    for (int i = 0; i < padded; i++) crc_out = crc32(crc_out, i < length ? frames.leaving[i] : 0);
    return Preamble + padded + Fcs;
  endfunction

  function automatic bit [7:0] byte_at(input int place);
    int i = place - Preamble;
    if (i < 0) return i == -1 ? 8'hd5 : 8'h55;
    if (i < padded) return i < length ? frames.leaving[i] : 0;
    return ~crc_out[8*(i-padded)+:8];
  endfunction
endmodule

module softroce_gmii (
    input logic   rst,
    input chandle handle,

    input logic       tx_clk,
    input logic [7:0] txd,
    input logic       tx_en,
    input logic       tx_er,

    input  logic       rx_clk,
    output logic [7:0] rxd = 0,
    output logic       rx_dv = 0,
    output logic       rx_er
);
  localparam int Gap = 12;

  softroce_wire line (.handle);
  bit in_frame = 0;
  int length = 0, place = Gap;

  assign rx_er = 0;

  always @(posedge tx_clk) begin
    if (rst !== 0) line.forget();
    else if (tx_en) line.add(txd, tx_er);
    else if (in_frame) line.finish();
    in_frame = rst === 0 && tx_en;
  end

  always @(posedge rx_clk) begin
    if (rst !== 0) length = 0;
    else if (length == 0 || place == length + Gap) begin
      length = line.fetch();
      place  = 0;
    end
    rx_dv <= place < length;
    rxd   <= place < length ? line.byte_at(place) : 0;
    if (length != 0) place++;
  end
endmodule

// Frames from the design may start in any fourth lane.
module softroce_xgmii #(
    parameter int Bytes = 8,
    // Whether every second frame to the design starts in lane 4.
    parameter bit UsesLane4 = Bytes == 8
) (
    input logic   rst,
    input chandle handle,

    input logic               tx_clk,
    input logic [8*Bytes-1:0] txd,
    input logic [  Bytes-1:0] txc,

    input  logic               rx_clk,
    output logic [8*Bytes-1:0] rxd = {Bytes{8'h07}},
    output logic [  Bytes-1:0] rxc = '1
);
  localparam bit [7:0] Idle = 8'h07, Start = 8'hfb, Terminate = 8'hfd;
  localparam int Gap = 12;

  softroce_wire line (.handle);
  bit in_frame = 0, is_odd = 0;
  // Lane 0's place in the frame, which is negative before a start in lane 4.
  int length = 0, place = 0;

  always @(posedge tx_clk) begin
    if (rst !== 0) begin
      line.forget();
      in_frame = 0;
    end else begin
      for (int lane = 0; lane < Bytes; lane++) begin
        if (!in_frame) begin
          in_frame = txc[lane] && txd[8*lane+:8] == Start;
          if (in_frame && lane % 4 != 0) $fatal(1, "softroce: %m: a frame starts in lane %0d, which is no multiple of 4", lane);
        end else if (!txc[lane]) line.add(txd[8*lane+:8], 0);
        else begin
          if (txd[8*lane+:8] != Terminate) line.add(txd[8*lane+:8], 1);
          line.finish();
          in_frame = 0;
        end
      end
    end
  end

  always @(posedge rx_clk) begin
    logic [8*Bytes-1:0] data;
    logic [Bytes-1:0] control;
    if (rst !== 0) length = 0;
    else if (length == 0 || place >= length + Gap) begin
      length = line.fetch();
      place  = UsesLane4 && is_odd ? -4 : 0;
      if (length != 0) is_odd = !is_odd;
    end
    data = {Bytes{Idle}};
    control = '1;
    for (int lane = 0; lane < Bytes && length != 0; lane++) begin
      if (place == 0) data[8*lane+:8] = Start;
      else if (place == length) data[8*lane+:8] = Terminate;
      else if (place > 0 && place < length) {control[lane], data[8*lane+:8]} = {1'b0, line.byte_at(place)};
      place++;
    end
    {rxc, rxd} <= {control, data};
  end
endmodule
/* verilator lint_on BLKSEQ */
/* verilator lint_on DECLFILENAME */
