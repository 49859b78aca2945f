/* Tools for mpiscope's stack, in C or C++. Compile with your MPI's mpicc and with the directory
 * that mpiscope.get_include() gives. There is nothing to link (but -ldl before glibc 2.34), and a
 * program that contains a tool runs as before when nobody watches.
 *
 *     static MPISCOPE_HOOK_Send(count_send) {
 *         ++*(long *)mpiscope_storage(tool);
 *         return MPISCOPE_NEXT(tool, Send)(buf, count, datatype, dest, tag, comm);
 *     }
 *
 *     static int init(mpiscope_tool *tool) {
 *         mpiscope_set_storage(tool, calloc(1, sizeof(long)));
 *         return MPISCOPE_INTERCEPT(tool, Send, count_send);
 *     }
 *
 *     MPISCOPE_TOOL("counter", init)
 */
#ifndef MPISCOPE_TOOL_H
#define MPISCOPE_TOOL_H

#include <dlfcn.h>
#include <stddef.h>

#define MPISCOPE_TOOL_VERSION 2

#ifndef MPISCOPE_TOOL_ABI
#include <mpi.h>
#if defined(MPI_ABI_VERSION) && MPI_ABI_VERSION > 0
#define MPISCOPE_TOOL_ABI "mpi_abi"
#elif defined(OPEN_MPI)
#define MPISCOPE_TOOL_ABI "openmpi"
#elif defined(MPICH_VERSION) || defined(MPICH_NAME)
#define MPISCOPE_TOOL_ABI "mpich"
#else
#define MPISCOPE_TOOL_ABI "unknown"
#endif
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* One instance of a tool. A tool that is in the stack twice has two. */
typedef struct mpiscope_tool mpiscope_tool;
typedef void mpiscope_function(void);

/* The keys: MS_Send for MPI_Send, MS_Send_c, MS_T_pvar_read and so on. The prefix MSX_ is kept for
 * MPIX_ functions. Rely on a key's name, not on its value. MPISCOPE_HOOK_Send(name) declares a
 * hook: it takes `tool` and then the function's own parameters, under the standard's names. */
#include "mpiscope_keys.h"
#include "mpiscope_variables.h"

/* Private: every handle starts with a pointer to this, and later versions only add to its end. */
struct mpiscope_services_ {
    mpiscope_function *(*next)(mpiscope_tool *, mpiscope_key);
    void *(*storage)(mpiscope_tool *);
    void (*set_storage)(mpiscope_tool *, void *);
    int (*intercept)(mpiscope_tool *, mpiscope_key, mpiscope_function *);
    int (*intercept_prefix)(mpiscope_tool *, const char *, const mpiscope_key *, size_t);
    const char *(*name)(mpiscope_tool *);
    const char *(*option)(mpiscope_tool *, const char *);
    void (*on_stack_change)(mpiscope_tool *, void (*)(mpiscope_tool *));
    int (*position)(mpiscope_tool *);
    const mpiscope_mpit_table *mpit;
    int (*set_serve)(mpiscope_tool *, void (*)(mpiscope_tool *, MPI_Comm));
    MPI_Comm (*tool_comm)(mpiscope_tool *);
};

static inline const struct mpiscope_services_ *mpiscope_services_of_(mpiscope_tool *tool) {
    return *(const struct mpiscope_services_ *const *)(const void *)tool;
}

/* Step one. Call it from a constructor, or from a function that MPI_TOOL_INIT names. Step two comes
 * later: `init` runs once for each instance, before any call reaches it, and returns 0 or refuses.
 * Returns 0, or -1 if the process is not being watched. */
static inline int mpiscope_register(const char *name, int (*init)(mpiscope_tool *)) {
    union {
        void *address;
        int (*call)(int, const char *, const char *, int (*)(mpiscope_tool *));
    } entry;
    /* The null handle is RTLD_DEFAULT, whose name needs _GNU_SOURCE. */
    entry.address = dlsym(NULL, "mpiscope_register_tool");
    return entry.address ? entry.call(MPISCOPE_TOOL_VERSION, MPISCOPE_TOOL_ABI, name, init) : -1;
}

/* Registers from a constructor that runs before the library's ordinary ones. */
#define MPISCOPE_TOOL(name, init)                                                                  \
    __attribute__((constructor(101))) static void mpiscope_register_##init(void) {                 \
        mpiscope_register(name, init);                                                             \
    }

/* Only in `init`. A hook on a plain function also gets the calls of its _c form whose counts fit,
 * and the other way round, unless the tool has a hook for both. Returns 0, or -1 for an unknown
 * key, which refuses the tool. A function that the library lacks is no error: it is never called.
 */
static inline int mpiscope_intercept(mpiscope_tool *tool, mpiscope_key key,
                                     mpiscope_function *hook) {
    return mpiscope_services_of_(tool)->intercept(tool, key, hook);
}

/* The same, checking the hook's type. */
#define MPISCOPE_INTERCEPT(instance, function, hook)                                               \
    __extension__({                                                                                \
        MPISCOPE_HOOK_##function((*mpiscope_checked_)) = (hook);                                   \
        mpiscope_intercept(instance, MS_##function, (mpiscope_function *)mpiscope_checked_);       \
    })

/* Only in `init`. With the prefix "my_", the hook for MS_Send is the tool's exported my_Send. Only
 * the given keys are looked up. Returns 0, or -1, which refuses the tool. */
static inline int mpiscope_intercept_prefix(mpiscope_tool *tool, const char *prefix,
                                            const mpiscope_key *keys, size_t key_count) {
    return mpiscope_services_of_(tool)->intercept_prefix(tool, prefix, keys, key_count);
}

/* The rest of the stack, as a function with MPI's own signature; NULL if the library lacks it. The
 * pointer stays right when the stack changes. Plain MPI calls in a hook enter there too. */
static inline mpiscope_function *mpiscope_next(mpiscope_tool *tool, mpiscope_key key) {
    return mpiscope_services_of_(tool)->next(tool, key);
}

/* The same with its type, looked up only once. */
#define MPISCOPE_NEXT(tool, function)                                                              \
    __extension__({                                                                                \
        static mpiscope_function *mpiscope_kept_;                                                  \
        mpiscope_function *mpiscope_found_ = __atomic_load_n(&mpiscope_kept_, __ATOMIC_RELAXED);   \
        if (__builtin_expect(!mpiscope_found_, 0)) {                                               \
            mpiscope_found_ = mpiscope_next(tool, MS_##function);                                  \
            __atomic_store_n(&mpiscope_kept_, mpiscope_found_, __ATOMIC_RELAXED);                  \
        }                                                                                          \
        (__typeof__(&MPI_##function))mpiscope_found_;                                              \
    })

/* One pointer of the instance's own. Hooks run on any thread that calls MPI. */
static inline void *mpiscope_storage(mpiscope_tool *tool) {
    return mpiscope_services_of_(tool)->storage(tool);
}

static inline void mpiscope_set_storage(mpiscope_tool *tool, void *storage) {
    mpiscope_services_of_(tool)->set_storage(tool, storage);
}

/* The instance's name in the stack. */
static inline const char *mpiscope_name(mpiscope_tool *tool) {
    return mpiscope_services_of_(tool)->name(tool);
}

/* The value that the user gave the instance for an option, or NULL. */
static inline const char *mpiscope_option(mpiscope_tool *tool, const char *name) {
    return mpiscope_services_of_(tool)->option(tool, name);
}

/* `changed` runs after each change of the stack, the instance's own removal included, on the thread
 * that made the change. Calls in flight may still be in the instance's hooks. */
static inline void mpiscope_on_stack_change(mpiscope_tool *tool, void (*changed)(mpiscope_tool *)) {
    mpiscope_services_of_(tool)->on_stack_change(tool, changed);
}

/* 1 is right below the recorder. -1 if the instance is not in the stack. */
static inline int mpiscope_position(mpiscope_tool *tool) {
    return mpiscope_services_of_(tool)->position(tool);
}

/* Adds to MPI_T, and uses it with the additions. The table is the same for every instance. */
static inline const mpiscope_mpit_table *mpiscope_mpit(mpiscope_tool *tool) {
    return mpiscope_services_of_(tool)->mpit;
}

/* Only in `init`. In a run with reserved ranks, each of them runs `init` too, and then `serve`,
 * with its side of mpiscope_tool_comm. Once the program has ended, the receive, probe or wait that
 * finds nothing more returns MPI_ERR_PENDING, and `serve` should return. Returns 0, or -1 outside
 * `init`.
 */
static inline int mpiscope_serve(mpiscope_tool *tool, void (*serve)(mpiscope_tool *, MPI_Comm)) {
    return mpiscope_services_of_(tool)->set_serve(tool, serve);
}

/* The inter-communicator between the program's ranks and the reserved ones, which count from 0.
 * MPI_COMM_NULL if there are none, and while MPI is not initialized. */
static inline MPI_Comm mpiscope_tool_comm(mpiscope_tool *tool) {
    return mpiscope_services_of_(tool)->tool_comm(tool);
}

#ifdef __cplusplus
}
#endif

#endif
