/* The row of a thread's totals that a call counts in: its function, site and open regions. */
#pragma once

#include "base/map.h"
#include "process/probe.h"

/* sites.c */
void reset_sites(void);
/* A new site is noted before this returns, since its first call may hang. That call came by way of
 * an installed package's `package_file`, if not NULL, and returns to `address`. */
uint32_t name_site(const char *file, int line, const char *caller, const char *package_file,
                   const void *address);
/* The site of a return address, in a compiled program. */
uint32_t native_site(struct thread *thread, const void *address);

/* Finds the slot, or makes it. */
struct slot *find_slot(struct thread *thread, uint64_t key);
struct slot *slot_by_site(struct thread *thread, unsigned function, const void *caller);

static inline const char *follow(const char *structure, size_t offset) {
    return *(const char *const *)(structure + offset);
}

/* The instruction that a Python thread is at, or NULL. */
static inline const void *instruction_of(const char *state) {
    /* Before 3.13 the thread's state leads to its frame by way of another structure. */
    if (PYTHON_VERSION_BUILT < 0x030d &&
        UNLIKELY((state = follow(state, probe.frames.to_holder)) == NULL))
        return NULL;
    const char *frame = follow(state, probe.frames.to_frame);
    return LIKELY(frame != NULL) ? follow(frame, probe.frames.to_instruction) : NULL;
}

/* All that selects a slot beside the instruction: function, open regions and epoch of code. */
static inline uint64_t conditions_now(unsigned function) {
    return function | LOAD(probe.context) << 16 | (uint64_t)LOAD(*probe.frames.epoch) << 32;
}

static inline struct shortcut *shortcut_at(struct thread *thread, const void *instruction,
                                           uint64_t conditions) {
    uintptr_t hash = (uintptr_t)instruction / 2 + conditions * 37 + (conditions >> 16) * 11;
    return &thread->shortcuts[hash % SHORTCUTS];
}

/* The shortcut serves the usual case: the user's own code calls MPI from Python's main thread. */
static inline struct slot *slot_of(struct thread *thread, unsigned function, const void *caller) {
    if (LIKELY(thread->python_state != NULL)) {
        const void *instruction = instruction_of(thread->python_state);
        uint64_t conditions = conditions_now(function);
        const struct shortcut *shortcut = shortcut_at(thread, instruction, conditions);
        if (LIKELY(shortcut->instruction == instruction && shortcut->conditions == conditions))
            return shortcut->slot;
    }
    return slot_by_site(thread, function, caller);
}

static inline void add_to_slot(struct slot *slot, uint64_t start, uint64_t duration, uint64_t sent,
                               uint64_t received) {
    slot->calls++;
    slot->ticks += duration;
    slot->sent_bytes += sent;
    slot->received_bytes += received;
    if (UNLIKELY(duration > slot->max_ticks))
        slot->max_ticks = duration;
    if (LIKELY(start > slot->last_start))
        slot->last_start = start;
    slot->check = slot->key + slot->calls + slot->ticks + slot->max_ticks + slot->sent_bytes +
                  slot->received_bytes + slot->last_start;
}
