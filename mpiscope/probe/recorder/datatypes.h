/* How many bytes a buffer has, and of which basic types.
 *
 * A datatype repeats a sequence of basic types, which is a single one unless a struct is involved.
 * Sequences are numbered, and 0 is an unknown one. */
#pragma once

#include "process/probe.h"
#include "recorder/checks/handles.h"
#include "recorder/shapes.h"

enum { KNOWN_TYPE_BITS = 6, KNOWN_BITS = 16 };

/* A signature has a sequence in its top 16 bits, then an array's layout or 0, and in its lower half
 * the payload's bytes, up to twice those of the sequence. Two sequences that repeat, and agree for
 * the sum of their lengths, agree for good. */
struct payload {
    uint64_t bytes, signature;
};

#define NO_PAYLOAD ((struct payload){0})

static inline unsigned sequence_in(uint64_t signature) {
    return (unsigned)(signature >> 48);
}

static inline unsigned layout_in(uint64_t signature) {
    return signature >> 32 & 0xffff;
}

static inline uint64_t cut_signature(uint64_t signature, uint64_t bytes) {
    return bytes < (uint32_t)signature ? signature >> 32 << 32 | bytes : signature;
}

/* A predefined type's handle, sequence and size, in one word so that threads need no lock. The size
 * of a derived type is asked each time, since its handle may be reused where we do not see it. */
extern uint64_t known_types[1 << KNOWN_TYPE_BITS];

/* Rises whenever a datatype is freed, so that its handle may come to mean another. */
extern uint64_t type_epoch;

static inline uint64_t *known_type(MPI_Datatype type) {
    return &known_types[hash_index((uintptr_t)type, KNOWN_TYPE_BITS)];
}

void reset_datatypes(void);
/* Of one element. */
struct payload ask_about_type(MPI_Datatype type);
/* 0 unless the buffer is all of an array that has an order. */
unsigned layout_at(const void *buffer, uint64_t bytes);

/* Nothing for what is no datatype: the program's own call is the one to raise that error. */
static inline struct payload elements_of(MPI_Count count, MPI_Datatype type) {
    if (UNLIKELY(count <= 0))
        return NO_PAYLOAD;
    uint64_t known = __atomic_load_n(known_type(type), __ATOMIC_RELAXED);
    known ^= (uint64_t)(uintptr_t)type << KNOWN_BITS;
    struct payload one = {known & 0xff, known >> 8 << 48 | 2 * (known & 0xff)};
    if (UNLIKELY(known >> KNOWN_BITS != 0))
        one = ask_about_type(type);
    uint64_t bytes = (uint64_t)count * one.bytes;
    return (struct payload){bytes, cut_signature(one.signature, bytes)};
}

static inline uint64_t bytes_of(MPI_Count count, MPI_Datatype type) {
    return elements_of(count, type).bytes;
}

static inline struct payload payload_of(const void *buffer, MPI_Count count, MPI_Datatype type) {
    struct payload payload = elements_of(count, type);
    if (UNLIKELY(probe.checks_buffers) && is_predefined((uint64_t)type))
        payload.signature |= (uint64_t)layout_at(buffer, payload.bytes) << 32;
    return payload;
}

unsigned sequence_of(MPI_Datatype type);
unsigned sequence_of_struct(const struct buffer *members, MPI_Count count);
/* As in "MPI_INT:4:2,MPI_DOUBLE:8:1", with the size and the count of each run; and "F3x4". */
const char *sequence_text(unsigned sequence);
const char *layout_text(unsigned layout);
