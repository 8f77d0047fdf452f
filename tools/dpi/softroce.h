/* softroce in simulator time: a responder, a requester, or a cable to the commands.
 * Link with -lsoftroce_dpi.
 *
 * Times are nanoseconds and never go back. What softroce prints goes to standard output, and
 * the reason for each failure to standard error. One thread at a time may use a handle. */
#ifndef SOFTROCE_H
#define SOFTROCE_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SOFTROCE_MAX_FRAME 4224

typedef struct softroce softroce;

/* Takes softroce-responder's options. Frames start at "ethernet", "ip" or "bth"; those that start
 * at the BTH have no ICRC. NULL if an option is wrong. */
softroce *softroce_open(const char *options, const char *starts_at);

/* Listens at this path for the commands that are run with --sim. NULL if it cannot. */
softroce *softroce_listen(const char *path, const char *starts_at);

/* A requester, with the options that docs/cable.md lists. NULL if an option is wrong. */
softroce *softroce_requester(const char *options, const char *starts_at);

/* The next three take any of these handles. */
void softroce_receive(softroce *, uint64_t ns, const uint8_t *frame, int len);

/* The length of the next frame that is due; 0 if none is; -1 if it did not fit, and is lost.
 * Call it when the bus is free to send one. */
int softroce_transmit(softroce *, uint64_t ns, uint8_t *frame, int capacity);

/* When to call softroce_transmit next, unless a frame is received before. UINT64_MAX for never. */
uint64_t softroce_next_wake(softroce *);

/* 0, or -1 if the bytes are not in that region. */
int softroce_read(softroce *, uint32_t rkey, uint64_t va, uint8_t *out, int len);
int softroce_write(softroce *, uint32_t rkey, uint64_t va, const uint8_t *data, int len);

/* Prints the root causes and the summary. 0 if there was no error, the number of rules and causes
 * if there were, and -1 if no RoCE packet came or a file could not be written.
 * A requester gives -1 also if a request has not completed, and a cable if no command attached. */
int softroce_finish(softroce *, uint64_t ns);

/* After softroce_finish: whether an error has this rule or cause, such as "icrc.byte-swapped". */
int softroce_found(softroce *, const char *id);

/* Whether softroce has had an internal error. From then on, no frame is due, and softroce_transmit,
 * softroce_read, softroce_write and softroce_finish return -1. */
int softroce_failed(const softroce *);

/* Frees the handle. An adapter may get one more clock edge, so set the handle to null at once. */
void softroce_close(softroce *);

/* For adapters: softroce_transmit, if softroce_next_wake has come, but the frame stays here, and
 * softroce_fetched gives its bytes. Verilator would clear an output array in every clock cycle. */
int softroce_fetch(softroce *, uint64_t ns, int capacity);
uint8_t softroce_fetched(softroce *, int index);

/* For adapters: 0 if a frame from a bus with this many lanes has an Ethernet, IP or BTH header, 1 if
 * it has one only when each beat is turned around, and -1 if it has none. */
int softroce_lanes_reversed(const uint8_t *frame, int len, int lanes);

/* A cable. Each returns -1 for another handle. */

/* Holds the simulation until a command is attached, or for this long on the wall clock. 1 if one is. */
int softroce_wait_for_command(softroce *, int seconds);

/* How many commands are attached, and how many have come and gone. */
int softroce_attached(softroce *);
int softroce_detached(softroce *);

/* A requester. Each post returns the id of its completion, or -1. An immediate of -1 is none. */

int64_t softroce_post_write(softroce *, uint32_t rkey, uint64_t va, const uint8_t *data, int len, int64_t immediate);
int64_t softroce_post_send(softroce *, const uint8_t *data, int len, int64_t immediate);
int64_t softroce_post_read(softroce *, uint32_t rkey, uint64_t va, int len);
int64_t softroce_post_fetch_add(softroce *, uint32_t rkey, uint64_t va, uint64_t add);
int64_t softroce_post_compare_swap(softroce *, uint32_t rkey, uint64_t va, uint64_t expected, uint64_t desired);

/* Puts bytes before those of the next WRITE or SEND, for a message that is longer than one array. */
int softroce_stage(softroce *, const uint8_t *data, int len);

/* 1 and the oldest completion, or 0. The id is 0 for a message from the design, and the status is
 * that of ibv_wc. The reason for a failure has been printed. */
int softroce_poll(softroce *, int64_t *id, int *status, int *len, int64_t *immediate);

/* Copies that completion's data from this offset, and returns how many bytes: what a READ or a SEND
 * brought, or the value before an atomic, in the host's byte order. */
int softroce_polled_data(softroce *, int offset, uint8_t *out, int capacity);

#ifdef __cplusplus
}
#endif
#endif
