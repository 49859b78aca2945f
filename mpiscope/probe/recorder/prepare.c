#include "recorder/prepare.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>

#include "process/redirect.h"
#include "process/reservation.h"
#include "process/segment.h"
#include "recorder/checks/buffers.h"
#include "recorder/checks/permissions.h"
#include "recorder/sites.h"
#include "sampler/timers.h"
#include "stack/tools.h"

static void describe_status(const void *address, int64_t source_tag_and_bytes[3]) {
    const MPI_Status *status = address;
    source_tag_and_bytes[0] = status->MPI_SOURCE;
    source_tag_and_bytes[1] = status->MPI_TAG;
    source_tag_and_bytes[2] = (int64_t)abi_status_bytes(status);
}

static const struct core core_for_python = {
    .functions = functions,
    .handle_bytes = sizeof(MPI_Comm),
    .status_ignore = MPI_STATUS_IGNORE,
    .name_frame = name_frame,
    .describe_status = describe_status,
    .on_release = on_release,
};

/* The extension reads the interpreter's frames, so it must have been built for this very Python. */
const struct python *load_python_extension(void) {
    const unsigned long *version = dlsym(RTLD_DEFAULT, "Py_Version");
    bool free_threaded = dlsym(RTLD_DEFAULT, "PyUnstable_Module_SetGIL") != NULL;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", probe.boot->directory, PYTHON_EXTENSION_FILE);
    bool fits = version != NULL && *version >> 16 == PYTHON_VERSION_BUILT && !free_threaded;
    void *library = fits ? dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE) : NULL;
    python_start *start = library ? (python_start *)dlsym(library, "mpiscope_python") : NULL;
    dlerror();
    return start != NULL ? start(&core_for_python) : NULL;
}

const char *make_segment(void) {
    /* Outside the lock: a thread that holds the loader's lock may be waiting for ours. */
    dlopen(probe.boot->libmpi.path, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
    const struct python *python = load_python_extension();
    const char *problem = NULL;
    bool made = false;
    pthread_mutex_lock(&segment_lock);
    if (LOAD(probe.life) == LIFE_ATTACHED) {
        probe.python = python;
        probe.is_python_program = python != NULL && python->has_frame();
        static const uint32_t no_epoch;
        probe.code_epoch = python != NULL ? python->code_epoch : &no_epoch;
        problem = open_segment();
        made = problem == NULL;
        move_to(made ? LIFE_CONNECTED : LIFE_UNWATCHED);
        /* Watched or not, the program must not see reserved ranks. */
        if (!made && reservation.reserved_size == 0)
            restore_calls();
    }
    pthread_mutex_unlock(&segment_lock);
    if (made)
        start_sampling();
    return problem;
}

bool ensure_segment(void) {
    const char *problem = LOAD(probe.life) == LIFE_ATTACHED ? make_segment() : NULL;
    /* It is empty if the relay knows, in which case the hub reports it once for the whole run. */
    if (problem != NULL && *problem != '\0')
        fprintf(stderr, "mpiscope: process %d runs unwatched: %s.\n", (int)getpid(), problem);
    return is_watched();
}

/* Open MPI's plug-ins call MPI by its public names. Any other caller inside a call is one of the
 * program's callbacks. */
static bool is_library_plugin(const void *caller) {
    struct object object;
    return object_at(caller, &object) && strstr(basename(object.path), "mca_") != NULL;
}

static struct thread *prepare_thread(bool timed, const void *caller) {
    uint64_t epoch = LOAD(probe.fast_path_epoch);
    struct thread *thread = ensure_segment() ? this_thread() : NULL;
    if (thread == NULL || thread->cursor != 0)
        return NULL;
    if (thread->internal == INTERNAL_LOADING)
        load_tools();
    if (thread->internal != INTERNAL_NO || (thread->depth > 0 && is_library_plugin(caller)))
        return NULL;
    if (thread->area == NULL && !give_area(thread))
        return NULL;
    if (thread->depth > 0)
        return thread;
    load_tools();
    if (timed && __atomic_exchange_n(&probe.executor_wants_turn, false, __ATOMIC_ACQ_REL))
        probe.executor->take_turn();
    if (!LOAD(probe.executor_wants_turn) && may_call_freely())
        thread->fast_path_epoch = epoch;
    return thread;
}

RARE struct thread *prepare_to_record(bool timed, const void *caller) {
    int saved_errno = errno;
    struct thread *thread = prepare_thread(timed, caller);
    errno = saved_errno;
    return thread;
}

/* For the agent, which may want the stack before the program's first call. */
EXPORT void mpiscope_bring_up_tools(void) {
    if (ensure_segment() && this_thread() != NULL)
        load_tools();
}
