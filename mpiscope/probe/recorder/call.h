/* One call through the recorder: its totals, and its records in the ring. */
#pragma once

#include "process/probe.h"
#include "recorder/checks/faults.h"
#include "recorder/native_path.h"

enum { NO_PEER = -1, NO_TAG = -1, CLAIMS_IN_FRAME = 16 };

/* A request that a call waits for, tests or starts. */
struct claim {
    struct request *request;
    /* Several requests share the handle, and the call may have meant another of them. */
    bool guessed;
};

/* Field by field: a wide load of fields that were just stored one by one stalls the processor for
 * longer than the rest of the recording takes. The build keeps the compiler from merging them. */
static inline void copy_operation(struct operation *to, const struct operation *from) {
    to->comm = from->comm;
    to->peer = from->peer;
    to->tag = from->tag;
    to->ordinal = from->ordinal;
    to->request = from->request;
    to->flags = from->flags;
    STORE_RELAXED(to->op, from->op);
}

/* What happened to one operation. */
struct outcome {
    struct operation operation;
    uint64_t sent_bytes, received_bytes, capacity_bytes;
    int error;
};

/* begin_call sets the first group of fields. A family sets those of the rest that it uses. */
struct call {
    struct thread *thread;
    struct record *record; /* in the segment, so that the call shows while it is in flight */
    struct slot *slot;
    uint64_t key;
    uint64_t start;      /* 0 until the clock has been read */
    unsigned operations; /* how many add_operation has had */
    bool streamed;
    struct comm *comm;

    struct outcome first;
    struct channel *channel;
    uint32_t races;
    uint64_t bytes, signature;
    /* A collective's, and its span before the call. NULL if it has none. */
    struct use *use;
    uint64_t earlier_span;
    bool is_repeated; /* it has the arguments that its use last had */
    struct checked_buffer *buffers;
    struct request *request;
    uint64_t handle;
    bool has_target, brought_mpi_up;

    int claim_count;
    struct claim *claims;
    const MPI_Request *handles;
    MPI_Status *statuses_on_heap;
    struct claim claims_in_frame[CLAIMS_IN_FRAME];
    MPI_Status statuses_in_frame[CLAIMS_IN_FRAME];

    /* If a callback made this call: the record of the call that ran the callback. */
    struct record outer;
};

/* Both return NULL if the call is not the program's own. count_call is for trivial queries.
 *
 * A read of the clock waits for all that comes before it. If it comes `early`, the processor can
 * look up the call's line and communicator while MPI works, and the call's time includes that. */
struct thread *begin_call(struct call *call, unsigned function, const void *caller,
                          const void *wrapper_frame, bool early);
struct thread *count_call(unsigned function, const void *caller, const void *wrapper_frame);

static inline void end_query(struct thread *thread, int result) {
    if (UNLIKELY(result != MPI_SUCCESS))
        report_error(thread, thread->area->arguments.key, result);
    thread->area->arguments.key = 0;
}

static inline void start_clock(struct call *call) {
    struct thread_area *area = call->thread->area;
    STORE_RELAXED(call->record->start, LIKELY(call->start != 0) ? call->start : ticks());
    STORE(area->made, area->made + 1);
    STORE(area->depth, ++call->thread->depth);
}

/* False if the probe was detached, or the process forked, during the call. */
static inline bool stop_clock(struct call *call, int result) {
    uint64_t end = ticks();
    if (UNLIKELY(call->thread->attachment != LOAD(probe.attachment)))
        return false;
    struct record *record = call->record;
    end = end > record->start ? end : record->start;
    STORE_RELAXED(record->end, end);
    record->detail = 0;
    if (UNLIKELY(result != MPI_SUCCESS)) {
        record->error = abi_error_class(result);
        report_error(call->thread, call->key, result);
    }
    call->streamed = end - record->start >= LOAD(probe.min_ticks);
    return true;
}

void end_call(struct call *call);

static inline bool succeeded(const struct call *call) {
    return call->record->error == MPI_SUCCESS;
}

/* A call's only operation goes into the call's record. Several get a record each. */
void add_operation(struct call *call, const struct outcome *outcome);
/* Gives the operation a record of its own, even if it is the only one. */
void add_operation_row(struct call *call, const struct outcome *outcome);

/* Counts a point-to-point send in the exact totals. */
void count_traffic(struct call *call, int peer, uint64_t bytes);
