/* The state of each thread that calls MPI, and which area of the segment it writes to. */
#include <stdlib.h>
#include <sys/syscall.h>

#include "process/segment.h"

__thread struct thread *current_thread;

static pthread_key_t thread_key;
/* Threads that have ended, whose areas later threads take over. */
static struct thread *spare_threads;

static void on_thread_end(void *state) {
    struct thread *thread = state;
    current_thread = NULL;
    if (!is_watched() || thread->attachment != probe.attachment)
        return;
    if (thread->area == NULL) {
        free(thread);
        return;
    }
    pthread_mutex_lock(&segment_lock);
    STORE(thread->area->alive, 0);
    /* The area of a thread that was cancelled inside MPI keeps showing that call. */
    if (thread->depth == 0) {
        thread->next_spare = spare_threads;
        spare_threads = thread;
    }
    pthread_mutex_unlock(&segment_lock);
}

void reset_threads(void) {
    static bool has_key;
    has_key = has_key || pthread_key_create(&thread_key, on_thread_end) == 0;
    spare_threads = NULL;
}

struct thread *this_thread(void) {
    struct thread *thread = current_thread;
    if (thread != NULL && thread->attachment == LOAD(probe.attachment))
        return thread;
    /* State from an earlier attachment is left alone: a call further up may still be using it. */
    thread = calloc(1, sizeof *thread);
    if (thread != NULL) {
        thread->attachment = LOAD(probe.attachment);
        pthread_setspecific(thread_key, thread);
    }
    return current_thread = thread;
}

EXPORT int mpiscope_set_internal(int internal) {
    struct thread *thread = this_thread();
    if (thread == NULL)
        return INTERNAL_NO;
    int before = thread->internal;
    thread->internal = (uint8_t)internal;
    return before;
}

bool give_area(struct thread *thread) {
    pthread_mutex_lock(&segment_lock);
    struct thread *spare = spare_threads;
    if (spare != NULL) {
        spare_threads = spare->next_spare;
        *thread = *spare;
        thread->is_special = 0;
        thread->stack_start = thread->stack_end = 0;
        free(spare);
    } else {
        if (thread->slot_index == NULL)
            thread->slot_index = calloc(2 * SEGMENT_MAX_SLOTS, sizeof *thread->slot_index);
        if (thread->slot_index != NULL)
            add_area(thread);
    }
    pthread_mutex_unlock(&segment_lock);
    if (thread->area == NULL) {
        count_loss(LOST_THREADS);
        return false;
    }
    thread->area->tid = (int32_t)syscall(SYS_gettid);
    STORE(thread->area->alive, 1);
    return true;
}
