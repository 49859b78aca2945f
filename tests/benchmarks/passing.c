/* A tool that does nothing but pass on MPI_Send or, with the option `elsewhere`, MPI_Barrier. */
#include <mpiscope_tool.h>

static MPISCOPE_HOOK_Send(pass_send) {
    return MPISCOPE_NEXT(tool, Send)(buf, count, datatype, dest, tag, comm);
}

#if MPI_VERSION >= 4
static MPISCOPE_HOOK_Send_c(pass_large_send) {
    return MPISCOPE_NEXT(tool, Send_c)(buf, count, datatype, dest, tag, comm);
}
#endif

static MPISCOPE_HOOK_Barrier(pass_barrier) {
    return MPISCOPE_NEXT(tool, Barrier)(comm);
}

static int init(mpiscope_tool *tool) {
    if (mpiscope_option(tool, "elsewhere") != NULL)
        return MPISCOPE_INTERCEPT(tool, Barrier, pass_barrier);
#if MPI_VERSION >= 4
    MPISCOPE_INTERCEPT(tool, Send_c, pass_large_send);
#endif
    return MPISCOPE_INTERCEPT(tool, Send, pass_send);
}

MPISCOPE_TOOL("passing", init)
