/* The relay's sampler, which reads a rank from outside. The rank runs on meanwhile, so whatever is
 * read from it may be torn or wrong, and is checked. */
#pragma once

#include <stdbool.h>
#include <unistd.h>

#include "base/compiler.h"
#include "sampler/capture.h"

enum { MOST_PYTHON_FRAMES = 256, MOST_NATIVE_FRAMES = 96, MOST_IGNORED = 64, PAGE = 4096 };

/* Innermost first, in the words that layout.py describes. */
struct stack {
    uint32_t depth;
    uint64_t frames[MOST_NATIVE_FRAMES + MOST_PYTHON_FRAMES + 2];
};

struct process {
    struct process *next;
    int pid, memory, segment, tasks;
    struct header *header;
    const volatile struct thread_area *areas[SEGMENT_MAX_AREAS];
    uint32_t area_count;

    struct thread *threads;
    uint64_t listed_threads, listed_ns;
    /* Rises with each sample. What was checked during this one need not be checked again. */
    uint64_t turn;
    /* Rises when the address of a code object is found to have been reused. */
    uint64_t code_epoch;
    struct map codes;
    struct binaries *binaries;
    struct cached_rule *rules;
    struct captured *captured;

    /* These are shared with the relay's own thread, under `output_lock`. */
    char *output;
    size_t output_bytes, output_capacity;
    uint64_t takings, lost;
    int ignored[MOST_IGNORED], ignored_count;
    bool removed;
};

/* One pass over all ranks. */
struct moment {
    uint64_t now_ns, period_ns;
    /* The time that its samples stand for. */
    uint64_t start_ns, time_ns;
};

static inline bool read_memory(const struct process *process, uint64_t address, void *to,
                               size_t bytes) {
    return pread(process->memory, to, bytes, (off_t)address) == (ssize_t)bytes;
}

/* 0 if it cannot be read. */
static inline uint64_t read_word(const struct process *process, uint64_t address) {
    uint64_t word;
    return read_memory(process, address, &word, sizeof word) ? word : 0;
}

/* output.c: the messages that wait for the relay. */

/* Where a thread's last sample lies, so that an equal one can be added to it. */
struct last_sample {
    uint64_t takings;
    size_t end;
};

void put_message(struct process *process, struct message message, const void *data, size_t bytes);
void put_sample(struct process *process, struct last_sample *last, struct message sample,
                const struct stack *stack);
/* A thread that the relay no longer wants, or 0. */
int next_ignored(struct process *process);

/* threads.c */

void sample_process(struct process *process, const struct moment *moment);
void forget_threads(struct process *process);

/* python.c */

void describe_frames(struct header *header);
/* Finds the thread's `state` and reads its frames, if it has any. False if they were torn. */
bool read_python(struct process *process, int tid, uint64_t *state, bool runs, struct stack *stack,
                 uint64_t *key);
void forget_codes(struct process *process);
