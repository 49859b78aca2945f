/* MPI_T's constants in each ABI. A test holds every one against the real mpi.h. */
#pragma once

enum {
#if defined(ABI_MPICH)
    T_VERBOSITY_USER_BASIC = 221,
    T_BIND_NO_OBJECT = 9700,
    T_BIND_MPI_COMM = 9701,
    T_BIND_MPI_WIN = 9708,
    T_SCOPE_LOCAL = 60440,
    T_SCOPE_ALL_EQ = 60444,
    T_PVAR_CLASS_STATE = 240,
    T_ERR_MEMORY = 59,
    T_ERR_INVALID_INDEX = 62,
    T_ERR_INVALID_HANDLE = 64,
    T_ERR_INVALID_SESSION = 67,
    T_ERR_PVAR_NO_STARTSTOP = 70,
    T_ERR_PVAR_NO_WRITE = 71,
    T_ERR_INVALID_NAME = 73,
    T_ERR_INVALID = 74,
    T_SOURCE_UNORDERED = 1,
#elif defined(ABI_MPI_ABI)
    T_VERBOSITY_USER_BASIC = 9,
    T_BIND_NO_OBJECT = 1,
    T_BIND_MPI_COMM = 2,
    T_BIND_MPI_WIN = 9,
    T_SCOPE_LOCAL = 3,
    T_SCOPE_ALL_EQ = 7,
    T_PVAR_CLASS_STATE = 1,
    T_ERR_MEMORY = 1005,
    T_ERR_INVALID_INDEX = 1007,
    T_ERR_INVALID_HANDLE = 1010,
    T_ERR_INVALID_SESSION = 1009,
    T_ERR_PVAR_NO_STARTSTOP = 1017,
    T_ERR_PVAR_NO_WRITE = 1016,
    T_ERR_INVALID_NAME = 1011,
    T_ERR_INVALID = 1006,
    T_SOURCE_UNORDERED = 2,
#else
    T_VERBOSITY_USER_BASIC = 0,
    T_BIND_NO_OBJECT = 0,
    T_BIND_MPI_COMM = 1,
    T_BIND_MPI_WIN = 8,
    T_SCOPE_LOCAL = 2,
    T_SCOPE_ALL_EQ = 6,
    T_PVAR_CLASS_STATE = 0,
    T_ERR_MEMORY = 54,
    T_ERR_INVALID_INDEX = 57,
    T_ERR_INVALID_HANDLE = 59,
    T_ERR_INVALID_SESSION = 62,
    T_ERR_PVAR_NO_STARTSTOP = 65,
    T_ERR_PVAR_NO_WRITE = 66,
    T_ERR_INVALID_NAME = 73,
    T_ERR_INVALID = 72,
    T_SOURCE_UNORDERED = 1,
#endif
};

/* `find` gives the address of one of the library's symbols. */
#if defined(ABI_MPICH)
#define T_INT(find) 0x4c000405
#define T_UNSIGNED_LONG_LONG(find) 0x4c000819
#define T_DOUBLE(find) 0x4c00080b
#define T_CHAR(find) 0x4c000101
#define T_INFO_NULL(find) 0x1c000000
#define T_PVAR_ALL_HANDLES(find)                                                                   \
    (find("MPI_T_PVAR_ALL_HANDLES") ? *(void **)find("MPI_T_PVAR_ALL_HANDLES") : (void *)-1)
#elif defined(ABI_MPI_ABI)
#define T_INT(find) ((MPI_Datatype)0x209)
#define T_UNSIGNED_LONG_LONG(find) ((MPI_Datatype)0x20f)
#define T_DOUBLE(find) ((MPI_Datatype)0x214)
#define T_CHAR(find) ((MPI_Datatype)0x243)
#define T_INFO_NULL(find) ((MPI_Info)0x130)
#define T_PVAR_ALL_HANDLES(find) ((void *)1)
#else
#define T_INT(find) find("ompi_mpi_int")
#define T_UNSIGNED_LONG_LONG(find) find("ompi_mpi_unsigned_long_long")
#define T_DOUBLE(find) find("ompi_mpi_double")
#define T_CHAR(find) find("ompi_mpi_char")
#define T_INFO_NULL(find) find("ompi_mpi_info_null")
#define T_PVAR_ALL_HANDLES(find) ((void *)-1)
#endif
