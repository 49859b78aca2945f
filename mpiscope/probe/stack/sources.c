#include "stack/sources.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "loader/files.h"

static int holds;
static bool registrations_waiting;

static char *decode(const char *text) {
    char *decoded = calloc(strlen(text) + 1, 1), *next = decoded;
    while (decoded != NULL && *text != '\0') {
        bool escaped =
            text[0] == '%' && isxdigit((unsigned char)text[1]) && isxdigit((unsigned char)text[2]);
        *next++ = escaped ? (char)strtol((char[]){text[1], text[2], 0}, NULL, 16) : text[0];
        text += escaped ? 3 : 1;
    }
    return decoded;
}

struct spec *parse_spec(const char *text) {
    struct spec *spec = calloc(1, sizeof *spec);
    char **pair = calloc(2 * strlen(text) + 1, sizeof *pair), *copy = strdup(text), *rest = copy;
    if (spec == NULL || pair == NULL || copy == NULL)
        abort();
    spec->source = decode(strsep(&rest, ":"));
    for (spec->options = pair; rest != NULL; pair += 2) {
        char *field = strsep(&rest, ":");
        pair[0] = decode(strsep(&field, "="));
        pair[1] = field != NULL ? decode(field) : "";
    }
    free(copy);
    return spec;
}

__attribute__((format(printf, 2, 3))) static void *fail(struct spec *spec, const char *format,
                                                        ...) {
    va_list arguments;
    va_start(arguments, format);
    int used = snprintf(spec->problem, PROBLEM_BYTES, "The tool %.300s is refused: ", spec->source);
    vsnprintf(spec->problem + used, PROBLEM_BYTES - (size_t)used, format, arguments);
    va_end(arguments);
    return NULL;
}

static void *fail_for_abi(struct spec *spec, const char *abi) {
    return fail(spec,
                "it was built for %s, but this MPI's interface is %s; rebuild it with this "
                "MPI's mpicc",
                abi, ABI_NAME);
}

static bool is_library(const struct spec *spec) {
    return !is_python_file(spec) && (strchr(spec->source, '/') || strstr(spec->source, ".so"));
}

bool load_spec(struct spec *spec) {
    if (!is_library(spec) || spec->library != NULL)
        return true;
    /* Checked before loading it, which would bring a second MPI into the process. */
    const char *abi = foreign_abi_of_file(spec->source, ABI_NAME);
    if (abi != NULL)
        return fail_for_abi(spec, abi);
    /* Tools that are meant to be preloaded need not be linked to libmpi. */
    dlopen(probe.boot->libmpi.path, RTLD_LAZY | RTLD_NOLOAD | RTLD_GLOBAL);
    int before = mpiscope_set_internal(INTERNAL_LOADING);
    void *library = dlopen(spec->source, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    mpiscope_set_internal(before);
    struct link_map *loaded;
    if (library == NULL || dlinfo(library, RTLD_DI_LINKMAP, &loaded) != 0)
        return fail(spec, "%s", dlerror());
    spec->library = loaded->l_ld;
    return true;
}

static struct registration *registration_of(const struct spec *spec, struct registration *from) {
    struct object library;
    bool by_path = spec->library != NULL && object_at(spec->library, &library);
    for (; from != NULL; from = LOAD(from->next))
        if (by_path ? object_contains(&library, (void *)from->init)
                    : strcmp(from->name, spec->source) == 0)
            return from;
    return NULL;
}

bool spec_is_ready(const struct spec *spec) {
    struct object library;
    return spec->library == NULL || registration_of(spec, LOAD(probe.boot->registrations)) ||
           (object_at(spec->library, &library) && defines_mpi_functions(&library));
}

static struct mpiscope_tool *checked(struct mpiscope_tool *tool, struct spec *spec,
                                     int (*init)(struct mpiscope_tool *)) {
    if (tool == NULL)
        return fail(spec, "a process can have %d instances of tools in its life; restart it",
                    (int)SEGMENT_MAX_TOOLS);
    return initialize_tool(tool, init) ? tool : fail(spec, "%s", tool->problem);
}

static struct mpiscope_tool *instantiate_registered(struct registration *registration,
                                                    struct spec *spec, const char *origin) {
    registration->taken = true;
    if (registration->version > MPISCOPE_TOOL_VERSION)
        return fail(spec, "it was built with a newer mpiscope_tool.h; upgrade mpiscope");
    if (strcmp(registration->abi, ABI_NAME) != 0)
        return fail_for_abi(spec, registration->abi);
    for (const struct builtin *builtin = builtins; builtin->name != NULL; builtin++)
        if (strcmp(builtin->name, registration->name) == 0)
            return fail(spec, "a built-in tool is named %s too; rename yours", builtin->name);
    struct mpiscope_tool *tool =
        new_tool(TOOL_C, registration->name, (void *)registration->init, spec->options, origin);
    return checked(tool, spec, registration->init);
}

static struct mpiscope_tool *instantiate_pmpi(struct spec *spec, bool at_launch,
                                              const char *origin) {
    struct object library;
    if (!object_at(spec->library, &library) || library.base == probe.boot->libmpi.base ||
        !defines_mpi_functions(&library))
        return fail(spec, "it neither registers through mpiscope_tool.h nor wraps an MPI function");
    if (!at_launch)
        return fail(spec, "it is a PMPI library, which expects to see MPI_Init on every rank; give "
                          "it at launch, in start(tools=...) or with --tool");
    struct mpiscope_tool *tool =
        new_tool(TOOL_PMPI, spec->source, (void *)library.base, spec->options, origin);
    if (tool != NULL)
        take_pmpi_hooks(tool, &library);
    tool = checked(tool, spec, NULL);
    if (tool != NULL)
        chain_pmpi_library(&library);
    return tool;
}

struct mpiscope_tool *instantiate(struct spec *spec, bool at_launch) {
    const char *origin = at_launch ? "listed at launch" : "added while running";
    for (const struct builtin *builtin = builtins; builtin->name != NULL; builtin++)
        if (strcmp(builtin->name, spec->source) == 0)
            return checked(new_tool(TOOL_BUILTIN, builtin->name, builtin, spec->options, origin),
                           spec, builtin->init);
    struct registration *found = registration_of(spec, LOAD(probe.boot->registrations));
    if (found != NULL && spec->library == NULL && registration_of(spec, LOAD(found->next)))
        return fail(spec, "two different tools have registered under that name; rename one");
    if (found != NULL)
        return instantiate_registered(found, spec, origin);
    if (spec->library != NULL)
        return instantiate_pmpi(spec, at_launch, origin);
    char names[200] = "";
    for (const struct builtin *builtin = builtins; builtin->name != NULL; builtin++)
        snprintf(names + strlen(names), sizeof names - strlen(names), "%s, ", builtin->name);
    return fail(spec,
                "no tool has that name. Give %sthe path of a library, or a name that a "
                "function in MPI_TOOL_INIT registers",
                names);
}

void on_registration(void) {
    STORE(registrations_waiting, true);
    force_slow_path();
}

void hold_registrations(void) {
    __atomic_fetch_add(&holds, 1, __ATOMIC_ACQ_REL);
}

void release_registrations(void) {
    __atomic_fetch_sub(&holds, 1, __ATOMIC_ACQ_REL);
    on_registration();
}

void add_unlisted_tools(void) {
    if (!LOAD(registrations_waiting))
        return;
    pthread_mutex_lock(&stack_lock);
    bool waiting =
        LOAD(holds) == 0 && __atomic_exchange_n(&registrations_waiting, false, __ATOMIC_ACQ_REL);
    struct registration *each = waiting ? LOAD(probe.boot->registrations) : NULL;
    for (; each != NULL; each = LOAD(each->next)) {
        if (each->taken)
            continue;
        struct spec spec = {.source = each->name};
        struct mpiscope_tool *tool = instantiate_registered(each, &spec, "registered itself");
        if (tool != NULL)
            insert_tool(tool, 0);
        else
            fprintf(stderr, "mpiscope: %s.\n", spec.problem);
    }
    pthread_mutex_unlock(&stack_lock);
}

static int number_or_problem(struct mpiscope_tool *tool, struct spec *spec, char *problem) {
    memcpy(problem, spec->problem, PROBLEM_BYTES);
    free(spec->source);
    free(spec);
    return tool != NULL ? (int)tool->number : -1;
}

/* Makes an instance for mpiscope_place_tool. Returns its number, or -1 and the problem. */
EXPORT int mpiscope_prepare_tool(const char *text, char problem[PROBLEM_BYTES]) {
    struct spec *spec = parse_spec(text);
    struct mpiscope_tool *tool = NULL;
    /* Whatever else the library registers must wait until this tool is accepted or refused. */
    hold_registrations();
    if (load_spec(spec)) {
        pthread_mutex_lock(&stack_lock);
        tool = instantiate(spec, false);
        pthread_mutex_unlock(&stack_lock);
    }
    struct registration *other = LOAD(probe.boot->registrations);
    while (tool == NULL && spec->library && other &&
           (other = registration_of(spec, other)) != NULL) {
        other->taken = true;
        other = LOAD(other->next);
    }
    release_registrations();
    return number_or_problem(tool, spec, problem);
}

static word run_python_hook(struct mpiscope_tool *tool, unsigned function, word *arguments) {
    return probe.python->run_hook(tool->storage, function, arguments);
}

static void notify_python_tool(struct mpiscope_tool *tool) {
    call_agent("stack_changed", tool->number, NULL);
}

/* The same for a Python tool. `hooks` is its dictionary from function numbers to callables, and
 * `code` is equal for instances of one class. */
EXPORT int mpiscope_prepare_python_tool(const char *text, const char *origin, void *hooks,
                                        uint64_t code, const uint16_t *wrapped, int wrapped_count,
                                        bool serves, char problem[PROBLEM_BYTES]) {
    struct spec *spec = parse_spec(text);
    if (probe.python == NULL)
        return number_or_problem(fail(spec, "mpiscope was built for another version of Python"),
                                 spec, problem);
    pthread_mutex_lock(&stack_lock);
    struct mpiscope_tool *tool =
        new_tool(TOOL_PYTHON, spec->source, (void *)code, spec->options, origin);
    if (tool != NULL) {
        tool->storage = hooks;
        tool->serves = serves;
        tool->run = run_python_hook;
        tool->on_stack_change = notify_python_tool;
        for (int i = 0; i < wrapped_count; i++)
            wrap_function(tool, wrapped[i]);
    }
    tool = checked(tool, spec, NULL);
    pthread_mutex_unlock(&stack_lock);
    return number_or_problem(tool, spec, problem);
}
