/* Finds out whether the run reserves ranks, and puts the substitutes in the library's place. */
#include <stdio.h>

#include "loader/launcher.h"
#include "reserve/reserve.h"

any_function *library_functions[FN_COUNT];
pthread_mutex_t library_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

static void (*earlier_on_load)(void);

static void on_load(void) {
    earlier_on_load();
    redirect_bypasses();
}

void reserve_ranks(void) {
    /* As in launch/mpi/launcher.py. Spawned processes inherit it, but have a world of their own. */
    const char *text = getenv("MPISCOPE_RESERVE");
    int program_size, reserved_size;
    if (text == NULL || probe.boot->late || was_spawned() ||
        sscanf(text, "%d+%d", &program_size, &reserved_size) != 2)
        return;
    reservation = (struct reservation){program_size, reserved_size,
                                       .is_reserved = launched_rank(probe.vendor) >= program_size};
    substitute_world = MPI_COMM_WORLD;
    for (unsigned function = 0; function < FN_COUNT; function++) {
        library_functions[function] = probe.real[function];
        if (probe.real[function] != NULL && substitutes[function] != NULL)
            probe.real[function] = substitutes[function];
    }
    override_initializations();
    override_world_functions();
    override_callback_functions();
    override_waits();
    redirect_bypasses();
    earlier_on_load = probe.boot->on_load;
    probe.boot->on_load = on_load;
}

EXPORT int mpiscope_reserved_size(void) {
    return reservation.reserved_size;
}

EXPORT int mpiscope_is_reserved(void) {
    return reservation.is_reserved;
}
