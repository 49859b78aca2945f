/* How many bytes a buffer has. */
#pragma once

#include "process/probe.h"

enum { KNOWN_TYPE_BITS = 6, SIZE_BITS = 8 };

/* A predefined type's handle and size, in one word so that threads need no lock. A derived type is
 * asked about each time, since its handle may be freed and reused where we do not see it. */
extern uint64_t known_types[1 << KNOWN_TYPE_BITS];

static inline uint64_t *known_type(MPI_Datatype type) {
    return &known_types[(uintptr_t)type * UINT64_C(0x9e3779b97f4a7c15) >> (64 - KNOWN_TYPE_BITS)];
}

uint64_t ask_type_size(MPI_Datatype type);

/* 0 for what is no datatype: the program's own call is the one to raise that error. */
static inline uint64_t bytes_of(MPI_Count count, MPI_Datatype type) {
    if (UNLIKELY(count <= 0))
        return 0;
    uint64_t size = __atomic_load_n(known_type(type), __ATOMIC_RELAXED);
    size ^= (uint64_t)(uintptr_t)type << SIZE_BITS;
    return (uint64_t)count * (LIKELY(size >> SIZE_BITS == 0) ? size : ask_type_size(type));
}
