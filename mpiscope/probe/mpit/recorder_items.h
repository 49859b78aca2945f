/* The recorder's own variables and events. */
#pragma once

#include "process/probe.h"

#define RECORDER_NAME "recorder"

enum recorder_event {
    EVENT_MESSAGE_SENT,
    EVENT_COLLECTIVE_ENTERED,
    EVENT_COMMUNICATOR_CREATED,
    EVENT_PSET_APPEARED,
    EVENT_STACK_CHANGED,
    RECORDER_EVENTS
};

/* How many registrations each has. */
extern int recorder_listeners[RECORDER_EVENTS];

/* At each attach, once the library's functions are known. */
void add_recorder_items(void *(*find)(const char *));

/* The caller holds none of the recorder's locks. The fields are those listed in recorder_items.c.
 */
void raise_recorder_event(enum recorder_event event, int64_t first, int64_t second, int64_t third);

/* Costs one branch: the fields are worked out only if the event has a registration. */
#define RAISE(event, first, second, third)                                                         \
    (UNLIKELY(LOAD(recorder_listeners[event]) != 0)                                                \
         ? raise_recorder_event(event, first, second, third)                                       \
         : (void)0)
