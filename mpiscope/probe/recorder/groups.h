/* Groups: their members by number, and the process set that each came from. */
#pragma once

#include "process/segment.h"
#include "recorder/comms.h"

struct origin {
    int session;
    char pset[];
};

void reset_groups(void);

/* Both give NULL if MPI cannot say, or there is no memory. The first gives ranks in `job`, or
 * NO_PEER, for the caller to free. */
struct members *translate_group(MPI_Group group, const MPI_Group *job);
const struct members *members_of(MPI_Group group);
const struct members *consecutive_members(int first, int count);
void note_members(struct note *note, const char *name, const struct members *members);

/* NULL unless the group descends from a process set. */
const struct origin *origin_of(MPI_Group group);

void end_group_of_pset(struct call *call, MPI_Session session, const char *pset,
                       const MPI_Group *made);
void end_subgroup(struct call *call, MPI_Group parent, const MPI_Group *made);
void forget_group(const MPI_Group *group);

/* foreign_groups.c */
void reset_foreign_groups(void);
/* Keeps those groups of `comm` that have a foreign member with a number. They are read from
 * `usable`, which is `handle` itself unless that may not be used yet. */
void keep_foreign_groups(MPI_Comm handle, MPI_Comm usable, const struct comm *comm);
/* Drops those of one communicator or, with NULL, all. */
void drop_foreign_groups(const MPI_Comm *handle);
/* Fills in those of a group's members that are still NO_PEER. */
void look_up_foreign_members(MPI_Group group, struct members *members);
