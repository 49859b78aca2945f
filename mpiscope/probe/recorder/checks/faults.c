#include "recorder/checks/faults.h"

#include <errno.h>
#include <stdio.h>

#include "process/segment.h"
#include "recorder/checks/handles.h"

enum { LONGEST_ERROR_STRING = 1024 };

static pthread_mutex_t adding = PTHREAD_MUTEX_INITIALIZER;
static struct map rows;

void reset_faults(void) {
    rows = (struct map){0};
    reset_handles();
}

uint64_t key_in_flight(const struct thread *thread) {
    if (thread == NULL || thread->area == NULL || thread->attachment != LOAD(probe.attachment))
        return 0;
    const struct thread_area *area = thread->area;
    if (area->arguments.key != 0 || thread->depth == 0)
        return area->arguments.key;
    return thread->slots[area->current.slot % SEGMENT_MAX_SLOTS].key;
}

uint32_t comm_in_flight(const struct thread *thread, uint64_t key) {
    const struct record *call = &thread->area->current;
    return thread->slots[call->slot % SEGMENT_MAX_SLOTS].key == key ? call->operation.comm : 0;
}

static uint64_t hash_of(const struct fault *fault) {
    bool is_error = fault->problem == PROBLEM_FAILED || fault->problem == PROBLEM_FATAL;
    uint64_t hash = hash_with(hash_with(fault->problem, fault->key), fault->other_key);
    return hash_with(hash, is_error ? (uint64_t)fault->value : 0);
}

/* Counts it if it has a row already. */
static bool count_again(const struct fault *fault) {
    pthread_mutex_lock(&adding);
    struct fault *row = map_get(&rows, hash_of(fault));
    if (row != NULL)
        row->count++;
    pthread_mutex_unlock(&adding);
    return row != NULL;
}

static void add_row(const struct fault *fault) {
    static const struct fault unlisted = {.problem = PROBLEM_UNLISTED};
    int saved_errno = errno;
    pthread_mutex_lock(&adding);
    uint32_t used = probe.header->faults_used;
    /* Counts of what was not checked must leave room for faults, and those for a fatal one. */
    uint32_t room = fault->problem == PROBLEM_FATAL        ? SEGMENT_MAX_FAULTS - 1
                    : fault->problem >= PROBLEM_UNCOMPARED ? SEGMENT_MAX_FAULTS / 2
                                                           : SEGMENT_MAX_FAULTS - 8;
    fault = used < room ? fault : &unlisted;
    struct fault *row = map_get(&rows, hash_of(fault));
    if (row == NULL && used < SEGMENT_MAX_FAULTS) {
        row = (struct fault *)segment_at(SEGMENT_FAULTS_OFFSET) + used;
        *row = *fault;
        row->ticks = ticks();
        row->count = 1;
        map_put(&rows, hash_of(fault), row);
        STORE(probe.header->faults_used, used + 1);
    } else if (row != NULL) {
        row->count++;
    }
    pthread_mutex_unlock(&adding);
    errno = saved_errno;
}

RARE void report_fault(int problem, uint64_t key, uint64_t other_key, int64_t value,
                       int64_t other_value) {
    struct fault fault = {.problem = (uint32_t)problem,
                          .key = site_key(key),
                          .other_key = site_key(other_key),
                          .value = value,
                          .other_value = other_value};
    if (!count_again(&fault))
        add_row(&fault);
}

static void report_failure(int problem, struct thread *thread, uint64_t key, int code,
                           const char *text) {
    struct fault fault = {
        .problem = (uint32_t)problem, .key = site_key(key), .value = abi_error_class(code)};
    if (count_again(&fault))
        return;
    int saved_errno = errno, length;
    char said[LONGEST_ERROR_STRING] = "";
    /* The library would raise another error for a code that it does not know. */
    if (text == NULL && fault.value > 0 && fault.value <= ABI_LAST_ERROR_CLASS && probe.may_query)
        REAL(Error_string)(code, said, &length);
    text = text != NULL ? text : said;
    /* MPICH gives the reason last. */
    size_t bytes = strlen(text), room = sizeof fault.text - 1;
    memcpy(fault.text, text + (bytes > room ? bytes - room : 0), bytes > room ? room : bytes);
    fault.comm = comm_in_flight(thread, key);
    if (thread->area->arguments.key == key)
        fault.arguments = thread->area->arguments;
    name_constants();
    add_row(&fault);
    errno = saved_errno;
}

RARE void report_error(struct thread *thread, uint64_t key, int code) {
    if (key != 0 && thread->attachment == LOAD(probe.attachment) &&
        !(functions[key & 0xffff].exemptions & OWN_ERROR_CODES))
        report_failure(PROBLEM_FAILED, thread, key, code, NULL);
}

void report_fatal_error(struct thread *thread, uint64_t key, int code, const char *text) {
    report_failure(PROBLEM_FATAL, thread, key, code, text);
}
