/* A reserved rank. A tool's `serve` has a thread of its own, so that the first thread can follow
 * the program into MPI_Init and MPI_Finalize whatever `serve` is doing. */
#include <stdio.h>
#include <stdio_ext.h>
#include <stdlib.h>
#include <unistd.h>

#include "recorder/prepare.h"
#include "reserve/reserve.h"
#include "stack/tools.h"

enum { CONTROL_PERIOD_US = 2000 };

/* Runs the `serve` of the pickled tool or, given none, of the one that is listed as a file. */
typedef void python_serve(const char *pickled, int bytes);

static python_serve *serve_in_python;
static char *pickled;
static int pickled_bytes, ended_ranks, initializing_ranks;
static bool has_started, has_returned, has_world;

static void *run_serve(void *unused UNUSED) {
    if (serving_tool != NULL)
        serving_tool->serve(serving_tool, reservation.tool_comm);
    else
        serve_in_python(pickled, pickled_bytes);
    STORE(has_returned, true);
    return NULL;
}

static void start_serve(void) {
    pthread_t thread;
    has_started = true;
    if (pthread_create(&thread, NULL, run_serve, NULL) != 0) {
        fprintf(stderr, "mpiscope: a reserved rank cannot start a thread; see ulimit -u and -v.\n");
        _exit(2);
    }
}

static void init_world(int level) {
    int provided;
    UNCHANGED(Init_thread)(NULL, NULL, level, &provided);
    has_world = true;
}

static void read_control_messages(int level) {
    MPI_Status status;
    int found;
    while (UNCHANGED(Iprobe)(MPI_ANY_SOURCE, MPI_ANY_TAG, control_comm, &found, &status) ==
               MPI_SUCCESS &&
           found) {
        char *data = receive_probed(control_comm, &status);
        if (status.MPI_TAG == TAG_PYTHON_TOOL && !has_started && serve_in_python != NULL) {
            pickled = data;
            pickled_bytes = (int)abi_status_bytes(&status);
            start_serve();
            continue;
        }
        free(data);
        /* Not before all are on their way: until then, one may be waiting for `serve`. */
        if (status.MPI_TAG == TAG_INIT && ++initializing_ranks == reservation.program_size) {
            init_world(level);
            make_substitute_world(NULL);
        }
        if (status.MPI_TAG == TAG_END && ++ended_ranks == reservation.program_size)
            interrupt_waits();
    }
}

/* So that no send waits for a `serve` that has returned. */
static void discard_tool_messages(void) {
    MPI_Status status;
    int found;
    while (UNCHANGED(Iprobe)(MPI_ANY_SOURCE, MPI_ANY_TAG, reservation.tool_comm, &found, &status) ==
               MPI_SUCCESS &&
           found)
        free(receive_probed(reservation.tool_comm, &status));
}

/* Returns with the lock, which keeps a `serve` that has not returned out of MPI for good. */
static void follow_program(int level) {
    bool has_told = false;
    for (;; usleep(CONTROL_PERIOD_US)) {
        lock_library();
        read_control_messages(level);
        bool is_over = ended_ranks == reservation.program_size, is_done = LOAD(has_returned);
        if (is_over && has_started && !is_done && is_serve_stuck()) {
            fprintf(stderr, "mpiscope: the program has ended and a tool's serve does not return, "
                            "so it is cut off.\n");
            is_done = true;
        }
        is_done |= is_over && !has_started;
        if (is_done && !has_told)
            tell_other_side(TAG_END);
        has_told = is_done;
        if (is_done)
            discard_tool_messages();
        if (is_done && is_over)
            return;
        unlock_library();
    }
}

/* The library's exit handlers come before this one, and the program's would come after it. */
static void leave_process(int status, void *unused UNUSED) {
    fflush(NULL);
    save_coverage();
    _exit(status);
}

/* Returns once MPI is finalized, and the caller must then call `exit`: MPICH takes leave of its
 * launcher only there. In a process without Python, `in_python` is NULL. */
EXPORT void mpiscope_run_reserved(bool through_session, int level, python_serve *in_python,
                                  bool has_python_file) {
    serve_in_python = in_python;
    on_exit(leave_process, NULL);
    if (this_thread() != NULL)
        load_tools();
    level = level > MPI_THREAD_SERIALIZED ? level : MPI_THREAD_SERIALIZED;
    if (!through_session)
        init_world(level);
    connect_ranks(through_session, level);
    if (!through_session)
        make_substitute_world(NULL);
    if (serving_tool != NULL || has_python_file)
        start_serve();
    follow_program(level);
    /* UCX complains of a tool's unfinished requests on standard output, which is the program's. */
    fflush(stdout);
    dup2(STDERR_FILENO, STDOUT_FILENO);
    disconnect_ranks();
    if (has_world)
        UNCHANGED(Finalize)();
}

void become_server(bool through_session, int level) {
    /* What the program has printed so far, its own ranks have printed too. */
    __fpurge(stdout);
    /* A Python program is replaced, and this does not return: it may be half way through importing
     * mpi4py, which a tool needs whole. */
    const struct python *python = load_python_extension();
    if (python != NULL && python->has_frame())
        python->call_agent(through_session ? "reserved_in_session" : "reserved", level, NULL);
    mpiscope_run_reserved(through_session, level, NULL, false);
    exit(0);
}
