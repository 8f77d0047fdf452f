// responder_core.v on a cable, through DPI. It listens at +cable=PATH, and has the bug +bug=N.
`timescale 1ns / 1ps
module bench;
  import softroce_pkg::*;

  logic clk = 0, rst = 1;
  logic [3:0] bug = 0;
  logic [63:0] tx_tdata, rx_tdata;
  logic [7:0] tx_tkeep, rx_tkeep;
  logic tx_tvalid, tx_tlast, tx_tready, rx_tvalid, rx_tlast, rx_tready;
  chandle cable;

  initial forever #2 clk = !clk;

  responder_core core (.*);

  softroce_axis #(.Bytes(8), .StallPercent(10)) peer (
      .clk, .responder(cable),
      .s_tdata(tx_tdata), .s_tkeep(tx_tkeep), .s_tvalid(tx_tvalid && !rst), .s_tlast(tx_tlast), .s_tready(tx_tready),
      .m_tdata(rx_tdata), .m_tkeep(rx_tkeep), .m_tvalid(rx_tvalid), .m_tlast(rx_tlast), .m_tready(rx_tready)
  );

  initial begin
    string path;
    if ($value$plusargs("cable=%s", path) == 0) $fatal(1, "give +cable=PATH");
    if ($value$plusargs("bug=%d", bug) == 0) bug = 0;
    cable = softroce_listen(path, "ethernet");
    if (cable == null) $fatal(1);
    #8 rst = 0;
    // The clock stands still while no command is attached, and ten such minutes end the simulation.
    while (softroce_wait_for_command(cable, 600) == 1) begin
      while (softroce_attached(cable) > 0) #1000;
      #2000;
    end
    softroce_close(cable);
    cable = null;
    $finish;
  end
endmodule
