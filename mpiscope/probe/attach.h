/* Coming into a process and leaving it, and which of its calls are the program's own. */
#pragma once

#include "probe.h"

struct thread *admit_slowly(bool timed, const void *caller);

/* The calling thread's state if its call is to be recorded, else NULL. */
static inline struct thread *admit(bool timed, const void *caller) {
    struct thread *thread = current_thread;
    if (LIKELY(thread != NULL && thread->diverted == 0 && thread->gate == LOAD(probe.gate)))
        return thread;
    return admit_slowly(timed, caller);
}

/* Runs a function of the Python agent on this thread; its MPI calls are not recorded. Without
 * Python, does nothing. */
bool tell_agent(const char *event, int64_t number, const char *text);

/* Makes the segment, if this is the first call. False if the process is not being watched. */
bool ensure_segment(void);
