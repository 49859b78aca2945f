/* Added events, and the registrations for them. */
#pragma once

#include "mpit/registry.h"

struct mpiscope_event_type {
    struct item item; /* its labels name the fields */
    mpiscope_safety demands;
    mpiscope_type types[MAX_FIELDS];
    /* Registrations are reused and never freed, so the list can be walked without a lock. */
    struct listener *listeners;
    /* How many are in use. `counter` leads here or, for the recorder, to its own word. */
    int listening, *counter;
    /* Over all registrations, until the executor takes them. */
    struct losses {
        uint64_t dropped, reported;
        int demanded; /* the index of a level */
    } losses[MAX_SOURCES];
};

/* One occurrence, which lives as long as the callbacks run. */
struct instance {
    const mpiscope_event_type *type;
    int source;
    uint64_t time_ns;
    const mpiscope_value *values;
};

int add_listener(mpiscope_event_type *type, void **registration);

/* Its owner warns of callbacks that would never be called, so the registry must not. */
EXPORT void mpiscope_T_event_warns_itself(void *registration);
EXPORT int mpiscope_T_event_demand(int index);

struct event_drops {
    const char *event, *source;
    uint64_t dropped, reported;
    int demanded;
};

/* Moves out the counts of the next pair of added event and source that has any. `cursor` starts at
 * 0. */
bool take_drops(int *cursor, struct event_drops *drops);
