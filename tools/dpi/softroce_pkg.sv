// The functions of softroce.h, for SystemVerilog.
`timescale 1ns / 1ps
package softroce_pkg;
  localparam int MaxFrame = 4224;
  typedef byte unsigned frame_t[MaxFrame];

  import "DPI-C" function chandle softroce_open(string options, string starts_at);
  import "DPI-C" function void softroce_receive(chandle handle, longint unsigned ns, input frame_t frame, int len);
  import "DPI-C" function int softroce_transmit(chandle handle, longint unsigned ns, output frame_t frame, input int capacity);
  import "DPI-C" function longint unsigned softroce_next_wake(chandle handle);
  import "DPI-C" function int softroce_read(chandle handle, int unsigned rkey, longint unsigned va, output frame_t data, input int len);
  import "DPI-C" function int softroce_write(chandle handle, int unsigned rkey, longint unsigned va, input frame_t data, int len);
  import "DPI-C" function int softroce_finish(chandle handle, longint unsigned ns);
  import "DPI-C" function int softroce_found(chandle handle, string id);
  import "DPI-C" function int softroce_failed(chandle handle);
  import "DPI-C" function void softroce_close(chandle handle);
  import "DPI-C" function int softroce_fetch(chandle handle, longint unsigned ns, int capacity);
  import "DPI-C" function byte unsigned softroce_fetched(chandle handle, int index);
  import "DPI-C" function int softroce_lanes_reversed(input frame_t frame, int len, int lanes);

  import "DPI-C" function chandle softroce_listen(string path, string starts_at);
  import "DPI-C" function int softroce_wait_for_command(chandle handle, int seconds);
  import "DPI-C" function int softroce_attached(chandle handle);
  import "DPI-C" function int softroce_detached(chandle handle);

  import "DPI-C" function chandle softroce_requester(string options, string starts_at);
  import "DPI-C" function longint softroce_post_write(chandle handle, int unsigned rkey, longint unsigned va, input frame_t data, int len, longint immediate);
  import "DPI-C" function longint softroce_post_send(chandle handle, input frame_t data, int len, longint immediate);
  import "DPI-C" function longint softroce_post_read(chandle handle, int unsigned rkey, longint unsigned va, int len);
  import "DPI-C" function longint softroce_post_fetch_add(chandle handle, int unsigned rkey, longint unsigned va, longint unsigned add);
  import "DPI-C" function longint softroce_post_compare_swap(chandle handle, int unsigned rkey, longint unsigned va, longint unsigned expected, longint unsigned desired);
  import "DPI-C" function int softroce_stage(chandle handle, input frame_t data, int len);
  import "DPI-C" function int softroce_poll(chandle handle, output longint id, output int status, output int len, output longint immediate);
  import "DPI-C" function int softroce_polled_data(chandle handle, int offset, output frame_t data, input int capacity);
endpackage
