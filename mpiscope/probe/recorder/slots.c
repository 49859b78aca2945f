#include "recorder/slots.h"

/* Kept free for the totals of calls whose own slot no longer fits: one for each function. */
enum { RESERVED_SLOTS = 1024 };
_Static_assert(FN_COUNT + 65 < RESERVED_SLOTS, "one slot for each function and size class");

static RARE struct slot *add_slot(struct thread *thread, uint64_t key, uint16_t *place) {
    uint32_t used = thread->area->slots_used;
    uint64_t fallback = (key & 0xffff) | SEGMENT_UNKNOWN_CONTEXT << 16;
    if (used >= SEGMENT_MAX_SLOTS - RESERVED_SLOTS && key != fallback) {
        count_loss(LOST_TOTALS);
        return find_slot(thread, fallback);
    }
    thread->slots[used] = (struct slot){.key = key, .check = key};
    STORE(thread->area->slots_used, used + 1);
    *place = (uint16_t)(used + 1);
    return &thread->slots[used];
}

struct slot *find_slot(struct thread *thread, uint64_t key) {
    for (uint64_t i = spread(key);; i++) {
        uint16_t *place = &thread->slot_index[i % (2 * SEGMENT_MAX_SLOTS)];
        if (UNLIKELY(*place == 0))
            return add_slot(thread, key, place);
        if (LIKELY(thread->slots[*place - 1].key == key))
            return &thread->slots[*place - 1];
    }
}

/* Only the main thread's state is never freed: it lies in the interpreter's own data. */
static RARE void keep_state_if_static(struct thread *thread, const void *state) {
    struct object object;
    thread->python_state = object_at(state, &object) ? state : NULL;
    thread->knows_python_state = true;
}

static inline uint64_t slot_key(unsigned function, uint64_t conditions, uint32_t site) {
    return functions[function].plain | (conditions & 0xffff0000) | (uint64_t)site << 32;
}

NOINLINE struct slot *slot_by_site(struct thread *thread, unsigned function, const void *caller) {
    if (!probe.is_python_program && (probe.python == NULL || !probe.python->has_frame())) {
        uint32_t site = native_site(thread, caller);
        return find_slot(thread, slot_key(function, LOAD(probe.context) << 16, site));
    }
    uint64_t conditions = conditions_now(function);
    struct python_site site = probe.python->site(&thread->python_sites, caller);
    uint64_t key = slot_key(function, conditions, site.number);
    struct slot *slot = find_slot(thread, key);
    if (site.state == NULL)
        return slot;
    if (UNLIKELY(!thread->knows_python_state))
        keep_state_if_static(thread, site.state);
    if (site.state == thread->python_state && slot->key == key) {
        const void *instruction = instruction_of(site.state);
        *shortcut_at(thread, instruction, conditions) =
            (struct shortcut){instruction, conditions, slot};
    }
    return slot;
}
