/* A rank's connection to its node's relay, which it starts if there is none. */
#pragma once

#include "descriptor.h"

/* Hands over the segment, now and to any later relay. Returns NULL, or why it cannot. */
const char *join_relay(const struct descriptor *segment);
/* Has a relay that already runs count and report this process as having no segment. */
bool excuse_from_relay(void);
/* Tells the relay that the rank is no longer watched. */
void leave_relay(void);
/* In a forked child, whose parent stays connected. */
void forget_relay(void);

/* Asks the relay to read now rather than at its next round, and replaces one that has died. Never
 * waits for a relay. */
void mpiscope_wake_relay(void);
