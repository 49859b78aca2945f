/* The tools that a process starts with, from MPISCOPE_TOOLS, MPI_TOOL_INIT and LD_PRELOAD. */
#include <stdio.h>
#include <stdlib.h>

#include "loader/files.h"
#include "process/redirect.h"
#include "process/reservation.h"
#include "stack/sources.h"

struct listed {
    struct spec *spec;
    char *text;
    bool begun;
    int loading; /* calls of load_spec that have not returned */
};

static struct listed listed[MAX_LAYERS];
static int listed_count;
static any_function *preloaded[FN_COUNT];
static bool lists_read, symbols_called, launched;

void reset_tools(any_function *const first[FN_COUNT]) {
    reset_instances();
    reset_stack();
    for (unsigned function = 0; function < FN_COUNT; function++)
        preloaded[function] = first[function] != probe.real[function] ? first[function] : NULL;
    memset(listed, 0, sizeof listed);
    listed_count = 0;
    lists_read = launched = false;
    symbols_called = probe.boot->late;
    probe.boot->on_registration = on_registration;
    on_registration();
}

/* The user asked for a run with these tools, so none starts without them. */
static _Noreturn void exit_with(const char *problem) {
    fprintf(stderr, "mpiscope: %s.\n", problem);
    save_coverage();
    _exit(2);
}

static void add_preloaded_tools(void) {
    for (unsigned first = 0; first < FN_COUNT; first++) {
        struct object library;
        if (preloaded[first] == NULL || !object_at((void *)preloaded[first], &library))
            continue;
        struct mpiscope_tool *tool =
            new_tool(TOOL_PMPI, library.path, (void *)library.base, NULL, "preloaded by the user");
        if (tool == NULL)
            return;
        tool->preloaded = true;
        for (unsigned function = first; function < FN_COUNT; function++) {
            if (preloaded[function] && object_contains(&library, (void *)preloaded[function])) {
                tool->hooks[function] = preloaded[function];
                preloaded[function] = NULL;
            }
        }
        if (initialize_tool(tool, NULL) && insert_tool(tool, 0))
            redirect_tool_imports(&library);
    }
}

static void read_lists(void) {
    const char *text = probe.boot->late ? NULL : getenv("MPISCOPE_TOOLS");
    pthread_mutex_lock(&stack_lock);
    if (!lists_read) {
        lists_read = true;
        add_preloaded_tools();
        char *list = text != NULL ? strdupa(text) : NULL;
        for (char *item; (item = strsep(&list, ",")) != NULL;) {
            if (*item == '\0')
                continue;
            if (listed_count == MAX_LAYERS)
                exit_with("MPISCOPE_TOOLS lists too many tools");
            listed[listed_count++] = (struct listed){parse_spec(item), .text = strdup(item)};
        }
    }
    pthread_mutex_unlock(&stack_lock);
}

struct search {
    const char *name;
    void *found;
};

static bool find_registering_function(const struct object *object, void *context) {
    struct search *search = context;
    search->found = object->path[0] == '\0' ? find_function(object, search->name)
                                            : object_lookup(object, search->name);
    return search->found != NULL;
}

/* Calls the functions that MPI_TOOL_INIT names. Unlike constructors, they always run before the
 * first MPI call, even if another constructor makes it. */
static void call_registering_functions(void) {
    static size_t done;
    const char *list = getenv("MPI_TOOL_INIT");
    pthread_mutex_lock(&stack_lock);
    /* One of them may call MPI, which then carries on with the rest. */
    while (!symbols_called && list != NULL && done < strlen(list)) {
        char name[256], problem[400];
        size_t length = strcspn(list + done, ",");
        snprintf(name, sizeof name, "%.*s", (int)length, list + done);
        done += length + 1;
        struct search search = {name, NULL};
        if (length > 0 && !each_object(find_registering_function, &search)) {
            snprintf(
                problem, sizeof problem,
                "MPI_TOOL_INIT names %s, but the program has no such function; check the name, "
                "and do not strip it",
                name);
            exit_with(problem);
        }
        int before = mpiscope_set_internal(INTERNAL_LOADING);
        if (length > 0)
            ((void (*)(void))search.found)();
        mpiscope_set_internal(before);
    }
    symbols_called = true;
    pthread_mutex_unlock(&stack_lock);
}

/* Below those of the earlier listed tools that have been started. */
static int position_for(int index) {
    int position = 1;
    for (int i = 0; i < index; i++)
        position += listed[i].begun;
    return position;
}

static void start_listed(int index) {
    struct listed *entry = &listed[index];
    pthread_mutex_lock(&stack_lock);
    /* A constructor that calls MPI before it registers cannot intercept that call. */
    bool mine = !entry->begun && (LOAD(entry->loading) == 0 || spec_is_ready(entry->spec));
    entry->begun |= mine;
    if (mine && !is_python_file(entry->spec)) {
        struct mpiscope_tool *tool = instantiate(entry->spec, true);
        if (tool == NULL)
            exit_with(entry->spec->problem);
        insert_tool(tool, position_for(index));
    }
    pthread_mutex_unlock(&stack_lock);
    /* A reserved rank's Python reads the list itself. */
    if (mine && is_python_file(entry->spec) && !reservation.is_reserved &&
        !call_agent("load_tool", position_for(index), entry->text))
        exit_with("A tool in Python needs a program in the Python that mpiscope is installed for");
}

static void launch(void) {
    read_lists();
    hold_registrations();
    call_registering_functions();
    for (int i = 0; i < listed_count; i++) {
        __atomic_fetch_add(&listed[i].loading, 1, __ATOMIC_ACQ_REL);
        if (!load_spec(listed[i].spec))
            exit_with(listed[i].spec->problem);
        __atomic_fetch_sub(&listed[i].loading, 1, __ATOMIC_ACQ_REL);
    }
    for (int i = 0; i < listed_count; i++)
        start_listed(i);
    release_registrations();
}

void load_tools(void) {
    if (!LOAD(launched)) {
        bool outermost = this_thread()->internal != INTERNAL_LOADING;
        launch();
        if (outermost)
            STORE(launched, true);
    }
    add_unlisted_tools();
}
