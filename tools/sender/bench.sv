// write_sender.v against softroce through DPI. With +bug=N +expect=ID, that error must be named.
`timescale 1ns / 1ps
module bench;
  import softroce_pkg::*;

  logic clk = 0, rst = 1, done, failed;
  logic [3:0] bug = 0;
  logic [31:0] tx_tdata, rx_tdata;
  logic tx_tvalid, tx_tlast, tx_tready, rx_tvalid, rx_tlast;
  chandle responder;
  string expected;
  frame_t held;

  initial forever #5 clk = !clk;

  write_sender sender (.*);

  softroce_axis #(.Bytes(4)) peer (
      .clk, .responder,
      .s_tdata(tx_tdata), .s_tkeep(4'hf), .s_tvalid(tx_tvalid && !rst), .s_tlast(tx_tlast), .s_tready(tx_tready),
      .m_tdata(rx_tdata), .m_tkeep(), .m_tvalid(rx_tvalid), .m_tlast(rx_tlast), .m_tready(1'b1)
  );

  task automatic check_memory;
    for (int word = 0; word < 4096; word++) begin
      if (softroce_read(responder, 'h1234, 64'h7f12_3456_0000 + 4 * 64'(word), held, 4) != 0) $fatal(1);
      if ({held[3], held[2], held[1], held[0]} != word) $fatal(1, "word %0d is wrong", word);
    end
  endtask

  initial begin
    int errors;
    responder = softroce_open("--quiet --config responder.toml", "ip");
    if (responder == null) $fatal(1);
    if ($value$plusargs("bug=%d", bug) == 0) bug = 0;
    #20 rst = 0;
    while (!done && !failed && $time < 400_000) @(negedge clk);
    errors = softroce_finish(responder, $time);
    if ($value$plusargs("expect=%s", expected) != 0) begin
      if (softroce_found(responder, expected) == 0) $fatal(1, "%s was not named", expected);
    end else begin
      if (errors != 0 || !done) $fatal(1, "the sender failed");
      check_memory();
    end
    $finish;
  end
endmodule
