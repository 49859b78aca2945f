/* The two ways from C to the joint lists: the tool header's table, and the tool expose_mpit. */
#include "mpit/registry.h"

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

/* The provider of what an instance adds. */
EXPORT const char *mpiscope_tool_name(int number) {
    return tool_numbered(number)->name;
}

#define IN_TABLE(name) .name = mpiscope_T_##name,
const mpiscope_mpit_table mpit_table = {.add_cvar = add_cvar,
                                        .add_pvar = add_pvar,
                                        .add_event = add_event,
                                        .add_source = add_source,
                                        .raise_event = mpiscope_T_raise_event,
                                        .provider = mpiscope_T_provider,
                                        EACH_T_FUNCTION(IN_TABLE)};

#define BY_FUNCTION(name) [FN_T_##name] = (any_function *)mpiscope_T_##name,
static any_function *const joint[FN_COUNT] = {EACH_T_FUNCTION(BY_FUNCTION)};

static word run_expose_mpit(mpiscope_tool *tool, unsigned function, word *arguments) {
    (void)tool;
    if (calls_to_library > 0)
        return functions[function].invoke(arguments);
    /* On both supported processors an integer or a pointer takes one register or one word of the
     * stack, and the caller clears up, so one signature serves them all. */
    word w[13] = {0};
    memcpy(w, arguments, functions[function].argument_count * sizeof(word));
    typedef int widest(word, word, word, word, word, word, word, word, word, word, word, word,
                       word);
    return ((widest *)joint[function])(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9],
                                       w[10], w[11], w[12]);
}

int init_expose_mpit(mpiscope_tool *tool) {
    tool->run = run_expose_mpit;
    for (unsigned function = 0; function < FN_COUNT; function++)
        if (joint[function] != NULL)
            wrap_function(tool, function);
    if (strcmp(tool->origin, "listed at launch") != 0)
        return refuse(tool, "it renumbers MPI_T, which the program may be using already; give it "
                            "at launch, with tools= or --tool");
    if (strcmp(tool->name, "expose_mpit") != 0)
        return refuse(tool, "it can be in the stack only once, and under its own name");
    if (tool->options != NULL && tool->options[0] != NULL)
        return refuse(tool, "it has no option %s; it takes none", tool->options[0]);
    return 0;
}
