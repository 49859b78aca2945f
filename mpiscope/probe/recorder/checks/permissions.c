#include "recorder/checks/permissions.h"

#include "process/segment.h"
#include "recorder/checks/faults.h"
#include "recorder/sessions.h"

static int world_level;
static bool has_second_thread;

void set_main_thread(int level) {
    world_level = level;
    has_second_thread = false;
}

/* Each session has a level of its own, and one from before an attach is not known. */
static bool breaks_funneling(void) {
    int is_main = 1;
    if (world_is_up && sessions_made == 0 && world_level < LEVEL_SERIALIZED)
        REAL(Is_thread_main)(&is_main);
    return !is_main;
}

static bool must_take_turns(void) {
    return world_is_up && sessions_made == 0 && world_level == LEVEL_SERIALIZED &&
           LOAD(probe.header->areas) > 1;
}

bool may_call_freely(void) {
    if (must_take_turns() && !__atomic_exchange_n(&has_second_thread, true, __ATOMIC_ACQ_REL))
        force_slow_path();
    bool is_up = LOAD(probe.life) == LIFE_MPI_UP;
    return is_up ? !must_take_turns() && !breaks_funneling() : probe.may_query;
}

static void check_turn(const struct thread *thread, uint64_t key) {
    const struct thread_area *area;
    for (uint32_t i = 0; (area = area_at(i)) != NULL; i++) {
        if (area == thread->area || LOAD(area->depth) == 0 || !LOAD(area->alive))
            continue;
        const struct slot *slots = (const void *)((const char *)area + SEGMENT_SLOTS_OFFSET);
        uint64_t other = LOAD(slots[LOAD(area->current.slot) % SEGMENT_MAX_SLOTS].key);
        if ((other & 0xffff) < FN_COUNT &&
            !(functions[other & 0xffff].exemptions & FROM_ANY_THREAD))
            report_fault(PROBLEM_CONCURRENT_THREADS, key, other, world_level, 0);
    }
}

/* The library has the last word, since MPI may have been initialized where we did not see it. */
static void check_time(uint64_t key) {
    int initialized = 0, finalized = 0;
    REAL(Initialized)(&initialized);
    REAL(Finalized)(&finalized);
    if (initialized && !finalized)
        return;
    mpiscope_join();
    bool is_over = finalized || LOAD(probe.life) == LIFE_FINALIZED;
    report_fault(is_over ? PROBLEM_AFTER_FINALIZE : PROBLEM_BEFORE_INIT, key, 0, 0, 0);
}

RARE void check_permission(struct thread *thread, uint64_t key) {
    int exemptions = functions[key & 0xffff].exemptions;
    /* A callback runs wherever and whenever the library calls it. */
    if (thread->depth > 0)
        return;
    if (LOAD(probe.life) != LIFE_MPI_UP) {
        if (!(exemptions & WHILE_MPI_IS_DOWN) && !probe.may_query &&
            LOAD(probe.life) != LIFE_INITIALIZING)
            check_time(key);
    } else if (exemptions & FROM_ANY_THREAD) {
        return;
    } else if (breaks_funneling()) {
        report_fault(PROBLEM_NOT_MAIN_THREAD, key, 0, world_level, 0);
    } else if (must_take_turns()) {
        check_turn(thread, key);
    }
}
