/* Reserved ranks: what the parts of this folder, and the start of the core, ask of each other. */
#pragma once

#include "reserve/library.h"

/* start.c. Does nothing unless MPISCOPE_RESERVE is set. */
void reserve_ranks(void);

/* world.c: the substitute for MPI_COMM_WORLD, and for mpi://WORLD. */

void override_world_functions(void);
/* Collective over the launch. `at_end` runs in MPI_Finalize, after the program's callbacks. */
void make_substitute_world(void (*at_end)(void));
/* The key of an attribute that the substitute and its duplicates have. False if there is none. */
bool get_world_mark(int *key);

/* callbacks.c */

/* How a callback is given its communicator. */
enum convention { C_HANDLE, C_POINTER, FORTRAN_POINTER };
void override_callback_functions(void);
/* A function that calls `callback` with MPI_COMM_WORLD in place of the substitute. */
void *wrap_callback(void *callback, enum convention convention);
/* The keyval that this thread has just made has callbacks in Fortran. */
void use_fortran_convention(int keyval);

/* bypasses.c */
void redirect_bypasses(void);

/* connection.c */

/* What the two sides tell each other on `control_comm`, which has the whole launch. */
enum { TAG_END, TAG_INIT, TAG_PYTHON_TOOL, TAG_LEADERS };
extern MPI_Comm control_comm;
void override_initializations(void);
/* Collective over the launch. With `through_session`, MPI need not be initialized yet. */
void connect_ranks(bool through_session, int thread_level);
void disconnect_ranks(void);
/* Sends an empty message to each rank of the other side. */
void tell_other_side(int tag);
/* Receives the message that a probe has found. The caller frees it. */
char *receive_probed(MPI_Comm comm, const MPI_Status *status);

/* server.c: the life of a reserved rank, from where the program would initialize MPI. */
_Noreturn void become_server(bool through_session, int thread_level);

/* waits.c */

void override_waits(void);
/* On a reserved rank: from now on, a wait that only the program could end fails. */
void interrupt_waits(void);
/* After that: whether `serve` shows no sign of returning. */
bool is_serve_stuck(void);
