#include "executor/monitor.h"

#include <errno.h>
#include <stdlib.h>

#include "executor/executor.h"
#include "process/redirect.h"
#include "recorder/sessions.h"

/* How often the catalog and the lists of psets are read again, and how often the cvars are, which
 * the program may write without a sign. */
static const uint64_t LISTS_NS = 2000000000, CVARS_NS = 10000000000;
/* Well within the time that callers wait, so that what has timed out is never carried out. */
static const uint64_t TURN_WAIT_NS = 3000000000;

struct waiting {
    struct waiting *next;
    int64_t id;
    uint64_t deadline_ns;
    char *line, *words;
};

/* Held while the executor is in MPI, so that finalization and the freeing of objects wait. */
static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static bool monitoring, is_exiting, is_idle_engine, wants_turn;
static uint64_t lists_due_ns, cvars_due_ns;
static struct waiting *queue;

struct caller {
    int saved_errno, internal;
};

static struct caller enter(void) {
    struct caller caller = {errno, mpiscope_set_internal(INTERNAL_DIRECT)};
    if (pthread_mutex_trylock(&lock) != 0) {
        /* The executor's thread may be in a Python tool or callback. */
        void *state = probe.python != NULL ? probe.python->release_gil() : NULL;
        pthread_mutex_lock(&lock);
        if (state != NULL)
            probe.python->take_gil(state);
    }
    return caller;
}

static void leave(const struct caller *caller) {
    pthread_mutex_unlock(&lock);
    mpiscope_set_internal(caller->internal);
    errno = caller->saved_errno;
}

/* To the end of the block: holds the lock, and makes this thread's MPI calls internal. */
#define ENTER() __attribute__((cleanup(leave))) struct caller caller = enter()

static bool needs_turns(void) {
    return probe.header->thread_level < LEVEL_MULTIPLE || is_exiting;
}

static void read_catalog(void) {
    if (update_catalog()) {
        cvars_due_ns = 0;
        end_subscriptions(true);
    }
    watch_safe_pvars();
}

/* What can only be learned by calling the library. */
static void read_library(void) {
    uint64_t now_ns = monotonic_ns();
    if (now_ns >= lists_due_ns) {
        lists_due_ns = now_ns + LISTS_NS;
        read_catalog();
        report_psets();
    }
    if (now_ns >= LOAD(cvars_due_ns)) {
        STORE(cvars_due_ns, now_ns + CVARS_NS);
        report_cvars();
    }
    sample_pvars(false);
}

static void read_tools(void) {
    sample_pvars(true);
    report_events();
}

/* The cvars only if they are due, since reading all of them is slow. */
static void refresh(void) {
    lists_due_ns = 0;
    read_library();
    read_tools();
}

static bool is_refresh(const char *words) {
    return strncmp(words, "refresh ", 8) == 0;
}

/* Takes the first of the queue, and carries it out or refuses it. */
static void answer_first(const char *problem) {
    struct waiting *first = queue;
    queue = first->next;
    if (problem == NULL && is_refresh(first->words))
        refresh();
    if (problem != NULL || is_refresh(first->words))
        send_result(first->id, problem, probe.header->thread_level);
    else
        carry_out(first->id, first->words);
    free(first->line);
    free(first);
}

static bool ask_for_turn(void) {
    STORE(wants_turn, true);
    STORE(probe.executor_wants_turn, true);
    force_slow_path();
    return true;
}

bool take_instruction(char *line) {
    ENTER();
    struct waiting *added = malloc(sizeof *added), **place = &queue;
    if (added == NULL) {
        free(line);
        return false;
    }
    *added = (struct waiting){.deadline_ns = monotonic_ns() + TURN_WAIT_NS, .line = line};
    added->id = strtoll(line + 1, &added->words, 10);
    added->words += *added->words == ' ';
    bool waits = monitoring && needs_turns() && instruction_calls_mpi(added->words);
    const char *problem = monitoring ? NULL : "mpi_down";
    /* Someone is waiting for a table: give what is known, unless a turn will come at once. */
    if (waits && strcmp(added->words, "refresh 0") == 0 && !LOAD(is_idle_engine)) {
        read_tools();
        waits = false;
        problem = "no_turn";
    }
    while (waits && *place != NULL)
        place = &(*place)->next;
    added->next = *place;
    *place = added;
    if (!waits)
        answer_first(problem);
    return waits && ask_for_turn();
}

bool tick(void) {
    ENTER();
    uint64_t now_ns = monotonic_ns();
    while (queue != NULL && queue->deadline_ns < now_ns)
        answer_first("no_turn");
    if (!monitoring || is_exiting)
        return false;
    read_tools();
    if (needs_turns())
        return (watches_library() || now_ns >= lists_due_ns || now_ns >= LOAD(cvars_due_ns)) &&
               ask_for_turn();
    read_library();
    return false;
}

EXPORT void mpiscope_take_turn(void) {
    if (!is_watched() || !__atomic_exchange_n(&wants_turn, false, __ATOMIC_ACQ_REL))
        return;
    ENTER();
    if (monitoring)
        read_library();
    while (queue != NULL)
        answer_first(NULL);
}

/* An engine takes turns while it is idle. The cell that has just ended may have written cvars. */
EXPORT void mpiscope_set_idle(bool idle) {
    STORE(is_idle_engine, idle);
    if (idle)
        STORE(cvars_due_ns, 0);
}

static void note_monitoring(void) {
    struct note note = begin_note("monitoring");
    note_raw(&note, ",\"active\":%s", monitoring ? "true" : "false");
    begin_list(&note, "environment");
    for (char **each = environ; monitoring && each != NULL && *each != NULL; each++) {
        if (memmem(*each, strcspn(*each, "="), "MPI", 3) && strncmp(*each, "MPISCOPE_RELAY=", 15)) {
            note_item(&note, "%s", "");
            note_string(&note, *each);
        }
    }
    note_raw(&note, "]");
    send_note(&note, false);
}

EXPORT void mpiscope_end_monitoring(void) {
    if (!is_watched())
        return;
    ENTER();
    if (!monitoring)
        return;
    cvars_due_ns = 0;
    refresh();
    while (queue != NULL)
        answer_first(NULL);
    end_subscriptions(false);
    end_watches();
    end_psets();
    forget_catalog();
    /* While MPI_T is initialized, Open MPI's MPI_Finalize closes no component, and so writes no
     * monitoring files. MPICH's last MPI_T_finalize would free cvars that are still in use. */
    if (probe.vendor == VENDOR_OPEN_MPI)
        mpiscope_T_finalize();
    monitoring = false;
    note_monitoring();
    need_thread(FOR_MONITORING, false);
}

/* The library's destructors are about to run. An exit handler of the program may still finalize
 * MPI. The wait is bounded, since the library may be exiting with a lock that our thread needs. */
static void keep_thread_out_of_mpi(void) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec++;
    bool locked = pthread_mutex_timedlock(&lock, &deadline) == 0;
    is_exiting = true;
    if (locked)
        pthread_mutex_unlock(&lock);
}

/* A program may finalize past the recorder, and must not do so under our thread and session. */
static int finalize_unrecorded(void) {
    mpiscope_end_monitoring();
    return REAL(Finalize)();
}

static bool redirect_finalize(const struct object *object, void *library_function) {
    if (object->base != probe.boot->libmpi.base)
        redirect_function(object, "PMPI_Finalize", library_function, (void *)finalize_unrecorded);
    return false;
}

/* On the program's thread: this registers Open MPI's components and reads the environment, and
 * neither may happen while the program runs on. */
static void begin_monitoring(void) {
    static bool has_exit_handler;
    ENTER();
    /* Open MPI makes this MPI's thread level too, so it must be the level that MPI has. */
    int level = level_to_mpi(probe.header->thread_level);
    if (world_is_up)
        REAL(Query_thread)(&level);
    if (monitoring || mpiscope_T_init_thread(level, &(int){0}) != MPI_SUCCESS)
        return;
    has_exit_handler = has_exit_handler || atexit(keep_thread_out_of_mpi) == 0;
    each_object(redirect_finalize, object_lookup(&probe.boot->libmpi, "PMPI_Finalize"));
    monitoring = true;
    note_monitoring();
    read_catalog();
    subscribe_at_launch();
    refresh();
    need_thread(FOR_MONITORING, true);
}

static void end_session(int number) {
    ENTER();
    if (monitoring)
        end_psets_of(number);
}

static void free_object(uint64_t handle) {
    ENTER();
    end_watches_on(handle);
}

void abandon_monitoring(void) {
    lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    monitoring = false;
}

const struct executor executor = {
    .on_mpi_up = begin_monitoring,
    .on_mpi_down = mpiscope_end_monitoring,
    .on_session_end = end_session,
    .on_free = free_object,
    .take_turn = mpiscope_take_turn,
};
