// The example sender, at full rate until it has sent `packets`. It needs no ACK, so it also runs with no peer.
`timescale 1ns / 1ps
module source (
    input wire        clk,
    input wire        rst,
    input wire [23:0] packets,

    output wire [31:0] tx_tdata,
    output wire        tx_tvalid,
    output wire        tx_tlast,

    input wire [31:0] rx_tdata,
    input wire        rx_tvalid,
    input wire        rx_tlast,

    output wire        has_sent,
    output wire [23:0] acknowledged
);
  localparam [3:0] NO_TIMER = 6;
  reg [23:0] sent;
  wire valid;

  write_sender #(.PACKETS(24'h400000), .WINDOW(24'h400000)) sender (
      .clk(clk), .rst(rst), .bug(NO_TIMER), .done(), .failed(),
      .tx_tdata(tx_tdata), .tx_tvalid(valid), .tx_tlast(tx_tlast), .tx_tready(!has_sent),
      .rx_tdata(rx_tdata), .rx_tvalid(rx_tvalid), .rx_tlast(rx_tlast)
  );

  assign has_sent = sent == packets;
  assign tx_tvalid = valid && !has_sent && !rst;
  assign acknowledged = sender.oldest;
  always @(posedge clk) sent <= rst ? 24'd0 : sent + {23'd0, tx_tvalid && tx_tlast};
endmodule
