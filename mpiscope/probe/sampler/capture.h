/* What the rank's signal handler and the relay's sampler must agree on. */
#pragma once

#include "base/map.h"
#include "segment_layout.h"

/* Registers go by their DWARF numbers. The red zone lies below the stack pointer. */
#if defined(__x86_64__)
enum { REGISTERS = 17, FRAME_POINTER = 6, STACK_POINTER = 7, RED_ZONE = 128 };
#else
enum { REGISTERS = 32, FRAME_POINTER = 29, STACK_POINTER = 31, RED_ZONE = 0 };
#endif

/* A key says where in the program a thread is, so that a sample gets the native frames of a capture
 * from the same place. In Python it is the hash of this many of the innermost instructions. */
enum { KEY_FRAMES = 6 };

/* Outside Python it is the MPI call that is in flight, or else the last. `area` may be NULL. */
static inline uint64_t key_of_call(const volatile struct thread_area *area) {
    return area == NULL ? 0 : 2 * (uint64_t)area->current.slot + (area->depth > 0);
}

static inline struct capture *capture_at(struct header *header, int slot) {
    return (struct capture *)((char *)header + SEGMENT_CAPTURES_OFFSET) + slot;
}
