/* The standard binary interface of MPI 5. What it leaves to the library depends on the vendor. */
#pragma once

#include "pointer_handles.h"

#define ABI_NAME "mpi_abi"
#define MPI_ABI_VERSION 1

typedef struct {
    int MPI_SOURCE;
    int MPI_TAG;
    int MPI_ERROR;
    unsigned internal[5];
} MPI_Status;

__attribute__((weak)) enum vendor abi_vendor;

#define MPI_ANY_SOURCE (-1)
#define MPI_ANY_TAG (-2)
#define MPI_PROC_NULL (-3)
#define MPI_ROOT (-4)
#define MPI_CART 211
#define MPI_GRAPH 212
#define MPI_DIST_GRAPH 213
#define MPI_THREAD_FUNNELED 1024
#define MPI_THREAD_SERIALIZED 2048
#define MPI_THREAD_MULTIPLE 4096
#define MPI_ERR_ARG 13
#define MPI_ERR_UNKNOWN 14
#define MPI_ERR_TRUNCATE 15
#define MPI_ERR_INTERN 17
#define MPI_ERR_PENDING 18
#define MPI_ERR_IN_STATUS 19
#define ABI_LAST_ERROR_CLASS 62
#define MPI_MODE_NOSUCCEED 16384
#define MPI_IN_PLACE ((void *)1)
#define MPI_STATUS_IGNORE ((MPI_Status *)0)

#define MPI_COMM_NULL ((MPI_Comm)0x100)
#define MPI_COMM_WORLD ((MPI_Comm)0x101)
#define MPI_COMM_SELF ((MPI_Comm)0x102)
#define MPI_INFO_NULL ((MPI_Info)0x130)
#define MPI_REQUEST_NULL ((MPI_Request)0x180)
#define MPI_NO_OP ((MPI_Op)0x3d)
/* Intel MPI 2021 has exchanged it with MPI_ERRORS_ABORT. */
#define MPI_ERRORS_RETURN ((MPI_Errhandler)(uintptr_t)(abi_vendor == VENDOR_INTEL ? 0x142 : 0x143))
#define ABI_ERRORS_ARE_FATAL(find) ((MPI_Errhandler)0x141)

static inline void abi_bind(enum vendor vendor, void *(*find)(const char *)) {
    (void)find;
    abi_vendor = vendor;
}

/* No other handle is a number in the first page. */
static inline bool abi_is_predefined(uintptr_t handle) {
    return handle < 0x1000;
}

static inline bool abi_is_comm(MPI_Comm comm) {
    return comm == MPI_COMM_WORLD || comm == MPI_COMM_SELF || !abi_is_predefined((uintptr_t)comm);
}

/* The predefined ones follow MPI_DATATYPE_NULL. */
static inline bool abi_is_datatype(MPI_Datatype type) {
    return (uintptr_t)type - 0x201 < 0xff || !abi_is_predefined((uintptr_t)type);
}

static inline bool abi_is_window(MPI_Win window) {
    return !abi_is_predefined((uintptr_t)window);
}

static inline bool abi_is_file(MPI_File file) {
    return !abi_is_predefined((uintptr_t)file);
}

/* Each vendor keeps the private fields of its own status here, in their order. */
static inline uint64_t abi_status_bytes(const MPI_Status *status) {
    const unsigned *words = status->internal;
    return abi_vendor == VENDOR_OPEN_MPI ? (uint64_t)words[2] << 32 | words[1]
                                         : (uint64_t)(words[1] >> 1) << 32 | words[0];
}

static inline bool abi_status_cancelled(const MPI_Status *status) {
    return abi_vendor == VENDOR_OPEN_MPI ? status->internal[0] != 0 : status->internal[1] & 1;
}

/* The codes of MPI_T, from 1001 to 1018, stand for themselves. So do all of Open MPI's, and those
 * that the program has added to MPICH, which have bit 30 set. */
static inline int abi_error_class(int code) {
    bool is_class = abi_vendor == VENDOR_OPEN_MPI || code & 0x40000000 || code - 1001u < 18;
    return is_class ? code : code & 0x7f;
}

/* Inside, Open MPI keeps the numbers of its own ABI. They are the standard's up to 45, but for two.
 */
static inline int abi_code_from_open_mpi(int code) {
    static const uint8_t later[] = {[46] = 47, 50, 51, 52, 53,        54,        55, 56,
                                    [68] = 48, 46, 57, 49, [74] = 58, [78] = 60, 59, 61};
    if (code == MPI_ERR_PENDING || code == MPI_ERR_IN_STATUS)
        return MPI_ERR_PENDING + MPI_ERR_IN_STATUS - code;
    if (code < 46)
        return code;
    return (size_t)code < sizeof later && later[code] != 0 ? later[code] : MPI_ERR_UNKNOWN;
}
