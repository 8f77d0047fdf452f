// source.v sends +packets=N, and is then idle for +idle=CYCLES. Its peer is +responder=OPTIONS, +cable=PATH or nobody.
`timescale 1ns / 1ps
module bench;
  import softroce_pkg::*;

  logic clk = 0, peer_clk = 0, rst = 1, has_peer = 0, has_sent;
  logic [23:0] packets, acknowledged;
  logic [31:0] tx_tdata, rx_tdata;
  logic tx_tvalid, tx_tlast, rx_tvalid, rx_tlast;
  chandle handle;

  initial forever #5 {clk, peer_clk} = {!clk, !clk && has_peer};

  source source (.*);

  softroce_axis #(.Bytes(4)) peer (
      .clk(peer_clk), .responder(handle),
      .s_tdata(tx_tdata), .s_tkeep(4'hf), .s_tvalid(tx_tvalid), .s_tlast(tx_tlast), .s_tready(),
      .m_tdata(rx_tdata), .m_tkeep(), .m_tvalid(rx_tvalid), .m_tlast(rx_tlast), .m_tready(1'b1)
  );

  initial begin
    string text;
    longint idle;
    if ($value$plusargs("packets=%d", packets) == 0 || $value$plusargs("idle=%d", idle) == 0) $fatal(1);
    if ($value$plusargs("responder=%s", text) != 0) handle = softroce_open(text, "ip");
    if ($value$plusargs("cable=%s", text) != 0) begin
      handle = softroce_listen(text, "ip");
      if (softroce_wait_for_command(handle, 60) != 1) $fatal(1, "no command attached");
    end
    has_peer = handle != null;
    #20 rst = 0;
    @(posedge has_sent) #(10 * idle);
    if (has_peer && (acknowledged != packets || softroce_finish(handle, $time) != 0)) $fatal(1, "the sender failed");
    softroce_close(handle);
    handle = null;
    $finish;
  end
endmodule
