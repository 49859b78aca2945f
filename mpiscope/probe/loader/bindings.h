/* An MPI's Fortran and C++ bindings: the libraries between such a program and the C functions. */
#pragma once

#include "loader/objects.h"

bool is_fortran_binding(const struct object *object);
bool is_binding(const struct object *object);

/* A frame of a binding, by the address that returns into it. */
struct binding_frame {
    const void *address;
    /* Where on the stack its own return address lies. NULL if the frame's size may vary, or the
     * processor keeps that address elsewhere. */
    const void *const *return_place;
};

enum { MAX_BINDING_FRAMES = 8 };

/* Unwinds this thread's stack from the frame that `address` returns into, which is a binding's.
 * Fills in the bindings' frames, and returns the program's return address, or NULL. */
const void *unwind_bindings(const void *address, struct binding_frame frames[MAX_BINDING_FRAMES],
                            int *count);
