/* The recorder's own variables and events. */
#pragma once

#include "probe.h"

enum own_event {
    EVENT_MESSAGE_SENT,
    EVENT_COLLECTIVE_ENTERED,
    EVENT_COMMUNICATOR_CREATED,
    EVENT_PSET_APPEARED,
    EVENT_STACK_CHANGED,
    OWN_EVENTS
};

/* How many registrations each has. */
extern int own_listeners[OWN_EVENTS];

/* At each attach, once the library's functions are known, and at each detach. */
void add_own_items(void *(*find)(const char *));
void retire_own_items(void);

/* The caller holds none of the recorder's locks. The fields are those listed in own.c. */
void raise_own(enum own_event event, int64_t first, int64_t second, int64_t third);

/* An event site: one branch, and the fields are worked out only if somebody listens. */
#define RAISE(event, first, second, third)                                                         \
    (UNLIKELY(LOAD(own_listeners[event]) != 0) ? raise_own(event, first, second, third) : (void)0)
