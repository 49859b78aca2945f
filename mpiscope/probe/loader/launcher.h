/* What the launcher says of this process, for as long as MPI cannot be asked. */
#pragma once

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

static inline int launched_rank(void) {
    return first_number_from((const char *const[]){"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK",
                                                   "PMI_ID", "PALS_RANKID", "SLURM_PROCID", NULL});
}

/* 0 if it does not say. */
static inline int launched_size(void) {
    return first_number_from(
        (const char *const[]){"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", NULL});
}
