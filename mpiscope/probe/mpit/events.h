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
    /* Over all registrations, until the agent takes them. */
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
