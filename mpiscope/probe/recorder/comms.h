/* What this rank knows of each communicator. */
#pragma once

#include "base/map.h"
#include "recorder/call.h"

struct queue {
    struct request *first, *last;
};

struct comm {
    /* What find_comm found after this one the last time. It may have been freed or reused since. */
    struct comm *successor;
    MPI_Comm handle;
    bool has_handle; /* comms_by_handle leads from `handle` to it */
    uint32_t number; /* local to this process; the hub unifies communicators by their key */
    /* Equal on all members, and worked out without a message: see end_comm_of_parent. */
    uint64_t key;
    bool key_is_sure; /* the probe saw it made */
    /* It or an ancestor has members of another MPI_COMM_WORLD. Each world numbers the members in
     * its own way, so they are left out of the key, and the relay completes it. */
    bool spans_worlds;
    bool inter;
    bool guarded; /* the executor holds handles that are bound to it */
    int rank, size;
    int peer_count; /* the size of the group that ranks in calls refer to */
    const struct members *members, *remote, *peers;
    int indegree, outdegree; /* -1 until a neighbourhood collective needs them */
    int references;          /* the handle, and its requests, windows and files */

    struct channel *collectives;
    struct map channels;
    struct queue wildcards;   /* receives whose channel is not known yet, in the order of posting */
    struct request *posting;  /* receives whose posting call has not returned */
    struct channel *deferred; /* channels with a matched receive that cannot be numbered yet */
    bool out_of_channels, receives_uncertain;
    struct comm *next_free;
};

/* A group as ranks in MPI_COMM_WORLD. Parents and children have numbers beyond those (spawns.c),
 * and any other process is NO_PEER. Equal groups share one. */
struct members {
    uint64_t hash;
    int count;
    int ranks[];
};

static inline int job_rank(const struct comm *comm, int rank) {
    return comm != NULL && (unsigned)rank < (unsigned)comm->peer_count ? comm->peers->ranks[rank]
                                                                       : NO_PEER;
}

extern struct map comms_by_handle;

void reset_comms(void);
void add_world_comms(void);

/* NULL for a handle that is no communicator. */
struct comm *find_comm(MPI_Comm handle);
/* A live communicator that has one of the keys, or MPI_COMM_NULL. */
MPI_Comm comm_with_key(const uint64_t *keys, int count);
/* A stand-in for the communicator of a window or file that was made before the probe came in. */
struct comm *comm_of_group(MPI_Group group);
/* The caller holds the lock. */
void release_comm(struct comm *comm);

static inline void set_comm(struct call *call, struct comm *comm) {
    call->comm = comm;
    call->record->operation.comm = comm != NULL ? comm->number : 0;
}

static inline void use_comm(struct call *call, MPI_Comm handle) {
    set_comm(call, find_comm(handle));
}

/* Equal on all members, and another for each collective call among the same processes. */
uint64_t key_of_collective(const struct call *call);

void end_comm_of_parent(struct call *call, const MPI_Comm *made, const MPI_Request *request);
void end_comm_of_group(struct call *call, const MPI_Comm *made, const MPI_Group *group,
                       uint64_t tag);
/* Between parents and children. A child has no `call`. Does nothing if `remote` is NULL. */
void add_spawned_comm(const struct call *call, MPI_Comm handle, const struct members *remote);
void end_rename(struct call *call, const char *name);
void begin_free_comm(struct call *call, const MPI_Comm *handle);
void end_free_comm(struct call *call);
