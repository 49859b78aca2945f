/* Groups: their members by number, and the process set that each came from. */
#pragma once

#include "process/segment.h"
#include "recorder/comms.h"

struct origin {
    int session;
    char pset[];
};

void reset_groups(void);

/* NULL if MPI cannot say, or there is no memory. */
const struct members *members_of(MPI_Group group);
const struct members *consecutive_members(int first, int count);
void note_members(struct note *note, const char *name, const struct members *members);

/* NULL unless the group descends from a process set. */
const struct origin *origin_of(MPI_Group group);

void end_group_of_pset(struct call *call, MPI_Session session, const char *pset,
                       const MPI_Group *made);
void end_subgroup(struct call *call, MPI_Group parent, const MPI_Group *made);
void forget_group(const MPI_Group *group);
