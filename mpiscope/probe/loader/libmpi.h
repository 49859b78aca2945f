/* Finds the MPI library among the loaded objects, and tells its ABI and its vendor. That goes by
 * names alone, since the library's constructors may not have run yet. */
#pragma once

#include "abi/vendor.h"
#include "loader/objects.h"

/* The object that defines MPI's functions. False if none is loaded. */
bool find_libmpi(struct object *libmpi);

/* The object with the library's own variables and internal functions. That is libmpi itself, except
 * in Open MPI 6, whose libmpi and libmpi_abi both stand on libopen_mpi. */
struct object internals_of(const struct object *libmpi);

/* False if it is none that we know. */
bool find_vendor(const struct object *libmpi, enum vendor *vendor);

/* The ABI_NAME of the core that suits the library. NULL if none does. */
const char *abi_of(const struct object *libmpi);
