/* A persistent request is a pattern, and each start makes a request of its own from it. */
#include "recorder/checks/buffers.h"
#include "recorder/checks/uses.h"
#include "recorder/messages.h"

_Static_assert((int)FN_COUNT <= PERSISTENT_TAG_STEP,
               "a collective's tag has room for its function");

static struct request *new_pattern(struct call *call, const MPI_Request *variable, int op) {
    struct request *pattern = new_request(call->comm, op);
    if (pattern != NULL) {
        pattern->persistent = true;
        pattern->posting_number = 0;
        pattern->signature_key = call->key;
        pattern->rank = pattern->tag = -1;
        index_request(pattern, variable);
    }
    return pattern;
}

void init_message(struct call *call, int direction, struct payload payload, int rank, int tag,
                  int flags, const MPI_Request *request, int op) {
    bool sends = direction == OP_SEND;
    uint64_t bytes = payload.bytes;
    struct operation *operation = &call->record->operation;
    describe(operation, call->comm, direction, rank, tag, 0);
    operation->op = OP_NONE;
    if (!succeeded(call) || call->comm == NULL)
        return;
    lock_tables();
    struct request *pattern = new_pattern(call, request, op);
    if (pattern != NULL) {
        pattern->rank = rank;
        pattern->tag = tag;
        pattern->flags = (uint16_t)flags;
        pattern->signature = payload.signature;
        pattern->is_traffic = sends && rank != MPI_PROC_NULL;
        pattern->sent_bytes = pattern->is_traffic ? bytes : 0;
        pattern->capacity_bytes = sends ? 0 : bytes;
        /* A partitioned receive gets exactly its size, and its status need not say so. */
        pattern->reads_status = op == OP_RECEIVE;
        pattern->received_bytes = !sends && op == OP_OTHER && rank != MPI_PROC_NULL ? bytes : 0;
    } else if (!sends) {
        mark_receives_uncertain(call->comm);
    }
    unlock_tables();
}

/* The initialization is the collective that takes an ordinal: starts may come in any order. So they
 * are numbered on their own, under a tag that is made of that ordinal and the function. */
void init_collective(struct call *call, enum shape shape, const struct buffer *send,
                     const struct buffer *receive, const int *root, const MPI_Request *request) {
    struct record *record = call->record;
    end_collective(call, shape, send, receive, root, NULL);
    if (!succeeded(call) || call->comm == NULL)
        return;
    lock_tables();
    struct request *pattern = new_pattern(call, request, OP_COLLECTIVE);
    if (pattern != NULL) {
        uint64_t ordinal = record->operation.ordinal;
        uint64_t tag = ordinal * PERSISTENT_TAG_STEP + (call->key & 0xffff);
        pattern->tag = ordinal != 0 ? (int)(tag & INT32_MAX) : NO_TAG;
        pattern->rank = record->operation.peer;
        pattern->sent_bytes = record->sent_bytes;
        pattern->received_bytes = record->received_bytes;
    }
    unlock_tables();
    record->sent_bytes = record->received_bytes = 0;
}

static struct request *start(struct call *call, const struct request *pattern) {
    struct comm *comm = pattern->comm;
    int flags = pattern->flags | FLAG_PERSISTENT;
    if (pattern->op == OP_RECEIVE) {
        struct payload room = {pattern->capacity_bytes, pattern->signature};
        struct request *receive =
            start_receive(call, comm, room, pattern->rank, pattern->tag, flags);
        if (receive != NULL)
            receive->signature_key = pattern->signature_key;
        return receive;
    }
    /* A partitioned send counts as a message. */
    probe.header->receives_posted += pattern->op == OP_OTHER && !pattern->is_traffic;

    struct operation operation = {comm->number, pattern->rank, NO_TAG, .flags = (uint16_t)flags,
                                  .op = OP_COLLECTIVE};
    if (pattern->op != OP_COLLECTIVE)
        describe(&operation, comm, pattern->op, pattern->rank, pattern->tag, flags);
    struct request *posting = new_request(comm, operation.op);
    struct channel *channel = NULL;
    uint32_t races = 0;
    if (operation.op == OP_SEND)
        channel = number_send(call, comm, pattern->rank, &operation, &races);
    if (posting == NULL) {
        if (channel != NULL)
            end_channel_send(channel, races);
        return NULL;
    }
    posting->channel = channel;
    posting->races = races;
    posting->sent_bytes = pattern->sent_bytes;
    activate_request(call, posting, &operation);
    return posting;
}

void begin_start(struct call *call, int count, const MPI_Request *requests) {
    allocate_claims(call, requests != NULL ? count : 0);
    lock_tables();
    for (int i = 0; i < call->claim_count; i++) {
        struct request *pattern = peek_request(requests[i]);
        bool startable = pattern != NULL && pattern->persistent && pattern->part == NULL;
        call->claims[i].request = startable ? pattern : NULL;
        if (UNLIKELY(probe.checks_buffers) && pattern != NULL)
            check_start(call, pattern);
        if (startable && (pattern->part = start(call, pattern)) != NULL &&
            pattern->op == OP_RECEIVE)
            /* One thread starts these in order, so they do not race with each other. */
            finish_posting(pattern->part);
    }
    unlock_tables();
}

static void report_start(struct call *call, struct request *pattern) {
    struct request *posting = pattern->part;
    if (posting != NULL && posting->op == OP_SEND && posting->channel != NULL)
        posting->pending->operation.flags |= end_channel_send(posting->channel, posting->races);
    if (!succeeded(call)) {
        if (posting != NULL && posting->op == OP_SEND)
            take_back_ordinal(posting->channel);
        if (posting != NULL)
            complete_request(call, posting, NULL, call->record->error);
        pattern->part = NULL;
        end_buffers(NULL, pattern);
        return;
    }
    if (posting != NULL && posting->op == OP_SEND && posting->channel != NULL &&
        !(posting->pending->operation.flags & FLAG_UNCERTAIN))
        count_message(posting->channel, OP_SEND, pattern->signature_key, pattern->signature,
                      posting->pending->operation.ordinal);
    if (pattern->is_traffic)
        count_traffic(call, job_rank(pattern->comm, pattern->rank), pattern->sent_bytes);
    bool is_numbered = pattern->op == OP_COLLECTIVE && pattern->tag != NO_TAG;
    if (is_numbered)
        pattern->starts++;
    struct outcome outcome = {.operation = {.peer = NO_PEER, .tag = NO_TAG},
                              .sent_bytes = pattern->sent_bytes,
                              .received_bytes = pattern->received_bytes,
                              .capacity_bytes = pattern->capacity_bytes};
    if (posting != NULL) {
        posting->pending->posted = call->record->start;
        if (posting->op == OP_NONE)
            return;
        outcome.operation = posting->pending->operation;
        outcome.operation.flags |= FLAG_POSTS;
        if (is_numbered) {
            outcome.operation.tag = pattern->tag;
            outcome.operation.ordinal = pattern->starts;
        }
    }
    add_operation(call, &outcome);
}

static void raise_sends(const struct call *call) {
    for (int i = 0; succeeded(call) && i < call->claim_count; i++) {
        const struct request *pattern = call->claims[i].request;
        if (pattern != NULL && pattern->is_traffic)
            raise_recorder_event(EVENT_MESSAGE_SENT, job_rank(pattern->comm, pattern->rank),
                                 pattern->tag, pattern->sent_bytes);
    }
}

void end_start(struct call *call) {
    lock_tables();
    for (int i = 0; i < call->claim_count; i++)
        if (call->claims[i].request != NULL)
            report_start(call, call->claims[i].request);
    unlock_tables();
    if (UNLIKELY(LOAD(recorder_listeners[EVENT_MESSAGE_SENT]) != 0))
        raise_sends(call);
    free_claims(call);
}
