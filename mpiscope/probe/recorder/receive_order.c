/* Gives receives their ordinals, by the rule that channels.h states. */
#include "recorder/channels.h"
#include "recorder/requests.h"

void mark_receives_uncertain(struct comm *comm) {
    comm->receives_uncertain = true;
    mark_counts_unverified(comm);
}

static void enqueue(struct queue *queue, struct request *receive) {
    struct request *before = queue->last;
    while (before != NULL && before->posting_number > receive->posting_number)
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
            receive->pending->operation.flags |= FLAG_UNCERTAIN;
            other->pending->operation.flags |= FLAG_UNCERTAIN;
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

static bool must_wait_for_ordinal(const struct request *receive) {
    if (receive->cancelling && !receive->matched)
        return true;
    const struct request *wildcard = receive->comm->wildcards.first;
    for (; wildcard != NULL && wildcard->posting_number < receive->posting_number;
         wildcard = wildcard->later)
        if (overlap(wildcard, receive))
            return true;
    return false;
}

/* Once a receive has matched, so have all that were posted before it on its channel. */
static void number_matched(struct call *call, struct comm *comm, struct channel *channel) {
    while (channel->matched > 0 && !must_wait_for_ordinal(channel->receives.first)) {
        struct request *receive = channel->receives.first;
        dequeue(receive);
        channel->matched -= receive->matched;
        receive->pending->operation.ordinal = ++channel->numbered;
        if (comm->receives_uncertain)
            receive->pending->operation.flags |= FLAG_UNCERTAIN;
        if (receive->finished)
            report_late_ordinal(call, receive);
    }
    channel->counts->received = channel->numbered + channel->matched;
    if (channel->matched > 0 && !channel->is_deferred) {
        channel->is_deferred = true;
        channel->next = comm->deferred;
        comm->deferred = channel;
    }
}

static RARE void number_deferred(struct call *call, struct comm *comm) {
    struct channel *channel = comm->deferred, *next;
    for (comm->deferred = NULL; channel != NULL; channel = next) {
        next = channel->next;
        channel->is_deferred = false;
        number_matched(call, comm, channel);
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
        receive->pending->operation.peer = job_rank(comm, source);
        receive->pending->operation.tag = tag;
        if ((receive->channel = find_channel(comm, source, tag)) != NULL)
            enqueue(&receive->channel->receives, receive);
        else if (tag < 0 || job_rank(comm, source) == NO_PEER)
            mark_receives_uncertain(comm);
    }
    if (receive->queue != NULL) {
        receive->channel->matched++;
        number_matched(call, comm, receive->channel);
    }
    if (UNLIKELY(comm->deferred != NULL) && (wildcard || receive->cancelling))
        number_deferred(call, comm);
}

void withdraw_receive(struct call *call, struct request *receive) {
    if (receive->matched)
        return;
    probe.header->receives_posted -= receive->op == OP_RECEIVE;
    if (receive->queue != NULL)
        dequeue(receive);
    else if (receive->pending->operation.ordinal != 0)
        mark_receives_uncertain(receive->comm);
    if (UNLIKELY(receive->comm->deferred != NULL))
        number_deferred(call, receive->comm);
}
