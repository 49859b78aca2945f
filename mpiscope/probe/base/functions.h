/* How a generated wrapper describes its function. Nothing here depends on the MPI. */
#pragma once

#include <stdint.h>

#include "function_numbers.h"

/* Every argument of every MPI function fits in one. */
typedef intptr_t word;
typedef void any_function(void);

enum { MAX_ARGUMENTS = 16 };

enum argument_kind {
    ARGUMENT_INT,
    ARGUMENT_LONG,
    ARGUMENT_HANDLE,
    ARGUMENT_TEXT,
    ARGUMENT_POINTER,
    ARGUMENT_HANDLE_POINTER
};

/* How an argument differs between the plain and the large-count form of its function. */
enum width_change {
    WIDTH_SAME,
    WIDTH_VALUE,
    WIDTH_OUT,
    WIDTH_IN_OUT,
    /* Arrays, by what gives their length. */
    WIDTH_BY_FIRST,
    WIDTH_BY_NDIMS,
    WIDTH_BY_LOCAL_SIZE,
    WIDTH_BY_SIZE,
    WIDTH_BY_SIZE_AT_ROOT,
    WIDTH_BY_SIZE_UNLESS_IN_PLACE,
    WIDTH_BY_INDEGREE,
    WIDTH_BY_OUTDEGREE,
};

/* When a function may be called although most may not, and whether it has codes of its own. */
enum { WHILE_MPI_IS_DOWN = 1, FROM_ANY_THREAD = 2, OWN_ERROR_CODES = 4 };

struct argument {
    const char *name, *type;
    uint8_t kind, width_change;
};

struct function {
    const char *name;
    uint32_t key;
    uint16_t plain;      /* the form without _c, which may be itself */
    uint16_t other_form; /* FN_NONE unless a call can be converted to it */
    uint8_t family, argument_count, exemptions;
    any_function *entry;                   /* the wrapper that the program calls */
    any_function *next;                    /* the layer below the calling thread's cursor */
    word (*invoke)(const word *arguments); /* `next`, given words; NULL if it returns a double */
    const struct argument *arguments;
};

extern const struct function functions[FN_COUNT];
