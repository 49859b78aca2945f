#include "recorder/call.h"

#include "process/relay.h"
#include "recorder/checks/permissions.h"
#include "recorder/prepare.h"
#include "recorder/slots.h"

enum { PREFETCHED_RECORDS = 8 };

/* Only on the slow path can a call be one that its thread may not make. */
static NOINLINE struct slot *slot_on_slow_path(struct thread *thread, unsigned function,
                                               const void *caller, const void *wrapper_frame) {
    struct slot *slot = slot_of(thread, function, caller, wrapper_frame);
    thread->area->arguments.key = slot->key;
    check_permission(thread, slot->key);
    return slot;
}

struct thread *count_call(unsigned function, const void *caller, const void *wrapper_frame) {
    struct thread *thread = current_thread;
    struct slot *slot;
    if (is_on_fast_path(thread))
        slot = slot_of(thread, function, caller, wrapper_frame);
    else if ((thread = prepare_to_record(false, caller)) != NULL)
        slot = slot_on_slow_path(thread, function, caller, wrapper_frame);
    else
        return NULL;
    thread->area->arguments.key = slot->key;
    slot->calls++;
    slot->check++;
    thread->area->made++;
    STORE_RELAXED(thread->area->filtered, thread->area->filtered + 1);
    return thread;
}

struct thread *begin_call(struct call *call, unsigned function, const void *caller,
                          const void *wrapper_frame, bool early) {
    struct thread *thread = current_thread;
    uint64_t start = 0;
    if (is_on_fast_path(thread)) {
        start = early ? ticks() : 0;
        call->slot = slot_of(thread, function, caller, wrapper_frame);
    } else if ((thread = prepare_to_record(true, caller)) != NULL) {
        if (thread->depth > 0)
            call->outer = thread->area->current;
        call->slot = slot_on_slow_path(thread, function, caller, wrapper_frame);
    } else {
        return NULL;
    }
    struct record *record = &thread->area->current;
    call->thread = thread;
    call->record = record;
    /* The time to look up a new site must not count in the call. */
    call->start = LIKELY(call->slot->calls != 0) ? start : 0;
    thread->area->arguments.key = call->key = call->slot->key;
    call->operations = 0;
    call->comm = NULL;
    /* The times stay those of the last call until this one starts. */
    record->sent_bytes = record->received_bytes = record->detail = 0;
    record->operation = (struct operation){.peer = NO_PEER, .tag = NO_TAG};
    record->repeats = 1;
    record->slot = (uint32_t)(call->slot - thread->slots);
    record->error = MPI_SUCCESS;
    return thread;
}

static inline void append(struct thread *thread, const struct record *record, uint32_t seq) {
    struct thread_area *area = thread->area;
    uint64_t head = area->head;
    struct record *place = &thread->ring[head & thread->ring_mask];
    place->start = record->start;
    place->end = record->end;
    place->sent_bytes = record->sent_bytes;
    place->received_bytes = record->received_bytes;
    place->detail = record->detail;
    copy_operation(&place->operation, &record->operation);
    place->seq = seq;
    place->repeats = record->repeats;
    place->slot = record->slot;
    place->error = record->error;
    /* The relay's reads have taken these cache lines from this core. */
    uintptr_t ahead = (uintptr_t)place + PREFETCHED_RECORDS * sizeof *place;
    __builtin_prefetch((const void *)ahead, 1);
    __builtin_prefetch((const void *)(ahead + 64), 1);
    /* Publish head last, so that a reader never sees half a record, and before the next record is
     * written, so that a reader can tell what was overwritten. */
    STORE(area->head, head + 1);
    __atomic_thread_fence(__ATOMIC_RELEASE);
    /* Wake the relay each time that another quarter of the ring is unread. */
    uint64_t quarter = thread->ring_mask / 4;
    if (UNLIKELY(((head - LOAD(area->tail)) & quarter) == quarter))
        mpiscope_wake_relay();
}

static inline void push(struct thread *thread, const struct record *record) {
    struct thread_area *area = thread->area;
    if (UNLIKELY(area->open_poll.repeats != 0)) {
        append(thread, &area->open_poll, area->open_poll.seq);
        STORE(area->open_poll.repeats, 0);
    }
    append(thread, record, (uint32_t)area->streamed);
}

static NOINLINE void push_poll(struct thread *thread, const struct record *poll) {
    struct record *open = &thread->area->open_poll;
    if (open->repeats != 0 && open->repeats < INT32_MAX && open->slot == poll->slot &&
        memcmp(&open->operation, &poll->operation, sizeof poll->operation) == 0) {
        open->detail += poll->start > open->end ? poll->start - open->end : 0;
        open->end = poll->end;
        STORE(open->repeats, open->repeats + 1);
        return;
    }
    if (open->repeats != 0)
        append(thread, open, open->seq);
    STORE(open->repeats, 0);
    struct record first = *poll;
    first.seq = (uint32_t)thread->area->streamed;
    first.repeats = 0;
    *open = first;
    STORE(open->repeats, 1);
}

static NOINLINE void push_operation(struct call *call, const struct outcome *outcome) {
    if (!call->streamed)
        return;
    push(call->thread, &(struct record){.start = call->record->start,
                                        .end = call->record->end,
                                        .sent_bytes = outcome->sent_bytes,
                                        .received_bytes = outcome->received_bytes,
                                        .detail = outcome->capacity_bytes,
                                        .operation = outcome->operation,
                                        .slot = call->record->slot,
                                        .error = outcome->error});
}

void add_operation_row(struct call *call, const struct outcome *outcome) {
    push_operation(call, outcome);
    call->record->sent_bytes += outcome->sent_bytes;
    call->record->received_bytes += outcome->received_bytes;
}

void add_operation(struct call *call, const struct outcome *outcome) {
    struct record *record = call->record;
    if (call->operations++ == 0) {
        copy_operation(&record->operation, &outcome->operation);
        record->sent_bytes += outcome->sent_bytes;
        record->received_bytes += outcome->received_bytes;
        record->detail = outcome->capacity_bytes;
        call->first.sent_bytes = outcome->sent_bytes;
        call->first.received_bytes = outcome->received_bytes;
        call->first.error = outcome->error;
        return;
    }
    if (call->operations == 2) {
        copy_operation(&call->first.operation, &record->operation);
        call->first.capacity_bytes = record->detail;
        push_operation(call, &call->first);
        record->operation =
            (struct operation){.comm = record->operation.comm, .peer = NO_PEER, .tag = NO_TAG};
        record->detail = 0;
    }
    if (record->operation.comm != outcome->operation.comm)
        record->operation.comm = 0;
    add_operation_row(call, outcome);
}

void count_traffic(struct call *call, int peer, uint64_t bytes) {
    uint64_t size_class = bytes != 0 ? 64 - (uint64_t)__builtin_clzll(bytes) : 0;
    uint64_t key =
        (SEGMENT_TRAFFIC + size_class) | (call->key & 0xffff0000) | (uint64_t)(peer + 1) << 32;
    /* The duration tells the relay how long before its last look the first send may have begun. */
    const struct record *record = call->record;
    add_to_slot(find_slot(call->thread, key), record->start, record->end - record->start, bytes, 0);
}

void end_call(struct call *call) {
    struct thread *thread = call->thread;
    struct thread_area *area = thread->area;
    const struct record *record = call->record;
    uint64_t duration = record->end - record->start;
    add_to_slot(call->slot, record->start, duration, record->sent_bytes, record->received_bytes);

    bool failed_poll = record->operation.flags & FLAG_POLL;
    if (UNLIKELY(failed_poll)) {
        if (area->polls++ == 0) {
            area->polling_since = record->start;
            area->polled_ticks = 0;
        }
        area->polled_ticks += duration;
        area->failed_polls++;
    } else {
        area->polls = 0;
        area->progress++;
    }

    if (LIKELY(call->streamed)) {
        if (UNLIKELY(failed_poll))
            push_poll(thread, record);
        else
            push(thread, record);
        STORE_RELAXED(area->streamed, area->streamed + 1);
    } else {
        STORE_RELAXED(area->filtered, area->filtered + 1);
    }

    area->arguments.key = 0;
    uint16_t depth = --thread->depth;
    if (UNLIKELY(depth > 0))
        *call->record = call->outer;
    else
        STORE(area->mpi_ticks, area->mpi_ticks + duration);
    STORE(area->depth, depth);
}
