/* When the executor works, and on which thread.
 *
 * It calls MPI only while the program has MPI initialized. Below MPI_THREAD_MULTIPLE its own thread
 * may not call MPI at all. That work then waits for a turn: a moment on the program's thread, just
 * before one of the program's MPI calls or between an engine's cells. */
#pragma once

#include "process/probe.h"

/* monitor.c */

extern const struct executor executor;

/* These are for the executor's thread. The first takes a line from the relay, and frees it. Both
 * return whether a turn is wanted. */
bool take_instruction(char *line);
bool tick(void);
/* In a forked child, which may neither call MPI nor wait for its parent's locks. */
void abandon_monitoring(void);

/* thread.c */

/* The thread runs for as long as anyone needs it. */
enum need { FOR_MONITORING = 1, FOR_AGENT = 2 };
void need_thread(enum need need, bool needed);
/* After a detach has closed the connection, for which the thread waits. */
void await_thread_end(void);
void abandon_thread(void);

/* instructions.c */

/* Carries out an instruction other than `refresh`, given as its words, and sends the result. */
void carry_out(int64_t id, char *words);
bool instruction_calls_mpi(const char *words);
void send_result(int64_t id, const char *problem, int number);
