#include "recorder/checks/uses.h"
#include "recorder/messages.h"

struct channel *number_send(struct call *call, struct comm *comm, int rank,
                            struct operation *operation, uint32_t *races) {
    struct channel *channel = find_channel(comm, rank, operation->tag);
    if (channel == NULL)
        return NULL;
    operation->ordinal = ++channel->counts->sent;
    channel->counts->key = call->key;
    *races = channel->races;
    if (channel->senders++ > 0 && channel->last_sender != call->thread)
        channel->races++;
    channel->last_sender = call->thread;
    return channel;
}

int end_channel_send(struct channel *channel, uint32_t races) {
    channel->senders--;
    return channel->races != races ? FLAG_UNCERTAIN : 0;
}

void take_back_ordinal(struct channel *channel) {
    if (channel != NULL)
        channel->counts->sent--;
}

void begin_send(struct call *call, struct payload payload, int dest, int tag, int flags,
                MPI_Comm comm) {
    struct record *record = call->record;
    call->comm = find_comm(comm);
    call->channel = NULL;
    describe(&record->operation, call->comm, OP_SEND, dest, tag, flags);
    record->detail = call->bytes = dest != MPI_PROC_NULL ? payload.bytes : 0;
    call->signature = payload.signature;
    if (dest == MPI_PROC_NULL || call->comm == NULL)
        return;
    lock_tables();
    call->channel = number_send(call, call->comm, dest, &record->operation, &call->races);
    unlock_tables();
}

/* Completes the call's record, and counts the message if it was sent. */
static void account_for_send(struct call *call, bool sent, int flags) {
    struct operation *operation = &call->record->operation;
    if (operation->op == OP_NONE)
        return;
    if (call->channel != NULL) {
        lock_tables();
        flags |= end_channel_send(call->channel, call->races);
        if (LIKELY(sent && !(flags & FLAG_UNCERTAIN)))
            count_message(call->channel, OP_SEND, call->key, call->signature, operation->ordinal);
        unlock_tables();
    }
    if (LIKELY(sent)) {
        operation->flags |= (uint16_t)flags;
        call->record->sent_bytes += call->bytes;
        count_traffic(call, operation->peer, call->bytes);
        RAISE(EVENT_MESSAGE_SENT, operation->peer, operation->tag, call->bytes);
        return;
    }
    operation->op = OP_NONE;
    operation->ordinal = 0;
    lock_tables();
    take_back_ordinal(call->channel);
    unlock_tables();
}

void end_send(struct call *call) {
    account_for_send(call, succeeded(call), FLAG_POSTS | FLAG_COMPLETES);
}

void post_send(struct call *call, const MPI_Request *request) {
    account_for_send(call, succeeded(call), FLAG_POSTS);
    if (succeeded(call))
        track_request(call, request, false);
}

void end_exchange(struct call *call, const MPI_Status *status) {
    int error = call->record->error;
    if (call->request != NULL) {
        lock_tables();
        finish_posting(call->request);
        struct outcome outcome = complete_request(call, call->request, status, error);
        unlock_tables();
        outcome.operation.flags |= FLAG_POSTS;
        if (outcome.operation.op != OP_NONE)
            add_operation_row(call, &outcome);
    }
    account_for_send(call, error == MPI_SUCCESS || error == MPI_ERR_TRUNCATE,
                     FLAG_POSTS | FLAG_COMPLETES);
}

void post_exchange(struct call *call, const MPI_Request *request) {
    struct request *receive = call->request;
    if (receive == NULL || !succeeded(call)) {
        if (receive != NULL)
            end_exchange(call, NULL);
        else
            post_send(call, request);
        return;
    }
    account_for_send(call, true, FLAG_POSTS);
    struct request *send = track_request(call, NULL, false);
    lock_tables();
    finish_posting(receive);
    receive->part = send;
    receive->pending->posted = call->record->start;
    index_request(receive, request);
    struct outcome outcome = outcome_of(receive);
    unlock_tables();
    outcome.operation.flags |= FLAG_POSTS;
    if (outcome.operation.op != OP_NONE)
        add_operation_row(call, &outcome);
}
