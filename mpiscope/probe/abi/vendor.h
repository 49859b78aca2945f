/* Whose code the library is. That is another question than which ABI it has, since each vendor has
 * a library with the standard ABI beside its own. An ABI fixes numbers and layouts, and a vendor
 * behaviour. */
#pragma once

#include <stdbool.h>

/* MVAPICH, Cray's and the other libraries that derive from MPICH count as MPICH. */
enum vendor { VENDOR_MPICH, VENDOR_OPEN_MPI, VENDOR_INTEL };

/* Elsewhere the status of an MPI_Isendrecv holds whatever an earlier request left in it. */
static inline bool has_isendrecv_status(enum vendor vendor) {
    return vendor == VENDOR_OPEN_MPI;
}

/* Whether MPI_Finalize deletes the attributes of MPI_COMM_WORLD, after those of MPI_COMM_SELF,
 * before it waits for other ranks. */
static inline bool deletes_world_attributes_early(enum vendor vendor) {
    return vendor != VENDOR_OPEN_MPI;
}
