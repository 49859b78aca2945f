/* The bytes of memory that a buffer covers, without its gaps. */
#pragma once

#include "recorder/call.h"

/* In order, and apart. */
struct ranges {
    size_t count;
    /* Some bytes were listed twice. */
    bool overlap_themselves;
    struct range {
        intptr_t start, end;
    } each[];
};

static inline intptr_t start_of(const struct ranges *ranges) {
    return ranges->each[0].start;
}

static inline intptr_t end_of(const struct ranges *ranges) {
    return ranges->each[ranges->count - 1].end;
}

/* For the caller to free. NULL if the buffer is empty, or after reporting why they are not known.
 */
struct ranges *ranges_of(const struct call *call, const void *buffer, MPI_Count count,
                         MPI_Datatype type);
/* False, after reporting it, for a datatype that is freed or not committed. */
bool check_type(const struct call *call, MPI_Datatype type);
uint64_t shared_bytes(const struct ranges *one, const struct ranges *other);

bool is_mapped(const struct ranges *ranges);
/* False for a GPU's memory, too. */
bool is_readable(const struct ranges *ranges);
uint64_t checksum_of(const struct ranges *ranges);
