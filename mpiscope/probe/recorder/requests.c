#include "recorder/requests.h"

#include <stdlib.h>

#include "process/segment.h"
#include "recorder/checks/uses.h"

/* How far to look, each way, for the request that was written to a given variable. */
enum { SEARCH_DEPTH = 64 };

static struct request *requests, *free_list;
static struct map by_handle, by_message;

void reset_requests(void) {
    requests = free_list = NULL;
    by_handle = by_message = (struct map){0};
}

struct request *new_request(struct comm *comm, int op) {
    if (UNLIKELY(requests == NULL))
        requests = calloc(SEGMENT_MAX_PENDING, sizeof *requests);
    struct request *request = free_list;
    uint32_t used = probe.header->pending_used;
    if (LIKELY(request != NULL)) {
        free_list = request->later;
    } else if (requests != NULL && used < SEGMENT_MAX_PENDING) {
        request = &requests[used];
        request->pending = (struct pending *)segment_at(SEGMENT_PENDING_OFFSET) + used;
        STORE(probe.header->pending_used, used + 1);
    } else {
        count_loss(LOST_REQUESTS);
        return NULL;
    }
    /* Field by field: clearing the whole structure costs more than the rest of the posting. */
    request->comm = comm;
    request->op = (uint16_t)op;
    request->flags = 0;
    request->sent_bytes = request->received_bytes = request->capacity_bytes = 0;
    request->is_traffic = request->reads_status = request->persistent = false;
    request->active = request->claimed = request->cancelling = false;
    request->matched = request->finished = false;
    request->signature_key = 0;
    request->buffers = NULL;
    request->part = NULL;
    request->channel = NULL;
    request->queue = NULL;
    if (comm != NULL)
        comm->references++;
    return request;
}

void activate_request(struct call *call, struct request *request,
                      const struct operation *operation) {
    struct pending *pending = request->pending;
    request->active = true;
    request->posting_number = ++probe.header->requests;
    copy_operation(&pending->operation, operation);
    pending->operation.flags &= (uint16_t)~FLAG_POSTS;
    pending->operation.request = (uint32_t)request->posting_number;
    pending->key = call->key;
    pending->bytes = request->sent_bytes + request->capacity_bytes;
    /* A receive is posted before its call's clock starts, and the relay takes that call's start. */
    pending->posted = pending->polled = pending->waiter = 0;
}

static void free_request(struct request *request) {
    if (request->comm != NULL)
        release_comm(request->comm);
    request->later = free_list;
    free_list = request;
}

void retire_request(struct request *request) {
    request->pending->operation.op = OP_NONE;
    if (request->queue != NULL)
        request->finished = true;
    else
        free_request(request);
}

RARE void report_late_ordinal(struct call *call, struct request *receive) {
    struct outcome outcome = {.operation = receive->pending->operation};
    outcome.operation.op = OP_RECEIVE;
    outcome.operation.flags |= FLAG_NUMBERS;
    add_operation_row(call, &outcome);
    count_receive(receive);
    free_request(receive);
}

/* The requests of one handle form a ring, oldest first, and the map holds the next to claim. */
void index_request(struct request *request, const MPI_Request *variable) {
    request->handle = (uint64_t)*variable;
    request->variable = variable;
    struct request *first = map_get(&by_handle, request->handle);
    request->next_sharing = first != NULL ? first : request;
    request->previous_sharing = first != NULL ? first->previous_sharing : request;
    request->next_sharing->previous_sharing = request->previous_sharing->next_sharing = request;
    if (first == NULL)
        map_put(&by_handle, request->handle, request);
}

void unindex_request(struct request *request) {
    if (request->next_sharing == request) {
        map_take(&by_handle, request->handle);
        return;
    }
    request->next_sharing->previous_sharing = request->previous_sharing;
    request->previous_sharing->next_sharing = request->next_sharing;
    struct map_entry *entry = map_place(&by_handle, request->handle);
    if (entry->value == request)
        entry->value = request->next_sharing;
}

static struct request *written_to(struct request *first, const void *variable) {
    struct request *newer = first->previous_sharing, *older = first;
    for (int i = 0; i < SEARCH_DEPTH; i++) {
        if (newer->variable == variable && !newer->claimed)
            return newer;
        if (older->variable == variable && !older->claimed)
            return older;
        if (newer == older || newer->previous_sharing == older)
            break;
        newer = newer->previous_sharing;
        older = older->next_sharing;
    }
    return NULL;
}

struct claim claim_request(MPI_Request handle, const void *variable) {
    struct map_entry *entry = by_handle.count != 0 ? map_place(&by_handle, (uint64_t)handle) : NULL;
    struct request *first = entry != NULL ? entry->value : NULL;
    if (first == NULL)
        return (struct claim){0};
    bool alone = first->next_sharing == first;
    struct request *request = !alone && variable != NULL ? written_to(first, variable) : NULL;
    bool guessed = !alone && request == NULL;
    if (request == NULL) {
        for (request = first; request->claimed;)
            if ((request = request->next_sharing) == first)
                return (struct claim){0};
        entry->value = request->next_sharing;
    }
    request->claimed = true;
    return (struct claim){request, guessed};
}

struct request *peek_request(MPI_Request handle) {
    return map_get(&by_handle, (uint64_t)handle);
}

struct request *awaited_receive(const struct thread *thread) {
    struct request *found = NULL;
    for (uint32_t i = 0; i < probe.header->pending_used; i++) {
        const struct pending *pending = requests[i].pending;
        if (pending->operation.op == OP_RECEIVE && pending->waiter == thread->area_number + 1) {
            if (found != NULL)
                return NULL;
            found = &requests[i];
        }
    }
    return found;
}

struct request *request_written_to(const MPI_Request *variable) {
    struct request *first = peek_request(*variable);
    return first != NULL ? written_to(first, variable) : NULL;
}

void unclaim_request(struct request *request) {
    request->claimed = false;
    if (request->next_sharing == request)
        return;
    struct map_entry *entry = map_place(&by_handle, request->handle);
    if (entry->value == request->next_sharing &&
        request->posting_number < request->next_sharing->posting_number)
        entry->value = request;
}

void index_message(struct request *receive, MPI_Message handle) {
    map_put(&by_message, (uint64_t)handle, receive);
}

struct request *take_message(MPI_Message handle) {
    return map_take(&by_message, (uint64_t)handle);
}
