/* The tools that come with mpiscope. */
#include <errno.h>
#include <locale.h>
#include <stdlib.h>

#include "process/redirect.h"
#include "stack/tools.h"

int refuse_unknown_options(struct mpiscope_tool *tool, const char *const *known, const char *help) {
    for (char **pair = tool->options; pair != NULL && pair[0] != NULL; pair += 2) {
        bool found = strcmp(pair[0], "name") == 0;
        for (const char *const *name = known; *name != NULL; name++)
            found |= strcmp(pair[0], *name) == 0;
        if (!found)
            return refuse(tool, "it has no option %s; %s", pair[0], help);
    }
    return 0;
}

struct delay {
    uint64_t ns;
    size_t rank_count; /* 0 for every rank */
    long ranks[];
};

static word run_delay(struct mpiscope_tool *tool, unsigned function, word *arguments) {
    const struct delay *delay = tool->storage;
    /* The rank is not known for sure when tools are initialized. */
    bool chosen = delay->rank_count == 0;
    for (size_t i = 0; i < delay->rank_count; i++)
        chosen |= delay->ranks[i] == probe.header->rank;
    if (chosen && current_thread->internal == INTERNAL_NO) {
        uint64_t end = monotonic_ns() + delay->ns;
        struct timespec until = {(time_t)(end / 1000000000), (long)(end % 1000000000)};
        while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL) == EINTR)
            continue;
    }
    return functions[function].invoke(arguments);
}

static int wrap_named(struct mpiscope_tool *tool, const char *name) {
    static const char *const families[] = FAMILY_NAMES;
    unsigned named = function_named(name);
    bool found = false;
    for (unsigned function = 0; function < FN_COUNT; function++) {
        if (function == named || strcmp(families[functions[function].family], name) == 0) {
            wrap_function(tool, function);
            found = true;
        }
    }
    return found ? 0
                 : refuse(tool,
                          "%s is neither an MPI function, such as MPI_Send, nor a family, "
                          "such as send or collective",
                          name);
}

static int init_delay(struct mpiscope_tool *tool) {
    refuse_unknown_options(tool, (const char *[]){"seconds", "ranks", "functions", NULL},
                           "it takes seconds, ranks and functions");
    const char *seconds = mpiscope_option(tool, "seconds"), *ranks = mpiscope_option(tool, "ranks");
    const char *names = mpiscope_option(tool, "functions");
    struct delay *delay = calloc(1, sizeof *delay + (ranks ? strlen(ranks) + 1 : 0) * sizeof(long));
    if (delay == NULL)
        return refuse(tool, "there is no memory");
    tool->storage = delay;
    tool->run = run_delay;

    /* The program's locale may have another decimal point. */
    char *end;
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    double value = strtod_l(seconds != NULL ? seconds : "0.001", &end, plain);
    freelocale(plain);
    if (*end != '\0' || end == seconds || !(value >= 0 && value <= 3600))
        return refuse(tool, "seconds must be a number from 0 to 3600, not '%s'", seconds);
    delay->ns = (uint64_t)(value * 1e9);
    for (char *list = ranks != NULL ? strdupa(ranks) : NULL; list != NULL;) {
        const char *item = strsep(&list, "+");
        delay->ranks[delay->rank_count] = strtol(item, &end, 10);
        if (*end != '\0' || end == item || delay->ranks[delay->rank_count++] < 0)
            return refuse(tool, "ranks must be a list like 1+3, and '%s' is no rank", item);
    }
    for (char *list = strdupa(names != NULL ? names : "send+collective"); list != NULL;)
        wrap_named(tool, strsep(&list, "+"));
    return 0;
}

static const unsigned synchronous_forms[][2] = {
    {FN_Send, FN_Ssend},       {FN_Send_c, FN_Ssend_c},       {FN_Isend, FN_Issend},
    {FN_Isend_c, FN_Issend_c}, {FN_Send_init, FN_Ssend_init}, {FN_Send_init_c, FN_Ssend_init_c}};

static word run_sync_sends(struct mpiscope_tool *tool UNUSED, unsigned function, word *arguments) {
    size_t i = 0;
    while (synchronous_forms[i][0] != function)
        i++;
    return functions[synchronous_forms[i][1]].invoke(arguments);
}

static int init_sync_sends(struct mpiscope_tool *tool) {
    tool->run = run_sync_sends;
    for (size_t i = 0; i < sizeof synchronous_forms / sizeof *synchronous_forms; i++)
        wrap_function(tool, synchronous_forms[i][0]);
    return refuse_unknown_options(tool, (const char *[]){NULL}, "it takes none");
}

/* expose_mpit answers the program's MPI_T calls from the joint lists. */
#define BY_FUNCTION(name) [FN_T_##name] = (any_function *)mpiscope_T_##name,
static any_function *const joint[FN_COUNT] = {EACH_T_FUNCTION(BY_FUNCTION)};

static word run_expose_mpit(mpiscope_tool *tool UNUSED, unsigned function, word *arguments) {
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

static int init_expose_mpit(mpiscope_tool *tool) {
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

const struct builtin builtins[] = {
    {"delay", init_delay},
    {"expose_mpit", init_expose_mpit},
    {"logger", init_logger},
    {"sync_sends", init_sync_sends},
    {NULL, NULL},
};
