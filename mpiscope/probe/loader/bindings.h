/* An MPI's Fortran and C++ bindings: the libraries between such a program and the C functions. */
#pragma once

#include "loader/objects.h"

bool is_fortran_binding(const struct object *object);
bool is_binding(const struct object *object);

/* Unwinds this thread's stack from the frame that `address` returns into, which is a binding's.
 * Returns the program's return address, or NULL. */
const void *unwind_bindings(const void *address);
