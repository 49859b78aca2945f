/* What keeps MPI up: the program's sessions, and the world model, which MPI_Init starts. */
#pragma once

#include "process/probe.h"

/* Stands for the world model where a session's number is expected. */
enum { WORLD_MODEL = -2 };

extern const char *const thread_level_names[LEVEL_MULTIPLE + 1];

extern bool world_is_up;
extern int sessions_made;

void reset_sessions(void);

/* Returns the session's level of thread support. */
int add_session(MPI_Session handle, uint64_t start);
/* Whether MPI will be down without it, and whether MPI is down now. */
bool is_last_session(int number);
bool remove_session(int number, uint64_t end);

/* The group of all ranks of the job, for the caller to free. False if there is none yet. */
bool open_job_group(MPI_Group *group);
/* Counts from 0 in the order of the program's MPI_Session_init calls; -1 if unknown. */
int session_number(MPI_Session session);
/* Moves on to the open session with the next higher number. False if there is none. */
bool next_session(int *number, MPI_Session *session);

/* A JSON object, for the caller to free, or NULL. */
char *info_as_json(MPI_Info info);
