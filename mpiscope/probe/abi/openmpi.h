/* The binary interface of Open MPI 4 to 6. */
#pragma once

#include "pointer_handles.h"

#define ABI_NAME "openmpi"

typedef struct {
    int MPI_SOURCE;
    int MPI_TAG;
    int MPI_ERROR;
    int cancelled;
    size_t bytes;
} MPI_Status;

#define MPI_ANY_SOURCE (-1)
#define MPI_ANY_TAG (-1)
#define MPI_PROC_NULL (-2)
#define MPI_ROOT (-4)
#define MPI_CART 1
#define MPI_GRAPH 2
#define MPI_DIST_GRAPH 3
#define MPI_THREAD_FUNNELED 1
#define MPI_THREAD_SERIALIZED 2
#define MPI_THREAD_MULTIPLE 3
#define MPI_ERR_ARG 13
#define MPI_ERR_TRUNCATE 15
#define MPI_ERR_INTERN 17
#define MPI_ERR_IN_STATUS 18
#define MPI_ERR_PENDING 19
#define ABI_LAST_ERROR_CLASS 53
#define MPI_MODE_NOSUCCEED 16
#define MPI_IN_PLACE ((void *)1)
#define MPI_STATUS_IGNORE ((MPI_Status *)0)

/* Predefined handles are the addresses of the library's objects. */
__attribute__((weak)) struct {
    void *comm_null, *comm_world, *comm_self, *request_null, *no_op;
    void *datatype_null, *window_null, *file_null, *info_null, *errors_return;
} abi_objects;

#define MPI_COMM_NULL ((MPI_Comm)abi_objects.comm_null)
#define MPI_COMM_WORLD ((MPI_Comm)abi_objects.comm_world)
#define MPI_COMM_SELF ((MPI_Comm)abi_objects.comm_self)
#define MPI_INFO_NULL ((MPI_Info)abi_objects.info_null)
#define MPI_ERRORS_RETURN ((MPI_Errhandler)abi_objects.errors_return)
#define MPI_REQUEST_NULL ((MPI_Request)abi_objects.request_null)
#define MPI_NO_OP ((MPI_Op)abi_objects.no_op)
#define ABI_ERRORS_ARE_FATAL(find) find("ompi_mpi_errors_are_fatal")

static inline void abi_bind(enum vendor vendor, void *(*find)(const char *)) {
    (void)vendor;
    abi_objects.comm_null = find("ompi_mpi_comm_null");
    abi_objects.comm_world = find("ompi_mpi_comm_world");
    abi_objects.comm_self = find("ompi_mpi_comm_self");
    abi_objects.request_null = find("ompi_request_null");
    abi_objects.no_op = find("ompi_mpi_op_no_op");
    abi_objects.datatype_null = find("ompi_mpi_datatype_null");
    abi_objects.window_null = find("ompi_mpi_win_null");
    abi_objects.file_null = find("ompi_mpi_file_null");
    abi_objects.info_null = find("ompi_mpi_info_null");
    abi_objects.errors_return = find("ompi_mpi_errors_return");
}

static inline bool abi_is_comm(MPI_Comm comm) {
    return comm != NULL && comm != MPI_COMM_NULL;
}

static inline bool abi_is_datatype(MPI_Datatype type) {
    return type != NULL && type != abi_objects.datatype_null;
}

static inline bool abi_is_window(MPI_Win window) {
    return window != NULL && window != abi_objects.window_null;
}

static inline bool abi_is_file(MPI_File file) {
    return file != NULL && file != abi_objects.file_null;
}

static inline uint64_t abi_status_bytes(const MPI_Status *status) {
    return status->bytes;
}

static inline bool abi_status_cancelled(const MPI_Status *status) {
    return status->cancelled;
}

static inline int abi_error_class(int code) {
    return code;
}
