/* What makes a communicator of the program's ranks pass for MPI_COMM_WORLD. */
#include <stdio.h>
#include <strings.h>

#include "mpit/constants.h"
#include "reserve/reserve.h"

MPI_Comm substitute_world;

static int mark_key;
static bool has_mark;
static void (*on_finalize)(void);

static int copy_attribute(MPI_Comm comm UNUSED, int key UNUSED, void *copies, void *value,
                          void **copy, int *copied) {
    *copy = value;
    *copied = copies != NULL;
    return MPI_SUCCESS;
}

static int do_nothing(MPI_Comm comm UNUSED, int key UNUSED, void *value UNUSED,
                      void *state UNUSED) {
    return MPI_SUCCESS;
}

static int end_substitute_world(MPI_Comm comm UNUSED, int key UNUSED, void *value UNUSED,
                                void *state UNUSED) {
    /* This runs the delete callbacks of its attributes, if the library would for its own world. */
    if (deletes_world_attributes_early(probe.vendor))
        UNCHANGED(Comm_free)(&(MPI_Comm){substitute_world});
    substitute_world = MPI_COMM_WORLD;
    has_mark = false;
    UNCHANGED(Comm_free_keyval)(&mark_key);
    if (on_finalize != NULL)
        on_finalize();
    return MPI_SUCCESS;
}

/* Open MPI 4 deletes its world's attributes after it has waited for the other ranks, and Open MPI 5
 * never does. */
static int free_late(MPI_Comm comm UNUSED, int key UNUSED, void *made, void *state UNUSED) {
    substitute_world = *(MPI_Comm *)made;
    UNCHANGED(Comm_free)(made);
    substitute_world = MPI_COMM_WORLD;
    return MPI_SUCCESS;
}

/* MPI_Finalize deletes a communicator's oldest attribute last. */
static void call_at_finalize(MPI_Comm comm, void *callback, void *value) {
    int key;
    UNCHANGED(Comm_create_keyval)((void *)copy_attribute, callback, &key, NULL);
    UNCHANGED(Comm_set_attr)(comm, key, value);
    UNCHANGED(Comm_free_keyval)(&key);
}

void make_substitute_world(void (*at_end)(void)) {
    static MPI_Comm made;
    UNCHANGED(Comm_split)(MPI_COMM_WORLD, reservation.is_reserved, 0, &made);
    UNCHANGED(Comm_set_name)(made, "MPI_COMM_WORLD");
    UNCHANGED(Comm_create_keyval)((void *)copy_attribute, (void *)do_nothing, &mark_key, "copy");
    UNCHANGED(Comm_set_attr)(made, mark_key, NULL);
    has_mark = true;
    substitute_world = made;

    on_finalize = at_end;
    if (deletes_world_attributes_early(probe.vendor)) {
        call_at_finalize(MPI_COMM_WORLD, (void *)end_substitute_world, NULL);
    } else {
        call_at_finalize(MPI_COMM_SELF, (void *)end_substitute_world, NULL);
        call_at_finalize(MPI_COMM_WORLD, (void *)free_late, &made);
    }
}

bool get_world_mark(int *key) {
    *key = mark_key;
    return has_mark;
}

/* Open MPI has MPI_TAG_UB and its like only on its own world and on the duplicates of that. */
static int get_attribute(MPI_Comm comm, int key, void *value, int *found) {
    int result = SUBSTITUTE(Comm_get_attr)(comm, key, value, found), is_marked = 0;
    if (result != MPI_SUCCESS || *found || !has_mark)
        return result;
    lock_library();
    UNCHANGED(Comm_get_attr)(substituted(comm), mark_key, &(void *){NULL}, &is_marked);
    if (is_marked)
        result = UNCHANGED(Comm_get_attr)(MPI_COMM_WORLD, key, value, found);
    unlock_library();
    return result;
}

/* The library raises errors that belong to no communicator on its own world. */
static int set_errhandler(MPI_Comm comm, MPI_Errhandler handler) {
    lock_library();
    int result = UNCHANGED(Comm_set_errhandler)(substituted(comm), handler);
    if (result == MPI_SUCCESS && substituted(comm) != comm)
        result = UNCHANGED(Comm_set_errhandler)(comm, handler);
    unlock_library();
    return result;
}

/* On Open MPI, using a group that was made from any other pset can crash. */
static bool may_have_reserved_ranks(const char *pset) {
    return strcasecmp(pset, "mpi://WORLD") == 0 || strcasecmp(pset, "mpix://SHARED") == 0;
}

static int group_from_pset(MPI_Session session, const char *pset, MPI_Group *made) {
    int result = UNCHANGED(Group_from_session_pset)(session, pset, made);
    if (result != MPI_SUCCESS || !may_have_reserved_ranks(pset))
        return result;
    MPI_Group whole = *made, launch, program;
    int range[1][3] = {{0, reservation.program_size - 1, 1}};
    UNCHANGED(Group_from_session_pset)(session, "mpi://WORLD", &launch);
    UNCHANGED(Group_range_incl)(launch, 1, range, &program);
    result = UNCHANGED(Group_intersection)(whole, program, made);
    UNCHANGED(Group_free)(&program);
    UNCHANGED(Group_free)(&launch);
    UNCHANGED(Group_free)(&whole);
    return result;
}

static int get_pset_info(MPI_Session session, const char *pset, MPI_Info *info) {
    MPI_Group group;
    int result = UNCHANGED(Session_get_pset_info)(session, pset, info), size;
    if (result != MPI_SUCCESS || !may_have_reserved_ranks(pset) ||
        group_from_pset(session, pset, &group) != MPI_SUCCESS)
        return result;
    char text[16];
    UNCHANGED(Group_size)(group, &size);
    UNCHANGED(Group_free)(&group);
    snprintf(text, sizeof text, "%d", size);
    return UNCHANGED(Info_set)(*info, "mpi_size", text);
}

/* MPI_T takes an object of any kind by its address, which is ignored if there is no binding. */
static void *substituted_object(int binding, void *object) {
    bool is_world =
        binding != T_BIND_NO_OBJECT && object != NULL && *(MPI_Comm *)object == MPI_COMM_WORLD;
    return is_world ? &substitute_world : object;
}

static int allocate_cvar_handle(int index, void *object, MPI_T_cvar_handle *handle, int *count) {
    int binding = T_BIND_NO_OBJECT;
    UNCHANGED(T_cvar_get_info)(index, NULL, NULL, NULL, NULL, NULL, NULL, NULL, &binding, NULL);
    return UNCHANGED(T_cvar_handle_alloc)(index, substituted_object(binding, object), handle,
                                          count);
}

static int allocate_pvar_handle(MPI_T_pvar_session session, int index, void *object,
                                MPI_T_pvar_handle *handle, int *count) {
    int binding = T_BIND_NO_OBJECT;
    UNCHANGED(T_pvar_get_info)
    (index, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, &binding, NULL, NULL, NULL);
    return UNCHANGED(T_pvar_handle_alloc)(session, index, substituted_object(binding, object),
                                          handle, count);
}

static int allocate_event_handle(int index, void *object, MPI_Info info,
                                 MPI_T_event_registration *registration) {
    int binding = T_BIND_NO_OBJECT;
    UNCHANGED(T_event_get_info)
    (index, NULL, NULL, NULL, NULL, NULL, &(int){0}, NULL, NULL, NULL, NULL, &binding);
    return UNCHANGED(T_event_handle_alloc)(index, substituted_object(binding, object), info,
                                           registration);
}

void override_world_functions(void) {
    OVERRIDE(Comm_get_attr, get_attribute);
    OVERRIDE(Attr_get, get_attribute);
    OVERRIDE(Comm_set_errhandler, set_errhandler);
    if (reservation.is_reserved)
        return;
    OVERRIDE(Group_from_session_pset, group_from_pset);
    OVERRIDE(Session_get_pset_info, get_pset_info);
    OVERRIDE(T_cvar_handle_alloc, allocate_cvar_handle);
    OVERRIDE(T_pvar_handle_alloc, allocate_pvar_handle);
    OVERRIDE(T_event_handle_alloc, allocate_event_handle);
}
