/* The state that the whole core shares: one for the process, and one for each thread. */
#pragma once

#include "abi/abi.h"
#include "base/functions.h"
#include "base/ticks.h"
#include "loader/boot.h"
#include "python/python.h"
#include "segment_layout.h"

#include "function_types.h"

/* The library's own function, below every tool. NULL if the library lacks it. */
#define REAL(name) ((type_##name *)probe.real[FN_##name])

/* The life of a rank. It changes only through move_to, and probe.c lists the transitions. */
enum life {
    LIFE_UNWATCHED,    /* not attached yet, or no segment could be made */
    LIFE_DETACHED,     /* calls go straight to the library again */
    LIFE_FORKED,       /* the child of a rank, which is no rank itself */
    LIFE_ATTACHED,     /* calls lead to the wrappers; the first will make the segment */
    LIFE_CONNECTED,    /* the relay has the segment, but loading MPI does not make a rank */
    LIFE_JOINED,       /* a rank, with the number and size that the launcher gave it */
    LIFE_INITIALIZING, /* in MPI_Init or MPI_Session_init, while MPI is down */
    LIFE_MPI_UP,
    LIFE_FINALIZED, /* a new session may bring MPI up again */
};

/* What the recorder tells the executor, on the program's thread: see executor/monitor.h. */
struct executor {
    void (*on_mpi_up)(void);
    /* These three come before the call that ends MPI, a session, a communicator or a window. */
    void (*on_mpi_down)(void);
    void (*on_session_end)(int number);
    void (*on_free)(uint64_t handle);
    void (*take_turn)(void);
};

struct probe {
    /* Rises whenever each thread must take the slow path once: see recorder/prepare.h. */
    uint64_t fast_path_epoch;
    /* Rises at each attach and detach. A call that outlives one is not recorded. */
    uint32_t attachment;
    uint32_t context; /* the number of the set of open regions */
    /* Shorter calls are counted but not streamed. UINT64_MAX stops the stream. */
    uint64_t min_ticks;
    bool steady_counter;
    bool checks_buffers; /* the program's buffers may be read */
    uint8_t life;
    /* MPI may be asked about the program's handles: it is up, or after a late attach it may be. */
    bool may_query;
    bool executor_wants_turn; /* the next timed call gives it one first */
    /* The first call came from Python. Any other program at most links or embeds it. */
    bool is_python_program;
    const struct stack *stack;
    const struct python *python; /* NULL in a program without our version of Python */
    const uint32_t *code_epoch;  /* Python's, or else a constant */
    struct header *header;       /* NULL until the first call */
    struct boot *boot;
    const struct executor *executor;
    enum vendor vendor;
    any_function *real[FN_COUNT];
};

/* Whether a thread's MPI calls are our own, which are not recorded, and what they pass through. */
enum internal {
    INTERNAL_NO,
    INTERNAL_DIRECT,        /* our own calls, and a tool's while it initializes */
    INTERNAL_THROUGH_TOOLS, /* the executor's calls, where a C or Python tool may want to answer */
    INTERNAL_LOADING,       /* calls from the constructor of a tool that is being loaded */
};

struct thread {
    uint64_t fast_path_epoch; /* the process's, when this thread last took the slow path */
    union {
        struct {
            uint8_t cursor; /* 0 outside the stack, else 1 + the layers passed */
            uint8_t internal;
            uint16_t depth; /* recorded calls in flight; a callback may make a second */
        };
        uint32_t is_special; /* not 0 if any of the three is, so that one test covers them */
    };
    uint32_t attachment;
    const struct stack *stack; /* the one that the call in flight began on */

    struct thread_area *area; /* NULL until the thread's first recorded call */
    uint32_t area_number, ring_mask;
    struct record *ring;
    struct slot *slots;
    struct layer_counts *layers;
    uint16_t *slot_index;
    /* Both are at first NULL: see recorder/slots.h. */
    struct path_cache *path_cache;
    struct shortcut *last_shortcut;

    /* While the layer at the cursor is being timed: the ticks spent below it. */
    uint64_t *below_ticks;
    uint32_t random;
    uintptr_t stack_start, stack_end; /* 0 until a checked buffer needs them */
    struct thread *next_spare;
};

extern struct probe probe;
extern __thread struct thread *current_thread __attribute__((tls_model("initial-exec")));

static inline uint64_t ticks(void) {
    return read_ticks(probe.steady_counter);
}

static inline void force_slow_path(void) {
    __atomic_fetch_add(&probe.fast_path_epoch, 1, __ATOMIC_RELEASE);
}

static inline void count_loss(int what) {
    __atomic_fetch_add(&probe.header->lost[what], 1, __ATOMIC_RELAXED);
}

static inline bool is_watched(void) {
    return LOAD(probe.life) >= LIFE_ATTACHED;
}

/* False, and nothing changes, unless the present state leads to `life`. */
bool move_to(enum life life);

/* Has the Python agent handle an event on this thread, with internal calls. False if it
 * has failed, or there is no Python. */
bool call_agent(const char *event, int64_t number, const char *text);

/* In a coverage build, saves the counts so far: the process may end without its exit handlers. */
void save_coverage(void);

/* threads.c */

void reset_threads(void);
/* The calling thread's state, made on first use. NULL only if there is no memory. */
struct thread *this_thread(void);
/* Gives the thread the area of one that has ended, or else a new one. False if none is left. */
bool give_area(struct thread *thread);
/* Sets the calling thread's `enum internal`, and returns the one that it had. */
int mpiscope_set_internal(int internal);

/* topology.c: how many neighbours this rank has in a communicator. */
void count_neighbors(MPI_Comm handle, int *indegree, int *outdegree);
/* The ranks of those that it receives from and then of those that it sends to, or NULL. The caller
 * frees them. */
int *list_neighbors(MPI_Comm handle, int indegree, int outdegree);
