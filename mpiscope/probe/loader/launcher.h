/* What the launcher says of this process, for as long as MPI cannot be asked. */
#pragma once

#include <stdbool.h>
#include <stdlib.h>

#include "abi/vendor.h"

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
static inline int launched_rank(enum vendor vendor) {
    static const char *const for_mpich[] = {
        "PMI_RANK",     "PMI_ID", "PALS_RANKID", "PMIX_RANK", "OMPI_COMM_WORLD_RANK",
        "SLURM_PROCID", NULL};
    static const char *const for_open_mpi[] = {
        "OMPI_COMM_WORLD_RANK", "PMIX_RANK",    "PMI_RANK", "PMI_ID",
        "PALS_RANKID",          "SLURM_PROCID", NULL};
    return first_number_from(vendor == VENDOR_OPEN_MPI ? for_open_mpi : for_mpich);
}

static inline bool was_spawned(void) {
    return getenv("OMPI_PARENT_PORT") != NULL || number_from("PMI_SPAWNED", 0) != 0;
}

/* 0 if it does not say. */
static inline int launched_size(enum vendor vendor) {
    static const char *const for_mpich[] = {"PMI_SIZE", "OMPI_COMM_WORLD_SIZE",
                                            "SLURM_STEP_NUM_TASKS", NULL};
    static const char *const for_open_mpi[] = {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE",
                                               "SLURM_STEP_NUM_TASKS", NULL};
    return first_number_from(vendor == VENDOR_OPEN_MPI ? for_open_mpi : for_mpich);
}
