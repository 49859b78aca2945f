/* The lock on the tables of communicators, channels and requests. It is held for a few table
 * operations at a time, and never across a call into MPI or Python.
 *
 * Most programs call MPI from one thread. The first to take the lock therefore owns the tables, and
 * locks them by setting a flag. Once a second thread comes, all use a spin lock from then on. */
#pragma once

#include <sched.h>

#include "process/probe.h"

extern bool tables_locked, owner_is_inside;
/* The address of the owner's `current_thread`, or NULL. */
extern const void *tables_owner;

void lock_shared_tables(void);

static inline void lock_tables(void) {
    if (LIKELY(LOAD(tables_owner) == &current_thread)) {
        STORE(owner_is_inside, true);
        /* The second thread's membarrier stands in for the processor's fence here. */
        __atomic_signal_fence(__ATOMIC_SEQ_CST);
        if (LIKELY(LOAD(tables_owner) == &current_thread))
            return;
        STORE(owner_is_inside, false);
    }
    lock_shared_tables();
}

static inline void unlock_tables(void) {
    STORE(tables_locked, false);
    STORE(owner_is_inside, false);
}
