/* A call's way down the stack. A stack never changes once it is published, and a thread keeps the
 * one that its call began on, with a cursor into it. */
#pragma once

#include "process/probe.h"

enum { MAX_LAYERS = 62 };

enum tool_kind { TOOL_BUILTIN, TOOL_C, TOOL_PMPI, TOOL_PYTHON };

struct mpiscope_tool {
    const struct mpiscope_services_ *services; /* first, for the public header */
    void *storage;
    uint32_t number; /* its row in each area's counters */
    enum tool_kind kind;
    /* A built-in or Python tool has this one hook for all the functions that it wraps. */
    word (*run)(struct mpiscope_tool *tool, unsigned function, word *arguments);
    /* A C or PMPI tool's hooks. For the others, any pointer but NULL says that `run` wants it. */
    any_function *hooks[FN_COUNT];

    char *name, *origin;
    const char *source; /* the registered name, or the library's path */
    const void *code;   /* equal for two instances of one tool */
    char **options;     /* names and values in turn, then NULL */
    char *prefix;
    bool initializing;
    bool preloaded;    /* a PMPI library that the user put in front of MPI */
    char problem[400]; /* why it is refused, if it is */
    void (*on_stack_change)(struct mpiscope_tool *);
    /* It has something to run on reserved ranks. A Python tool's is not in `serve`. */
    bool serves;
    void (*serve)(struct mpiscope_tool *, MPI_Comm);
};

struct stack {
    int count;
    uint64_t enabled, pmpi; /* a bit for each layer */
    struct mpiscope_tool *tools[MAX_LAYERS];
    uint64_t wraps[FN_COUNT]; /* the enabled layers that want each function */
};

/* One move of the cursor. The layer is a C tool's hook if there is a `tool`, else something with
 * MPI's own signature if there is a `function`, else for run_generic_layer. */
struct step {
    struct mpiscope_tool *tool;
    any_function *function;

    struct thread *thread;
    unsigned called;
    uint8_t cursor_before, internal_before;
    const struct stack *stack;
    uint64_t *below_before;
    struct layer_counts *sampled;
    uint64_t start, below;
};

/* For the recorder: takes the present stack, and says whether the call has a layer to pass through.
 */
static inline bool has_layers(struct thread *thread, unsigned function) {
    const struct stack *stack = LOAD(probe.stack);
    if (LIKELY(stack->wraps[function] == 0))
        return false;
    thread->stack = stack;
    thread->cursor = 1;
    return true;
}

/* The usual move, which needs less saved: the program's own call goes, untimed, to the hook of a C
 * tool or to the library. `thread` is NULL for any other move. */
struct fast_step {
    struct thread *thread;
    struct mpiscope_tool *tool; /* NULL for the library */
    const struct stack *stack;
    uint8_t cursor_before;
};

static inline __attribute__((always_inline)) struct fast_step begin_fast_step(unsigned function) {
    struct thread *thread = current_thread;
    if (UNLIKELY(thread == NULL || thread->cursor == 0 || thread->internal != INTERNAL_NO ||
                 thread->below_ticks != NULL))
        return (struct fast_step){0};
    uint8_t cursor = thread->cursor;
    struct fast_step fast = {thread, NULL, thread->stack, cursor > 1 ? cursor : 0};
    uint64_t layers = fast.stack->wraps[function] & UINT64_MAX << (cursor - 1);
    if (layers == 0) {
        thread->cursor = 0;
        return fast;
    }
    int layer = __builtin_ctzll(layers);
    fast.tool = fast.stack->tools[layer];
    struct layer_counts *counts = &thread->layers[fast.tool->number];
    if (fast.tool->kind != TOOL_C || fast.tool->hooks[function] == NULL || counts->countdown <= 1)
        return (struct fast_step){0};
    counts->calls++;
    counts->countdown--;
    thread->cursor = (uint8_t)(layer + 2);
    return fast;
}

static inline __attribute__((always_inline)) void end_fast_step(struct fast_step fast) {
    fast.thread->cursor = fast.cursor_before;
    fast.thread->stack = fast.stack;
}

void enter_layer(struct step *step, unsigned function);
void finish_timing(struct step *step);

static inline void leave_layer(struct step *step) {
    struct thread *thread = step->thread;
    if (UNLIKELY(thread == NULL))
        return;
    if (UNLIKELY(step->start != 0))
        finish_timing(step);
    thread->cursor = step->cursor_before;
    thread->internal = step->internal_before;
    thread->stack = step->stack;
    thread->below_ticks = step->below_before;
}

word run_generic_layer(struct step *step, word *arguments);

/* widths.c: turns a call of a large-count function into one of its plain form, or the other way
 * round, for a tool that wraps only one of them. */
struct conversion {
    word arguments[MAX_ARGUMENTS];
    const struct function *from;
    const word *original;
    bool narrows;
    union {
        int narrow;
        MPI_Count wide;
    } outputs[MAX_ARGUMENTS];
    struct block *arrays;
};

/* False if a count does not fit. */
bool convert_arguments(struct conversion *conversion, unsigned function, const word *arguments);
void finish_conversion(struct conversion *conversion, int result);
