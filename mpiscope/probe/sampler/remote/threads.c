/* Takes a sample of each thread of a rank. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "sampler/remote/native.h"
#include "sampler/remote/tasks.h"

enum { MOST_THREADS = 512, CAPTURED = 512, ATTEMPTS = 3, LISTING_NS = 1000000000 };

/* The native frames that were last captured at one place in the program. */
struct captured {
    uint64_t key;
    struct native_stack stack;
};

struct thread {
    struct thread *next;
    struct task task;
    bool is_listed, is_ignored;
    /* Its place in the segment's captures, or -1, and its CPU time at the last one. */
    int slot;
    uint64_t captured_cpu_ns;
    uint64_t python_state;
    struct last_sample last;

    /* The latest sample. If it found the thread blocked, it holds for as long as `turns` does. */
    struct message sample;
    struct stack stack;
    uint64_t turns;
    /* If nothing had been captured under its `key`, it waits one pass for its native frames. */
    bool is_waiting;
    uint64_t key;
};

static void put_news(struct process *process, const struct thread *thread, int kind,
                     const char *name) {
    struct message news = {.kind = (uint16_t)kind, .tid = thread->task.tid};
    put_message(process, news, name, strlen(name));
}

static void set_slot(struct process *process, int slot, int tid) {
    STORE(process->header->captured_tids[slot], tid);
    __atomic_fetch_add(&process->header->captured_version, 1, __ATOMIC_RELEASE);
}

static void ask_for_captures(struct process *process, struct thread *thread) {
    for (int slot = 0; thread->slot < 0 && slot < (int)SEGMENT_MAX_CAPTURES; slot++) {
        if (process->header->captured_tids[slot] == 0) {
            thread->slot = slot;
            capture_at(process->header, slot)->tid = 0;
            set_slot(process, slot, thread->task.tid);
        }
    }
    if (thread->slot >= 0)
        STORE(capture_at(process->header, thread->slot)->python_state, thread->python_state);
}

static void put_latest(struct process *process, struct thread *thread) {
    thread->is_waiting = false;
    put_sample(process, &thread->last, thread->sample, &thread->stack);
}

static void remove_thread(struct process *process, struct thread **place) {
    struct thread *thread = *place;
    *place = thread->next;
    if (thread->is_waiting)
        put_latest(process, thread);
    put_news(process, thread, MESSAGE_THREAD_END, "");
    if (thread->slot >= 0)
        set_slot(process, thread->slot, 0);
    close_task(&thread->task);
    free(thread);
    process->listed_threads = 0;
}

void forget_threads(struct process *process) {
    while (process->threads != NULL)
        remove_thread(process, &process->threads);
}

static void keep_thread(struct process *process, int number) {
    struct thread **place = &process->threads;
    int count = 0;
    for (; *place != NULL && (*place)->task.number != number; count++)
        place = &(*place)->next;
    if (*place == NULL && count < MOST_THREADS && (*place = calloc(1, sizeof **place)) != NULL) {
        struct status status = {0};
        (*place)->task = open_task(process, number);
        (*place)->slot = -1;
        read_status(process, &(*place)->task, &status);
        put_news(process, *place, MESSAGE_THREAD, status.name);
    }
    if (*place != NULL)
        (*place)->is_listed = true;
}

static void update_threads(struct process *process, uint64_t now_ns) {
    for (int tid; (tid = next_ignored(process)) != 0;)
        for (struct thread *thread = process->threads; thread != NULL; thread = thread->next)
            thread->is_ignored |= thread->task.tid == tid;
    uint64_t count = count_tasks(process);
    if (count == process->listed_threads && now_ns < process->listed_ns + LISTING_NS)
        return;
    for (struct thread *thread = process->threads; thread != NULL; thread = thread->next) {
        thread->is_listed = false;
        /* A blocked thread is read again now and then, in case that had failed. */
        thread->turns = now_ns < process->listed_ns + LISTING_NS ? thread->turns : 0;
    }
    list_tasks(process, keep_thread);
    for (struct thread **place = &process->threads; *place != NULL;) {
        if ((*place)->is_listed)
            place = &(*place)->next;
        else
            remove_thread(process, place);
    }
    process->listed_threads = count;
    process->listed_ns = now_ns;
}

static off_t area_offset(const struct process *process, uint32_t number) {
    return (off_t)(SEGMENT_AREAS_OFFSET + number * process->header->area_bytes);
}

static void map_areas(struct process *process) {
    while (process->area_count < LOAD(process->header->areas) &&
           process->area_count < SEGMENT_MAX_AREAS) {
        struct stat file = {0};
        off_t offset = area_offset(process, process->area_count);
        syscall(SYS_fstat, process->segment, &file);
        void *area = offset > 0 && offset <= file.st_size - PAGE
                         ? mmap(NULL, PAGE, PROT_READ, MAP_SHARED, process->segment, offset)
                         : MAP_FAILED;
        if (area == MAP_FAILED)
            return;
        process->areas[process->area_count++] = area;
    }
}

/* -1 if it has made no MPI call. */
static int area_of(const struct process *process, const struct thread *thread) {
    for (uint32_t i = 0; i < process->area_count; i++)
        if (process->areas[i]->tid == thread->task.tid && process->areas[i]->alive)
            return (int)i;
    return -1;
}

static int function_at(const struct process *process, int area, uint64_t call) {
    uint16_t function;
    size_t slot = SEGMENT_SLOTS_OFFSET + call / 2 % SEGMENT_MAX_SLOTS * sizeof(struct slot);
    off_t offset = area_offset(process, (uint32_t)area) + (off_t)slot;
    return call % 2 && pread(process->segment, &function, sizeof function, offset) > 0 ? function
                                                                                       : -1;
}

static struct captured *captured_at(struct process *process, const struct thread *thread,
                                    uint64_t key, uint64_t *full_key) {
    if (process->captured == NULL)
        process->captured = calloc(CAPTURED, sizeof *process->captured);
    *full_key = hash_with(hash_with(key, (uint64_t)thread->task.tid), process->code_epoch);
    return process->captured != NULL ? &process->captured[*full_key % CAPTURED] : NULL;
}

static void take_capture(struct process *process, struct thread *thread, uint64_t cpu_ns) {
    struct capture *capture = thread->slot >= 0 ? capture_at(process->header, thread->slot) : NULL;
    int tid = capture != NULL ? LOAD(capture->tid) : 0;
    if (tid == 0)
        return;
    uint64_t key;
    struct captured *entry = captured_at(process, thread, capture->key, &key);
    if (tid == thread->task.tid && entry != NULL) {
        entry->key = key;
        unwind_capture(process, capture, &entry->stack);
        thread->captured_cpu_ns = cpu_ns;
    }
    STORE(capture->tid, 0);
}

static void put_below(struct stack *stack, const struct native_stack *native) {
    memmove(stack->frames + native->depth, stack->frames, stack->depth * sizeof *stack->frames);
    memcpy(stack->frames, native->frames, native->depth * sizeof *stack->frames);
    stack->depth += native->depth;
}

static bool add_captured(struct process *process, struct thread *thread, uint64_t cpu_ns,
                         uint64_t period_ns) {
    uint64_t key;
    const struct captured *entry = captured_at(process, thread, thread->key, &key);
    /* The signals may have stopped. */
    bool is_current = cpu_ns < thread->captured_cpu_ns + 4 * period_ns + 50000000;
    if (entry == NULL || entry->key != key || !is_current)
        return false;
    put_below(&thread->stack, &entry->stack);
    return true;
}

/* Reads the thread's Python frames, and the MPI call that goes with them. False if they were torn.
 */
static bool read_place(struct process *process, struct thread *thread, bool runs) {
    int number = area_of(process, thread);
    const volatile struct thread_area *area = number >= 0 ? process->areas[number] : NULL;
    uint64_t call, before;
    bool whole;
    int attempt = 0;
    do {
        before = key_of_call(area);
        whole = read_python(process, thread->task.tid, &thread->python_state, runs, &thread->stack,
                            &thread->key);
        call = key_of_call(area);
    } while (call != before && thread->stack.depth > 0 && ++attempt < ATTEMPTS);
    thread->sample.function = function_at(process, number, call);
    if (thread->stack.depth == 0)
        thread->key = call;
    return whole;
}

/* False if the thread turns out to have run on meanwhile. */
static bool read_wait(struct process *process, struct thread *thread, char state, uint64_t turns,
                      bool wants_native) {
    struct blocked blocked;
    struct native_stack native = {0};
    if (read_blocked(process, &thread->task, &blocked) && wants_native)
        unwind_blocked(process, blocked.sp, blocked.pc, thread->stack.depth > 0,
                       thread->sample.function >= 0, &native);
    thread->sample.state = state == 'D' || blocked.in_io ? STATE_IO : STATE_SLEEPING;
    if (read_turns(process, &thread->task) != turns)
        return false;
    put_below(&thread->stack, &native);
    thread->turns = turns;
    return true;
}

static void stamp(struct process *process, struct thread *thread, const struct moment *moment) {
    struct message *sample = &thread->sample;
    sample->kind = MESSAGE_SAMPLE;
    sample->tid = thread->task.tid;
    sample->main = process->area_count > 0 ? process->areas[0]->tid == sample->tid
                                           : thread->task.number == process->pid;
    sample->context = LOAD(process->header->context);
    sample->samples = 1;
    sample->start_ns = moment->start_ns;
    sample->time_ns = moment->time_ns;
}

static void sample_thread(struct process *process, struct thread *thread,
                          const struct moment *moment) {
    if (thread->turns != 0 && read_turns(process, &thread->task) == thread->turns) {
        stamp(process, thread, moment);
        put_latest(process, thread);
        return;
    }
    struct status status;
    thread->turns = 0;
    if (!read_status(process, &thread->task, &status)) {
        process->listed_threads = 0;
        return;
    }
    process->turn++;
    take_capture(process, thread, status.cpu_ns);
    if (thread->is_waiting) {
        add_captured(process, thread, status.cpu_ns, moment->period_ns);
        put_latest(process, thread);
    }
    /* Any other is suspended, or ending. */
    bool runs = status.state == 'R';
    if (!runs && status.state != 'S' && status.state != 'D')
        return;
    uint64_t turns = runs ? 0 : read_turns(process, &thread->task);
    bool whole = read_place(process, thread, runs);
    bool wants_native = whole && (thread->stack.depth == 0 || thread->sample.function < 0);
    thread->sample.state = STATE_RUNNING;
    if (runs || !read_wait(process, thread, status.state, turns, wants_native)) {
        ask_for_captures(process, thread);
        thread->is_waiting = runs && wants_native &&
                             !add_captured(process, thread, status.cpu_ns, moment->period_ns);
    }
    /* A process that is ending has given up its memory. */
    char byte;
    if (thread->stack.depth == 0 && pread(process->memory, &byte, 1, 0) == 0) {
        thread->is_waiting = false;
        thread->turns = 0;
        return;
    }
    stamp(process, thread, moment);
    if (!thread->is_waiting)
        put_latest(process, thread);
}

void sample_process(struct process *process, const struct moment *moment) {
    STORE(process->header->period_ns, moment->period_ns);
    map_areas(process);
    update_threads(process, moment->now_ns);
    int64_t executor = LOAD(process->header->executor_tid);
    /* It may be in the list already, and cannot yet be told from the program's threads. */
    if (executor < 0)
        return;
    for (struct thread *thread = process->threads; thread != NULL; thread = thread->next)
        if ((!thread->is_ignored || area_of(process, thread) >= 0) && thread->task.tid != executor)
            sample_thread(process, thread, moment);
}
