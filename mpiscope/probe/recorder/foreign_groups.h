/* A foreign process is one of another MPI_COMM_WORLD. MPI can say who it is only by its rank in
 * some group, so the groups of the live communicators that have such members are kept. */
#pragma once

#include "recorder/comms.h"

void reset_foreign_groups(void);

/* Keeps those groups of `comm` that have a foreign member with a number. They are read from
 * `usable`, which is `handle` itself unless that may not be used yet. */
void keep_foreign_groups(MPI_Comm handle, MPI_Comm usable, const struct comm *comm);
/* Drops those of one communicator or, with NULL, all. */
void drop_foreign_groups(const MPI_Comm *handle);

/* Fills in those of a group's members that are still NO_PEER. `ranks` counts from 0. */
void look_up_foreign_members(MPI_Group group, const int *ranks, struct members *members);
