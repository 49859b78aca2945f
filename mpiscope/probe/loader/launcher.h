/* What the launcher says of this process, for as long as MPI cannot be asked. */
#pragma once

#include <stdbool.h>
#include <stdlib.h>

static inline int number_from(const char *variable, int fallback) {
    const char *text = getenv(variable);
    return text != NULL ? atoi(text) : fallback;
}

static inline int first_number_from(const char *const *variables) {
    while (*variables != NULL && getenv(*variables) == NULL)
        variables++;
    return *variables != NULL ? number_from(*variables, 0) : 0;
}

/* A rank inherits the variables of any outer launcher, which are then equal on all ranks. So those
 * of the library's own launcher come first, and those that a batch system sets come last. */
#ifdef ABI_MPICH
#define RANK_VARIABLES "PMI_RANK", "PMI_ID", "PALS_RANKID", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"
#define SIZE_VARIABLES "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"
#else
#define RANK_VARIABLES "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID"
#define SIZE_VARIABLES "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"
#endif

static inline int launched_rank(void) {
    return first_number_from((const char *const[]){RANK_VARIABLES, "SLURM_PROCID", NULL});
}

static inline bool was_spawned(void) {
    return getenv("OMPI_PARENT_PORT") != NULL || number_from("PMI_SPAWNED", 0) != 0;
}

/* 0 if it does not say. */
static inline int launched_size(void) {
    return first_number_from((const char *const[]){SIZE_VARIABLES, "SLURM_STEP_NUM_TASKS", NULL});
}
