// An RDMA WRITE sender with go-back-N, small enough to read.
//
// It writes a 32-bit counter to one region, in messages of four packets of 256 bytes. Its streams
// are 32 bits wide and start at the IP header; the byte in lane 0 is the first on the wire.
// To stay short it does not check the ICRC of answers, and treats an RNR NAK as fatal.
`timescale 1ns / 1ps
module write_sender #(
    parameter [31:0] OWN_IP    = {8'd198, 8'd18, 8'd0, 8'd2},
    parameter [31:0] PEER_IP   = {8'd198, 8'd18, 8'd0, 8'd1},
    parameter [23:0] PEER_QPN  = 24'h000011,
    parameter [23:0] FIRST_PSN = 24'hfffff0,
    parameter [63:0] ADDRESS   = 64'h7f12_3456_0000,
    parameter [31:0] RKEY      = 32'h1234,
    parameter [23:0] PACKETS   = 64,
    parameter [23:0] WINDOW    = 8,
    parameter [15:0] TIMEOUT   = 2000,  // cycles
    parameter [ 2:0] RETRIES   = 7
) (
    input wire       clk,
    input wire       rst,
    input wire [3:0] bug,  // 0, or one of the BUG_ numbers

    output wire [31:0] tx_tdata,
    output reg         tx_tvalid,
    output wire        tx_tlast,
    input  wire        tx_tready,

    input wire [31:0] rx_tdata,
    input wire        rx_tvalid,
    input wire        rx_tlast,

    output wire done,
    output reg  failed
);
  localparam BUG_ICRC_SWAPPED = 1, BUG_ICRC_NO_PREFIX = 2, BUG_ADDRESS_TRUNCATED = 3, BUG_PSN_PER_MESSAGE = 4;
  localparam BUG_RESUMES_AFTER_NAK_PSN = 5, BUG_NO_TIMER = 6, BUG_DATA_NOT_REWOUND = 7, BUG_IGNORES_NAK = 8;
  localparam [7:0] WRITE_FIRST = 8'h06, WRITE_MIDDLE = 8'h07, WRITE_LAST = 8'h08, ACKNOWLEDGE = 8'h11;
  localparam [7:0] NAK_SEQUENCE = 8'h60;

  // Between a header word as the standard draws it and the lanes of a stream.
  function [31:0] swapped(input [31:0] value);
    swapped = {value[7:0], value[15:8], value[23:16], value[31:24]};
  endfunction

  function [31:0] crc32(input [31:0] state, input [31:0] lanes);
    integer i;
    begin
      crc32 = state ^ lanes;
      for (i = 0; i < 32; i = i + 1) crc32 = (crc32 >> 1) ^ (crc32[0] ? 32'hedb88320 : 32'h0);
    end
  endfunction

  // Packets count from 0: the oldest that is unacknowledged, the next to send, and the one being sent.
  reg [23:0] oldest, next, packet;
  reg [ 6:0] word;
  reg [31:0] crc, words_sent;

  wire        is_first = packet[1:0] == 0;
  wire        is_last = packet[1:0] == 3;
  wire [ 6:0] header_words = is_first ? 7'd14 : 7'd10;
  wire [15:0] ip_length = {7'd0, header_words + 7'd65, 2'b00};
  wire [19:0] ip_sum = 20'h4502 + {4'd0, ip_length} + 20'h4000 + 20'h4011
      + {4'd0, OWN_IP[31:16]} + {4'd0, OWN_IP[15:0]} + {4'd0, PEER_IP[31:16]} + {4'd0, PEER_IP[15:0]};
  wire [16:0] ip_folded = {1'b0, ip_sum[15:0]} + {13'd0, ip_sum[19:16]};
  wire [15:0] ip_checksum = ~(ip_folded[15:0] + {15'd0, ip_folded[16]});
  wire [ 7:0] opcode = is_first ? WRITE_FIRST : is_last ? WRITE_LAST : WRITE_MIDDLE;
  wire [23:0] psn = FIRST_PSN + (bug == BUG_PSN_PER_MESSAGE ? packet >> 2 : packet);
  wire [63:0] address = ADDRESS + {32'd0, packet, 8'd0};
  wire [31:0] data = bug == BUG_DATA_NOT_REWOUND ? words_sent : {2'd0, packet, 6'd0} + {25'd0, word - header_words};

  // `variant` has the bits that routers may change, which go into the ICRC as ones.
  reg [31:0] header, variant;
  always @* begin
    variant = 0;
    case (word)
      0: {header, variant} = {16'h4502, ip_length, 32'h00ff_0000};
      1: header = 32'h0000_4000;
      2: {header, variant} = {16'h4011, ip_checksum, 32'hff00_ffff};
      3: header = OWN_IP;
      4: header = PEER_IP;
      5: header = {16'hc000, 16'd4791};
      6: {header, variant} = {ip_length - 16'd20, 16'h0000, 32'h0000_ffff};
      7: header = {opcode, 8'h40, 16'hffff};
      8: {header, variant} = {8'h00, PEER_QPN, 32'hff00_0000};
      9: header = {is_last, 7'd0, psn};
      10: header = bug == BUG_ADDRESS_TRUNCATED ? 32'd0 : address[63:32];
      11: header = address[31:0];
      12: header = RKEY;
      default: header = 32'd1024;
    endcase
  end

  // Eight 0xff bytes go into the CRC first, and are never sent.
  wire [31:0] crc_start = bug == BUG_ICRC_NO_PREFIX ? ~32'd0 : crc32(crc32(~32'd0, ~32'd0), ~32'd0);
  wire [31:0] icrc = bug == BUG_ICRC_SWAPPED ? swapped(~crc) : ~crc;
  assign tx_tlast = word == header_words + 7'd64;
  assign tx_tdata = word < header_words ? swapped(header) : tx_tlast ? icrc : data;
  assign done = oldest == PACKETS;

  // An answer: its opcode is in word 7, its PSN in word 9, and its syndrome in word 10.
  reg  [ 3:0] rx_word;
  reg  [ 7:0] rx_opcode, syndrome;
  reg  [23:0] answered;
  wire [23:0] rx_psn = {rx_tdata[15:8], rx_tdata[23:16], rx_tdata[31:24]};
  wire        is_answer = rx_tvalid && rx_tlast && rx_opcode == ACKNOWLEDGE && answered >= oldest && answered < PACKETS;

  reg  [15:0] timer;
  reg  [ 2:0] retries;

  always @(posedge clk) begin
    if (!tx_tvalid && !failed && next < PACKETS && next < oldest + WINDOW) begin
      {tx_tvalid, packet, word, crc} <= {1'b1, next, 7'd0, crc_start};
      next <= next + 1;
    end else if (tx_tvalid && tx_tready) begin
      tx_tvalid <= !tx_tlast;
      word <= word + 1;
      crc <= crc32(crc, tx_tdata | swapped(variant));
      if (word >= header_words && !tx_tlast) words_sent <= words_sent + 1;
    end

    if (rx_tvalid) begin
      rx_word <= rx_tlast ? 4'd0 : rx_word + {3'd0, ~&rx_word};
      if (rx_word == 7) rx_opcode <= rx_tdata[7:0];
      if (rx_word == 9) answered <= rx_psn - FIRST_PSN;
      if (rx_word == 10) syndrome <= rx_tdata[7:0];
    end

    timer <= done || failed || bug == BUG_NO_TIMER ? 16'd0 : timer + 1;
    if (is_answer && syndrome[7:5] == 0) begin
      // An ACK covers every packet up to its own.
      {oldest, timer, retries} <= {answered + 24'd1, 16'd0, 3'd0};
      if (next <= answered) next <= answered + 1;
    end else if (is_answer && syndrome == NAK_SEQUENCE) begin
      // A NAK names the first packet that is missing, and covers those before it.
      {oldest, timer} <= {answered, 16'd0};
      if (answered != oldest) retries <= 0;
      if (bug != BUG_IGNORES_NAK) next <= bug == BUG_RESUMES_AFTER_NAK_PSN ? answered + 1 : answered;
    end else if (is_answer) begin
      failed <= 1;
    end else if (timer == TIMEOUT) begin
      {next, timer, retries} <= {oldest, 16'd0, retries + 3'd1};
      failed <= retries == RETRIES;
    end

    if (rst) {tx_tvalid, failed, oldest, next, packet, word, words_sent, rx_word, timer, retries} <= 0;
  end
endmodule
