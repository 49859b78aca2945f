#include "recorder/checks/handles.h"

#include <sys/auxv.h>

#include "process/redirect.h"
#include "process/segment.h"

#if defined(ABI_MPICH)
#define CONSTANT(name, mpich, openmpi, standard) {"MPI_" name, NULL, mpich}
#elif defined(ABI_MPI_ABI)
#define CONSTANT(name, mpich, openmpi, standard) {"MPI_" name, NULL, standard}
#else
#define CONSTANT(name, mpich, openmpi, standard) {"MPI_" name, "ompi_" openmpi}
#endif

enum { NULL_COUNT = 8, FIRST_OP = NULL_COUNT + 2 };

static struct {
    const char *name, *symbol;
    uint64_t handle;
} constants[] = {
    CONSTANT("COMM_NULL", 0x04000000, "mpi_comm_null", 0x100),
    CONSTANT("GROUP_NULL", 0x08000000, "mpi_group_null", 0x108),
    CONSTANT("DATATYPE_NULL", 0x0c000000, "mpi_datatype_null", 0x200),
    CONSTANT("OP_NULL", 0x18000000, "mpi_op_null", 0x20),
    CONSTANT("INFO_NULL", 0x1c000000, "mpi_info_null", 0x130),
    CONSTANT("WIN_NULL", 0x20000000, "mpi_win_null", 0x110),
    CONSTANT("REQUEST_NULL", 0x2c000000, "request_null", 0x180),
    CONSTANT("FILE_NULL", 0, "mpi_file_null", 0x118),
    CONSTANT("COMM_WORLD", 0x44000000, "mpi_comm_world", 0x101),
    CONSTANT("COMM_SELF", 0x44000001, "mpi_comm_self", 0x102),
    CONSTANT("MAX", 0x58000001, "mpi_op_max", 0x23),
    CONSTANT("MIN", 0x58000002, "mpi_op_min", 0x22),
    CONSTANT("SUM", 0x58000003, "mpi_op_sum", 0x21),
    CONSTANT("PROD", 0x58000004, "mpi_op_prod", 0x24),
    CONSTANT("LAND", 0x58000005, "mpi_op_land", 0x30),
    CONSTANT("BAND", 0x58000006, "mpi_op_band", 0x28),
    CONSTANT("LOR", 0x58000007, "mpi_op_lor", 0x31),
    CONSTANT("BOR", 0x58000008, "mpi_op_bor", 0x29),
    CONSTANT("LXOR", 0x58000009, "mpi_op_lxor", 0x32),
    CONSTANT("BXOR", 0x5800000a, "mpi_op_bxor", 0x2a),
    CONSTANT("MINLOC", 0x5800000b, "mpi_op_minloc", 0x38),
    CONSTANT("MAXLOC", 0x5800000c, "mpi_op_maxloc", 0x39),
    CONSTANT("REPLACE", 0x5800000d, "mpi_op_replace", 0x3c),
    CONSTANT("NO_OP", 0x5800000e, "mpi_op_no_op", 0x3d),
};

enum { CONSTANT_COUNT = sizeof constants / sizeof *constants };

static struct object executable;
static bool are_named;

void reset_handles(void) {
    are_named = false;
    object_at((const void *)getauxval(AT_PHDR), &executable);
    for (int i = 0; i < CONSTANT_COUNT; i++)
        if (constants[i].symbol != NULL)
            constants[i].handle = (uintptr_t)find_library_object(constants[i].symbol);
}

void name_handle(uint64_t handle, const char *name) {
    struct note note = begin_note("handle");
    note_number(&note, "handle", (int64_t)handle);
    note_text(&note, "name", name);
    send_note(&note, false);
}

void name_constants(void) {
    if (!__atomic_exchange_n(&are_named, true, __ATOMIC_ACQ_REL))
        for (int i = 0; i < CONSTANT_COUNT; i++)
            name_handle(constants[i].handle, constants[i].name);
}

bool is_predefined(uint64_t handle) {
#if defined(ABI_MPICH)
    /* The pairs for MPI_MINLOC are the first five of the library's derived types. */
    bool is_int = handle == (uint64_t)(int)handle;
    return is_int && ((uint32_t)handle >> 30 == 1 || (uint32_t)handle - 0x8c000000 < 5);
#elif defined(ABI_MPI_ABI)
    return abi_is_predefined(handle);
#else
    /* A copy relocation may have moved it. */
    return object_contains(&probe.boot->internals, (const void *)handle) ||
           object_contains(&executable, (const void *)handle);
#endif
}

bool is_null_handle(uint64_t handle) {
    for (int i = 0; i < NULL_COUNT; i++)
        if (constants[i].handle == handle)
            return true;
    return handle == 0;
}

const char *name_of_op(MPI_Op op) {
    for (int i = FIRST_OP; i < CONSTANT_COUNT; i++)
        if (constants[i].handle == (uint64_t)op)
            return constants[i].name;
    return is_null_handle((uint64_t)op) ? NULL : "user";
}
