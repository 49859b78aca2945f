/* The lock on the tables of communicators, channels and requests. It is held for a few table
 * operations at a time, and never across a call into MPI or Python. */
#pragma once

#include <sched.h>

#include "probe.h"

extern bool tables_locked;

static inline void lock_tables(void) {
    while (UNLIKELY(__atomic_exchange_n(&tables_locked, true, __ATOMIC_ACQUIRE)))
        for (int spins = 0; LOAD(tables_locked); spins++)
            if (spins > 200)
                sched_yield();
}

static inline void unlock_tables(void) {
    STORE(tables_locked, false);
}
