/* The row of a thread's totals that a call counts in: its function, site and open regions. */
#pragma once

#include "base/call_path.h"
#include "process/probe.h"

enum { SUCCESSORS = 4, CHECKS_AT_ONCE = 4 };
_Static_assert(MAX_CHECKS % CHECKS_AT_ONCE == 0, "room to fill up the last group");

/* The way from one stack to its slot. A later call has the same path if all its checks hold. */
struct shortcut {
    uint64_t conditions;
    const void *wrapper_frame;
    /* Set if Python's state of the thread may be freed. The checks begin in it. */
    bool must_ask_state;
    const void *state;
    struct slot *slot;
    /* The shortcuts of the calls that have come next, the latest first. */
    struct shortcut *next[SUCCESSORS];
    uint64_t key;
    bool lacks_path;
    const struct check *end;
    struct check checks[];
};

/* Finds the slot, or makes it. */
struct slot *find_slot(struct thread *thread, uint64_t key);
struct slot *slot_by_path(struct thread *thread, unsigned function, const void *caller,
                          const void *wrapper_frame);

/* The site of the line that the thread is at outside MPI, or 0. */
uint32_t site_of_line(struct thread *thread, const void *caller);

/* All that selects a slot beside the stack: function, open regions and epoch of code. */
static inline uint64_t conditions_now(unsigned function) {
    return function | LOAD(probe.context) << 16 | (uint64_t)LOAD(*probe.code_epoch) << 32;
}

/* No load here depends on another's value, so a frame takes a fraction of what following it would.
 */
static inline bool applies(const struct shortcut *shortcut, uint64_t conditions,
                           const void *wrapper_frame) {
    if (UNLIKELY(shortcut->conditions != conditions || shortcut->wrapper_frame != wrapper_frame ||
                 (shortcut->must_ask_state && shortcut->state != probe.python->state())))
        return false;
    const struct check *check = shortcut->checks, *end = shortcut->end;
    do {
        if (UNLIKELY(*check[0].place != check[0].value || *check[1].place != check[1].value ||
                     *check[2].place != check[2].value || *check[3].place != check[3].value))
            return false;
    } while ((check += CHECKS_AT_ONCE) != end);
    return true;
}

/* Programs repeat themselves, so a call is usually the one that followed the last call before. */
static inline struct slot *slot_of(struct thread *thread, unsigned function, const void *caller,
                                   const void *wrapper_frame) {
    if (LIKELY(thread->last_shortcut != NULL)) {
        struct shortcut *shortcut = thread->last_shortcut->next[0];
        if (LIKELY(applies(shortcut, conditions_now(function), wrapper_frame)))
            return (thread->last_shortcut = shortcut)->slot;
    }
    return slot_by_path(thread, function, caller, wrapper_frame);
}

static inline void add_to_slot(struct slot *slot, uint64_t start, uint64_t duration, uint64_t sent,
                               uint64_t received) {
    slot->calls++;
    slot->ticks += duration;
    sent += slot->sent_bytes;
    received += slot->received_bytes;
    STORE_RELAXED(slot->sent_bytes, sent);
    STORE_RELAXED(slot->received_bytes, received);
    if (UNLIKELY(duration > slot->max_ticks))
        slot->max_ticks = duration;
    if (LIKELY(start > slot->last_start))
        slot->last_start = start;
    slot->check = slot->key + slot->calls + slot->ticks + slot->max_ticks + sent + received +
                  slot->last_start;
}
