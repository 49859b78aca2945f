#include "recorder/requests.h"

#include <stdlib.h>

#include "process/segment.h"
#include "recorder/checks/uses.h"

/* How far to look, each way, for the request that was written to a given variable. */
enum { SEARCH_DEPTH = 64 };
enum { BUCKET_BITS = 14 };

static struct request *requests, *free_list;
/* The requests of one handle form a ring, oldest first, and a bucket lists the next to claim of
 * each ring. Handles come and go with every message, and a map is slower at both. */
static struct request *buckets[1 << BUCKET_BITS];
static struct map by_message;

void reset_requests(void) {
    requests = free_list = NULL;
    memset(buckets, 0, sizeof buckets);
    by_message = (struct map){0};
}

static RARE struct request *add_request(void) {
    uint32_t used = probe.header->pending_used;
    if (requests == NULL)
        requests = calloc(SEGMENT_MAX_PENDING, sizeof *requests);
    if (requests == NULL || used >= SEGMENT_MAX_PENDING) {
        count_loss(LOST_REQUESTS);
        return NULL;
    }
    requests[used].pending = (struct pending *)segment_at(SEGMENT_PENDING_OFFSET) + used;
    STORE(probe.header->pending_used, used + 1);
    return &requests[used];
}

struct request *new_request(struct comm *comm, int op) {
    struct request *request = free_list;
    if (LIKELY(request != NULL))
        free_list = request->later;
    else if ((request = add_request()) == NULL)
        return NULL;
    memset(request, 0, offsetof(struct request, pending));
    request->comm = comm;
    request->op = (uint16_t)op;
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
    STORE_RELAXED(pending->key, call->key);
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
    STORE_RELAXED(request->pending->operation.op, OP_NONE);
    if (UNLIKELY(request->queue != NULL))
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

/* The link to the handle's ring, or the NULL at the end of its bucket. */
static inline struct request **ring_of(uint64_t handle) {
    struct request **link = &buckets[hash_index(handle, BUCKET_BITS)];
    while (*link != NULL && UNLIKELY((*link)->handle != handle))
        link = &(*link)->next_in_bucket;
    return link;
}

/* Makes another request of the ring the next to claim. */
static void turn_ring(struct request **link, struct request *first) {
    first->next_in_bucket = (*link)->next_in_bucket;
    *link = first;
}

void index_request(struct request *request, const MPI_Request *variable) {
    request->handle = (uint64_t)*variable;
    request->variable = variable;
    struct request **link = ring_of(request->handle), *first = *link;
    if (LIKELY(first == NULL)) {
        request->next_in_bucket = NULL;
        *link = request->next_sharing = request->previous_sharing = request;
        return;
    }
    request->next_sharing = first;
    request->previous_sharing = first->previous_sharing;
    first->previous_sharing = request->previous_sharing->next_sharing = request;
}

void unindex_request(struct request *request) {
    struct request **link = ring_of(request->handle);
    if (LIKELY(request->next_sharing == request)) {
        *link = request->next_in_bucket;
        return;
    }
    request->next_sharing->previous_sharing = request->previous_sharing;
    request->previous_sharing->next_sharing = request->next_sharing;
    if (*link == request)
        turn_ring(link, request->next_sharing);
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

static struct claim claim_of_several(struct request **link, const void *variable) {
    struct request *first = *link;
    struct request *request = variable != NULL ? written_to(first, variable) : NULL;
    bool guessed = request == NULL;
    if (guessed) {
        for (request = first; request->claimed;)
            if ((request = request->next_sharing) == first)
                return (struct claim){0};
        turn_ring(link, request->next_sharing);
    }
    request->claimed = true;
    return (struct claim){request, guessed};
}

struct claim claim_request(MPI_Request handle, const void *variable) {
    struct request **link = ring_of((uint64_t)handle), *request = *link;
    if (UNLIKELY(request != NULL && request->next_sharing != request))
        return claim_of_several(link, variable);
    if (UNLIKELY(request == NULL || request->claimed))
        return (struct claim){0};
    request->claimed = true;
    return (struct claim){request, false};
}

struct request *peek_request(MPI_Request handle) {
    return *ring_of((uint64_t)handle);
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
    struct request **link = ring_of(request->handle);
    if (*link == request->next_sharing &&
        request->posting_number < request->next_sharing->posting_number)
        turn_ring(link, request);
}

void index_message(struct request *receive, MPI_Message handle) {
    map_put(&by_message, (uint64_t)handle, receive);
}

struct request *take_message(MPI_Message handle) {
    return map_take(&by_message, (uint64_t)handle);
}
