/* A C tool that says what it sees. Macros choose its name, and how it registers and intercepts. */
#include <mpiscope_tool.h>
#include <unistd.h>

#include "trace.h"

#ifndef NAME
#define NAME "tracer"
#endif

static void trace_number(mpiscope_tool *tool, const char *what, long number) {
    char text[64];
    snprintf(text, sizeof text, "%s=%ld", what, number);
    trace(mpiscope_name(tool), text);
}

/* With the option `until`, the call stays here for as long as that file is missing. */
MPISCOPE_HOOK_Barrier(tracer_Barrier) {
    const char *until = mpiscope_option(tool, "until");
    long count = __atomic_add_fetch((long *)mpiscope_storage(tool), 1, __ATOMIC_RELAXED);
    if (mpiscope_option(tool, "quiet") == NULL)
        trace_number(tool, "Barrier", count);
    while (until != NULL && access(until, F_OK) != 0)
        usleep(1000);
    return MPISCOPE_NEXT(tool, Barrier)(comm);
}

MPISCOPE_HOOK_Send(tracer_Send) {
    trace_number(tool, "Send", count);
    return MPISCOPE_NEXT(tool, Send)(buf, count, datatype, dest, tag, comm);
}

#ifdef MPI_SESSION_NULL
static MPISCOPE_HOOK_Session_init(on_session_init) {
    trace(mpiscope_name(tool), "Session_init");
    return MPISCOPE_NEXT(tool, Session_init)(info, errhandler, session);
}
#endif

static MPISCOPE_HOOK_T_cvar_get_num(on_cvar_count) {
    trace(mpiscope_name(tool), "T_cvar_get_num");
    return MPISCOPE_NEXT(tool, T_cvar_get_num)(num_cvar);
}

static MPISCOPE_HOOK_Finalize(on_finalize) {
    if (mpiscope_option(tool, "quiet") != NULL)
        trace_number(tool, "total", *(long *)mpiscope_storage(tool));
    return MPISCOPE_NEXT(tool, Finalize)();
}

static void on_change(mpiscope_tool *tool) {
    trace_number(tool, "position", mpiscope_position(tool));
}

static int init(mpiscope_tool *tool) {
    trace(mpiscope_name(tool), "init");
    mpiscope_set_storage(tool, calloc(1, sizeof(long)));
    if (mpiscope_option(tool, "changes") != NULL)
        mpiscope_on_stack_change(tool, on_change);
    const char *refusing = mpiscope_option(tool, "refuse_on");
    int rank;
    if (refusing != NULL && MPI_Comm_rank(MPI_COMM_WORLD, &rank) == 0 && rank == atoi(refusing))
        return 7;
#ifdef PREFIX_KEYS
    static const mpiscope_key keys[] = {PREFIX_KEYS};
    return mpiscope_intercept_prefix(tool, "tracer_", keys, sizeof keys / sizeof *keys);
#endif
    MPISCOPE_INTERCEPT(tool, Barrier, tracer_Barrier);
    MPISCOPE_INTERCEPT(tool, Send, tracer_Send);
#ifdef MPI_SESSION_NULL
    MPISCOPE_INTERCEPT(tool, Session_init, on_session_init);
#endif
    MPISCOPE_INTERCEPT(tool, T_cvar_get_num, on_cvar_count);
    return MPISCOPE_INTERCEPT(tool, Finalize, on_finalize);
}

#ifdef REGISTER_BY
void REGISTER_BY(void) {
    mpiscope_register(NAME, init);
}
#else
MPISCOPE_TOOL(NAME, init)
#endif
