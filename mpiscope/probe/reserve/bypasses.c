/* The calls that go past the wrappers, and would reach the whole launch: those of PMPI functions,
 * of extensions, and of the library's internals by its Fortran bindings. */
#include <stdio.h>

#include "loader/bindings.h"
#include "process/redirect.h"
#include "reserve/reserve.h"

/* Both Open MPI's ompi_attribute_type_t and its ompi_errhandler_type_t have this number for it. */
enum { OMPI_COMM = 1 };
/* The least that Open MPI sets aside for a predefined communicator. */
enum { OMPI_COMM_WORDS = 512 / sizeof(void *) };

/* Each takes the library's function and its arguments. */

static word with_comm_first(any_call *function, SEVEN_WORDS) {
    return function((word)substituted((MPI_Comm)a), b, c, d, e, f, g);
}

static word set_mpich_proxy(any_call *function, word keyval, word b, word c, word d, word e, word f,
                            word g) {
    use_fortran_convention((int)keyval);
    return function(keyval, b, c, d, e, f, g);
}

static word create_ompi_keyval(any_call *function, word type, word copy, word delete, word d,
                               word e, word f, word g) {
    if ((int)type == OMPI_COMM) {
        copy = (word)wrap_callback((void *)copy, FORTRAN_POINTER);
        delete = (word)wrap_callback((void *)delete, FORTRAN_POINTER);
    }
    return function(type, copy, delete, d, e, f, g);
}

static word create_ompi_errhandler(any_call *function, word type, word handler, word c, word d,
                                   word e, word f, word g) {
    if ((int)type == OMPI_COMM)
        handler = (word)wrap_callback((void *)handler, FORTRAN_POINTER);
    return function(type, handler, c, d, e, f, g);
}

/* `field` is the address, in the object, of its pointer to a table of attributes. */
static word set_ompi_attribute(any_call *function, word type, word object, word field, word d,
                               word e, word f, word g) {
    word moved_by = object == (word)MPI_COMM_WORLD ? (word)substitute_world - object : 0;
    return function(type, object + moved_by, field + moved_by, d, e, f, g);
}

/* Only the table is given. The substitute's is in the field in which the world has its own. */
static word substituted_table(word table) {
    for (size_t i = 0; table != 0 && i < OMPI_COMM_WORDS; i++)
        if (((const word *)(word)MPI_COMM_WORLD)[i] == table)
            return ((const word *)(word)substitute_world)[i];
    return table;
}

/* As get_attribute in world.c. The predefined attributes are all integers. */
static word get_ompi_attribute(any_call *function, word table, word key, void *value, int *found,
                               bool is_wide) {
    table = substituted_table(table);
    int result = (int)function(table, key, (word)value, (word)found, 0, 0, 0);
    int mark, is_marked = 0, *predefined;
    if (result != MPI_SUCCESS || *found || !get_world_mark(&mark))
        return result;
    function(table, mark, (word) & (MPI_Aint){0}, (word)&is_marked, 0, 0, 0);
    if (is_marked)
        result = UNCHANGED(Comm_get_attr)(MPI_COMM_WORLD, (int)key, &predefined, found);
    if (result == MPI_SUCCESS && *found && is_wide)
        *(MPI_Aint *)value = *predefined;
    else if (result == MPI_SUCCESS && *found)
        *(MPI_Fint *)value = *predefined;
    return result;
}

static word get_ompi_aint(any_call *function, word table, word key, word value, word found, ...) {
    return get_ompi_attribute(function, table, key, (void *)value, (int *)found, true);
}

static word get_ompi_fint(any_call *function, word table, word key, word value, word found, ...) {
    return get_ompi_attribute(function, table, key, (void *)value, (int *)found, false);
}

/* The function, what stands in for it, and whether that is only for the Fortran bindings. */
#define EACH_BYPASS(DO)                                                                            \
    DO(MPIX_Comm_ack_failed, with_comm_first, false)                                               \
    DO(MPIX_Comm_agree, with_comm_first, false)                                                    \
    DO(MPIX_Comm_failure_ack, with_comm_first, false)                                              \
    DO(MPIX_Comm_failure_get_acked, with_comm_first, false)                                        \
    DO(MPIX_Comm_get_failed, with_comm_first, false)                                               \
    DO(MPIX_Comm_iagree, with_comm_first, false)                                                   \
    DO(MPIX_Comm_is_revoked, with_comm_first, false)                                               \
    DO(MPIX_Comm_ishrink, with_comm_first, false)                                                  \
    DO(MPIX_Comm_revoke, with_comm_first, false)                                                   \
    DO(MPIX_Comm_shrink, with_comm_first, false)                                                   \
    DO(MPII_Comm_get_attr, with_comm_first, true)                                                  \
    DO(MPII_Comm_set_attr, with_comm_first, true)                                                  \
    DO(MPII_Keyval_set_proxy, set_mpich_proxy, true)                                               \
    DO(ompi_attr_create_keyval_aint, create_ompi_keyval, true)                                     \
    DO(ompi_attr_create_keyval_fint, create_ompi_keyval, true)                                     \
    DO(ompi_attr_get_aint, get_ompi_aint, true)                                                    \
    DO(ompi_attr_get_fint, get_ompi_fint, true)                                                    \
    DO(ompi_attr_set_aint, set_ompi_attribute, true)                                               \
    DO(ompi_attr_set_fint, set_ompi_attribute, true)                                               \
    DO(ompi_errhandler_create, create_ompi_errhandler, true)

#define DEFINE_BYPASS(name, stand_in, only_fortran)                                                \
    static any_call *own_##name;                                                                   \
    static word instead_of_##name(SEVEN_WORDS) {                                                   \
        return stand_in(own_##name, a, b, c, d, e, f, g);                                          \
    }
#define LIST_BYPASS(name, stand_in, only_fortran)                                                  \
    {#name, &own_##name, instead_of_##name, only_fortran},

EACH_BYPASS(DEFINE_BYPASS)

static const struct {
    const char *name;
    any_call **own, *instead;
    bool only_fortran;
} bypasses[] = {EACH_BYPASS(LIST_BYPASS)};

/* What is to be called in place of the library's function `own`, or NULL. */
static void *stand_in_for(const struct object *object, const char *name, void *own) {
    const char *plain = name + (name[0] == 'P');
    for (size_t i = 0; i < sizeof bypasses / sizeof *bypasses; i++) {
        if (strcmp(plain, bypasses[i].name) == 0 &&
            (!bypasses[i].only_fortran || is_fortran_binding(object))) {
            *bypasses[i].own = (any_call *)own;
            return (void *)bypasses[i].instead;
        }
    }
    unsigned function = plain != name ? function_named(plain) : FN_NONE;
    if (function != FN_NONE)
        return (void *)probe.real[function];
    /* Open MPI 4 has the persistent collectives of MPI 4 as extensions. */
    char standard[80];
    if (strncmp(plain, "MPIX_", 5) != 0 || strstr(plain, "_init") == NULL)
        return NULL;
    snprintf(standard, sizeof standard, "MPI_%s", plain + 5);
    if ((function = function_named(standard)) == FN_NONE)
        return NULL;
    if (library_functions[function] == NULL)
        library_functions[function] = (any_function *)own;
    return (void *)substitutes[function];
}

static void redirect_import(const struct object *object, const char *name, void **place,
                            void *context UNUSED) {
    if (strncmp(name + (name[0] == 'P'), "MPI", 3) != 0 && strncmp(name, "ompi_", 5) != 0)
        return;
    void *own = object_lookup(&probe.boot->libmpi, name);
    /* Until the loader binds an import, it leads into the object itself. */
    bool leads_to_library = own != NULL && object_symbol(object, name) == NULL &&
                            (*place == own || object_contains(object, *place));
    void *instead = leads_to_library ? stand_in_for(object, name, own) : NULL;
    if (instead != NULL)
        object_write(object, place, (uintptr_t)instead);
}

static bool redirect_imports(const struct object *object, void *context UNUSED) {
    bool is_library =
        object->base == probe.boot->libmpi.base || strstr(basename(object->path), "mca_") != NULL;
    if (!is_library)
        each_import(object, redirect_import, NULL);
    return false;
}

void redirect_bypasses(void) {
    each_object(redirect_imports, NULL);
}
