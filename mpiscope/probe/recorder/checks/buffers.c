#include "recorder/checks/buffers.h"

#include <stdlib.h>

#include "recorder/checks/allocations.h"
#include "recorder/checks/locals.h"
#include "recorder/checks/ranges.h"
#include "recorder/lock.h"
#include "recorder/slots.h"

/* Each new buffer is compared with all that are in use. */
enum { MOST_IN_USE = 4096, LOWEST_ADDRESS = 4096 };
/* Unwinding takes microseconds, which a reduction of one number is not worth. */
enum { LONGEST_SCALAR = 16 };

struct checked_buffer {
    struct checked_buffer *next; /* of the same call or request */
    struct ranges *ranges;
    uint64_t key, checksum;
    const void *owner;           /* Python's object, if that is known */
    const struct thread *thread; /* if it lies on that thread's stack */
    bool receives, has_checksum;
    int place; /* among those in use, or -1 */
};

static struct {
    intptr_t start, end;
    struct checked_buffer *buffer;
} in_use[MOST_IN_USE];
static int in_use_count;
/* Rises whenever a request gets buffers. */
static uint64_t kept_count = 1;

void reset_buffers(void) {
    in_use_count = 0;
}

bool has_buffers_in_use(void) {
    return LOAD(in_use_count) > 0;
}

static void check_against_those_in_use(const struct checked_buffer *buffer, uint64_t key) {
    intptr_t start = start_of(buffer->ranges), end = end_of(buffer->ranges);
    for (int i = 0; i < in_use_count; i++) {
        const struct checked_buffer *other = in_use[i].buffer;
        if (in_use[i].end <= start || in_use[i].start >= end ||
            !(buffer->receives || other->receives))
            continue;
        uint64_t shared = shared_bytes(buffer->ranges, other->ranges);
        int problem = !buffer->receives ? PROBLEM_SEND_FROM_RECEIVE
                      : other->receives ? PROBLEM_RECEIVE_INTO_RECEIVE
                                        : PROBLEM_RECEIVE_INTO_SEND;
        if (shared != 0) {
            report_fault(problem, key, other->key, (int64_t)shared, 0);
            return;
        }
    }
}

/* Asking the kernel takes longer than the checksum, and an owner's release would have been seen. */
static bool can_read(const struct checked_buffer *buffer) {
    return buffer->owner != NULL || is_readable(buffer->ranges);
}

static void begin_use(struct checked_buffer *buffer, bool is_new) {
    /* A persistent request's owner may have gone unseen, while that was not active. */
    buffer->has_checksum =
        !buffer->receives && (is_new ? can_read(buffer) : is_readable(buffer->ranges));
    if (in_use_count == MOST_IN_USE || (!buffer->receives && !buffer->has_checksum))
        report_fault(PROBLEM_UNREAD, buffer->key, 0, 0, 0);
    if (in_use_count == MOST_IN_USE)
        return;
    buffer->checksum = buffer->has_checksum ? checksum_of(buffer->ranges) : 0;
    in_use[in_use_count].start = start_of(buffer->ranges);
    in_use[in_use_count].end = end_of(buffer->ranges);
    in_use[in_use_count].buffer = buffer;
    buffer->place = in_use_count;
    STORE(in_use_count, in_use_count + 1);
}

static void end_use(struct checked_buffer *buffer) {
    if (buffer->place < 0)
        return;
    STORE(in_use_count, in_use_count - 1);
    in_use[buffer->place] = in_use[in_use_count];
    in_use[buffer->place].buffer->place = buffer->place;
    buffer->place = -1;
}

static void free_buffers(struct checked_buffer **list) {
    for (struct checked_buffer *buffer; (buffer = *list) != NULL; free(buffer)) {
        *list = buffer->next;
        end_use(buffer);
        free(buffer->ranges);
    }
}

/* Returns the object that owns all of the memory, if that is known. */
static const void *check_size(const struct call *call, const void *address,
                              const struct ranges *ranges, bool is_local, int problem) {
    const struct array *array = probe.python != NULL ? probe.python->array_at(address) : NULL;
    const char *end = array != NULL ? array->end : end_of_allocation(address);
    if (is_local && ranges->count == 1 && end_of(ranges) - start_of(ranges) > LONGEST_SCALAR)
        end = end_of_frame((const void *)start_of(ranges));
    if (start_of(ranges) >= 0 && start_of(ranges) < LOWEST_ADDRESS)
        report_fault(PROBLEM_NULL_BUFFER, call->key, 0, 0, 0);
    /* A struct's displacements may lead to other objects. */
    else if (end != NULL && end_of(ranges) > (intptr_t)end &&
             (ranges->count == 1
                  ? start_of(ranges) < (intptr_t)end
                  : array != NULL && end_of(ranges) - (intptr_t)end <= end - (const char *)address))
        report_fault(problem, call->key, 0, end_of(ranges) - (intptr_t)address,
                     end - (const char *)address);
    bool is_inside = start_of(ranges) >= (intptr_t)address && end_of(ranges) <= (intptr_t)end;
    return array != NULL && is_inside ? array->owner : NULL;
}

static void check_buffer(struct call *call, bool receives, const void *address, MPI_Count count,
                         MPI_Datatype type, int problem_if_short) {
    struct ranges *ranges = ranges_of(call, address, count, type);
    struct checked_buffer *buffer = ranges != NULL ? malloc(sizeof *buffer) : NULL;
    if (buffer == NULL) {
        free(ranges);
        return;
    }
    *buffer = (struct checked_buffer){call->buffers, ranges, call->key, .receives = receives,
                                      .place = -1};
    if (start_of(ranges) > (intptr_t)call && is_on_stack(call->thread, (intptr_t)call) &&
        is_on_stack(call->thread, start_of(ranges)))
        buffer->thread = call->thread;
    buffer->owner = check_size(call, address, ranges, buffer->thread != NULL, problem_if_short);
    if (receives && ranges->overlap_themselves)
        report_fault(PROBLEM_SELF_OVERLAP, call->key, 0, 0, 0);
    uint64_t shared = buffer->next != NULL ? shared_bytes(ranges, buffer->next->ranges) : 0;
    if (shared != 0 && start_of(ranges) >= LOWEST_ADDRESS)
        report_fault(PROBLEM_ALIASED, call->key, 0, (int64_t)shared, 0);
    call->buffers = buffer;
    /* A persistent request uses its buffer only once it is started. */
    if (strstr(functions[call->key & 0xffff].name, "_init") == NULL) {
        lock_tables();
        check_against_those_in_use(buffer, call->key);
        unlock_tables();
    }
}

RARE void check_message(struct call *call, int op, const void *buffer, MPI_Count count,
                        MPI_Datatype type, int peer) {
    if (peer != MPI_PROC_NULL)
        check_buffer(call, op == OP_RECEIVE, buffer, count, type,
                     op == OP_RECEIVE ? PROBLEM_SHORT_RECEIVE_BUFFER : PROBLEM_SHORT_BUFFER);
}

static void check_side(struct call *call, bool receives, struct blocks side) {
    if (side.of == NULL || side.of->buffer == MPI_IN_PLACE)
        return;
    /* Of blocks with displacements, only the datatypes are checked. */
    if (side.of->count_bytes == 0)
        check_buffer(call, receives, side.of->buffer, side.of->count * side.count, side.of->type,
                     PROBLEM_SHORT_BUFFER);
    for (int i = side.first; side.of->counts != NULL && i < side.first + side.count; i++)
        if (count_at(side.of, i) > 0 && !check_type(call, type_at(side.of, i)))
            break;
}

RARE void check_blocks(struct call *call, struct blocks out, struct blocks in) {
    check_side(call, false, out);
    check_side(call, true, in);
}

RARE void keep_buffers(struct call *call, const MPI_Request *variable) {
    if (probe.python != NULL)
        probe.python->forget_arrays();
    if (call->buffers == NULL)
        return;
    lock_tables();
    struct request *request =
        variable != NULL && succeeded(call) ? request_written_to(variable) : NULL;
    if (request != NULL && request->buffers == NULL) {
        request->buffers = call->buffers;
        kept_count++;
        for (struct checked_buffer *each = call->buffers; each && !request->persistent;
             each = each->next)
            begin_use(each, true);
    } else {
        free_buffers(&call->buffers);
    }
    unlock_tables();
}

RARE void check_start(struct call *call, struct request *request) {
    if (!request->persistent || request->part != NULL) {
        uint64_t made_key = request->persistent ? request->signature_key : request->pending->key;
        report_fault(request->persistent ? PROBLEM_STARTED_TWICE : PROBLEM_NOT_PERSISTENT,
                     call->key, made_key, 0, 0);
        return;
    }
    for (struct checked_buffer *each = request->buffers; each != NULL; each = each->next) {
        end_use(each);
        check_against_those_in_use(each, each->key);
    }
    for (struct checked_buffer *each = request->buffers; each != NULL; each = each->next)
        begin_use(each, false);
}

/* The wrapper's `call` lies below all that the program has on the stack. */
static void verify(const struct call *call, const struct checked_buffer *buffer) {
    if (buffer->thread == call->thread && start_of(buffer->ranges) < (intptr_t)(call + 1) &&
        is_on_stack(call->thread, (intptr_t)call))
        report_fault(PROBLEM_OUT_OF_SCOPE, buffer->key, call->key, 0, 0);
    else if (buffer->has_checksum && !can_read(buffer))
        report_fault(PROBLEM_FREED, buffer->key, 0, 0, 0);
    else if (buffer->has_checksum && checksum_of(buffer->ranges) != buffer->checksum)
        report_fault(PROBLEM_MODIFIED, buffer->key, call->key, 0, 0);
}

/* Where requests share a handle, the program may have meant any of them. All were pending until
 * now, and any may be over from now on. */
RARE void end_buffers(const struct call *call, struct request *request) {
    struct request *sharing = request;
    /* A full turn for each of thousands that are completed together would take quadratic time. */
    if (request->buffers == NULL && request->buffers_ended_at == kept_count)
        return;
    do {
        for (struct checked_buffer *each = sharing->buffers; each != NULL; each = each->next) {
            if (call != NULL && each->place >= 0)
                verify(call, each);
            end_use(each);
        }
        if (!sharing->persistent)
            free_buffers(&sharing->buffers);
        sharing->buffers_ended_at = kept_count;
    } while ((sharing = sharing->next_sharing) != request);
}

RARE void forget_buffers(struct request *request) {
    end_buffers(NULL, request);
    free_buffers(&request->buffers);
}

void on_release(const void *start, size_t bytes, const void *caller) {
    if (!has_buffers_in_use() || !is_watched())
        return;
    struct thread *thread = current_thread;
    bool is_known = thread != NULL && thread->attachment == LOAD(probe.attachment);
    /* The call that completes a request may free its buffer, as may a callback. */
    bool is_fault =
        LOAD(probe.life) == LIFE_MPI_UP && caller != NULL && !(is_known && thread->depth > 0);
    for (uint64_t key = 1; key != 0;) {
        key = 0;
        lock_tables();
        for (int i = 0; i < in_use_count && key == 0; i++) {
            struct checked_buffer *buffer = in_use[i].buffer;
            if ((size_t)(in_use[i].start - (intptr_t)start) < bytes || buffer->owner == start) {
                key = buffer->key;
                buffer->owner = NULL;
                end_use(buffer);
            }
        }
        unlock_tables();
        if (key != 0 && is_fault)
            report_fault(PROBLEM_FREED, key,
                         is_known ? (uint64_t)site_of_line(thread, caller) << 32 | FN_NONE : 0, 0,
                         0);
    }
}
