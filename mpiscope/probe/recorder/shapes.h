/* How a collective moves its data, and its two buffers. */
#pragma once

#include "abi/abi.h"

enum shape {
    SHAPE_BARRIER,
    SHAPE_BCAST,
    SHAPE_GATHER,
    SHAPE_SCATTER,
    SHAPE_ALLGATHER,
    SHAPE_ALLTOALL,
    SHAPE_REDUCE,
    SHAPE_ALLREDUCE,
    SHAPE_EXSCAN,
    SHAPE_REDUCE_SCATTER,
    SHAPE_NEIGHBOR_ALLGATHER,
    SHAPE_NEIGHBOR_ALLTOALL,
};

/* A collective's buffer, as blocks: all alike, with a count each, or with a count and type each. */
struct buffer {
    const void *buffer;
    MPI_Count count;
    MPI_Datatype type;
    const void *counts;
    size_t count_bytes;
    const MPI_Datatype *types;
};

#define SAME_BLOCKS(at, how_many, of) &(struct buffer){.buffer = at, .count = how_many, .type = of}
#define VARYING_COUNTS(at, how_many, of)                                                           \
    &(struct buffer){.buffer = at, .counts = how_many, .count_bytes = sizeof *how_many, .type = of}
#define VARYING_TYPES(at, how_many, of)                                                            \
    &(struct buffer){.buffer = at, .counts = how_many, .count_bytes = sizeof *how_many, .types = of}

static inline MPI_Count count_at(const struct buffer *side, int index) {
    if (side->counts == NULL)
        return side->count;
    return side->count_bytes == sizeof(int) ? ((const int *)side->counts)[index]
                                            : ((const MPI_Count *)side->counts)[index];
}

static inline MPI_Datatype type_at(const struct buffer *side, int index) {
    return side->types != NULL ? side->types[index] : side->type;
}

/* The blocks of a buffer that a rank sends or receives: `count` of them, from `first` on. */
struct blocks {
    const struct buffer *of; /* NULL if the standard makes none significant */
    int first, count;
};
