/* Sends the program's MPI calls to the wrappers, and back. */
#pragma once

#include "process/probe.h"

/* Fills probe.real, and `first` with what each name resolved to before the probe came in. */
void find_library_functions(any_function *first[FN_COUNT]);
bool redirect_calls(void);
void restore_calls(void);

/* Makes a tool library's own MPI and PMPI calls enter the stack below it. */
void redirect_tool_imports(const struct object *tool);

/* FN_NONE if there is no such function. */
unsigned function_named(const char *symbol);

/* The address of one of the library's variables, as the program sees it. */
void *find_library_object(const char *name);

/* Sends an object's calls of another library's function, which is at `from`, to `to`. */
void redirect_function(const struct object *object, const char *name, const void *from,
                       const void *to);
