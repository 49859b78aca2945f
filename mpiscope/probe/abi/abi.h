/* As much of mpi.h as the probe needs, so that it builds without an MPI. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "vendor.h"

#if defined(ABI_MPICH)
#include "mpich.h"
#elif defined(ABI_OPENMPI)
#include "openmpi.h"
#elif defined(ABI_MPI_ABI)
#include "mpi_abi.h"
#else
#error "Define ABI_MPICH, ABI_OPENMPI or ABI_MPI_ABI."
#endif

#define MPI_SUCCESS 0
#define MPI_UNDEFINED (-32766)
#define MPI_THREAD_SINGLE 0

/* The segment and the recording have a thread level as one of these, whatever the ABI's numbers. */
enum thread_level { LEVEL_SINGLE, LEVEL_FUNNELED, LEVEL_SERIALIZED, LEVEL_MULTIPLE };

static inline int level_from_mpi(int level) {
    return (level >= MPI_THREAD_FUNNELED) + (level >= MPI_THREAD_SERIALIZED) +
           (level >= MPI_THREAD_MULTIPLE);
}

static inline int level_to_mpi(int level) {
    return level >= LEVEL_MULTIPLE     ? MPI_THREAD_MULTIPLE
           : level == LEVEL_SERIALIZED ? MPI_THREAD_SERIALIZED
           : level == LEVEL_FUNNELED   ? MPI_THREAD_FUNNELED
                                       : MPI_THREAD_SINGLE;
}

typedef long MPI_Aint;
typedef long long MPI_Count, MPI_Offset;
typedef int MPI_Fint, MPI_T_cb_safety, MPI_T_source_order;

/* The probe only passes these on. */
typedef void MPI_F08_status, MPI_Comm_copy_attr_function, MPI_Comm_delete_attr_function,
    MPI_Comm_errhandler_function, MPI_Copy_function, MPI_Datarep_conversion_function,
    MPI_Datarep_conversion_function_c, MPI_Datarep_extent_function, MPI_Delete_function,
    MPI_File_errhandler_function, MPI_Grequest_cancel_function, MPI_Grequest_free_function,
    MPI_Grequest_query_function, MPI_Session_errhandler_function, MPI_Type_copy_attr_function,
    MPI_Type_delete_attr_function, MPI_User_function, MPI_User_function_c,
    MPI_Win_copy_attr_function, MPI_Win_delete_attr_function, MPI_Win_errhandler_function;
typedef void *MPI_T_cvar_handle, *MPI_T_enum, *MPI_T_event_cb_function,
    *MPI_T_event_dropped_cb_function, *MPI_T_event_free_cb_function, *MPI_T_event_instance,
    *MPI_T_event_registration, *MPI_T_pvar_handle, *MPI_T_pvar_session;
