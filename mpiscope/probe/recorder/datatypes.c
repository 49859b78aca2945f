#include "recorder/datatypes.h"

uint64_t known_types[1 << KNOWN_TYPE_BITS];

static bool is_predefined(MPI_Datatype type) {
#ifdef ABI_MPICH
    return (unsigned)type >> 30 == 1;
#else
    return object_contains(&probe.boot->libmpi, type);
#endif
}

NOINLINE uint64_t ask_type_size(MPI_Datatype type) {
    MPI_Count size = 0;
    if (probe.may_query && abi_is_datatype(type))
        REAL(Type_size_x)(type, &size);
    if (size <= 0)
        return 0;
    if (size < 1 << SIZE_BITS && is_predefined(type))
        __atomic_store_n(known_type(type), (uint64_t)(uintptr_t)type << SIZE_BITS | (uint64_t)size,
                         __ATOMIC_RELAXED);
    return (uint64_t)size;
}
