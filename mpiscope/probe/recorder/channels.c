#include "recorder/channels.h"

#include <stdlib.h>

#include "recorder/requests.h"
#include "segment.h"

static struct channel *channels, *free_list;

void reset_channels(void) {
    channels = free_list = NULL;
}

RARE struct channel *add_channel(struct comm *comm, int peer, int tag) {
    if (channels == NULL)
        channels = calloc(SEGMENT_MAX_CHANNELS, sizeof *channels);
    struct channel *channel = free_list;
    uint32_t used = probe.header->channels_used;
    if (channel != NULL) {
        free_list = channel->next;
    } else if (channels != NULL && used < SEGMENT_MAX_CHANNELS) {
        channel = &channels[used];
        STORE(probe.header->channels_used, used + 1);
    } else {
        count_loss(LOST_CHANNELS);
        /* A channel that gets its place later would start counting in mid-stream. */
        comm->out_of_channels = true;
        return NULL;
    }
    struct channel_counts *all_counts = segment_at(SEGMENT_CHANNELS_OFFSET);
    *channel = (struct channel){.counts = &all_counts[channel - channels]};
    *channel->counts = (struct channel_counts){.comm = comm->number, .peer = peer, .tag = tag};
    return channel;
}

static void free_channel(struct channel *channel) {
    if (channel == NULL)
        return;
    channel->counts->comm = 0;
    channel->next = free_list;
    free_list = channel;
}

struct channel *find_channel(struct comm *comm, int rank, int tag) {
    uint64_t key = (uint64_t)rank << 32 | (uint32_t)tag;
    struct channel *channel = map_get(&comm->channels, key);
    if (LIKELY(channel != NULL) || (unsigned)rank >= (unsigned)comm->peer_count || tag < 0)
        return channel;
    if (comm->out_of_channels) {
        count_loss(LOST_CHANNELS);
        return NULL;
    }
    channel = add_channel(comm, job_rank(comm, rank), tag);
    if (channel != NULL && !map_put(&comm->channels, key, channel)) {
        free_channel(channel);
        comm->out_of_channels = true;
        return NULL;
    }
    return channel;
}

RARE void free_channels(struct comm *comm) {
    for (size_t i = 0; i < comm->channels.capacity; i++)
        free_channel(comm->channels.entries[i].value);
    map_clear(&comm->channels);
    free_channel(comm->collectives);
    comm->collectives = NULL;
}

void doubt_receives(struct comm *comm) {
    comm->receives_in_doubt = true;
    if (comm->collectives != NULL)
        comm->collectives->counts->unverified = 1;
}

static void enqueue(struct queue *queue, struct request *receive) {
    struct request *before = queue->last;
    while (before != NULL && before->order > receive->order)
        before = before->earlier;
    receive->queue = queue;
    receive->earlier = before;
    receive->later = before != NULL ? before->later : queue->first;
    *(before != NULL ? &before->later : &queue->first) = receive;
    *(receive->later != NULL ? &receive->later->earlier : &queue->last) = receive;
}

static void dequeue(struct request *receive) {
    struct queue *queue = receive->queue;
    *(receive->earlier != NULL ? &receive->earlier->later : &queue->first) = receive->later;
    *(receive->later != NULL ? &receive->later->earlier : &queue->last) = receive->earlier;
    receive->queue = NULL;
}

static bool overlap(const struct request *one, const struct request *other) {
    return (one->rank == other->rank || one->rank == MPI_ANY_SOURCE ||
            other->rank == MPI_ANY_SOURCE) &&
           (one->tag == other->tag || one->tag == MPI_ANY_TAG || other->tag == MPI_ANY_TAG);
}

void queue_receive(struct request *receive) {
    struct comm *comm = receive->comm;
    if (receive->rank == MPI_ANY_SOURCE || receive->tag == MPI_ANY_TAG)
        enqueue(&comm->wildcards, receive);
    else if ((receive->channel = find_channel(comm, receive->rank, receive->tag)) != NULL)
        enqueue(&receive->channel->receives, receive);

    /* MPI may see the receives of two threads in another order than we do. */
    for (struct request *other = comm->posting; other != NULL; other = other->next_posting) {
        if (overlap(receive, other)) {
            receive->shown->operation.flags |= FLAG_UNCERTAIN;
            other->shown->operation.flags |= FLAG_UNCERTAIN;
        }
    }
    receive->next_posting = comm->posting;
    comm->posting = receive;
}

void finish_posting(struct request *receive) {
    struct request **place = &receive->comm->posting;
    while (*place != NULL && *place != receive)
        place = &(*place)->next_posting;
    if (*place != NULL)
        *place = receive->next_posting;
}

static bool is_in_doubt(const struct request *receive) {
    if (receive->cancelling && !receive->matched)
        return true;
    const struct request *wildcard = receive->comm->wildcards.first;
    for (; wildcard != NULL && wildcard->order < receive->order; wildcard = wildcard->later)
        if (overlap(wildcard, receive))
            return true;
    return false;
}

/* Once a receive has matched, so have all that were posted before it on its channel. */
static void settle(struct call *call, struct comm *comm, struct channel *channel) {
    while (channel->matched > 0 && !is_in_doubt(channel->receives.first)) {
        struct request *receive = channel->receives.first;
        dequeue(receive);
        channel->matched -= receive->matched;
        receive->shown->operation.ordinal = ++channel->numbered;
        if (comm->receives_in_doubt)
            receive->shown->operation.flags |= FLAG_UNCERTAIN;
        if (receive->finished)
            report_late_number(call, receive);
    }
    channel->counts->received = channel->numbered + channel->matched;
    if (channel->matched > 0 && !channel->is_held_up) {
        channel->is_held_up = true;
        channel->next = comm->held_up;
        comm->held_up = channel;
    }
}

static RARE void settle_held_up(struct call *call, struct comm *comm) {
    struct channel *channel = comm->held_up, *next;
    for (comm->held_up = NULL; channel != NULL; channel = next) {
        next = channel->next;
        channel->is_held_up = false;
        settle(call, comm, channel);
    }
}

void match_receive(struct call *call, struct request *receive, int source, int tag) {
    struct comm *comm = receive->comm;
    if (receive->matched)
        return;
    receive->matched = true;
    bool wildcard = receive->queue == &comm->wildcards;
    if (wildcard) {
        dequeue(receive);
        receive->rank = source;
        receive->tag = tag;
        receive->shown->operation.peer = job_rank(comm, source);
        receive->shown->operation.tag = tag;
        if ((receive->channel = find_channel(comm, source, tag)) != NULL)
            enqueue(&receive->channel->receives, receive);
        else if (tag < 0 || job_rank(comm, source) == NO_PEER)
            doubt_receives(comm);
    }
    if (receive->queue != NULL) {
        receive->channel->matched++;
        settle(call, comm, receive->channel);
    }
    if (UNLIKELY(comm->held_up != NULL) && (wildcard || receive->cancelling))
        settle_held_up(call, comm);
}

void withdraw_receive(struct call *call, struct request *receive) {
    if (receive->matched)
        return;
    if (receive->queue != NULL)
        dequeue(receive);
    else if (receive->shown->operation.ordinal != 0)
        doubt_receives(receive->comm);
    if (UNLIKELY(receive->comm->held_up != NULL))
        settle_held_up(call, receive->comm);
}
