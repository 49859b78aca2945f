/* Numbers the messages of each channel (communicator, peer and tag), so that a send and its receive
 * can be paired later although nothing travels with the message.
 *
 * MPI gives a channel's n-th message to the n-th receive, in the order of posting, that takes one
 * of that channel. A wildcard's channel is known only once it completes, and a receive may be
 * cancelled, so a receive is numbered when it has matched and no earlier one may still take its
 * place.
 *
 * The caller of each function here holds the lock. */
#pragma once

#include "recorder/comms.h"

struct channel {
    struct channel_counts *counts; /* in the segment */
    struct queue receives;         /* not numbered yet, in the order of posting */
    uint32_t numbered;
    uint32_t matched; /* how many in the queue are known to have matched */
    /* Threads that are inside a send on this channel, and how often two were at once. */
    uint32_t senders, races;
    const struct thread *last_sender;
    bool is_deferred;
    /* See recorder/checks/uses.h. The second is of receives. */
    bool stops_uses;
    struct use *last_uses[2];
    struct channel *next; /* in the list of deferred channels, or of free ones */
};

void reset_channels(void);
struct channel *add_channel(struct comm *comm, int peer, int tag);
/* NULL if the table is full or `rank` is none of the communicator's. */
struct channel *find_channel(struct comm *comm, int rank, int tag);
void retire_channels(struct comm *comm);
/* The communicator's counts may no longer say which messages are under way. */
void mark_counts_unverified(struct comm *comm);

/* receive_order.c */

/* Before and after the receive is handed to MPI. */
void queue_receive(struct request *receive);
void finish_posting(struct request *receive);

/* The receive took a message, or will take none. Either may number others, in rows of `call`. */
void match_receive(struct call *call, struct request *receive, int source, int tag);
void withdraw_receive(struct call *call, struct request *receive);

/* A receive went untracked, so later ordinals on this communicator cannot be trusted. */
void mark_receives_uncertain(struct comm *comm);
