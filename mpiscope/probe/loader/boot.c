/* The library that is preloaded into a job. It does nothing until an MPI is loaded, and then brings
 * in the core that was built for that MPI's binary interface. */
#include "loader/boot.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/ticks.h"
#include "loader/launcher.h"
#include "loader/libmpi.h"

static struct boot boot;
static char directory[PATH_MAX], core_path[PATH_MAX + 32];
static bool found_mpi, running;

static const char *start_core(void) {
    const char *abi = abi_of(&boot.libmpi);
    if (abi == NULL)
        return "it derives from neither Open MPI nor MPICH";
    boot.internals = internals_of(&boot.libmpi);
    struct object self;
    object_at(&boot, &self);
    if (realpath(self.path, directory) == NULL)
        return "the probe's own directory is gone";
    *strrchr(directory, '/') = '\0';
    boot.directory = directory;
    snprintf(core_path, sizeof core_path, "%s/libmpiscope_%s.so", directory, abi);
    void *core = dlopen(core_path, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (core == NULL)
        return dlerror();
    const char *problem = ((core_start *)dlsym(core, "mpiscope_start"))(&boot);
    running = problem == NULL;
    return problem;
}

static void look_for_mpi(void) {
    int saved_errno = errno;
    const char *relay = getenv("MPISCOPE_RELAY");
    if (found_mpi) {
        if (running && boot.on_load != NULL)
            boot.on_load();
    } else if (relay != NULL && find_libmpi(&boot.libmpi)) {
        found_mpi = true;
        boot.relay = strdup(relay);
        boot.generation = number_from("MPISCOPE_GENERATION", 0);
        boot.ring_records = number_from("MPISCOPE_RING_RECORDS", 0);
        boot.sample_rate = number_from("MPISCOPE_SAMPLE_RATE", 0);
        boot.checks_buffers = number_from("MPISCOPE_CHECK", 0) != 0;
        const char *problem = start_core();
        /* Only rank 0 reports an unknown library, since all would print the same. */
        if (problem != NULL &&
            (abi_of(&boot.libmpi) != NULL || launched_rank(VENDOR_OPEN_MPI) == 0))
            fprintf(stderr, "mpiscope: %s runs unwatched: %s.\n", boot.libmpi.path, problem);
        if (problem != NULL && getenv("MPISCOPE_RESERVE") != NULL) {
            fprintf(stderr, "mpiscope: ranks cannot be hidden from it; leave out --reserve.\n");
            _Exit(2);
        }
    }
    errno = saved_errno;
}

/* Every shared library calls this profiling hook, if the process has one, after it is relocated and
 * before its constructors. That shows us each dlopen without standing in for dlopen, whose search
 * path depends on its caller, and lets the program choose which MPI to load, and when. */
EXPORT void __gmon_start__(void) {
    look_for_mpi();
}

/* For a program built with -pg, whose own __gmon_start__ hides ours. */
__attribute__((constructor)) static void on_preload(void) {
    look_for_mpi();
}

/* GCC's AddressSanitizer ends a program in which a library comes before its own, lest that replace
 * malloc, which this one does not. ASAN_OPTIONS says the same, for a program that has this function
 * itself, but a job's script may overwrite that. */
EXPORT const char *__asan_default_options(void) {
    return "verify_asan_link_order=0";
}

/* Starts watching a process that is already running. Returns NULL, or why it cannot. */
EXPORT const char *mpiscope_attach(const char *relay, int generation, long ring_records,
                                   int sample_rate, int checks_buffers) {
    if (!find_libmpi(&boot.libmpi))
        return "no MPI library is loaded";
    found_mpi = true;
    boot.late = true;
    boot.relay = strdup(relay);
    boot.generation = generation;
    boot.ring_records = ring_records;
    boot.sample_rate = sample_rate;
    boot.checks_buffers = checks_buffers != 0;
    return start_core();
}

EXPORT const char *mpiscope_core_path(void) {
    return running ? core_path : NULL;
}

EXPORT int mpiscope_register_tool(int version, const char *abi, const char *name,
                                  int (*init)(struct mpiscope_tool *)) {
    struct registration *added = calloc(1, sizeof *added);
    if (added == NULL || name == NULL || init == NULL) {
        free(added);
        return -1;
    }
    *added = (struct registration){
        .version = version, .abi = strdup(abi), .name = strdup(name), .init = init};
    struct registration **place = &boot.registrations, *seen = NULL;
    while (!__atomic_compare_exchange_n(place, &seen, added, false, __ATOMIC_ACQ_REL,
                                        __ATOMIC_ACQUIRE)) {
        /* MPI_TOOL_INIT and a constructor may both register one tool. */
        if (seen->init == init && strcmp(seen->name, name) == 0) {
            free(added->abi);
            free(added->name);
            free(added);
            return 0;
        }
        place = &seen->next;
        seen = NULL;
    }
    if (boot.on_registration != NULL)
        boot.on_registration();
    return 0;
}

/* For the relay: the ranks' clock and CLOCK_MONOTONIC at one instant. */
EXPORT uint64_t mpiscope_sample_clock(uint64_t *ns) {
    static int steady = -1;
    if (steady < 0)
        steady = counter_is_steady();
    uint64_t best = 0, tightest = UINT64_MAX;
    for (int attempt = 0; attempt < 4; attempt++) {
        uint64_t before = read_ticks(steady), now = monotonic_ns(), after = read_ticks(steady);
        if (after - before < tightest) {
            tightest = after - before;
            best = before + tightest / 2;
            *ns = now;
        }
    }
    return best;
}
