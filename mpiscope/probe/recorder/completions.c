#include <stdlib.h>

#include "recorder/checks/buffers.h"
#include "recorder/checks/uses.h"
#include "recorder/messages.h"

struct request *track_request(struct call *call, const MPI_Request *variable, bool reads_status) {
    struct record *record = call->record;
    if (variable != NULL && *variable == MPI_REQUEST_NULL)
        return NULL;
    lock_tables();
    struct request *request = new_request(call->comm, record->operation.op);
    if (request != NULL) {
        request->sent_bytes = record->sent_bytes;
        request->capacity_bytes = record->detail;
        request->reads_status = reads_status;
        activate_request(call, request, &record->operation);
        request->pending->posted = record->start;
        if (variable != NULL)
            index_request(request, variable);
        if (record->operation.op != OP_NONE)
            record->operation.request = (uint32_t)request->posting_number;
    }
    unlock_tables();
    return request;
}

struct outcome complete_request(struct call *call, struct request *request,
                                const MPI_Status *status, int error) {
    bool has_status = status != NULL && status != MPI_STATUS_IGNORE;
    bool happened = error == MPI_SUCCESS || error == MPI_ERR_TRUNCATE;
    bool cancelled = UNLIKELY(request->cancelling) && has_status && abi_status_cancelled(status);
    uint64_t received = 0;
    if (request->reads_status && has_status && happened && !cancelled) {
        received = abi_status_bytes(status);
        received = received < request->capacity_bytes ? received : request->capacity_bytes;
    }
    if (request->op == OP_RECEIVE && has_status && happened && !cancelled) {
        match_receive(call, request, status->MPI_SOURCE, status->MPI_TAG);
        request->signature = cut_signature(request->signature, received);
        if (LIKELY(request->queue == NULL))
            count_receive(request);
    } else if (request->op == OP_RECEIVE) {
        request->signature_key = 0;
        withdraw_receive(call, request);
    }

    struct outcome outcome = outcome_of(request);
    outcome.received_bytes = received;
    outcome.error = error;
    bool never_posted = request->op == OP_RECEIVE && !request->matched && !request->pending->posted;
    if (request->op == OP_NONE || never_posted) {
        outcome.operation.op = OP_NONE;
        outcome.operation.request = 0;
    } else {
        outcome.operation.flags |= FLAG_COMPLETES | (cancelled ? FLAG_CANCELLED : 0);
    }
    retire_request(request);
    return outcome;
}

int allocate_claims(struct call *call, int count) {
    call->claims = call->claims_in_frame;
    call->statuses_on_heap = NULL;
    if (count > CLAIMS_IN_FRAME && (call->claims = malloc(count * sizeof *call->claims)) == NULL) {
        count = 0;
        count_loss(LOST_REQUESTS);
    }
    return call->claim_count = count > 0 ? count : 0;
}

void free_claims(struct call *call) {
    if (UNLIKELY(call->claims != call->claims_in_frame)) {
        free(call->claims);
        free(call->statuses_on_heap);
    }
}

static void set_waiter(struct request *request, uint64_t waiter) {
    request->pending->waiter = waiter;
    if (UNLIKELY(request->part != NULL))
        request->part->pending->waiter = waiter;
}

static void keep_statuses(struct call *call, MPI_Status **statuses, int count) {
    if (*statuses != MPI_STATUS_IGNORE)
        return;
    if (count <= CLAIMS_IN_FRAME) {
        for (int i = 0; i < count; i++)
            call->statuses_in_frame[i] = (MPI_Status){.MPI_SOURCE = MPI_PROC_NULL};
        *statuses = call->statuses_in_frame;
    } else if ((call->statuses_on_heap = calloc(count, sizeof **statuses)) != NULL) {
        *statuses = call->statuses_on_heap;
    } else {
        count_loss(LOST_REQUESTS);
    }
}

/* The requests are looked up before the call: once it returns, their handles may be another's. */
void begin_completion(struct call *call, int count, const MPI_Request *requests,
                      MPI_Status **statuses, int status_count) {
    int claim_count = allocate_claims(call, requests != NULL ? count : 0);
    call->handles = requests;
    bool needs_status = false;
    lock_tables();
    for (int i = 0; i < claim_count; i++) {
        call->claims[i] = claim_request(requests[i], count == 1 ? requests : NULL);
        struct request *request = call->claims[i].request;
        if (UNLIKELY(request == NULL)) {
            /* While the call lasts, this shows that it waits for more than its pending rows. */
            if (requests[i] != MPI_REQUEST_NULL)
                call->record->operation.op = OP_OTHER;
            continue;
        }
        set_waiter(request, call->thread->area_number + 1);
        needs_status |= request->reads_status | request->cancelling;
    }
    unlock_tables();
    if (needs_status && statuses != NULL)
        keep_statuses(call, statuses, status_count);
}

static void report(struct call *call, struct request *request, const MPI_Status *status, int error,
                   bool guessed) {
    struct outcome outcome = complete_request(call, request, status, error);
    if (outcome.operation.op == OP_NONE)
        return;
    if (guessed)
        add_operation_row(call, &outcome);
    else
        add_operation(call, &outcome);
}

/* Without a status, the size and the wildcards of an MPI_Isendrecv stay unknown. */
static const MPI_Status *status_of_exchange(struct request *receive, const MPI_Status *status,
                                            MPI_Status *assumed) {
    if (has_isendrecv_status(probe.vendor))
        return status;
    if (receive->capacity_bytes != 0)
        count_loss(LOST_REQUESTS);
    *assumed = (MPI_Status){.MPI_SOURCE = receive->rank, .MPI_TAG = receive->tag};
    return assumed;
}

static void complete_claim(struct call *call, int index, const MPI_Status *status, int error) {
    struct claim *claim = index >= 0 && index < call->claim_count ? &call->claims[index] : NULL;
    struct request *request = claim != NULL ? claim->request : NULL;
    if (request == NULL)
        return;
    if (UNLIKELY(probe.checks_buffers))
        end_buffers(call, request);
    struct request *part = request->part;
    request->part = NULL;
    if (UNLIKELY(part != NULL))
        report(call, part, status, error, claim->guessed);
    if (UNLIKELY(request->persistent)) {
        request->cancelling = false;
        return;
    }
    claim->request = NULL;
    unindex_request(request);
    MPI_Status assumed;
    if (UNLIKELY(part != NULL) && request->op == OP_RECEIVE && status != NULL)
        status = status_of_exchange(request, status, &assumed);
    report(call, request, status, error, claim->guessed);
}

static const MPI_Status *status_at(const MPI_Status *statuses, int index) {
    return statuses != MPI_STATUS_IGNORE && statuses != NULL ? &statuses[index] : NULL;
}

static bool was_freed(const struct call *call, int index) {
    return index >= 0 && index < call->claim_count && call->handles[index] == MPI_REQUEST_NULL;
}

/* For a call that completes several: MPI_ERR_PENDING if this one has not completed. */
static int error_at(const struct call *call, int index, const MPI_Status *status) {
    int error = call->record->error;
    if (error == MPI_ERR_IN_STATUS && status != NULL)
        return abi_error_class(status->MPI_ERROR);
    return error == MPI_SUCCESS || was_freed(call, index) ? error : MPI_ERR_PENDING;
}

/* Unclaims the requests that did not complete, and releases the lock. */
static void finish(struct call *call, bool failed_poll) {
    for (int i = call->claim_count - 1; i >= 0; i--) {
        struct request *request = call->claims[i].request;
        if (request == NULL)
            continue;
        set_waiter(request, 0);
        request->pending->polled = call->record->end;
        if (request->part != NULL)
            request->part->pending->polled = call->record->end;
        unclaim_request(request);
    }
    unlock_tables();
    free_claims(call);
    if (call->operations == 0)
        call->record->operation.op = OP_NONE;
    if (failed_poll)
        call->record->operation.flags |= FLAG_POLL;
}

void end_one(struct call *call, const int *flag, const int *index, const MPI_Status *status) {
    int error = call->record->error;
    bool failed_poll = error == MPI_SUCCESS && flag != NULL && !*flag;
    lock_tables();
    if (LIKELY(error == MPI_SUCCESS) || error == MPI_ERR_TRUNCATE) {
        if (!failed_poll)
            complete_claim(call, index != NULL ? *index : 0, status, error);
    } else {
        for (int i = 0; i < call->claim_count; i++)
            if (was_freed(call, i))
                complete_claim(call, i, status, error);
    }
    finish(call, failed_poll);
}

void end_all(struct call *call, const int *flag, const MPI_Status *statuses) {
    bool failed_poll = succeeded(call) && flag != NULL && !*flag;
    lock_tables();
    for (int i = 0; i < call->claim_count && !failed_poll; i++) {
        int error = error_at(call, i, status_at(statuses, i));
        if (error != MPI_ERR_PENDING)
            complete_claim(call, i, status_at(statuses, i), error);
    }
    finish(call, failed_poll);
}

void end_some(struct call *call, const int *count, const int *indices, const MPI_Status *statuses) {
    bool answered = succeeded(call) || call->record->error == MPI_ERR_IN_STATUS;
    lock_tables();
    for (int i = 0; answered && i < *count && i < call->claim_count; i++) {
        int error = error_at(call, indices[i], status_at(statuses, i));
        if (error != MPI_ERR_PENDING)
            complete_claim(call, indices[i], status_at(statuses, i), error);
    }
    finish(call, answered && *count == 0);
}

void end_get_status(struct call *call, const int *found) {
    lock_tables();
    /* Their buffers may be the program's again. */
    for (int i = 0; probe.checks_buffers && succeeded(call) && *found && i < call->claim_count; i++)
        if (call->claims[i].request != NULL)
            end_buffers(NULL, call->claims[i].request);
    finish(call, succeeded(call) && *found == 0);
}

void end_poll(struct call *call, const int *flag) {
    if (succeeded(call) && !*flag)
        call->record->operation.flags |= FLAG_POLL;
}

void begin_cancel(struct call *call, const MPI_Request *handle) {
    if (handle == NULL)
        return;
    lock_tables();
    struct request *request = peek_request(*handle);
    if (request != NULL) {
        request->cancelling = true;
        struct request *posting = request->persistent ? request->part : request;
        if (posting != NULL) {
            posting->cancelling = true;
            posting->pending->operation.flags |= FLAG_CANCELLING;
            call->record->operation.comm = posting->pending->operation.comm;
            /* Its channel has counted a message that may never arrive. */
            if (posting->op == OP_SEND)
                mark_counts_unverified(posting->comm);
        }
    }
    unlock_tables();
}

/* After MPI_Request_free the operation goes on, but no call will show its end. */
static void retire_unfinished(struct call *call, struct request *request) {
    request->signature_key = 0;
    if (request->op == OP_RECEIVE && request->active && !request->matched) {
        /* A cancelled one most likely took no message, and a wildcard took one of some channel. */
        if (request->channel != NULL && !request->cancelling) {
            match_receive(call, request, request->rank, request->tag);
        } else {
            withdraw_receive(call, request);
            mark_receives_uncertain(request->comm);
        }
    }
    if (request->active && request->op != OP_NONE) {
        struct outcome outcome = {.operation = request->pending->operation};
        outcome.operation.flags |= FLAG_FREED;
        add_operation(call, &outcome);
        if (request->reads_status && !request->cancelling)
            count_loss(LOST_REQUESTS);
    }
    retire_request(request);
}

void end_request_free(struct call *call) {
    lock_tables();
    struct request *request = succeeded(call) && call->claim_count ? call->claims[0].request : NULL;
    if (request != NULL) {
        call->claims[0].request = NULL;
        if (probe.checks_buffers)
            forget_buffers(request);
        unindex_request(request);
        if (request->part != NULL)
            retire_unfinished(call, request->part);
        retire_unfinished(call, request);
    }
    finish(call, false);
}
