/* Reads ELF files from disk, for what is not loaded into memory. */
#pragma once

#include "loader/objects.h"

/* A function of the object, exported or not: an executable seldom exports its own. */
void *find_function(const struct object *object, const char *name);

/* A binary interface other than `own` that a library imports from. NULL if none shows, or the file
 * cannot be read. */
const char *foreign_abi_of_file(const char *path, const char *own);
