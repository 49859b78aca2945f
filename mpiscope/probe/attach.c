#include "attach.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>

#include "loader/redirect.h"
#include "mpit/own.h"
#include "python/python.h"
#include "recorder/lifecycle.h"
#include "recorder/sites.h"
#include "segment.h"
#include "stack/tools.h"

struct probe probe;
__thread struct thread *current_thread;

static pthread_mutex_t attaching = PTHREAD_MUTEX_INITIALIZER;
static pthread_key_t thread_key;
/* The areas of threads that have ended, for later threads to carry on. */
static struct thread *spare_threads;

static void on_thread_end(void *state) {
    struct thread *thread = state;
    current_thread = NULL;
    if (!LOAD(probe.attached) || thread->attachment != probe.attachment)
        return;
    if (thread->area == NULL) {
        free(thread);
        return;
    }
    pthread_mutex_lock(&attaching);
    STORE(thread->area->alive, 0);
    /* A thread that was cancelled inside MPI leaves its call in flight for good. */
    if (thread->depth == 0) {
        thread->next_spare = spare_threads;
        spare_threads = thread;
    }
    pthread_mutex_unlock(&attaching);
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

static bool give_area(struct thread *thread) {
    pthread_mutex_lock(&attaching);
    struct thread *spare = spare_threads;
    if (spare != NULL) {
        spare_threads = spare->next_spare;
        *thread = *spare;
        thread->diverted = 0;
        thread->python_state = NULL;
        free(spare);
    } else {
        if (thread->slot_index == NULL)
            thread->slot_index = calloc(2 * SEGMENT_MAX_SLOTS, sizeof *thread->slot_index);
        if (thread->slot_index != NULL)
            add_area(thread);
    }
    pthread_mutex_unlock(&attaching);
    if (thread->area == NULL) {
        count_loss(LOST_THREADS);
        return false;
    }
    thread->area->tid = (int32_t)syscall(SYS_gettid);
    STORE(thread->area->alive, 1);
    return true;
}

/* The hook reads the interpreter's frames, so it must have been built for this very Python. */
static const struct python *load_python_hook(void) {
    const unsigned long *version = dlsym(RTLD_DEFAULT, "Py_Version");
    bool free_threaded = dlsym(RTLD_DEFAULT, "PyUnstable_Module_SetGIL") != NULL;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", probe.boot->directory, PYTHON_HOOK_FILE);
    void *hook = version != NULL && *version >> 16 == PYTHON_HOOK_VERSION && !free_threaded
                     ? dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE)
                     : NULL;
    python_start *start = hook != NULL ? (python_start *)dlsym(hook, "mpiscope_python") : NULL;
    dlerror();
    return start != NULL ? start(&core_for_python) : NULL;
}

static const char *make_segment(void) {
    /* Outside the lock: a thread that holds the loader's lock may be waiting for ours. */
    dlopen(probe.boot->libmpi.path, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
    const struct python *python = load_python_hook();
    const char *problem = NULL;
    pthread_mutex_lock(&attaching);
    if (probe.attached && probe.header == NULL) {
        probe.python = python;
        if (python != NULL)
            probe.frames = *python->frames;
        problem = open_segment();
        if (problem != NULL) {
            STORE(probe.attached, false);
            restore_calls();
        }
    }
    pthread_mutex_unlock(&attaching);
    return problem;
}

bool ensure_segment(void) {
    const char *problem = LOAD(probe.attached) && !LOAD(probe.header) ? make_segment() : NULL;
    /* An empty one is the hub's to tell, once for the whole run. */
    if (problem != NULL && *problem != '\0')
        fprintf(stderr, "mpiscope: process %d runs unwatched: %s.\n", (int)getpid(), problem);
    return LOAD(probe.attached);
}

bool tell_agent(const char *event, int64_t number, const char *text) {
    if (probe.python == NULL)
        return false;
    int saved_errno = errno, before = mpiscope_set_internal(INTERNAL_DIRECT);
    bool told = probe.python->tell_agent(event, number, text);
    mpiscope_set_internal(before);
    errno = saved_errno;
    return told;
}

/* Open MPI's plug-ins call MPI by its public names. Any other caller inside a call is one of the
 * program's callbacks. */
static bool is_library_plugin(const void *caller) {
    struct object object;
    return object_at(caller, &object) && strstr(object_file_name(&object), "mca_") != NULL;
}

static struct thread *prepare_thread(bool timed, const void *caller) {
    uint64_t gate = LOAD(probe.gate);
    struct thread *thread = ensure_segment() ? this_thread() : NULL;
    if (thread == NULL || thread->cursor != 0)
        return NULL;
    if (thread->internal == INTERNAL_LOADING)
        bring_up_tools();
    if (thread->internal != INTERNAL_NO || (thread->depth > 0 && is_library_plugin(caller)))
        return NULL;
    if (thread->area == NULL && !give_area(thread))
        return NULL;
    if (thread->depth > 0)
        return thread;
    bring_up_tools();
    if (timed && __atomic_exchange_n(&probe.turn_wanted, false, __ATOMIC_ACQ_REL))
        tell_agent("turn", 0, NULL);
    if (!LOAD(probe.turn_wanted))
        thread->gate = gate;
    return thread;
}

RARE struct thread *admit_slowly(bool timed, const void *caller) {
    int saved_errno = errno;
    struct thread *thread = prepare_thread(timed, caller);
    errno = saved_errno;
    return thread;
}

static void end_attachment(void) {
    STORE(probe.attached, false);
    __atomic_fetch_add(&probe.attachment, 1, __ATOMIC_ACQ_REL);
    call_attention();
}

static void on_fork_in_child(void) {
    end_attachment();
    abandon_segment();
}

EXPORT const char *mpiscope_start(struct boot *boot) {
    if (probe.attached)
        return "another mpiscope is watching it already; close that one first";
    if (probe.boot == NULL) {
        pthread_key_create(&thread_key, on_thread_end);
        pthread_atfork(NULL, NULL, on_fork_in_child);
    }
    probe.boot = boot;
    probe.steady_counter = counter_is_steady();
    probe.header = NULL;
    probe.context = 0;
    probe.min_ticks = 0;
    probe.attachment++;
    spare_threads = NULL;
    call_attention();

    any_function *first[FN_COUNT];
    find_library_functions(first);
    reset_sites();
    reset_lifecycle();
    reset_tools(first);
    add_own_items(find_library_object);
    if (!redirect_calls())
        return "this system forbids changing the library's symbol table";
    STORE(probe.attached, true);
    if (!boot->late)
        return NULL;
    const char *problem = make_segment();
    if (problem == NULL)
        join_late();
    return problem;
}

EXPORT void mpiscope_detach(void) {
    if (!probe.attached)
        return;
    remove_tools();
    retire_own_items();
    pthread_mutex_lock(&attaching);
    restore_calls();
    end_attachment();
    if (probe.header != NULL)
        close_segment();
    if (probe.python != NULL)
        probe.python->stop();
    pthread_mutex_unlock(&attaching);
}
