/* A thread as /proc shows it. */
#pragma once

#include "sampler/remote/process.h"

struct task {
    /* As the relay's /proc names it, and as the rank does, which may be in a container. */
    int number, tid;
    /* Descriptors, or -1. */
    int stat, schedstat;
};

struct status {
    char state, name[64];
    uint64_t cpu_ns;
};

/* A thread that is blocked in the kernel. */
struct blocked {
    bool in_io;
    uint64_t sp, pc;
};

/* Rises by one with each thread. */
uint64_t count_tasks(const struct process *process);
void list_tasks(struct process *process, void (*visit)(struct process *, int number));
struct task open_task(const struct process *process, int number);
void close_task(const struct task *task);

/* False if the thread has ended. */
bool read_status(const struct process *process, const struct task *task, struct status *status);
/* A number that changes whenever the thread has run. 0 if that cannot be told. */
uint64_t read_turns(const struct process *process, const struct task *task);
/* False if the thread runs, or if the system does not let us know, as under Yama's limits. */
bool read_blocked(const struct process *process, const struct task *task, struct blocked *blocked);
