/* The binary interface of MPICH and of those that share it: Intel MPI, MVAPICH, Cray MPICH. */
#pragma once

#define ABI_NAME "mpich"

typedef int MPI_Comm, MPI_Datatype, MPI_Errhandler, MPI_Group, MPI_Info, MPI_Message, MPI_Op,
    MPI_Request, MPI_Session, MPI_Win;
typedef struct abi_file *MPI_File;

typedef struct {
    int count_low;
    int count_high_and_cancelled;
    int MPI_SOURCE;
    int MPI_TAG;
    int MPI_ERROR;
} MPI_Status;

#define MPI_ANY_SOURCE (-2)
#define MPI_ANY_TAG (-1)
#define MPI_PROC_NULL (-1)
#define MPI_ROOT (-3)
#define MPI_GRAPH 1
#define MPI_CART 2
#define MPI_DIST_GRAPH 3
#define MPI_THREAD_FUNNELED 1
#define MPI_THREAD_SERIALIZED 2
#define MPI_THREAD_MULTIPLE 3
#define MPI_ERR_ARG 12
#define MPI_ERR_TRUNCATE 14
#define MPI_ERR_INTERN 16
#define MPI_ERR_IN_STATUS 17
#define MPI_ERR_PENDING 18
#define ABI_LAST_ERROR_CLASS 53
#define MPI_MODE_NOSUCCEED 16384
#define MPI_IN_PLACE ((void *)-1)
#define MPI_STATUS_IGNORE ((MPI_Status *)1)

#define MPI_COMM_NULL 0x04000000
#define MPI_COMM_WORLD 0x44000000
#define MPI_COMM_SELF 0x44000001
#define MPI_INFO_NULL 0x1c000000
#define MPI_ERRORS_RETURN 0x54000001
#define MPI_REQUEST_NULL 0x2c000000
#define MPI_NO_OP 0x5800000e
#define ABI_ERRORS_ARE_FATAL(find) 0x54000000

static inline void abi_bind(enum vendor vendor, void *(*find)(const char *)) {
    (void)vendor;
    (void)find;
}

/* A handle has its storage class in the top two bits, 0 if null, and its kind in the next four. */
static inline bool abi_is_handle(int handle, unsigned kind) {
    return (unsigned)handle >> 30 != 0 && ((unsigned)handle >> 26 & 15) == kind;
}

static inline bool abi_is_comm(MPI_Comm comm) {
    return abi_is_handle(comm, 1);
}

static inline bool abi_is_datatype(MPI_Datatype type) {
    return abi_is_handle(type, 3);
}

static inline bool abi_is_window(MPI_Win window) {
    return abi_is_handle(window, 8);
}

static inline bool abi_is_file(MPI_File file) {
    return file != NULL;
}

static inline uint64_t abi_status_bytes(const MPI_Status *status) {
    return (uint64_t)((unsigned)status->count_high_and_cancelled >> 1) << 32 |
           (unsigned)status->count_low;
}

static inline bool abi_status_cancelled(const MPI_Status *status) {
    return status->count_high_and_cancelled & 1;
}

/* Codes that the program added have bit 30 set, and stand for themselves. */
static inline int abi_error_class(int code) {
    return code & 0x40000000 ? code : code & 0x7f;
}
