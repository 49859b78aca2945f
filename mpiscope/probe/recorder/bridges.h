/* Bridges: the living communicators that reach into another MPI_COMM_WORLD. MPI can say who a
 * process is only by its rank in some group, so theirs are kept to look such processes up in. */
#pragma once

#include "recorder/comms.h"

void reset_bridges(void);

/* Does nothing if `comm` reaches nobody that is known. `twin` has its groups, and may be used. */
void add_bridge(MPI_Comm handle, MPI_Comm twin, const struct comm *comm);
void drop_bridge(MPI_Comm handle);
void drop_bridges(void);

/* Fills in those of a group's members that are still NO_PEER. `ranks` counts from 0. */
void look_across_bridges(MPI_Group group, const int *ranks, struct members *members);
