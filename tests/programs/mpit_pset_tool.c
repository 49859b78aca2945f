/* A tool that lists one more pset, app://EXTRA, once its cvar is set. No stock launcher adds one.
 */
#include <mpiscope_tool.h>
#include <stdio.h>
#include <string.h>

#define EXTRA "app://EXTRA"

static int listed;

static MPISCOPE_HOOK_Session_get_num_psets(count) {
    int result = MPISCOPE_NEXT(tool, Session_get_num_psets)(session, info, npset_names);
    *npset_names += listed;
    return result;
}

static MPISCOPE_HOOK_Session_get_nth_pset(name) {
    int own;
    MPISCOPE_NEXT(tool, Session_get_num_psets)(session, info, &own);
    if (n < own)
        return MPISCOPE_NEXT(tool, Session_get_nth_pset)(session, info, n, pset_len, pset_name);
    *pset_len = snprintf(pset_name, (size_t)*pset_len, EXTRA) + 1;
    return MPI_SUCCESS;
}

static MPISCOPE_HOOK_Session_get_pset_info(describe) {
    if (strcmp(pset_name, EXTRA) != 0)
        return MPISCOPE_NEXT(tool, Session_get_pset_info)(session, pset_name, info);
    MPI_Info_create(info);
    MPI_Info_set(*info, "mpi_size", "2");
    return MPI_Info_set(*info, "purpose", "<b>testing</b>");
}

static int init(mpiscope_tool *tool) {
    mpiscope_cvar cvar = {"extra_pset", "1 lists " EXTRA, MPISCOPE_INT, &listed};
    return mpiscope_mpit(tool)->add_cvar(tool, &cvar) ||
           MPISCOPE_INTERCEPT(tool, Session_get_num_psets, count) ||
           MPISCOPE_INTERCEPT(tool, Session_get_nth_pset, name) ||
           MPISCOPE_INTERCEPT(tool, Session_get_pset_info, describe);
}

MPISCOPE_TOOL("extra_pset", init)
