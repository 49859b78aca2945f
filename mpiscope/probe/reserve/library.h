/* In a run with reserved ranks, probe.real leads to substitutes for the library's functions. The
 * recorder and the tools then see the program's MPI_COMM_WORLD, and other runs pay nothing. */
#pragma once

#include <pthread.h>

#include "process/reservation.h"

/* The library's own function, to which MPI_COMM_WORLD is the whole launch. */
#define UNCHANGED(name) ((type_##name *)library_functions[FN_##name])
/* The generated substitute, which changes only the communicators among the arguments. */
#define SUBSTITUTE(name) ((type_##name *)substitutes[FN_##name])
/* For a function that needs more than that. */
#define OVERRIDE(name, function)                                                                   \
    do {                                                                                           \
        type_##name *checked = function;                                                           \
        if (UNCHANGED(name) != NULL)                                                               \
            probe.real[FN_##name] = (any_function *)checked;                                       \
    } while (0)

extern any_function *library_functions[FN_COUNT];
extern any_function *const substitutes[FN_COUNT];

/* The program's ranks or, on a reserved rank, the reserved ones. Outside MPI_Init and MPI_Finalize
 * it is MPI_COMM_WORLD itself. */
extern MPI_Comm substitute_world;

static inline MPI_Comm substituted(MPI_Comm comm) {
    return comm == MPI_COMM_WORLD ? substitute_world : comm;
}

/* Where a handle is an integer already, the library may have no function for this. */
static inline MPI_Fint fortran_handle(MPI_Comm comm) {
    if (UNCHANGED(Comm_c2f) != NULL)
        return UNCHANGED(Comm_c2f)(comm);
    return UNCHANGED(Comm_toint) != NULL ? UNCHANGED(Comm_toint)(comm) : (MPI_Fint)(word)comm;
}

/* A reserved rank has two threads that call MPI, and asks only for MPI_THREAD_SERIALIZED: a higher
 * level than the program's could make the library choose other transports. */
extern pthread_mutex_t library_lock;

static inline void lock_library(void) {
    if (reservation.is_reserved)
        pthread_mutex_lock(&library_lock);
}

static inline void unlock_library(void) {
    if (reservation.is_reserved)
        pthread_mutex_unlock(&library_lock);
}

/* On both supported processors an integer or a pointer takes one register or one word of the stack,
 * and the caller clears up. So this passes on any call with no more arguments. */
#define SEVEN_WORDS word a, word b, word c, word d, word e, word f, word g
typedef word any_call(SEVEN_WORDS);
