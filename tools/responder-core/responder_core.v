// An RC responder with one queue pair, small enough to read.
//
// It answers ARP, accepts any RDMA-CM connection, and serves WRITE and READ on one region. A SEND of
// one packet comes back as it is. Like many cores, it acknowledges every packet. Its streams carry
// Ethernet frames without FCS; the byte in lane 0 is the first on the wire.
// To stay short it handles one frame at a time, and never retransmits its own SEND.
`timescale 1ns / 1ps
// Widths are extended and cut by the rules of Verilog.
/* verilator lint_off WIDTH */
module responder_core #(
    parameter [47:0] MAC       = 48'h02_00_00_00_00_10,
    parameter [31:0] IP        = {8'd198, 8'd18, 8'd0, 8'd10},
    parameter [23:0] QPN       = 24'h000011,
    parameter [23:0] FIRST_PSN = 24'hffff00,
    parameter [63:0] ADDRESS   = 64'h10000,  // of 64 KiB
    parameter [31:0] RKEY      = 32'h1234
) (
    input wire       clk,
    input wire       rst,
    input wire [3:0] bug,  // 0, or one of the BUG_ numbers

    input  wire [63:0] rx_tdata,
    input  wire [ 7:0] rx_tkeep,
    input  wire        rx_tvalid,
    input  wire        rx_tlast,
    output wire        rx_tready,

    output reg  [63:0] tx_tdata,
    output reg  [ 7:0] tx_tkeep,
    output reg         tx_tvalid,
    output reg         tx_tlast,
    input  wire        tx_tready
);
  localparam BUG_ICRC_UNCHECKED = 1, BUG_NAK_ECHOES_PSN = 2, BUG_DUPLICATE_OWN_PSN = 3, BUG_NO_BYTE_ENABLES = 4;
  localparam BUG_SERVES_AFTER_FATAL = 5, BUG_MSN_COUNTS_DUPLICATES = 6, BUG_END_UNCHECKED = 7, BUG_NAKS_EVERY_PACKET = 8;
  localparam [7:0] SEND_ONLY = 8'h04, WRITE_FIRST = 8'h06, WRITE_MIDDLE = 8'h07, WRITE_LAST = 8'h08, WRITE_ONLY = 8'h0a;
  localparam [7:0] READ = 8'h0c, READ_FIRST = 8'h0d, READ_MIDDLE = 8'h0e, READ_LAST = 8'h0f, READ_ONLY = 8'h10;
  localparam [7:0] ACKNOWLEDGE = 8'h11, ATOMIC_ACKNOWLEDGE = 8'h12, UD_SEND = 8'h64;
  localparam [7:0] ACK = 8'h1f, NAK_SEQUENCE = 8'h60, NAK_INVALID = 8'h61, NAK_ACCESS = 8'h62;
  localparam [15:0] CM_REQ = 16'h10, CM_REP = 16'h13, CM_DREQ = 16'h15, CM_DREP = 16'h16;
  // The CRC register after the eight 0xff bytes, and again after a packet with its right ICRC.
  localparam [31:0] CRC_RESIDUE = 32'hdebb20e3;
  localparam [2:0] RECEIVE = 0, DECIDE = 1, STORE = 2, RESPOND_TO_READ = 3, ECHO = 4, TRANSMIT = 5;
  localparam [1:0] ZEROS = 0, MEMORY = 1, FRAME = 2;
  localparam MAX_FRAME = 4224, BTH_END = 54, MAX_HEAD = 114;

  reg [2:0] state, after_transmit;
  reg [7:0] frame[0:MAX_FRAME-1], memory[0:65535];
  reg [31:0] crc_table[0:255], crc;
  reg [15:0] position, frame_len;

  // The connection.
  reg connected, failed, has_naked, in_write;
  reg [47:0] peer_mac;
  reg [31:0] peer_ip, remaining;
  reg [23:0] peer_qpn, expected, send_psn, read_psn, msn;
  reg [15:0] mtu, cursor;

  // The frame that leaves: its headers, top byte first, and where its payload comes from.
  reg [8*MAX_HEAD-1:0] head;
  reg [15:0] head_len, payload_at, payload_end, icrc_at, tx_len, read_at;
  reg [31:0] read_left;
  reg [1:0] source;
  reg read_starts;

  integer i, j;
  initial begin
    for (i = 0; i < 65536; i = i + 1) memory[i] = 0;
    for (i = 0; i < 256; i = i + 1) begin
      crc_table[i] = i;
      for (j = 0; j < 8; j = j + 1) crc_table[i] = crc_table[i] >> 1 ^ (crc_table[i][0] ? 32'hedb88320 : 0);
    end
  end

  // Takes the byte at this offset of a frame into the ICRC, with the variant fields as ones.
  function [31:0] icrc_step(input [31:0] so_far, input [15:0] at, input [7:0] value);
    case (at)
      15, 22, 24, 25, 40, 41, 46: icrc_step = so_far >> 8 ^ crc_table[~so_far[7:0]];
      default: icrc_step = at < 14 ? so_far : so_far >> 8 ^ crc_table[so_far[7:0]^value];
    endcase
  endfunction

  function [15:0] ip_checksum(input [159:0] header);
    reg [19:0] sum;
    integer word;
    begin
      sum = 0;
      for (word = 0; word < 10; word = word + 1) sum = sum + header[16*word+:16];
      sum = sum[15:0] + sum[19:16];
      ip_checksum = ~(sum[15:0] + sum[16]);
    end
  endfunction

  // The fields of the frame that came.
  `define BYTES2(at) {frame[at], frame[at+1]}
  `define BYTES3(at) {frame[at], frame[at+1], frame[at+2]}
  `define BYTES4(at) {frame[at], frame[at+1], frame[at+2], frame[at+3]}
  wire [47:0] source_mac = {`BYTES3(6), `BYTES3(9)};
  wire [31:0] source_ip = `BYTES4(26);
  wire [159:0] ip_header = {`BYTES4(14), `BYTES4(18), `BYTES4(22), source_ip, `BYTES4(30)};
  wire [15:0] ip_len = `BYTES2(16), pkey = `BYTES2(44), cm_message = `BYTES2(78);
  wire [7:0] opcode = frame[42], flags = frame[43];
  wire [23:0] qpn = `BYTES3(47), psn = `BYTES3(51), distance = psn - expected;
  wire [63:0] offset = {`BYTES4(54), `BYTES4(58)} - ADDRESS;
  wire [31:0] rkey = `BYTES4(62), dma_len = `BYTES4(66);

  wire has_reth = opcode == WRITE_FIRST || opcode == WRITE_ONLY || opcode == READ;
  wire [15:0] payload_from = has_reth ? BTH_END + 16 : BTH_END;
  wire [15:0] overhead = payload_from - 14 + flags[5:4] + 4, payload_len = ip_len - overhead;
  wire is_arp = frame_len >= 42 && `BYTES2(12) == 16'h0806 && `BYTES2(20) == 1 && `BYTES4(38) == IP;
  wire is_roce = `BYTES3(12) == 24'h080045 && ip_checksum(ip_header) == 0 && ip_header[31:0] == IP && frame[23] == 17
      && `BYTES2(36) == 4791 && ip_len >= overhead && ip_len + 14 <= frame_len && frame_len <= MAX_FRAME
      && flags[3:0] == 0 && pkey[14:0] == 15'h7fff && (crc == CRC_RESIDUE || bug == BUG_ICRC_UNCHECKED);
  wire is_cm = is_roce && qpn == 1 && opcode == UD_SEND && ip_len == 308;
  wire is_request = is_roce && connected && qpn == QPN && source_ip == peer_ip && opcode[7:5] == 0
      && (opcode < READ_FIRST || opcode > ATOMIC_ACKNOWLEDGE);

  wire continues = opcode == WRITE_MIDDLE || opcode == WRITE_LAST;
  wire ends = opcode != WRITE_FIRST && opcode != WRITE_MIDDLE;
  wire [31:0] left = continues ? remaining : dma_len;
  wire is_well_formed = (has_reth || continues || opcode == SEND_ONLY) && continues == in_write && ip_len[1:0] == 0
      && (opcode == READ ? payload_len == 0 : ends ? payload_len <= mtu : payload_len == mtu);
  wire is_allowed = !has_reth || dma_len == 0
      || rkey == RKEY && offset < 65536 && (offset + dma_len <= 65536 || bug == BUG_END_UNCHECKED && opcode != READ);
  wire fits_dma_len = opcode == READ || opcode == SEND_ONLY || (ends ? payload_len == left : payload_len < left);

  assign rx_tready = state == RECEIVE && !rst;

  // Starts a packet. `extension` follows the BTH, top byte first, and then `len` bytes of payload.
  task send(input [47:0] mac, input [31:0] ip, input [7:0] code, input [23:0] to_qpn, input [23:0] with_psn,
            input [479:0] extension, input [15:0] extension_len, input [15:0] len, input [1:0] from, input [2:0] next);
    reg [1:0] pad;
    reg [15:0] total;
    reg [159:0] header;
    begin
      pad = -len[1:0];
      total = 44 + extension_len + len + pad;
      header = {16'h4500, total, 32'h0000_4000, 8'd64, 8'd17, 16'd0, IP, ip};
      header[79:64] = ip_checksum(header);
      head <= {mac, MAC, 16'h0800, header, 16'hc000, 16'd4791, total - 16'd20, 16'd0,
               code, 2'b01, pad, 4'd0, 16'hffff, 8'd0, to_qpn, code == SEND_ONLY, 7'd0, with_psn, extension};
      head_len <= BTH_END + extension_len;
      payload_end <= BTH_END + extension_len + len;
      {icrc_at, tx_len} <= {total + 16'd10, total + 16'd14};
      {source, after_transmit, state, position, crc} <= {from, next, TRANSMIT, 16'd0, CRC_RESIDUE};
    end
  endtask

  task respond(input [7:0] syndrome, input [23:0] with_psn, input [23:0] with_msn, input [2:0] next);
    send(peer_mac, peer_ip, ACKNOWLEDGE, peer_qpn, with_psn, {syndrome, with_msn, 448'd0}, 4, 0, ZEROS, next);
  endtask

  task refuse(input [7:0] syndrome);
    begin
      failed <= bug != BUG_SERVES_AFTER_FATAL;
      respond(syndrome, psn, msn, RECEIVE);
    end
  endtask

  // The DETH, the MAD's header, both communication IDs, and the next 20 bytes of the message.
  task send_cm(input [15:0] message, input [159:0] body);
    send(source_mac, source_ip, UD_SEND, 1, 0,
         {64'h80010000_00000001, 64'h01070203_00000000, `BYTES4(70), `BYTES4(74), message, 48'd0,
          ~`BYTES4(86), `BYTES4(86), body}, 60, 204, ZEROS, RECEIVE);
  endtask

  task start_read;
    {read_psn, read_at, read_left, read_starts, state} <= {psn, offset[15:0], dma_len, 1'b1, RESPOND_TO_READ};
  endtask

  task take_request;
    if (distance[23]) begin
      if (bug == BUG_MSN_COUNTS_DUPLICATES) msn <= msn + 1;
      if (opcode != READ) respond(ACK, bug == BUG_DUPLICATE_OWN_PSN ? psn : expected - 1, msn, RECEIVE);
      else if (is_allowed) start_read;
    end else if (distance != 0) begin
      has_naked <= bug != BUG_NAKS_EVERY_PACKET;
      if (!has_naked) respond(NAK_SEQUENCE, bug == BUG_NAK_ECHOES_PSN ? psn : expected, msn, RECEIVE);
    end else if (!is_well_formed) refuse(NAK_INVALID);
    else if (!is_allowed) refuse(NAK_ACCESS);
    else if (!fits_dma_len) refuse(NAK_INVALID);
    else begin
      {has_naked, in_write, remaining} <= {1'b0, !ends, left - payload_len};
      msn <= msn + ends;
      expected <= expected + (opcode == READ && dma_len != 0 ? (dma_len - 1) / mtu + 1 : 1);
      if (opcode == READ) start_read;
      else if (opcode == SEND_ONLY) respond(ACK, psn, msn + 1, ECHO);
      else state <= STORE;
      if (has_reth) cursor <= offset[15:0];
    end
  endtask

  always @(posedge clk) begin : step
    reg [31:0] next_crc;
    reg [15:0] at, word, index, len;
    reg [7:0] value;
    reg is_last;
    integer lane;

    next_crc = crc;
    if (tx_tready) tx_tvalid <= 0;
    case (state)
      RECEIVE:
      if (rx_tvalid) begin
        for (lane = 0; lane < 8; lane = lane + 1) begin
          at = position + lane;
          if (rx_tkeep[lane]) begin
            if (at < MAX_FRAME) frame[at] <= rx_tdata[8*lane+:8];
            // The Ethernet padding is not covered. The IP length is known after the third beat.
            if (at < 24 || at < 14 + ip_len) next_crc = icrc_step(next_crc, at, rx_tdata[8*lane+:8]);
            frame_len <= at + 1;
          end
        end
        {crc, position} <= {next_crc, position + 16'd8};
        if (rx_tlast) state <= DECIDE;
      end

      DECIDE: begin
        {state, position, crc} <= {RECEIVE, 16'd0, CRC_RESIDUE};
        if (is_arp) begin
          head <= {source_mac, MAC, 80'h0806_0001_0800_06_04_0002, MAC, IP, source_mac, `BYTES4(28), 576'd0};
          {head_len, payload_end, icrc_at, tx_len} <= {16'd42, 16'd42, 16'd60, 16'd60};
          {after_transmit, state} <= {RECEIVE, TRANSMIT};
        end else if (is_cm && cm_message == CM_REQ) begin
          {connected, failed, has_naked, in_write, msn, expected} <= {4'b1000, 24'd0, FIRST_PSN};
          {peer_mac, peer_ip, peer_qpn, send_psn} <= {source_mac, source_ip, `BYTES3(118), `BYTES3(130)};
          mtu <= 16'd128 << frame[136][7:4];
          // It takes as many READs as the peer issues, and issues none.
          send_cm(CM_REP, {32'd0, QPN, 40'd0, FIRST_PSN, 8'd0, frame[125], 16'd0, 8'he0});
        end else if (is_cm && cm_message == CM_DREQ) begin
          connected <= 0;
          send_cm(CM_DREP, 0);
        end else if (is_request && !failed) take_request;
      end

      // One word of memory a cycle.
      STORE:
      if (position < payload_len + cursor[2:0] && payload_len != 0) begin
        word = {cursor[15:3], 3'd0} + position;
        for (lane = 0; lane < 8; lane = lane + 1) begin
          at = word + lane;
          index = at - cursor;
          if (index < payload_len) memory[at] <= frame[payload_from+index];
          else if (bug == BUG_NO_BYTE_ENABLES) memory[at] <= 0;
        end
        position <= position + 8;
      end else begin
        cursor <= cursor + payload_len;
        respond(ACK, psn, msn, RECEIVE);
      end

      RESPOND_TO_READ: begin
        is_last = read_left <= mtu;
        len = is_last ? read_left[15:0] : mtu;
        value = read_starts ? (is_last ? READ_ONLY : READ_FIRST) : (is_last ? READ_LAST : READ_MIDDLE);
        send(peer_mac, peer_ip, value, peer_qpn, read_psn, {ACK, msn, 448'd0}, value == READ_MIDDLE ? 0 : 4, len,
             MEMORY, is_last ? RECEIVE : RESPOND_TO_READ);
        {payload_at, read_at, read_left, read_psn, read_starts} <= {read_at, read_at + len, read_left - len, read_psn + 24'd1, 1'b0};
      end

      ECHO: begin
        send(peer_mac, peer_ip, SEND_ONLY, peer_qpn, send_psn, 0, 0, payload_len, FRAME, RECEIVE);
        {payload_at, send_psn} <= {payload_from, send_psn + 24'd1};
      end

      default:
      if (!tx_tvalid || tx_tready) begin
        for (lane = 0; lane < 8; lane = lane + 1) begin
          at = position + lane;
          index = payload_at + at - head_len;
          if (at < head_len) value = head[8*(MAX_HEAD-1-at)+:8];
          else if (at >= icrc_at) value = ~next_crc >> 8 * (at - icrc_at);
          else if (at >= payload_end || source == ZEROS) value = 0;
          else value = source == MEMORY ? memory[index] : frame[index];
          if (at < icrc_at) next_crc = icrc_step(next_crc, at, value);
          tx_tdata[8*lane+:8] <= value;
          tx_tkeep[lane] <= at < tx_len;
        end
        is_last = position + 8 >= tx_len;
        {tx_tvalid, tx_tlast, crc, position} <= {1'b1, is_last, next_crc, position + 16'd8};
        if (is_last) {state, position, crc} <= {after_transmit, 16'd0, CRC_RESIDUE};
      end
    endcase
    if (rst) {state, position, crc, connected, tx_tvalid} <= {RECEIVE, 16'd0, CRC_RESIDUE, 2'b00};
  end
endmodule
/* verilator lint_on WIDTH */
