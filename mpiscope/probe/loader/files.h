/* What only an ELF object's file can tell. */
#pragma once

#include "loader/objects.h"

/* A function of the object, exported or not: an executable seldom exports its own. */
void *find_function(const struct object *object, const char *name);

/* The binary interface that a library was built for, going by what it imports. NULL if that does
 * not show, or the file cannot be read. */
const char *abi_of_file(const char *path);
