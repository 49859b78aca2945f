/* The executor's thread, which alone reads what the relay sends. It passes the commands for the
 * Python agent on through memory. Python must hold no descriptor: the program may close any, and
 * Python would go on to read and close the file that has taken its number. */
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "executor/monitor.h"
#include "process/segment.h"

enum { TICK_MS = 500, END_WAIT_MS = 3000, RECEIVED_BYTES = 1 << 16 };

struct command {
    struct command *next;
    char line[];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static int needs;
static bool running;
static struct command *commands;

/* The empty line tells the agent that a turn is wanted. */
static void pass_to_agent(const char *line) {
    pthread_mutex_lock(&lock);
    struct command **place = &commands;
    while (*place != NULL && (line[0] != '\0' || (*place)->line[0] != '\0'))
        place = &(*place)->next;
    if (needs & FOR_AGENT && *place == NULL &&
        (*place = calloc(1, sizeof **place + strlen(line) + 1)) != NULL)
        strcpy((*place)->line, line);
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

static void take_line(const char *line) {
    char *instruction = line[0] == '!' ? strdup(line) : NULL;
    if (line[0] != '!')
        pass_to_agent(line);
    else if (instruction != NULL && take_instruction(instruction))
        pass_to_agent("");
}

static void receive(struct note *unfinished, int *last_connection) {
    static char received[RECEIVED_BYTES];
    int connection;
    size_t bytes = receive_from_relay(received, sizeof received, &connection);
    if (connection != *last_connection)
        unfinished->length = 0;
    *last_connection = connection;
    for (char *next = received, *end; next < received + bytes; next = end + 1) {
        end = memchr(next, '\n', (size_t)(received + bytes - next));
        end = end != NULL ? end : received + bytes;
        note_raw(unfinished, "%.*s", (int)(end - next), next);
        if (end == received + bytes)
            break;
        if (!unfinished->failed)
            take_line(unfinished->text);
        unfinished->length = unfinished->failed = 0;
    }
}

static bool is_needed(void) {
    pthread_mutex_lock(&lock);
    bool needed = running = needs != 0;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
    return needed;
}

static void *serve(void *started) {
    struct note unfinished = {0};
    int connection = 0;
    prctl(PR_SET_NAME, "mpiscope");
    pthread_mutex_lock(&lock);
    *(int64_t *)started = syscall(SYS_gettid);
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
    for (uint64_t due_ms = monotonic_ns() / 1000000 + TICK_MS; is_needed();) {
        uint64_t now_ms = monotonic_ns() / 1000000;
        if (now_ms >= due_ms) {
            due_ms = now_ms + TICK_MS;
            if (tick())
                pass_to_agent("");
        } else if (poll(&(struct pollfd){relay_socket(), POLLIN}, 1, (int)(due_ms - now_ms)) > 0) {
            receive(&unfinished, &connection);
        }
    }
    free(unfinished.text);
    return NULL;
}

/* Signals must go on reaching the threads that they reach in an unwatched program. The relay leaves
 * the thread out of its samples and of the rank's threads, so it is told before anything else. */
static void start_thread(void) {
    static int64_t tid;
    pthread_t thread;
    sigset_t all, before;
    if (!running) {
        tid = 0;
        STORE(probe.header->executor_tid, -1);
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        running = pthread_create(&thread, NULL, serve, &tid) == 0 && pthread_detach(thread) == 0;
        pthread_sigmask(SIG_SETMASK, &before, NULL);
    }
    while (running && tid == 0)
        pthread_cond_wait(&changed, &lock);
    STORE(probe.header->executor_tid, tid);
}

void need_thread(enum need need, bool needed) {
    pthread_mutex_lock(&lock);
    needs = needed ? needs | (int)need : needs & ~(int)need;
    if (needed)
        start_thread();
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

static struct timespec after_ms(int milliseconds) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    long ns = time.tv_nsec + milliseconds % 1000 * 1000000L;
    return (struct timespec){time.tv_sec + milliseconds / 1000 + ns / 1000000000, ns % 1000000000};
}

void await_thread_end(void) {
    struct timespec deadline = after_ms(END_WAIT_MS);
    pthread_mutex_lock(&lock);
    while (running && pthread_cond_timedwait(&changed, &lock, &deadline) == 0)
        continue;
    pthread_mutex_unlock(&lock);
}

void abandon_thread(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    needs = running = 0;
}

/* Once the agent no longer takes commands, its present wait and all later ones end at once. */
EXPORT void mpiscope_take_commands(bool taken) {
    need_thread(FOR_AGENT, taken);
}

/* Gives the agent's next command, which lasts until its next wait, or NULL. */
EXPORT const char *mpiscope_wait_for_command(int timeout_ms) {
    static struct command *given;
    struct timespec deadline = after_ms(timeout_ms);
    pthread_mutex_lock(&lock);
    while (commands == NULL && needs & FOR_AGENT &&
           pthread_cond_timedwait(&changed, &lock, &deadline) == 0)
        continue;
    free(given);
    given = commands;
    commands = given != NULL ? given->next : NULL;
    pthread_mutex_unlock(&lock);
    return given != NULL ? given->line : NULL;
}
