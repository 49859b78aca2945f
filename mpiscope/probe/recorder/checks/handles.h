/* The predefined handles, whose names the relay needs to show a call's arguments. */
#pragma once

#include "process/probe.h"

/* Notes the names of the constants, unless this segment has them. */
void name_constants(void);
void reset_handles(void);
void name_handle(uint64_t handle, const char *name);

bool is_predefined(uint64_t handle);
bool is_null_handle(uint64_t handle);
/* As in "MPI_SUM". It is "user" for the program's own, and NULL for no operation. */
const char *name_of_op(MPI_Op op);
