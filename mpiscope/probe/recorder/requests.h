/* Operations between their posting and their completion. The caller of each function here holds
 * the lock. */
#pragma once

#include "recorder/comms.h"

/* A persistent request is posted again and again, and says what each posting does. */
struct request {
    uint64_t sent_bytes, received_bytes; /* counted at the posting */
    uint64_t capacity_bytes;
    uint64_t signature_key;         /* the call that gave `signature`, or 0 until that is known */
    struct checked_buffer *buffers; /* see recorder/checks/buffers.c */
    /* The send of an MPI_Isendrecv, or the present posting of a persistent request. */
    struct request *part;
    struct channel *channel;
    struct queue *queue;
    bool is_traffic;   /* the sent bytes are a point-to-point message */
    bool reads_status; /* the status says how many bytes came */
    bool persistent, active, claimed, cancelling, matched;
    /* Completed and reported, and kept only until its channel can number it. */
    bool finished;
    uint16_t op, flags;
    uint32_t starts; /* of a persistent collective, so far */

    /* new_request clears only the fields above. */
    struct pending *pending; /* in the segment; its op is OP_NONE unless the request is active */
    struct comm *comm;
    uint64_t posting_number; /* rises with each posting in the process */

    uint64_t handle;
    const void *variable; /* where the program had the handle written */
    /* Handles are not unique: requests that are complete when they are posted may share one. */
    struct request *next_sharing, *previous_sharing;
    struct request *next_in_bucket;

    struct request *earlier, *later, *next_posting;
    int rank, tag; /* as the program gave them, until a wildcard is resolved */
    uint64_t signature;
    uint64_t buffers_ended_at;
    uint32_t races; /* a persistent send, while it is being started: see end_channel_send */
};

void reset_requests(void);

/* NULL if the table is full. */
struct request *new_request(struct comm *comm, int op);
/* Gives the request its number, and shows it as pending. */
void activate_request(struct call *call, struct request *request,
                      const struct operation *operation);
/* Frees it, at once or when it has its ordinal. */
void retire_request(struct request *request);
void report_late_ordinal(struct call *call, struct request *receive);

void index_request(struct request *request, const MPI_Request *variable);
void unindex_request(struct request *request);
/* Finds a handle's request and reserves it for one call. `variable`, which may be NULL, helps to
 * tell apart requests that share a handle. */
struct claim claim_request(MPI_Request handle, const void *variable);
/* The oldest request of a handle, claimed or not: one thread may cancel what another waits for. */
struct request *peek_request(MPI_Request handle);
void unclaim_request(struct request *request);

/* The only receive that a thread waits for, or NULL. */
struct request *awaited_receive(const struct thread *thread);
/* The request that the last call wrote to this variable, or NULL. */
struct request *request_written_to(const MPI_Request *variable);

/* The receive that a matched probe began. */
void index_message(struct request *receive, MPI_Message handle);
struct request *take_message(MPI_Message handle);
