/* A tool that adds to MPI_T. Tests call `raise_ping` and `use_the_header` through ctypes. */
#include <mpiscope_tool.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

static const mpiscope_mpit_table *mpit;
static mpiscope_event_type *ping;
static int sources[2], mode, limit = 10;
static char label[8] = "none";
static unsigned long long barriers;

static MPISCOPE_HOOK_Barrier(count_barrier) {
    barriers++;
    return MPISCOPE_NEXT(tool, Barrier)(comm);
}

/* Rank 1 alone refuses 13, so that a write can fail half way. */
static int accept_limit(void *data, const void *value) {
    int up = 0, rank = 0;
    (void)data;
    PMPI_Initialized(&up);
    if (up)
        PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    return rank == 1 && *(const int *)value == 13;
}

static int init(mpiscope_tool *tool) {
    static const char *const modes[] = {"quiet", "loud", NULL};
    static const mpiscope_field fields[] = {
        {"number", MPISCOPE_INT}, {"half", MPISCOPE_DOUBLE}, {NULL, MPISCOPE_INT}};
    mpit = mpiscope_mpit(tool);
    return mpit->add_cvar(tool, &(mpiscope_cvar){"adder_mode", "How loud it is", MPISCOPE_INT,
                                                 &mode, .choices = modes}) ||
           mpit->add_cvar(tool, &(mpiscope_cvar){"adder_limit", "A limit", MPISCOPE_INT, &limit,
                                                 .accept = accept_limit}) ||
           mpit->add_cvar(tool, &(mpiscope_cvar){"adder_label", "A label", MPISCOPE_TEXT, label,
                                                 .length = sizeof label}) ||
           mpit->add_pvar(tool,
                          &(mpiscope_pvar){"adder_barriers", "Barriers seen", MPISCOPE_COUNTER,
                                           MPISCOPE_UNSIGNED, .address = &barriers}) ||
           mpit->add_source(tool, "adder_left", "One source", &sources[0]) ||
           mpit->add_source(tool, "adder_right", "Another", &sources[1]) ||
           mpit->add_event(tool, &(mpiscope_event){"adder_ping", "A ping", MPISCOPE_NONE, fields},
                           &ping) ||
           MPISCOPE_INTERCEPT(tool, Barrier, count_barrier);
}

MPISCOPE_TOOL("adder", init)

/* `demands` is the index of a safety level, as Python has it. */
void raise_ping(int source, int demands, int number) {
    mpiscope_value values[] = {{.as_int = number}, {.as_double = number / 2.0}};
    const mpiscope_safety levels[] = {MPISCOPE_NONE, MPISCOPE_MPI_RESTRICTED, MPISCOPE_THREAD_SAFE,
                                      MPISCOPE_ASYNC_SIGNAL_SAFE};
    mpit->raise_event(ping, sources[source], levels[demands], values);
}

static void on_signal(int number) {
    raise_ping(0, 3, number);
}

static void note_number(void *instance, void *registration, mpiscope_safety safety, void *seen) {
    (void)registration, (void)safety;
    mpit->event_read(instance, 0, seen);
}

static void ignore(void *instance, void *registration, mpiscope_safety safety, void *data) {
    (void)instance, (void)registration, (void)safety, (void)data;
}

static void note_free(void *registration, mpiscope_safety safety, void *freed) {
    (void)registration, (void)safety;
    ++*(int *)freed;
}

/* Returns 0, or the line of the first thing that is not as it should be. */
#define EXPECT(condition)                                                                          \
    if (!(condition))                                                                              \
    return __LINE__

int use_the_header(void) {
    int index, seen = 0, freed = 0;
    void *registration;
    EXPECT(mpit->cvar_get_index("adder_mode", &index) == MPI_SUCCESS);
    EXPECT(strcmp(mpit->provider("cvar", index), "adder") == 0);
    EXPECT(mpit->provider("cvar", 0) == NULL);

    EXPECT(mpit->event_get_index("adder_ping", &index) == MPI_SUCCESS);
    EXPECT(mpit->event_handle_alloc(index, NULL, MPI_INFO_NULL, &registration) == MPI_SUCCESS);
    EXPECT(mpit->event_register_callback(registration, MPISCOPE_ASYNC_SIGNAL_SAFE, MPI_INFO_NULL,
                                         &seen, note_number) == MPI_SUCCESS);
    signal(SIGUSR2, on_signal);
    raise(SIGUSR2);
    EXPECT(seen == SIGUSR2);
    EXPECT(mpit->event_handle_free(registration, &freed, note_free) == MPI_SUCCESS && freed == 1);
    EXPECT(mpit->event_handle_free(registration, NULL, NULL) == MPI_T_ERR_INVALID_HANDLE);

    EXPECT(mpit->event_get_index("mpiscope_collective_entered", &index) == MPI_SUCCESS);
    EXPECT(mpit->event_handle_alloc(index, NULL, MPI_INFO_NULL, &registration) == MPI_SUCCESS);
    EXPECT(mpit->event_register_callback(registration, MPISCOPE_NONE, MPI_INFO_NULL, NULL,
                                         ignore) == MPI_SUCCESS);
    EXPECT(mpit->event_handle_free(registration, NULL, NULL) == MPI_SUCCESS);
    return 0;
}
