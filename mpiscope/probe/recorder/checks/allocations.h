/* Where buffers are checked: how large the program's memory is, and when it is freed. */
#pragma once

#include "process/probe.h"

/* In a compiled program, from its start. */
void follow_allocations(void);
/* In Python, once mpi4py is loaded. */
void follow_arrays(void);
void stop_following_allocations(void);

/* NULL unless the executable has got `start` from malloc or calloc. */
const char *end_of_allocation(const void *start);
