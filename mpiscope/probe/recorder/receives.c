#include "recorder/messages.h"

struct request *start_receive(struct call *call, struct comm *comm, struct payload room, int source,
                              int tag, int flags) {
    struct operation operation;
    describe(&operation, comm, OP_RECEIVE, source, tag, flags);
    probe.header->receives_posted += operation.op != OP_NONE;
    struct request *receive = new_request(comm, operation.op);
    if (receive == NULL) {
        if (operation.op != OP_NONE)
            mark_receives_uncertain(comm);
        return NULL;
    }
    receive->rank = source;
    receive->tag = tag;
    receive->capacity_bytes = room.bytes;
    receive->signature = room.signature;
    receive->signature_key = call->key;
    receive->reads_status = operation.op != OP_NONE;
    activate_request(call, receive, &operation);
    if (operation.op != OP_NONE)
        queue_receive(receive);
    return receive;
}

static void show_receive(struct call *call, uint64_t capacity, MPI_Status **status) {
    keep_status(call, status);
    call->record->detail = capacity;
    if (call->request == NULL)
        return;
    copy_operation(&call->record->operation, &call->request->pending->operation);
    call->request->pending->waiter = status != NULL ? call->thread->area_number + 1 : 0;
}

void begin_receive(struct call *call, struct payload room, int source, int tag, MPI_Comm comm,
                   MPI_Status **status) {
    call->comm = find_comm(comm);
    describe(&call->record->operation, call->comm, OP_RECEIVE, source, tag, 0);
    lock_tables();
    call->request = call->comm ? start_receive(call, call->comm, room, source, tag, 0) : NULL;
    show_receive(call, room.bytes, status);
    unlock_tables();
}

void begin_matched_receive(struct call *call, struct payload room, const MPI_Message *message,
                           MPI_Status **status) {
    lock_tables();
    call->request = message != NULL ? take_message(*message) : NULL;
    if (call->request != NULL) {
        call->request->pending->bytes = call->request->capacity_bytes = room.bytes;
        call->request->signature = room.signature;
        call->request->signature_key = call->key;
    }
    show_receive(call, room.bytes, status);
    unlock_tables();
}

void end_receive(struct call *call, const MPI_Status *status) {
    struct record *record = call->record;
    struct request *receive = call->request;
    if (UNLIKELY(receive == NULL)) {
        /* Untracked, so it cannot be paired, but its bytes still count. */
        record->operation.op = OP_NONE;
        if (succeeded(call) && status != NULL && status->MPI_SOURCE != MPI_PROC_NULL)
            record->received_bytes = abi_status_bytes(status);
        return;
    }
    lock_tables();
    finish_posting(receive);
    int flags = receive->matched ? 0 : FLAG_POSTS;
    struct outcome outcome = complete_request(call, receive, status, record->error);
    unlock_tables();
    outcome.operation.flags |= outcome.operation.op != OP_NONE ? flags : 0;
    add_operation(call, &outcome);
}

void post_receive(struct call *call, const MPI_Request *request) {
    struct request *receive = call->request;
    if (receive == NULL || !succeeded(call) || *request == MPI_REQUEST_NULL) {
        end_receive(call, NULL);
        return;
    }
    lock_tables();
    finish_posting(receive);
    index_request(receive, request);
    struct outcome outcome = outcome_of(receive);
    if (!receive->matched) {
        receive->pending->posted = call->record->start;
        outcome.operation.flags |= outcome.operation.op != OP_NONE ? FLAG_POSTS : 0;
    }
    unlock_tables();
    add_operation(call, &outcome);
}

void begin_probe(struct call *call, int source, int tag, MPI_Comm comm, MPI_Status **status) {
    call->comm = find_comm(comm);
    describe(&call->record->operation, call->comm, OP_PROBE, source, tag, 0);
    keep_status(call, status);
}

void end_probe(struct call *call, const int *flag, const MPI_Status *status) {
    struct operation *operation = &call->record->operation;
    if (!succeeded(call))
        return;
    if (flag != NULL && !*flag) {
        operation->flags |= FLAG_POLL;
    } else if (operation->op != OP_NONE) {
        operation->peer = job_rank(call->comm, status->MPI_SOURCE);
        operation->tag = status->MPI_TAG;
    }
}

void end_matched_probe(struct call *call, const int *flag, const MPI_Message *message,
                       const MPI_Status *status) {
    struct operation *operation = &call->record->operation;
    struct request *receive = call->request;
    bool found = succeeded(call) && (flag == NULL || *flag);
    lock_tables();
    if (receive != NULL)
        finish_posting(receive);
    if (receive != NULL && found && operation->op != OP_NONE) {
        match_receive(call, receive, status->MPI_SOURCE, status->MPI_TAG);
        receive->pending->posted = call->record->start;
        receive->pending->waiter = 0;
        index_message(receive, *message);
        copy_operation(operation, &receive->pending->operation);
        operation->flags |= FLAG_POSTS;
        unlock_tables();
        return;
    }
    if (receive != NULL) {
        withdraw_receive(call, receive);
        retire_request(receive);
    }
    unlock_tables();
    /* It took no message, so it is recorded as a plain probe. */
    operation->op = operation->op != OP_NONE ? OP_PROBE : OP_NONE;
    operation->request = 0;
    operation->flags &= (uint16_t)~FLAG_UNCERTAIN;
    end_probe(call, flag, status);
}
