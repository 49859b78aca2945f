/* Starting to watch a process, and ending it: by detaching, or in the child of a fork. */
#include "executor/monitor.h"
#include "loader/libmpi.h"
#include "mpit/recorder_items.h"
#include "process/redirect.h"
#include "process/segment.h"
#include "recorder/checks/allocations.h"
#include "recorder/checks/endings.h"
#include "recorder/families.h"
#include "recorder/prepare.h"
#include "recorder/sites.h"
#include "reserve/reserve.h"
#include "sampler/timers.h"
#include "stack/tools.h"

static void end_attachment(enum life life) {
    move_to(life);
    __atomic_fetch_add(&probe.attachment, 1, __ATOMIC_ACQ_REL);
    force_slow_path();
}

static void on_fork_in_child(void) {
    end_attachment(LIFE_FORKED);
    forget_timers();
    abandon_segment();
    abandon_monitoring();
    abandon_thread();
    save_coverage();
}

EXPORT const char *mpiscope_start(struct boot *boot) {
    if (is_watched())
        return "another mpiscope is watching it already; close that one first";
    if (probe.boot == NULL)
        pthread_atfork(NULL, NULL, on_fork_in_child);
    probe.boot = boot;
    probe.executor = &executor;
    find_vendor(&boot->libmpi, &probe.vendor);
    probe.steady_counter = counter_is_steady();
    probe.header = NULL;
    probe.context = 0;
    probe.min_ticks = 0;
    probe.checks_buffers = boot->checks_buffers;
    probe.attachment++;
    force_slow_path();

    any_function *first[FN_COUNT];
    find_library_functions(first);
    reset_threads();
    reset_sites();
    reset_lifecycle();
    reset_tools(first);
    add_recorder_items(find_library_object);
    if (!redirect_calls())
        return "this system forbids changing the library's symbol table";
    reserve_ranks();
    if (reservation.is_reserved)
        return NULL;
    move_to(LIFE_ATTACHED);
    watch_fatal_errors();
    follow_allocations();
    if (!boot->late)
        return NULL;
    const char *problem = make_segment();
    if (problem == NULL)
        join_late();
    if (LOAD(probe.life) == LIFE_MPI_UP)
        executor.on_mpi_up();
    return problem;
}

EXPORT void mpiscope_detach(void) {
    if (!is_watched())
        return;
    executor.on_mpi_down();
    stop_sampling();
    stop_watching_endings();
    stop_following_allocations();
    remove_tools();
    mpiscope_retire(RECORDER_NAME);
    pthread_mutex_lock(&segment_lock);
    restore_calls();
    end_attachment(LIFE_DETACHED);
    if (probe.header != NULL)
        close_segment();
    if (probe.python != NULL)
        probe.python->stop();
    pthread_mutex_unlock(&segment_lock);
    await_thread_end();
}
