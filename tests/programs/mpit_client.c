/* Plain MPI_T code that knows nothing of mpiscope. It prints what it finds. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>

enum { MOST = 4000, LONGEST = 200 };

static int list(char names[MOST][LONGEST]) {
    int count, verbosity, bind, scope, none = 0;
    MPI_Datatype type;
    MPI_T_enum choices;
    MPI_T_cvar_get_num(&count);
    for (int i = 0; i < count; i++) {
        int length = LONGEST;
        if (MPI_T_cvar_get_info(i, names[i], &length, &verbosity, &type, &choices, NULL, &none,
                                &bind, &scope) != MPI_SUCCESS)
            names[i][0] = '\0';
    }
    return count;
}

static void use_the_pvar(void) {
    int index, count;
    unsigned long long bytes = 0, after_reset = 1;
    char data[40] = "";
    MPI_T_pvar_session session;
    MPI_T_pvar_handle handle;
    if (MPI_T_pvar_get_index("mpiscope_sent_bytes", MPI_T_PVAR_CLASS_AGGREGATE, &index)) {
        puts("no pvar");
        return;
    }
    MPI_T_pvar_session_create(&session);
    MPI_T_pvar_handle_alloc(session, index, NULL, &handle, &count);
    MPI_Sendrecv_replace(data, 7, MPI_CHAR, 0, 0, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
#if defined(MPI_ABI_VERSION) && MPI_ABI_VERSION > 0
    /* MPICH 5.0's libmpi_abi crashes on MPI_T_PVAR_ALL_HANDLES, also unwatched. */
    MPI_T_pvar_start(session, handle);
#else
    MPI_T_pvar_start(session, MPI_T_PVAR_ALL_HANDLES);
#endif
    MPI_Sendrecv_replace(data, 40, MPI_CHAR, 0, 0, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
    MPI_T_pvar_stop(session, handle);
    MPI_Sendrecv_replace(data, 9, MPI_CHAR, 0, 0, 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
    MPI_T_pvar_readreset(session, handle, &bytes);
    MPI_T_pvar_read(session, handle, &after_reset);
    MPI_T_pvar_session_free(&session);
    printf("pvar %llu %llu\n", bytes, after_reset);
}

int main(void) {
    static char before[MOST][LONGEST], after[MOST][LONGEST];
    int provided, moved = 0, ours = 0, pvars;
    MPI_T_init_thread(MPI_THREAD_SINGLE, &provided);
    int early = list(before);
    MPI_T_pvar_get_num(&pvars);
    MPI_Init(NULL, NULL);
    int late = list(after);
    for (int i = 0; i < late; i++) {
        int found = i;
        if (after[i][0] != '\0')
            MPI_T_cvar_get_index(after[i], &found);
        moved += found != i || (i < early && after[i][0] && strcmp(before[i], after[i]) != 0);
        ours += strncmp(after[i], "mpiscope_", 9) == 0;
    }
    MPI_T_pvar_get_num(&pvars);
    printf("cvars %d\npvars %d\nours %d\nmoved %d\n", late, pvars, ours, moved);
    use_the_pvar();
    return MPI_Finalize();
}
