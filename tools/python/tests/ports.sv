// Signals for the adapters on one side, and for a bus model or a test on the other.
`timescale 1ns / 1ps
module ports (
    input clk, rst,
    input [95:0] a_tdata, b_tdata,
    input [11:0] a_tkeep, b_tkeep,
    input a_tvalid, a_tfirst, a_tlast, a_tready, a_tuser, b_tvalid, b_tfirst, b_tlast, b_tready, b_tuser,
    input a_empty, a_error,  // no part of the bus

    input [31:0] avalon_data, litex_payload_data,
    input [1:0] avalon_empty,
    input [3:0] litex_payload_last_be,
    input avalon_valid, avalon_startofpacket, avalon_endofpacket, litex_valid, litex_first, litex_last,

    // Two ports in each vector.
    input [31:0] o_tdata, i_tdata,
    input [3:0] o_tkeep, i_tkeep,
    input [1:0] o_tvalid, o_tlast, i_tvalid, i_tlast, i_tready,

    input [7:0] gmii_txd, gmii_rxd,
    input gmii_tx_en, gmii_tx_er, gmii_rx_dv, gmii_rx_er,
    input [63:0] xgmii_txd, xgmii_rxd,
    input [7:0] xgmii_txc, xgmii_rxc,
    input [31:0] narrow_txd, narrow_rxd,
    input [3:0] narrow_txc, narrow_rxc
);
  reg [15:0] array[1:0];
  wire [15:0] second_entry = array[1];
endmodule
