/* A rank's connection to its node's relay, which it starts if there is none. */
#pragma once

#include "base/descriptor.h"

/* Hands over the segment, now and to any later relay. Returns NULL, or why it cannot. */
const char *join_relay(const struct descriptor *segment);
/* Tells the node's relay that this process has no segment. False if no relay runs yet. */
bool report_no_segment(void);
/* Tells the relay that the rank is no longer watched. */
void leave_relay(void);
/* Closes the descriptors but not the connection, which a forked child shares with its parent. */
void forget_relay(void);

/* The connection to the relay, which is replaced first if it has died. -1 if there is none. */
int relay_socket(void);
/* Takes what the relay has sent, without waiting. `connection` rises with each new relay. */
size_t receive_from_relay(char *buffer, size_t capacity, int *connection);

/* Asks the relay to read now rather than at its next round, and replaces one that has died. Never
 * waits for a relay. */
void mpiscope_wake_relay(void);

/* daemon.c: runs `arguments` with `inherited` as its descriptor 3, and with our standard error. It
 * is no child of ours, has its own session, may use every core, and has all signals blocked. */
bool start_daemon(char *const *arguments, char *const *environment, int inherited);
