#pragma once

#include "stack/chain.h"

bool defines_mpi_functions(const struct object *library);
void take_pmpi_hooks(struct mpiscope_tool *tool, const struct object *library);
/* From now on the library's own MPI and PMPI calls enter the stack below it. */
void chain_pmpi_library(const struct object *library);
