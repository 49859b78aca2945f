/* Spawning. The probe cannot ask what ranks in the job its parents or children have, so it numbers
 * them on from the end of its own MPI_COMM_WORLD, and notes what lets the hub work that out. */
#pragma once

#include "recorder/call.h"

void reset_spawns(void);

/* Before MPI is up. Returns whether this process was spawned. */
bool note_if_spawned(void);
void add_parent_comm(void);

/* `arguments` are the children's, ended by NULL. They may be NULL, and count only at the root. */
void begin_spawn(struct call *call, MPI_Comm parent, int root, char *const *arguments);
void end_spawn(struct call *call, const MPI_Comm *made);
