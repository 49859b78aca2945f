/* Leaves in the segment how the rank ends: by a signal, MPI_Abort, a fatal error or exit. */
#pragma once

#include "recorder/call.h"

void watch_fatal_errors(void);
/* Once MPI is up, so that the library has installed the handlers that it would have. */
void watch_endings(void);
void stop_watching_endings(void);
void begin_abort(struct call *call, int code);

/* crash_stack.c. Writes the calling thread's frames, and survives a stack that cannot be read. With
 * `signal_frames`, it leaves out the frames of up to that many signal handlers. */
void write_stack(struct ending *ending, int signal_frames);

/* glibc's own. UCX has a sigaction that would switch its handlers off. */
struct sigaction;
int __sigaction(int number, const struct sigaction *action, struct sigaction *before);
