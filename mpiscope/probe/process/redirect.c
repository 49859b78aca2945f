#include "process/redirect.h"

#include <dlfcn.h>

#include "base/map.h"
#include "loader/bindings.h"

/* A definition of an MPI function whose entry in a dynamic symbol table now leads to the wrapper.
 * Whatever is bound later, by the loader or by dlsym, finds the wrapper there. */
struct definition {
    struct object object;
    Elf64_Sym *symbol;
    uintptr_t value;
};

/* The library's definition, and that of a PMPI tool which the user put in front of it. */
static struct definition definitions[FN_COUNT][2];
static struct map by_name;

unsigned function_named(const char *symbol) {
    if (strncmp(symbol, "MPI_", 4) != 0)
        return FN_NONE;
    const struct function *found = map_get(&by_name, hash_text(symbol));
    return found != NULL ? (unsigned)(found - functions) : FN_NONE;
}

static void *address_of(const struct definition *definition) {
    return definition->symbol ? (void *)(definition->object.base + definition->value) : NULL;
}

static struct definition definition_in(const struct object *object, const char *name) {
    Elf64_Sym *symbol = object_symbol(object, name);
    return (struct definition){*object, symbol, symbol != NULL ? symbol->st_value : 0};
}

/* A copy relocation may have moved a library's variable into the executable. */
void *find_library_object(const char *name) {
    void *address = dlsym(RTLD_DEFAULT, name);
    return address != NULL ? address : object_lookup(&probe.boot->internals, name);
}

void find_library_functions(any_function *first[FN_COUNT]) {
    const struct object *libmpi = &probe.boot->libmpi;
    for (unsigned function = 0; function < FN_COUNT; function++) {
        const char *name = functions[function].name;
        map_put(&by_name, hash_text(name), (void *)&functions[function]);
        struct definition *own = &definitions[function][0], *other = &definitions[function][1];
        *own = definition_in(libmpi, name);
        *other = (struct definition){0};
        probe.real[function] = (any_function *)address_of(own);
        void *global = own->symbol != NULL ? dlsym(RTLD_DEFAULT, name) : NULL;
        struct object owner;
        if (global != NULL && global != address_of(own) && object_at(global, &owner) &&
            owner.path[0] != '\0')
            *other = definition_in(&owner, name);
        first[function] = (any_function *)address_of(other->symbol != NULL ? other : own);
    }
    abi_bind(probe.vendor, find_library_object);
    dlerror();
}

/* The Fortran bindings call the profiling interface, and so does a PMPI tool that is part of the
 * executable. Their handle conversions are not the program's calls. */
static bool enters_by_profiling_name(const struct object *object, unsigned function) {
    const char *name = functions[function].name;
    if (object->path[0] == '\0')
        return object_symbol(object, name) != NULL;
    if (strstr(name, "_f2c") != NULL || strstr(name, "_c2f") != NULL)
        return false;
    return is_fortran_binding(object);
}

static void redirect_import(const struct object *object, const char *name, void **place,
                            void *context UNUSED) {
    unsigned function = function_named(name);
    if (function == FN_NONE) {
        function = name[0] == 'P' ? function_named(name + 1) : FN_NONE;
        if (function != FN_NONE && probe.real[function] != NULL &&
            *place != (void *)functions[function].entry &&
            enters_by_profiling_name(object, function))
            object_write(object, place, (uintptr_t)functions[function].entry);
    } else if (probe.real[function] == NULL) {
        return;
    } else if (object->base == probe.boot->libmpi.base) {
        /* The library's calls to itself are not the program's: bind them before the loader does. */
        if (object_contains(object, *place))
            object_write(object, place, (uintptr_t)probe.real[function]);
    } else if (*place == address_of(&definitions[function][0]) ||
               (*place != NULL && *place == address_of(&definitions[function][1]))) {
        object_write(object, place, (uintptr_t)functions[function].entry);
    }
}

static void restore_import(const struct object *object, const char *name, void **place,
                           void *context UNUSED) {
    bool profiling = name[0] == 'P';
    unsigned function = function_named(name + profiling);
    if (function == FN_NONE ||
        (*place != (void *)functions[function].entry && *place != (void *)functions[function].next))
        return;
    const struct definition *both = definitions[function];
    object_write(object, place, (uintptr_t)address_of(&both[!profiling && both[1].symbol]));
}

static void redirect_tool_import(const struct object *object, const char *name, void **place,
                                 void *context UNUSED) {
    unsigned function = function_named(name + (name[0] == 'P'));
    if (function != FN_NONE && probe.real[function] != NULL)
        object_write(object, place, (uintptr_t)functions[function].next);
}

void redirect_tool_imports(const struct object *tool) {
    each_import(tool, redirect_tool_import, NULL);
}

static bool visit_imports(const struct object *object, void *visitor) {
    each_import(object, (import_visitor *)visitor, NULL);
    return false;
}

static bool redirect_if_bindings(const struct object *object, void *context UNUSED) {
    if (object->base != probe.boot->libmpi.base && is_binding(object))
        each_import(object, redirect_import, NULL);
    return false;
}

static void redirect_new_bindings(void) {
    each_object(redirect_if_bindings, NULL);
}

static bool set_definitions(bool redirected) {
    bool written = true;
    for (unsigned function = 0; function < FN_COUNT; function++) {
        for (int i = 0; i < 2; i++) {
            const struct definition *each = &definitions[function][i];
            uintptr_t wrapper = (uintptr_t)functions[function].entry - each->object.base;
            if (each->symbol != NULL)
                written &= object_write(&each->object, &each->symbol->st_value,
                                        redirected ? wrapper : each->value);
        }
    }
    return written;
}

bool redirect_calls(void) {
    if (!set_definitions(true)) {
        set_definitions(false);
        return false;
    }
    each_object(visit_imports, (void *)redirect_import);
    probe.boot->on_load = redirect_new_bindings;
    return true;
}

void restore_calls(void) {
    probe.boot->on_load = NULL;
    set_definitions(false);
    each_object(visit_imports, (void *)restore_import);
}

struct redirection {
    const char *name;
    const void *from, *to;
};

/* Until the loader binds an import, it leads into the object itself. */
static void redirect_if_named(const struct object *object, const char *name, void **place,
                              void *context) {
    const struct redirection *wanted = context;
    if (strcmp(name, wanted->name) == 0 &&
        (*place == wanted->from || object_contains(object, *place)))
        object_write(object, place, (uintptr_t)wanted->to);
}

void redirect_function(const struct object *object, const char *name, const void *from,
                       const void *to) {
    each_import(object, redirect_if_named, &(struct redirection){name, from, to});
}
