/* Turns a call of a large-count function into one of its plain form, or the other way round, for a
 * tool that wraps only one of them. */
#pragma once

#include "process/probe.h"

struct conversion {
    word arguments[MAX_ARGUMENTS];
    const struct function *from;
    const word *original;
    bool narrows;
    union {
        int narrow;
        MPI_Count wide;
    } outputs[MAX_ARGUMENTS];
    struct block *arrays;
};

/* False if a count does not fit. */
bool convert_arguments(struct conversion *conversion, unsigned function, const word *arguments);
void finish_conversion(struct conversion *conversion, int result);
