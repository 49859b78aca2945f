/* Making instances of tools, and arranging them into the stack. */
#pragma once

#include "mpit/registry.h"
#include "stack/chain.h"

enum { PROBLEM_BYTES = 1024 };

/* instances.c */

/* The one that the reserved ranks serve, if any. */
extern struct mpiscope_tool *serving_tool;

/* Takes over `options`. NULL if there have been too many instances. */
struct mpiscope_tool *new_tool(enum tool_kind kind, const char *source, const void *code,
                               char **options, const char *origin);
struct mpiscope_tool *tool_numbered(int number);
/* Counts from 1. -1 if the tool is not in the stack. */
int position_of(struct mpiscope_tool *tool);
void reset_instances(void);
/* Runs `init`, checks the result against the stack, and sends the instance's note. */
bool initialize_tool(struct mpiscope_tool *tool, int (*init)(struct mpiscope_tool *));
/* Sets the tool's problem, if it has none yet, and returns -1. */
int refuse(struct mpiscope_tool *tool, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* For a built-in or Python tool: wraps both forms of the function. */
void wrap_function(struct mpiscope_tool *tool, unsigned function);

/* arrange.c. The lock is recursive, and is never held while a library is being loaded. */
extern pthread_mutex_t stack_lock;
void reset_stack(void);
/* `position` counts from 1; anything else means the bottom, above tools that the user preloaded. */
bool insert_tool(struct mpiscope_tool *tool, int position);
void remove_tools(void);

/* startup.c */
void reset_tools(any_function *const first[FN_COUNT]);
/* Before a call proceeds: loads MPISCOPE_TOOLS, and whatever has registered since. */
void load_tools(void);

/* builtins.c */
struct builtin {
    const char *name;
    int (*init)(struct mpiscope_tool *);
};
/* Ends with a null name. */
extern const struct builtin builtins[];
/* `known` ends with NULL. Returns 0 if the tool has no other option. */
int refuse_unknown_options(struct mpiscope_tool *tool, const char *const *known, const char *help);

/* logger.c */
int init_logger(struct mpiscope_tool *tool);

/* pmpi.c */
bool defines_mpi_functions(const struct object *library);
void take_pmpi_hooks(struct mpiscope_tool *tool, const struct object *library);
/* From now on the library's own MPI and PMPI calls enter the stack below it. */
void chain_pmpi_library(const struct object *library);
