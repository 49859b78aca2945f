/* An instance of a tool, and the services that the public header gives it. Instances are never
 * freed, since a call in flight may be inside one long after it has left the stack. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/map.h"
#include "loader/files.h"
#include "process/reservation.h"
#include "process/segment.h"
#include "stack/tools.h"

static struct mpiscope_tool *instances[SEGMENT_MAX_TOOLS];
static uint32_t instance_count;
static struct map by_key;
struct mpiscope_tool *serving_tool;

void reset_instances(void) {
    instance_count = 0;
    for (unsigned function = 0; function < FN_COUNT; function++)
        map_put(&by_key, functions[function].key, (void *)&functions[function]);
}

static inline unsigned function_with(mpiscope_key key) {
    const struct function *found = map_get(&by_key, (uint64_t)key);
    return found != NULL ? (unsigned)(found - functions) : FN_NONE;
}

int refuse(struct mpiscope_tool *tool, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (tool->problem[0] == '\0')
        vsnprintf(tool->problem, sizeof tool->problem, format, arguments);
    va_end(arguments);
    return -1;
}

static mpiscope_function *next(mpiscope_tool *tool UNUSED, mpiscope_key key) {
    unsigned function = function_with(key);
    return function != FN_NONE && probe.real[function] != NULL ? functions[function].next : NULL;
}

static void *storage(mpiscope_tool *tool) {
    return tool->storage;
}

static void set_storage(mpiscope_tool *tool, void *value) {
    tool->storage = value;
}

static int intercept(mpiscope_tool *tool, mpiscope_key key, mpiscope_function *hook) {
    unsigned function = function_with(key);
    if (!tool->initializing)
        return -1;
    if (function == FN_NONE)
        return refuse(tool, "it intercepts the unknown key %d; rebuild it with this mpiscope", key);
    tool->hooks[function] = probe.real[function] != NULL ? hook : NULL;
    return 0;
}

static int intercept_prefix(mpiscope_tool *tool, const char *prefix, const mpiscope_key *keys,
                            size_t key_count) {
    struct object library;
    if (!tool->initializing || !object_at(tool->code, &library))
        return -1;
    free(tool->prefix);
    tool->prefix = strdup(prefix);
    for (size_t i = 0; i < key_count; i++) {
        unsigned function = function_with(keys[i]);
        if (function == FN_NONE)
            return intercept(tool, keys[i], NULL);
        char symbol[256];
        snprintf(symbol, sizeof symbol, "%s%s", prefix, functions[function].name + strlen("MPI_"));
        void *hook = find_function(&library, symbol);
        if (hook == NULL)
            return refuse(tool, "it names %s but has no symbol %s; export that function",
                          functions[function].name, symbol);
        intercept(tool, keys[i], (mpiscope_function *)hook);
    }
    return 0;
}

static const char *name(mpiscope_tool *tool) {
    return tool->name;
}

static const char *option(mpiscope_tool *tool, const char *wanted) {
    for (char **pair = tool->options; pair != NULL && pair[0] != NULL; pair += 2)
        if (strcmp(pair[0], wanted) == 0)
            return pair[1];
    return NULL;
}

static void on_stack_change(mpiscope_tool *tool, void (*changed)(mpiscope_tool *)) {
    tool->on_stack_change = changed;
}

int position_of(mpiscope_tool *tool) {
    const struct stack *stack = LOAD(probe.stack);
    for (int i = 0; i < stack->count; i++)
        if (stack->tools[i] == tool)
            return i + 1;
    return -1;
}

static int set_serve(mpiscope_tool *tool, void (*serve)(mpiscope_tool *, MPI_Comm)) {
    if (!tool->initializing)
        return -1;
    tool->serve = serve;
    tool->serves = serve != NULL;
    return 0;
}

static MPI_Comm tool_comm(mpiscope_tool *tool UNUSED) {
    return tool_comm_or_null();
}

static int add_cvar(mpiscope_tool *tool, const mpiscope_cvar *cvar) {
    return mpiscope_provide_cvar(tool->name, cvar);
}

static int add_pvar(mpiscope_tool *tool, const mpiscope_pvar *pvar) {
    return mpiscope_provide_pvar(tool->name, pvar);
}

static int add_event(mpiscope_tool *tool, const mpiscope_event *event, mpiscope_event_type **type) {
    return mpiscope_provide_event(tool->name, event, type);
}

static int add_source(mpiscope_tool *tool, const char *name, const char *description, int *source) {
    return mpiscope_provide_source(tool->name, name, description, source);
}

#define IN_TABLE(name) .name = mpiscope_T_##name,
static const mpiscope_mpit_table mpit_table = {.add_cvar = add_cvar,
                                               .add_pvar = add_pvar,
                                               .add_event = add_event,
                                               .add_source = add_source,
                                               .raise_event = mpiscope_T_raise_event,
                                               .provider = mpiscope_T_provider,
                                               EACH_T_FUNCTION(IN_TABLE)};

static const struct mpiscope_services_ services = {
    next,   storage,         set_storage, intercept,   intercept_prefix, name,
    option, on_stack_change, position_of, &mpit_table, set_serve,        tool_comm};

struct mpiscope_tool *tool_numbered(int number) {
    return number >= 0 && (uint32_t)number < LOAD(instance_count) ? instances[number] : NULL;
}

/* The provider of what an instance adds. */
EXPORT const char *mpiscope_tool_name(int number) {
    return tool_numbered(number)->name;
}

static const struct mpiscope_tool *layer_named(const char *wanted) {
    const struct stack *stack = probe.stack;
    for (int i = 0; i < stack->count; i++)
        if (strcmp(stack->tools[i]->name, wanted) == 0)
            return stack->tools[i];
    return NULL;
}

/* A second instance of a tool is numbered, unless the user named it. */
static void choose_name(struct mpiscope_tool *tool) {
    const char *given = option(tool, "name");
    const char *base = given != NULL ? given : basename(tool->source);
    char chosen[200];
    snprintf(chosen, sizeof chosen, "%s", base);
    const struct mpiscope_tool *other = layer_named(chosen);
    if (strcmp(chosen, "recorder") == 0 || (other != NULL && given != NULL))
        refuse(tool, "the stack has a layer named %s already; give it another name", chosen);
    else if (other != NULL && other->code != tool->code)
        refuse(tool, "a different tool in the stack is named %s; give it another name", chosen);
    for (int count = 2; layer_named(chosen) != NULL && tool->problem[0] == '\0'; count++)
        snprintf(chosen, sizeof chosen, "%.180s#%d", base, count);
    tool->name = strdup(chosen);
}

struct mpiscope_tool *new_tool(enum tool_kind kind, const char *source, const void *code,
                               char **options, const char *origin) {
    struct mpiscope_tool *tool =
        instance_count < SEGMENT_MAX_TOOLS ? calloc(1, sizeof *tool) : NULL;
    if (tool == NULL)
        return NULL;
    tool->services = &services;
    tool->number = instance_count;
    tool->kind = kind;
    tool->source = strdup(source);
    tool->code = code;
    tool->options = options;
    tool->origin = strdup(origin);
    instances[instance_count] = tool;
    STORE(instance_count, instance_count + 1);
    choose_name(tool);
    return tool;
}

void wrap_function(struct mpiscope_tool *tool, unsigned function) {
    unsigned plain = functions[function].plain;
    for (unsigned form = plain; form < FN_COUNT && functions[form].plain == plain; form++)
        if (probe.real[form] != NULL && functions[form].invoke != NULL)
            tool->hooks[form] = functions[form].next;
}

static void check_against_stack(struct mpiscope_tool *tool) {
    const struct stack *stack = probe.stack;
    if (stack->count == MAX_LAYERS)
        refuse(tool, "the stack holds %d tools at most; remove one", MAX_LAYERS);
    for (int i = 0; i < stack->count; i++) {
        const struct mpiscope_tool *other = stack->tools[i];
        if (other->code == tool->code && tool->kind == TOOL_PMPI)
            refuse(tool, "a PMPI library has one state, so it can be in the stack only once");
        if (other->code == tool->code)
            continue;
        if (tool->kind == TOOL_C && other->kind == TOOL_C && !strcmp(other->source, tool->source))
            refuse(tool, "a different tool has registered as %s too; rename one", tool->source);
        if (tool->prefix != NULL && other->prefix != NULL && !strcmp(other->prefix, tool->prefix))
            refuse(tool, "the tool %s has the prefix %s too; change one", other->name,
                   tool->prefix);
    }
}

/* The reserved ranks learn of a compiled tool only from the launch's own list. */
static void give_reserved_ranks(struct mpiscope_tool *tool) {
    if (tool->kind != TOOL_PYTHON && strcmp(tool->origin, "added while running") == 0)
        refuse(tool, "it runs on reserved ranks; give it at launch, with tools= or --tool");
    else if (serving_tool != NULL)
        refuse(tool,
               "the reserved ranks serve %s until the program ends; launch with only one of them",
               serving_tool->name);
    else
        serving_tool = tool;
}

static void note_tool(const struct mpiscope_tool *tool) {
    static const char *const kinds[] = {"builtin", "c", "pmpi", "python"};
    struct note note = begin_note("tool");
    note_number(&note, "tool", tool->number);
    note_text(&note, "name", tool->name);
    note_text(&note, "tool_kind", kinds[tool->kind]);
    note_text(&note, "origin", tool->origin);
    note_number(&note, "ticks", (int64_t)ticks());
    note_raw(&note, ",\"serves\":%s", tool == serving_tool ? "true" : "false");
    note_raw(&note, ",\"functions\":[");
    const char *separator = "";
    for (unsigned function = 0; function < FN_COUNT; function++) {
        if (tool->hooks[function] != NULL) {
            note_raw(&note, "%s%u", separator, function);
            separator = ",";
        }
    }
    note_raw(&note, "],\"options\":[");
    for (char **pair = tool->options; pair != NULL && pair[0] != NULL; pair += 2) {
        note_raw(&note, "%s{\"kind\":\"option\"", pair != tool->options ? "," : "");
        note_text(&note, "name", pair[0]);
        note_text(&note, "value", pair[1]);
        note_raw(&note, "}");
    }
    note_raw(&note, "]");
    send_note(&note, false);
}

bool initialize_tool(struct mpiscope_tool *tool, int (*init)(struct mpiscope_tool *)) {
    check_against_stack(tool);
    bool is_initialized = tool->problem[0] == '\0' && init != NULL;
    if (is_initialized) {
        int before = mpiscope_set_internal(INTERNAL_DIRECT);
        tool->initializing = true;
        int result = init(tool);
        tool->initializing = false;
        mpiscope_set_internal(before);
        if (result != 0)
            refuse(tool, "its init function returned %d", result);
        check_against_stack(tool);
    }
    if (tool->problem[0] == '\0' && tool->serves && reservation.reserved_size > 0)
        give_reserved_ranks(tool);
    if (tool->problem[0] != '\0' && is_initialized)
        mpiscope_retire(tool->name);
    if (tool->problem[0] == '\0')
        note_tool(tool);
    return tool->problem[0] == '\0';
}
