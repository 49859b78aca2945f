/* Whether a thread may call MPI at all: now, and at the level of thread support that was granted.
 * A thread that may not stays on the slow path, so the fast one pays nothing for this. */
#pragma once

#include "process/probe.h"

/* When the world model has come up with this level. */
void set_main_thread(int level);
bool may_call_freely(void);
void check_permission(struct thread *thread, uint64_t key);

void mpiscope_join(void);
