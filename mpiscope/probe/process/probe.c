#include "process/probe.h"

#include <errno.h>

#include "process/reservation.h"

struct probe probe;
struct reservation reservation;

#define FROM(state) (1 << LIFE_##state)

enum { NOT_WATCHED = FROM(UNWATCHED) | FROM(DETACHED) | FROM(FORKED), WATCHED = ~NOT_WATCHED };

/* For each state: those that lead to it, and the phase that the relay is then shown, if any. */
static const struct {
    int from;
    uint32_t phase;
} transitions[] = {
    [LIFE_UNWATCHED] = {FROM(ATTACHED)},
    [LIFE_DETACHED] = {WATCHED, PHASE_DETACHED},
    [LIFE_FORKED] = {WATCHED},
    [LIFE_ATTACHED] = {NOT_WATCHED},
    [LIFE_CONNECTED] = {FROM(ATTACHED)},
    [LIFE_JOINED] = {FROM(CONNECTED)},
    [LIFE_INITIALIZING] = {FROM(JOINED) | FROM(FINALIZED), PHASE_INITIALIZING},
    /* A late attach may find MPI up already. */
    [LIFE_MPI_UP] = {WATCHED & ~(FROM(ATTACHED) | FROM(MPI_UP)), PHASE_UP},
    [LIFE_FINALIZED] = {WATCHED & ~FROM(ATTACHED), PHASE_FINALIZED},
};

bool move_to(enum life life) {
    uint8_t now = LOAD(probe.life);
    do {
        if (!(transitions[life].from >> now & 1))
            return false;
    } while (!__atomic_compare_exchange_n(&probe.life, &now, life, true, __ATOMIC_ACQ_REL,
                                          __ATOMIC_ACQUIRE));
    if (transitions[life].phase != PHASE_LOADED && probe.header != NULL)
        STORE(probe.header->phase, transitions[life].phase);
    return true;
}

bool call_agent(const char *event, int64_t number, const char *text) {
    if (probe.python == NULL)
        return false;
    int saved_errno = errno, before = mpiscope_set_internal(INTERNAL_DIRECT);
    bool handled = probe.python->call_agent(event, number, text);
    mpiscope_set_internal(before);
    errno = saved_errno;
    return handled;
}

void save_coverage(void) {
#ifdef MPISCOPE_COVERAGE
    void __gcov_dump(void), __gcov_reset(void);
    __gcov_dump();
    __gcov_reset();
#endif
}
