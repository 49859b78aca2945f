/* Whether MPI is up, by MPI_Init or by sessions, and who this process is. */
#pragma once

#include "recorder/call.h"

void reset_lifecycle(void);
/* For a process in which MPI may have been initialized before the probe came in. */
void join_late(void);

/* The group of all ranks of the job, for the caller to free. False if there is none yet. */
bool open_job_group(MPI_Group *group);
/* Counts from 0 in the order of the program's MPI_Session_init calls; -1 if unknown. */
int session_number(MPI_Session session);

/* `session` is NULL for MPI_Init and MPI_Finalize. */
void begin_init(void);
void end_init(struct call *call, const MPI_Session *session);
/* Follows end_call, so that the agent's start does not count as time in MPI. */
void after_init(const struct call *call);
void begin_finalize(struct call *call, const MPI_Session *session);
void end_finalize(struct call *call);
