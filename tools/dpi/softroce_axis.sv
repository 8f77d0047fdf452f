// Adapters for streams with valid and ready. s_ signals come from the design, and m_ signals go to it.
// They share a file, so that a bench needs only this one and softroce_pkg.sv.
`timescale 1ns / 1ps
/* verilator lint_off DECLFILENAME */
// The variables that these models assign with = are their own.
/* verilator lint_off BLKSEQ */

// The frames of one adapter, which calls this part `frames`. A bench may call `send`, and read
// `frame` and `length` when `count` changes.
module softroce_frames
  import softroce_pkg::*;
(
    input chandle handle
);
  // The last frame from the design, RoCE or not, and how many there were.
  frame_t frame;
  /* verilator lint_off UNUSEDSIGNAL */
  int length = 0, count = 0;
  /* verilator lint_on UNUSEDSIGNAL */
  // The bytes so far of the frame that is arriving.
  int arrived = 0;

  // The frame that goes to the design.
  frame_t leaving;
  byte unsigned own_bytes[$];
  int own_lengths[$];

  // Sends the design a frame of the bench's own, as soon as the bus is free.
  function automatic void send(input frame_t bytes, input int len);
    if (len < 1 || len > MaxFrame) $fatal(1, "softroce: a frame cannot have %0d bytes", len);
    for (int i = 0; i < len; i++) own_bytes.push_back(bytes[i]);
    own_lengths.push_back(len);
  endfunction

  function automatic void add(input byte unsigned value);
    if (arrived < MaxFrame) frame[arrived] = value;
    arrived++;
  endfunction

  function automatic void forget();
    arrived = 0;
  endfunction

  function automatic void drop_marked();
    $display("softroce: %m: the design marked a frame of %0d bytes as bad, so it is dropped", arrived);
    forget();
  endfunction

  // Gives softroce what has arrived, but for the last `trailer` bytes.
  function automatic void deliver(input int trailer);
    length = arrived - trailer;
    if (length > MaxFrame) begin
      $display("softroce: %m: a frame of %0d bytes is cut to %0d", length, MaxFrame);
      length = MaxFrame;
    end
    if (handle == null) $display("softroce: %m: a frame is lost, because the handle is null");
    softroce_receive(handle, $time, frame, length);
    count++;
    forget();
    check();
  endfunction

  // Fills `leaving` with the next frame that is due, and returns its length or 0.
  function automatic int fetch();
    int len = 0;
    if (own_lengths.size() != 0) begin
      len = own_lengths.pop_front();
      for (int i = 0; i < len; i++) leaving[i] = own_bytes.pop_front();
    end else begin
      len = softroce_fetch(handle, $time, MaxFrame);
      for (int i = 0; i < len; i++) leaving[i] = softroce_fetched(handle, i);
    end
    if (len != 0) check();
    return len < 0 ? 0 : len;
  endfunction

  function automatic void check();
    if (softroce_failed(handle) != 0) $fatal(1, "softroce had an internal error");
  endfunction
endmodule

// AXI-Stream, Avalon-ST, LiteX streams and their like.
module softroce_stream
  import softroce_pkg::*;
#(
    parameter int Bytes = 8,
    // What the _lanes signals are: "keep", "last_be" or "empty".
    parameter string Lanes = "keep",
    // Whether the byte in the top lane is the first on the wire.
    parameter bit FirstByteHigh = Lanes == "empty",
    // The share of cycles in which s_ready is low, and in which no beat is offered.
    parameter int StallPercent = 0,
    // Idle cycles after each frame to the design.
    parameter int Gap = 0,
    localparam int LaneBits = Lanes != "empty" ? Bytes : Bytes > 1 ? $clog2(Bytes) : 1
) (
    input logic   clk,
    input logic   rst,
    input chandle handle,

    input  logic [ 8*Bytes-1:0] s_data,
    input  logic [LaneBits-1:0] s_lanes,
    input  logic                s_valid,
    input  logic                s_first,  // 0 if the design has none
    input  logic                s_last,
    output logic                s_ready = 1,

    output logic [ 8*Bytes-1:0] m_data = 0,
    output logic [LaneBits-1:0] m_lanes = 0,
    output logic                m_valid = 0,
    output logic                m_first = 0,
    output logic                m_last = 0,
    input  logic                m_ready
);
  localparam bit HasKeep = Lanes == "keep", HasLastBe = Lanes == "last_be", HasEmpty = Lanes == "empty";
  localparam int LongWait = 100_000;

  softroce_frames frames (.handle);
  int length = 0, sent = 0, gap = 0, waited = 0, lane_checks = 4;
  int unsigned chance = 1;

  initial begin
    if (!HasKeep && !HasLastBe && !HasEmpty) $fatal(1, "softroce: Lanes is keep, last_be or empty, not %s", Lanes);
    if (StallPercent < 0 || StallPercent > 99) $fatal(1, "softroce: StallPercent is from 0 to 99");
  end

  // Its own generator, so that the design's random numbers stay as they were.
  function automatic bit stalls();
    if (StallPercent == 0) return 0;
    chance = chance * 1664525 + 1013904223;
    return int'(chance >> 16) % 100 < StallPercent;
  endfunction

  function automatic int lane_of(input int place);
    return FirstByteHigh ? Bytes - 1 - place : place;
  endfunction

  // Only until a frame looks right: a later one that looks wrong is the design's mistake.
  function automatic void check_lane_order();
    int is_reversed = softroce_lanes_reversed(frames.frame, frames.arrived < MaxFrame ? frames.arrived : MaxFrame, Bytes);
    if (is_reversed == 1) begin
      $fatal(1, "softroce: %m: the lanes are in the other order, since the frame has a header only when each beat is turned around. If the design is meant to be so, set FirstByteHigh to %0d",
             !FirstByteHigh);
    end
    lane_checks = is_reversed == 0 ? 0 : lane_checks - 1;
  endfunction

  function automatic void take_beat();
    logic [Bytes-1:0] mask = Bytes'(s_lanes);
    int count = Bytes;
    if (s_first && frames.arrived != 0) begin
      $fatal(1, "softroce: %m: a frame starts, but the %0d bytes before had no end", frames.arrived);
    end
    if (s_last && HasEmpty) count -= int'(s_lanes);
    for (int place = 0; place < Bytes; place++) if (s_last && HasLastBe && mask[lane_of(place)]) count = place + 1;
    for (int place = 0; place < count; place++) begin
      logic [7:0] value = s_data[8*lane_of(place)+:8];
      if (!HasKeep || mask[lane_of(place)]) begin
        if ($isunknown(value)) $fatal(1, "softroce: %m: the data is %h in a beat that is valid", s_data);
        frames.add(value);
      end
    end
    if (s_last && lane_checks != 0) check_lane_order();
    if (s_last) frames.deliver(0);
  endfunction

  task automatic drive_beat();
    int count = length - sent < Bytes ? length - sent : Bytes;
    bit is_last = sent + count == length;
    logic [8*Bytes-1:0] data = 0;
    logic [Bytes-1:0] mask = 0;
    for (int place = 0; place < count; place++) begin
      data[8*lane_of(place)+:8] = frames.leaving[sent+place];
      mask[lane_of(place)] = HasKeep || (is_last && place == count - 1);
    end
    m_data  <= data;
    m_lanes <= HasEmpty ? LaneBits'(Bytes - count) : LaneBits'(mask);
    {m_valid, m_first, m_last} <= {1'b1, sent == 0, is_last};
    sent += count;
    if (is_last) gap = Gap;
  endtask

  always @(posedge clk) begin
    if (rst !== 0) begin
      frames.forget();
      sent = length;
      m_valid <= 0;
    end else begin
      if (s_valid && s_ready) take_beat();
      s_ready <= !stalls();

      if (m_valid && m_ready !== 1) begin
        waited++;
        if (waited == LongWait) $display("softroce: %m: m_ready has been low for %0d cycles, and a frame is waiting", waited);
      end else begin
        waited = 0;
        {m_valid, m_first, m_last} <= 0;
        if (gap != 0) gap--;
        else if (!stalls()) begin
          if (sent == length) begin
            length = frames.fetch();
            sent   = 0;
          end
          if (sent < length) drive_beat();
        end
      end
    end
  end
endmodule

// softroce_stream with AXI-Stream's names, and no reset.
module softroce_axis #(
    parameter int Bytes = 8,
    parameter bit FirstByteHigh = 0,
    parameter int StallPercent = 0
) (
    input logic   clk,
    input chandle responder,

    input  logic [8*Bytes-1:0] s_tdata,
    input  logic [  Bytes-1:0] s_tkeep,
    input  logic               s_tvalid,
    input  logic               s_tlast,
    output logic               s_tready,

    output logic [8*Bytes-1:0] m_tdata,
    output logic [  Bytes-1:0] m_tkeep,
    output logic               m_tvalid,
    output logic               m_tlast,
    input  logic               m_tready
);
  /* verilator lint_off PINCONNECTEMPTY */
  softroce_stream #(.Bytes(Bytes), .FirstByteHigh(FirstByteHigh), .StallPercent(StallPercent)) stream (
      .clk, .rst(1'b0), .handle(responder),
      .s_data(s_tdata), .s_lanes(s_tkeep), .s_valid(s_tvalid), .s_first(1'b0), .s_last(s_tlast), .s_ready(s_tready),
      .m_data(m_tdata), .m_lanes(m_tkeep), .m_valid(m_tvalid), .m_first(), .m_last(m_tlast), .m_ready(m_tready)
  );
  /* verilator lint_on PINCONNECTEMPTY */
endmodule
/* verilator lint_on BLKSEQ */
/* verilator lint_on DECLFILENAME */
