/* The ELF objects of this process, read in place. Unlike dlsym and dladdr, nothing here takes the
 * loader's main lock or runs a constructor, so it is safe while libraries are still coming up. */
#pragma once

#include <link.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/compiler.h"

struct object {
    const char *path; /* empty for the executable */
    uintptr_t base;
    const Elf64_Phdr *headers;
    size_t header_count;
    Elf64_Sym *symbols;
    const char *strings;
    const uint32_t *gnu_hash, *sysv_hash;
    const Elf64_Rela *relocations[2];
    size_t relocation_bytes[2];
};

/* Visits objects in load order until `visit` returns true, and says whether it did. */
bool each_object(bool (*visit)(const struct object *, void *), void *context);
bool object_at(const void *address, struct object *found);
bool object_contains(const struct object *object, const void *address);

/* The object's own exported definition of a name, or NULL. */
Elf64_Sym *object_symbol(const struct object *object, const char *name);
void *object_lookup(const struct object *object, const char *name);

/* Visits each place where the loader keeps the address of an imported symbol. */
typedef void import_visitor(const struct object *, const char *name, void **place, void *context);
void each_import(const struct object *object, import_visitor *visit, void *context);

/* Writes a word of the object, read-only or not. */
bool object_write(const struct object *object, void *place, uintptr_t value);
