/* Decides whether a call is to be recorded. The slow path also does what is due before it: makes
 * the segment and the thread's area, loads tools, and gives the agent its turn. */
#pragma once

#include "process/probe.h"

struct thread *prepare_to_record(bool timed, const void *caller);

/* The calling thread's state if its call is the program's own and can be recorded, else NULL. */
static inline struct thread *thread_to_record(bool timed, const void *caller) {
    struct thread *thread = current_thread;
    if (LIKELY(thread != NULL && thread->is_special == 0 &&
               thread->fast_path_epoch == LOAD(probe.fast_path_epoch)))
        return thread;
    return prepare_to_record(timed, caller);
}

/* Makes the segment unless there is one. Returns NULL, or why the process now runs unwatched. */
const char *make_segment(void);
/* The same, but prints the reason. False if the process is not being watched. */
bool ensure_segment(void);
