/* What a rank finds wrong by itself. Each problem has one row for each line, with a count. */
#pragma once

#include "process/probe.h"

/* A slot's key without its regions, which stands for a function and a site. */
static inline uint64_t site_key(uint64_t key) {
    return key & ~UINT64_C(0xffff0000);
}

void reset_faults(void);
/* The keys are those of slots, or 0. The caller may hold the lock on the tables. */
void report_fault(int problem, uint64_t key, uint64_t other_key, int64_t value,
                  int64_t other_value);
/* For a call of this thread that has returned `code`. */
void report_error(struct thread *thread, uint64_t key, int code);
/* For one in which the library is ending the job. `text` is what it says, or NULL. */
void report_fatal_error(struct thread *thread, uint64_t key, int code, const char *text);

/* The key of the call that a thread is in, or 0. */
uint64_t key_in_flight(const struct thread *thread);
/* The number of that call's communicator, or 0. */
uint32_t comm_in_flight(const struct thread *thread, uint64_t key);
