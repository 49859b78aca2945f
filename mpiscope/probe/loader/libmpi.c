#include "loader/libmpi.h"

#include <string.h>

static bool keep_if_mpi(const struct object *object, void *found) {
    if (!object_symbol(object, "PMPI_Comm_split") || !object_symbol(object, "PMPI_Get_version"))
        return false;
    *(struct object *)found = *object;
    return true;
}

bool find_libmpi(struct object *libmpi) {
    return each_object(keep_if_mpi, libmpi);
}

/* By a function, since a copy relocation makes an executable define the library's variables. */
static bool keep_if_open_mpi(const struct object *object, void *found) {
    if (!object_symbol(object, "ompi_mpi_abort"))
        return false;
    *(struct object *)found = *object;
    return true;
}

static void note_if_open_mpi(const struct object *object UNUSED, const char *name,
                             void **place UNUSED, void *found) {
    *(bool *)found |= strncmp(name, "ompi_mpi_", 9) == 0;
}

static bool is_open_mpi(const struct object *libmpi) {
    bool found = object_symbol(libmpi, "ompi_mpi_comm_self") != NULL;
    if (!found)
        each_import(libmpi, note_if_open_mpi, &found);
    return found;
}

struct object internals_of(const struct object *libmpi) {
    struct object found = *libmpi;
    if (!object_symbol(libmpi, "ompi_mpi_comm_self") && is_open_mpi(libmpi))
        each_object(keep_if_open_mpi, &found);
    return found;
}

bool find_vendor(const struct object *libmpi, enum vendor *vendor) {
    if (object_symbol(libmpi, "MPIR_Dup_fn") || object_symbol(libmpi, "MPIR_Err_create_code"))
        *vendor = object_symbol(libmpi, "I_MPI_Check_image_status") ? VENDOR_INTEL : VENDOR_MPICH;
    else if (is_open_mpi(libmpi))
        *vendor = VENDOR_OPEN_MPI;
    else
        return false;
    return true;
}

const char *abi_of(const struct object *libmpi) {
    /* Even the standard ABI leaves the size in a status, and the class in a code, to the vendor. */
    enum vendor vendor;
    if (!find_vendor(libmpi, &vendor))
        return NULL;
    /* The standard prescribes this name. */
    if (strstr(basename(libmpi->path), "mpi_abi") != NULL)
        return "mpi_abi";
    if (vendor == VENDOR_OPEN_MPI)
        return "openmpi";
    return object_symbol(libmpi, "MPIR_Dup_fn") ? "mpich" : NULL;
}
