/* The objects that the program has made and not freed, counted by the line that made them. */
#pragma once

#include "recorder/call.h"
#include "recorder/datatypes.h"

struct live_object {
    struct object_site *site; /* in the segment; NULL if that has no room */
    uint64_t made_key;
    /* A group's handle is given out again and again. It is 0 for a datatype that was freed. */
    int references;

    /* The rest is of datatypes. */
    uint64_t freed_key;
    unsigned sequence;
    struct payload element; /* nothing until it has been used */
    bool is_committed;
    struct ranges *ranges; /* NULL until a checked buffer needs them */
};

void reset_objects(void);
void add_object(struct call *call, int kind, uint64_t handle, unsigned sequence);
/* Before the call: once it returns, the handle may be another's. */
void remove_object(struct call *call, int kind, uint64_t handle);
void commit_type(struct call *call, const MPI_Datatype *type);

/* The program has been given datatypes that we did not see made, so one that we take for freed may
 * be alive. */
void expect_unseen_types(void);
/* NULL if it was not seen made. The caller holds the lock. */
struct live_object *find_type(MPI_Datatype type);
