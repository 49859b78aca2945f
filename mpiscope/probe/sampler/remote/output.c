/* The messages from the sampler's thread to the relay's. Neither holds the lock for long. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "sampler/remote/process.h"

enum { MOST_BYTES = 1 << 23 };

static pthread_mutex_t output_lock = PTHREAD_MUTEX_INITIALIZER;

static bool append(struct process *process, struct message message, const void *data,
                   size_t bytes) {
    size_t end = process->output_bytes + sizeof message + (bytes + 7) / 8 * 8;
    if (end > process->output_capacity) {
        char *larger = realloc(process->output, 2 * end);
        if (larger == NULL)
            return false;
        process->output = larger;
        process->output_capacity = 2 * end;
    }
    struct message *place = (struct message *)(process->output + process->output_bytes);
    message.bytes = (uint32_t)bytes;
    *place = message;
    memcpy(place + 1, data, bytes);
    process->output_bytes = end;
    return true;
}

void put_message(struct process *process, struct message message, const void *data, size_t bytes) {
    pthread_mutex_lock(&output_lock);
    append(process, message, data, bytes);
    pthread_mutex_unlock(&output_lock);
}

void put_sample(struct process *process, struct last_sample *last, struct message sample,
                const struct stack *stack) {
    size_t bytes = stack->depth * sizeof *stack->frames;
    pthread_mutex_lock(&output_lock);
    bool is_here = last->end != 0 && last->takings == process->takings;
    struct message *before = is_here ? (struct message *)(process->output + last->end) - 1 : NULL;
    if (before != NULL && before->start_ns + before->time_ns == sample.start_ns &&
        before->state == sample.state && before->main == sample.main &&
        before->function == sample.function && before->context == sample.context &&
        before->bytes == bytes && memcmp(before + 1, stack->frames, bytes) == 0) {
        before->samples += sample.samples;
        before->time_ns += sample.time_ns;
    } else {
        *last = (struct last_sample){process->takings, process->output_bytes + sizeof sample};
        if (process->output_bytes > MOST_BYTES || !append(process, sample, stack->frames, bytes)) {
            last->end = 0;
            process->lost += sample.samples;
        }
    }
    pthread_mutex_unlock(&output_lock);
}

int next_ignored(struct process *process) {
    pthread_mutex_lock(&output_lock);
    int tid = process->ignored_count > 0 ? process->ignored[--process->ignored_count] : 0;
    pthread_mutex_unlock(&output_lock);
    return tid;
}

EXPORT void mpiscope_ignore_thread(struct process *process, int tid) {
    pthread_mutex_lock(&output_lock);
    if (process->ignored_count < MOST_IGNORED)
        process->ignored[process->ignored_count++] = tid;
    pthread_mutex_unlock(&output_lock);
}

/* Moves the messages to `buffer` if they fit. Gives their length, and the samples lost so far. */
EXPORT size_t mpiscope_take_messages(struct process *process, char *buffer, size_t capacity,
                                     uint64_t *lost) {
    pthread_mutex_lock(&output_lock);
    size_t bytes = process->output_bytes;
    if (bytes != 0 && bytes <= capacity) {
        memcpy(buffer, process->output, bytes);
        process->output_bytes = 0;
        process->takings++;
    }
    *lost = process->lost;
    pthread_mutex_unlock(&output_lock);
    return bytes;
}
