/* The steps that sends, receives, persistent requests and completions share. Unless it says
 * otherwise, the caller of each holds the lock. */
#pragma once

#include "mpit/recorder_items.h"
#include "recorder/channels.h"
#include "recorder/families.h"
#include "recorder/lock.h"
#include "recorder/requests.h"

/* A send, receive or probe as the program gave it. MPI_PROC_NULL makes it OP_NONE. */
static inline void describe(struct operation *into, const struct comm *comm, int op, int rank,
                            int tag, int flags) {
    if (op != OP_SEND) {
        flags |= rank == MPI_ANY_SOURCE ? FLAG_ANY_SOURCE : 0;
        flags |= tag == MPI_ANY_TAG ? FLAG_ANY_TAG : 0;
    }
    into->comm = comm != NULL ? comm->number : 0;
    into->peer = job_rank(comm, rank);
    into->tag = tag >= 0 ? tag : NO_TAG;
    into->ordinal = into->request = 0;
    into->flags = (uint16_t)flags;
    into->op = (uint16_t)(rank == MPI_PROC_NULL ? OP_NONE : op);
}

/* What is known of a request, before anything has come of it. */
static inline struct outcome outcome_of(const struct request *request) {
    struct outcome outcome = {.capacity_bytes = request->capacity_bytes};
    copy_operation(&outcome.operation, &request->pending->operation);
    return outcome;
}

/* Takes the channel's next ordinal. The channel is NULL if there is none. */
struct channel *number_send(struct call *call, struct comm *comm, int rank,
                            struct operation *operation, uint32_t *races);
/* Returns FLAG_UNCERTAIN if another thread sent on the channel meanwhile, else 0. */
int end_channel_send(struct channel *channel, uint32_t races);
void take_back_ordinal(struct channel *channel);

/* NULL if the table is full. */
struct request *start_receive(struct call *call, struct comm *comm, struct payload room, int source,
                              int tag, int flags);

/* Ends a request that MPI has completed, with `error` as its class, and says what happened. */
struct outcome complete_request(struct call *call, struct request *request,
                                const MPI_Status *status, int error);

/* Takes the lock itself. Tracks the request of a call whose record describes the operation. */
struct request *track_request(struct call *call, const MPI_Request *variable, bool reads_status);

/* Neither needs the lock. Returns the number of claims: none without memory, which is counted. */
int allocate_claims(struct call *call, int count);
void free_claims(struct call *call);
