/* Unmodified PMPI libraries as layers. */
#include "process/redirect.h"
#include "stack/tools.h"

/* Many tools start up in MPI_Init alone, and read its arguments. mpi4py calls MPI_Init_thread, and
 * with null ones. Such a tool is shown the MPI_Init that it expects, and its PMPI_Init goes on as
 * the call that the program made. */
static __thread struct initialization {
    int *argc;
    char ***argv;
    int required, *provided;
    bool under_way;
} original_call;

static int own_argc;
static char **own_argv;

__attribute__((constructor)) static void keep_arguments(int argc, char **argv) {
    own_argc = argc;
    own_argv = argv;
}

static int init_thread_above(int *argc, char ***argv, int required, int *provided) {
    const struct mpiscope_tool *tool = current_thread->stack->tools[current_thread->cursor - 2];
    struct initialization before = original_call;
    original_call = (struct initialization){argc, argv, required, provided, true};
    bool given = argc != NULL && argv != NULL;
    int result = ((type_Init *)tool->storage)(given ? argc : &own_argc, given ? argv : &own_argv);
    original_call = before;
    return result;
}

static int init_above(int *argc, char ***argv) {
    return init_thread_above(argc, argv, 0, NULL);
}

static int init_below(int *argc, char ***argv) {
    if (original_call.under_way && argc == &own_argc) {
        argc = original_call.argc;
        argv = original_call.argv;
    }
    if (original_call.provided == NULL)
        return ((type_Init *)functions[FN_Init].next)(argc, argv);
    return ((type_Init_thread *)functions[FN_Init_thread].next)(argc, argv, original_call.required,
                                                                original_call.provided);
}

bool defines_mpi_functions(const struct object *library) {
    for (unsigned function = 0; function < FN_COUNT; function++)
        if (object_symbol(library, functions[function].name) != NULL)
            return true;
    return false;
}

static void find_init_import(const struct object *library UNUSED, const char *name, void **place,
                             void *found) {
    if (strcmp(name, "PMPI_Init") == 0)
        *(void ***)found = place;
}

static void **init_import_of(const struct object *library) {
    void **place = NULL;
    each_import(library, find_init_import, &place);
    return place;
}

void take_pmpi_hooks(struct mpiscope_tool *tool, const struct object *library) {
    for (unsigned function = 0; function < FN_COUNT; function++)
        if (probe.real[function] != NULL)
            tool->hooks[function] =
                (any_function *)object_lookup(library, functions[function].name);
    if (tool->hooks[FN_Init] == NULL || init_import_of(library) == NULL)
        return;
    tool->storage = (void *)tool->hooks[FN_Init];
    tool->hooks[FN_Init] = (any_function *)init_above;
    if (tool->hooks[FN_Init_thread] == NULL)
        tool->hooks[FN_Init_thread] = (any_function *)init_thread_above;
}

void chain_pmpi_library(const struct object *library) {
    redirect_tool_imports(library);
    void **place = init_import_of(library);
    if (place != NULL)
        object_write(library, place, (uintptr_t)init_below);
}
