/* Decides when the ranks are sampled. The relay lends it a thread. */
#include <linux/futex.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "base/ticks.h"
#include "sampler/remote/native.h"

enum {
    SECOND_NS = 1000000000,
    /* Larger jobs are sampled less often, since one hub takes the samples of all ranks. */
    RANKS_AT_FULL_RATE = 256,
    /* At up to this rate, passes take at most one part in COST_PARTS of a core. */
    USUAL_RATE = 100,
    COST_PARTS = 25,
    /* A late sample stands for no more than this. The time before it has no sample. */
    MOST_PERIODS = 4,
};

static const uint32_t GOLDEN_STEP = 0x9e3779b9;

/* Only the sampler's thread takes one off the list. */
static struct process *processes, *arrivals;
static uint32_t wakings;

EXPORT void mpiscope_wake_sampler(void) {
    __atomic_fetch_add(&wakings, 1, __ATOMIC_RELEASE);
    syscall(SYS_futex, &wakings, FUTEX_WAKE_PRIVATE, 1);
}

static void free_process(struct process *process) {
    forget_threads(process);
    forget_codes(process);
    for (uint32_t i = 0; i < process->area_count; i++)
        munmap((void *)process->areas[i], PAGE);
    if (process->header != MAP_FAILED)
        munmap(process->header, SEGMENT_NOTES_OFFSET);
    close(process->memory);
    close(process->segment);
    close(process->tasks);
    free(process->binaries);
    free(process->rules);
    free(process->captured);
    free(process->output);
    free(process);
}

/* Copies the descriptors. `memory` may be -1. NULL if the process cannot be sampled. */
EXPORT struct process *mpiscope_add_process(int pid, int segment, int memory) {
    struct process *process = calloc(1, sizeof *process);
    if (process == NULL)
        return NULL;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/task", pid);
    process->pid = pid;
    process->tasks = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    process->memory = fcntl(memory, F_DUPFD_CLOEXEC, 0);
    process->segment = fcntl(segment, F_DUPFD_CLOEXEC, 0);
    process->header =
        mmap(NULL, SEGMENT_NOTES_OFFSET, PROT_READ | PROT_WRITE, MAP_SHARED, process->segment, 0);
    if (process->tasks < 0 || process->header == MAP_FAILED) {
        free_process(process);
        return NULL;
    }
    describe_frames(process->header);
    /* An earlier relay may have filled it. */
    memset(process->header->captured_tids, 0, sizeof process->header->captured_tids);
    process->next = LOAD(arrivals);
    while (!__atomic_compare_exchange_n(&arrivals, &process->next, process, true, __ATOMIC_RELEASE,
                                        __ATOMIC_RELAXED)) {
    }
    mpiscope_wake_sampler();
    return process;
}

EXPORT void mpiscope_remove_process(struct process *process) {
    STORE(process->removed, true);
}

static void update_list(void) {
    struct process **place = &processes;
    while (*place != NULL) {
        struct process *process = *place;
        if (LOAD(process->removed)) {
            *place = process->next;
            free_process(process);
        } else {
            place = &process->next;
        }
    }
    *place = __atomic_exchange_n(&arrivals, NULL, __ATOMIC_ACQUIRE);
}

static bool is_sampled(const struct process *process) {
    return LOAD(process->header->is_sampled) && LOAD(process->header->phase) != PHASE_DETACHED;
}

/* 0 if no rank is to be sampled now. */
static uint64_t choose_period(uint64_t cost_ns) {
    uint64_t longest_ns = 0;
    for (struct process *process = processes; process != NULL; process = process->next) {
        uint64_t rate = process->header->sample_rate;
        int32_t size = process->header->size;
        if (!is_sampled(process) || rate == 0 || rate > SEGMENT_MAX_SAMPLE_RATE) {
            forget_threads(process);
            continue;
        }
        uint64_t ranks = size > RANKS_AT_FULL_RATE ? (uint64_t)size : RANKS_AT_FULL_RATE;
        uint64_t asked_ns = SECOND_NS / rate * ranks / RANKS_AT_FULL_RATE;
        uint64_t least_ns =
            cost_ns * COST_PARTS * USUAL_RATE / (rate > USUAL_RATE ? rate : USUAL_RATE);
        longest_ns = asked_ns > longest_ns ? asked_ns : longest_ns;
        longest_ns = least_ns > longest_ns ? least_ns : longest_ns;
    }
    return longest_ns < SECOND_NS ? longest_ns : SECOND_NS;
}

/* On a busy core, a thread that asks for short turns gets them at once (Linux 6.12). Otherwise it
 * may wait until a rank sleeps or yields, and would find ranks doing that too often. */
static void ask_for_short_turns(void) {
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime_ns, deadline_ns, period_ns;
    } wish = {sizeof wish, .nice = getpriority(PRIO_PROCESS, 0), .runtime_ns = 300000};
    syscall(SYS_sched_setattr, 0, &wish, 0);
}

static uint64_t own_cpu_ns(void) {
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return (uint64_t)used.tv_sec * SECOND_NS + (uint64_t)used.tv_nsec;
}

static uint64_t sleep_until(uint64_t due_ns) {
    struct timespec due = {(time_t)(due_ns / SECOND_NS), (long)(due_ns % SECOND_NS)};
    uint64_t now_ns;
    while ((now_ns = monotonic_ns()) < due_ns)
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL);
    return now_ns;
}

/* Never returns. Each period has one pass, whose place in it moves on by the golden ratio. That
 * spreads the samples evenly over a loop of any length, also of exactly one period. */
EXPORT void mpiscope_run_sampler(void) {
    uint64_t start_ns = monotonic_ns(), cost_ns = 0;
    ask_for_short_turns();
    for (uint32_t phase = 0;; phase += GOLDEN_STEP) {
        uint32_t seen = LOAD(wakings);
        update_list();
        uint64_t period_ns = choose_period(cost_ns);
        if (period_ns == 0) {
            syscall(SYS_futex, &wakings, FUTEX_WAIT_PRIVATE, seen, &(struct timespec){1});
            start_ns = monotonic_ns();
            continue;
        }
        uint64_t due_ns = start_ns + (period_ns * phase >> 32), now_ns = sleep_until(due_ns);
        uint64_t periods = 1 + (now_ns - due_ns) / period_ns, before_ns = own_cpu_ns();
        start_ns += periods * period_ns;
        uint64_t time_ns = (periods < MOST_PERIODS ? periods : MOST_PERIODS) * period_ns;
        struct moment moment = {now_ns, period_ns, start_ns - time_ns, time_ns};
        uint64_t next_ns = start_ns + (period_ns * (uint32_t)(phase + GOLDEN_STEP) >> 32);
        for (struct process *process = processes; process != NULL; process = process->next) {
            if (is_sampled(process)) {
                STORE(process->header->next_pass_ns, next_ns);
                sample_process(process, &moment);
            }
        }
        cost_ns = (63 * cost_ns + own_cpu_ns() - before_ns) / 64;
    }
}
