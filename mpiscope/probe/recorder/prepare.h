/* Decides whether a call is to be recorded. The slow path also does what is due before it: makes
 * the segment and the thread's area, loads tools, and gives the executor its turn. */
#pragma once

#include "process/probe.h"

struct thread *prepare_to_record(bool timed, const void *caller);

/* If not, prepare_to_record gives the thread's state, or NULL for a call that is not recorded. */
static inline bool is_on_fast_path(const struct thread *thread) {
    return LIKELY(thread != NULL && thread->is_special == 0 &&
                  thread->fast_path_epoch == LOAD(probe.fast_path_epoch));
}

/* NULL in a program without our version of Python. */
const struct python *load_python_extension(void);

/* Makes the segment unless there is one. Returns NULL, or why the process now runs unwatched. */
const char *make_segment(void);
/* The same, but prints the reason. False if the process is not being watched. */
bool ensure_segment(void);
