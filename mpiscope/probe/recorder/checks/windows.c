#include "recorder/checks/windows.h"

#include <stdlib.h>

#include "process/segment.h"
#include "recorder/checks/allocations.h"
#include "recorder/checks/buffers.h"
#include "recorder/checks/ranges.h"
#include "recorder/datatypes.h"
#include "recorder/lock.h"

struct window {
    uint32_t comm, ordinal;
    uint64_t unit;
    bool is_fenced;
    /* The key of the last access that only a fence can complete, or 0. */
    uint64_t unfenced_key;
    /* By rank in the window. ALL_TARGETS is locked by MPI_Win_lock_all or MPI_Win_start. */
    struct map locked, reaches;
};

static struct map windows;

void reset_windows(void) {
    windows = (struct map){0};
}

static struct reach *add_reach(const struct call *call, const struct window *window, int peer) {
    uint32_t used = probe.header->reaches_used;
    if (used == SEGMENT_MAX_REACHES) {
        report_fault(PROBLEM_UNCOMPARED, call->key, 0, 0, 0);
        return NULL;
    }
    struct reach *reach = (struct reach *)segment_at(SEGMENT_REACHES_OFFSET) + used;
    *reach = (struct reach){window->comm, window->ordinal, peer, .check = 1};
    STORE(probe.header->reaches_used, used + 1);
    return reach;
}

static void set_reach(struct reach *reach, uint64_t key, uint64_t displacement, uint64_t bytes) {
    reach->ticks = ticks();
    reach->key = key;
    reach->displacement = displacement;
    reach->bytes = bytes;
    reach->check = key + displacement + bytes;
}

static void free_window(struct window *window) {
    if (window == NULL)
        return;
    map_clear(&window->locked);
    map_clear(&window->reaches);
    free(window);
}

RARE void add_window(struct call *call, const MPI_Win *made, MPI_Aint bytes, MPI_Aint unit) {
    struct window *window = succeeded(call) ? malloc(sizeof *window) : NULL;
    if (window == NULL)
        return;
    const struct operation *made_by = &call->record->operation;
    *window = (struct window){made_by->comm, made_by->ordinal, (uint64_t)unit};
    lock_tables();
    struct reach *own = unit > 0 ? add_reach(call, window, NO_PEER) : NULL;
    if (own != NULL)
        set_reach(own, call->key, (uint64_t)unit, (uint64_t)bytes);
    free_window(map_take(&windows, (uint64_t)*made));
    if (!map_put(&windows, (uint64_t)*made, window))
        free(window);
    unlock_tables();
}

RARE void check_base(struct call *call, const void *base, MPI_Aint bytes) {
    const char *end = end_of_allocation(base);
    if (base == NULL && bytes > 0)
        report_fault(PROBLEM_NULL_BUFFER, call->key, 0, 0, 0);
    else if (end != NULL && bytes > end - (const char *)base)
        report_fault(PROBLEM_SHORT_BUFFER, call->key, 0, bytes, end - (const char *)base);
}

RARE void check_free_window(struct call *call, const MPI_Win *handle) {
    lock_tables();
    struct window *window = handle != NULL ? map_take(&windows, (uint64_t)*handle) : NULL;
    if (window != NULL && (window->unfenced_key != 0 || window->locked.count != 0))
        report_fault(PROBLEM_OPEN_EPOCH, call->key, window->unfenced_key, 0, 0);
    free_window(window);
    unlock_tables();
}

/* Takes the lock. NULL for a window that we did not see made, or a call that has failed. */
static struct window *lock_window(const struct call *call, MPI_Win handle) {
    lock_tables();
    return succeeded(call) ? map_get(&windows, (uint64_t)handle) : NULL;
}

RARE void end_fence(struct call *call, MPI_Win handle, int assertions) {
    struct window *window = lock_window(call, handle);
    if (window != NULL) {
        window->is_fenced = !(assertions & MPI_MODE_NOSUCCEED);
        window->unfenced_key = 0;
    }
    unlock_tables();
}

/* Counted, since another thread may be given a lock before we have seen this one give it up. */
static void count_locks(const struct call *call, MPI_Win handle, int target, int change) {
    struct window *window = lock_window(call, handle);
    if (window != NULL && target != MPI_PROC_NULL) {
        intptr_t count = (intptr_t)map_take(&window->locked, (uint64_t)target) + change;
        if (count > 0)
            map_put(&window->locked, (uint64_t)target, (void *)count);
    }
    unlock_tables();
}

RARE void open_epoch(struct call *call, MPI_Win handle, int target) {
    count_locks(call, handle, target, 1);
}

RARE void close_epoch(struct call *call, MPI_Win handle, int target) {
    count_locks(call, handle, target, -1);
}

/* Only the target knows its size and its unit. The unit is nearly always the same as here. */
static void extend_reach(const struct call *call, struct window *window, int target,
                         uint64_t displacement, uint64_t bytes) {
    struct reach *reach = map_get(&window->reaches, (uint64_t)target);
    if (reach == NULL && (reach = add_reach(call, window, call->record->operation.peer)) != NULL)
        map_put(&window->reaches, (uint64_t)target, reach);
    if (reach != NULL &&
        displacement * window->unit + bytes > reach->displacement * window->unit + reach->bytes)
        set_reach(reach, call->key, displacement, bytes);
}

RARE void check_access(struct call *call, MPI_Win handle, int target, MPI_Aint displacement,
                       MPI_Count count, MPI_Datatype type) {
    if (call->record->operation.peer == NO_PEER)
        return;
    MPI_Count lower, extent = 0, first = 0, bytes = 0;
    if (count > 0 && check_type(call, type) && bytes_of(1, type) != 0) {
        REAL(Type_get_extent_x)(type, &lower, &extent);
        REAL(Type_get_true_extent_x)(type, &first, &bytes);
    }
    MPI_Count end = first + bytes + (extent > 0 ? (count - 1) * extent : 0);
    struct window *window = lock_window(call, handle);
    if (window != NULL && map_get(&window->locked, (uint64_t)target) == NULL &&
        map_get(&window->locked, (uint64_t)ALL_TARGETS) == NULL) {
        if (window->is_fenced)
            window->unfenced_key = call->key;
        else
            report_fault(PROBLEM_NO_EPOCH, call->key, 0, 0, 0);
    }
    if (window != NULL && window->unit != 0 && end > 0) {
        if (displacement >= 0)
            extend_reach(call, window, target, (uint64_t)displacement, (uint64_t)end);
        else if (first <= 0)
            report_fault(PROBLEM_BEFORE_WINDOW, call->key, 0, displacement, 0);
    }
    unlock_tables();
}

RARE void check_origin(struct call *call, int op, const void *buffer, MPI_Count count,
                       MPI_Datatype type, int target, uint64_t target_bytes) {
    check_message(call, op, buffer, count, type, target);
    int64_t here = (int64_t)bytes_of(count, type), there = (int64_t)target_bytes;
    int64_t data = op == OP_SEND ? here : there, room = op == OP_SEND ? there : here;
    if (target != MPI_PROC_NULL && data > room && room > 0)
        report_fault(PROBLEM_TARGET_MISMATCH, call->key, 0, data, room);
}
