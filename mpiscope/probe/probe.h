/* The state that the whole core shares: one for the process, and one for each thread. */
#pragma once

#include "abi/abi.h"
#include "functions.h"
#include "loader/boot.h"
#include "python/python.h"
#include "segment_layout.h"
#include "ticks.h"

struct mpiscope_tool;
#include "function_types.h"

#define EXPORT __attribute__((visibility("default")))
#define RARE __attribute__((noinline, cold))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define STORE(place, value) __atomic_store_n(&(place), (value), __ATOMIC_RELEASE)

/* The library's own function, below every tool. NULL if the library lacks it. */
#define REAL(name) ((type_##name *)probe.real[FN_##name])

struct probe {
    /* Rises whenever the threads must leave the fast path once: see admit_slowly. */
    uint64_t gate;
    /* Rises at each attach and detach. A call that outlives one is not recorded. */
    uint32_t attachment;
    uint32_t context; /* the set of open regions */
    uint64_t
        min_ticks; /* shorter calls are counted but not streamed; UINT64_MAX stops the stream */
    bool steady_counter;
    bool attached;
    /* MPI is initialized, or may be, so that the recorder can ask it about the program's handles.
     */
    bool may_query;
    bool turn_wanted;
    const struct stack *stack;
    const struct python *python; /* NULL in a program without our version of Python */
    struct python_frames frames; /* a copy of the hook's, to spare each call a load */
    struct header *header;       /* NULL until the first call */
    struct boot *boot;
    any_function *real[FN_COUNT];
};

enum internal {
    INTERNAL_NO,
    INTERNAL_DIRECT,        /* the agent's calls, and a tool's while it initializes */
    INTERNAL_THROUGH_TOOLS, /* the agent's calls, where a C or Python tool may want to answer */
    INTERNAL_LOADING,       /* calls from the constructor of a tool that is being loaded */
};

enum { SHORTCUTS = 256 };

/* From a place in a Python program straight to its totals: see slots.h. */
struct shortcut {
    const void *instruction;
    uint64_t circumstance;
    struct slot *slot;
};

struct thread {
    uint64_t gate;
    union {
        struct {
            uint8_t cursor; /* 0 outside the stack, else 1 + the layers passed */
            uint8_t internal;
            uint16_t depth;
        };
        uint32_t diverted; /* any of those: not a plain call by the program */
    };
    uint32_t attachment;
    const struct stack *stack; /* the one that the call in flight began on */

    struct thread_area *area; /* NULL until the thread's first recorded call */
    uint32_t area_number, ring_mask;
    struct record *ring;
    struct slot *slots;
    struct layer_counts *layers;
    uint16_t *slot_index;
    void *site_cache;
    const void *python_state; /* NULL if the thread can take no shortcut */
    bool knows_python_state;

    /* While the layer at the cursor is being timed: the ticks spent below it. */
    uint64_t *below_ticks;
    uint32_t random;
    struct thread *next_spare;

    struct shortcut shortcuts[SHORTCUTS];
};

extern struct probe probe;
extern __thread struct thread *current_thread __attribute__((tls_model("initial-exec")));

static inline uint64_t ticks(void) {
    return read_ticks(probe.steady_counter);
}

static inline void call_attention(void) {
    __atomic_fetch_add(&probe.gate, 1, __ATOMIC_RELEASE);
}

static inline void count_loss(int what) {
    __atomic_fetch_add(&probe.header->lost[what], 1, __ATOMIC_RELAXED);
}

/* The calling thread's state, made on first use. NULL only if there is no memory. */
struct thread *this_thread(void);

/* Sets the calling thread's `enum internal`, and returns the one that it had. */
int mpiscope_set_internal(int internal);
