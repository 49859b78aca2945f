/* Performance variables, the library's and the added ones. Sessions are always the library's. */
#include "mpit/registry.h"

#include <stdlib.h>

struct pvar {
    struct item item;
    mpiscope_pvar given; /* its strings are the tool's, so only the item's are used */
};

/* A sum reads as `held`, plus, while it runs, what the variable has gained on `base`. */
struct handle {
    struct handle *next;
    MPI_T_pvar_session session;
    const struct pvar *pvar;
    bool running;
    mpiscope_value held, base;
};

static struct handle *handles;

static bool is_sum(const mpiscope_pvar *given) {
    return given->var_class >= MPISCOPE_COUNTER && given->var_class <= MPISCOPE_TIMER;
}

/* The datatypes that the standard allows each class. */
static bool class_allows(mpiscope_class var_class, mpiscope_type type) {
    switch (var_class) {
    case MPISCOPE_STATE:
        return type == MPISCOPE_INT;
    case MPISCOPE_PERCENTAGE:
        return type == MPISCOPE_DOUBLE;
    case MPISCOPE_COUNTER:
        return type == MPISCOPE_UNSIGNED;
    case MPISCOPE_GENERIC:
        return (unsigned)type < MPISCOPE_TEXT;
    default:
        return (unsigned)var_class < MPISCOPE_GENERIC &&
               (type == MPISCOPE_UNSIGNED || type == MPISCOPE_DOUBLE);
    }
}

EXPORT int mpiscope_provide_pvar(const char *provider, const mpiscope_pvar *given) {
    if (given == NULL || (given->address == NULL) == (given->read == NULL) ||
        !class_allows(given->var_class, given->type))
        return T_ERR_INVALID;
    struct pvar *pvar = new_item(sizeof *pvar, provider, given->name, given->description);
    if (pvar == NULL)
        return T_ERR_MEMORY;
    pvar->given = *given;
    return publish_item(KIND_PVAR, &pvar->item);
}

int mpiscope_T_pvar_get_index(const char *name, int var_class, int *index) {
    int found, result = index != NULL ? index_by_name(KIND_PVAR, name, &found) : T_ERR_INVALID;
    const struct pvar *pvar = result == MPI_SUCCESS ? (void *)locate(KIND_PVAR, found).item : NULL;
    if (pvar != NULL && T_PVAR_CLASS_STATE + (int)pvar->given.var_class == var_class) {
        *index = found;
        return MPI_SUCCESS;
    }
    if ((result = LIBRARY(T_pvar_get_index, name, var_class, index)) == MPI_SUCCESS)
        *index = joint_index(KIND_PVAR, false, *index);
    return result;
}

int mpiscope_T_pvar_get_info(int index, char *name, int *name_len, int *verbosity, int *var_class,
                             MPI_Datatype *datatype, MPI_T_enum *enumtype, char *desc,
                             int *desc_len, int *bind, int *readonly, int *continuous,
                             int *atomic) {
    struct location place = locate(KIND_PVAR, index);
    const struct pvar *pvar = (struct pvar *)place.item;
    if (pvar == NULL)
        return ERROR_OR_LIBRARY(place, T_pvar_get_info, place.library_index, name, name_len,
                                verbosity, var_class, datatype, enumtype, desc, desc_len, bind,
                                readonly, continuous, atomic);
    output_text(pvar->item.name, name, name_len);
    output_text(pvar->item.description, desc, desc_len);
    SET_OUTPUT(verbosity, T_VERBOSITY_USER_BASIC);
    SET_OUTPUT(var_class, T_PVAR_CLASS_STATE + (int)pvar->given.var_class);
    SET_OUTPUT(datatype, constants.datatypes[pvar->given.type]);
    SET_OUTPUT(enumtype, NULL);
    SET_OUTPUT(bind, T_BIND_NO_OBJECT);
    SET_OUTPUT(readonly, !is_sum(&pvar->given));
    SET_OUTPUT(continuous, !is_sum(&pvar->given));
    SET_OUTPUT(atomic, is_sum(&pvar->given));
    return MPI_SUCCESS;
}

int mpiscope_T_pvar_session_create(MPI_T_pvar_session *session) {
    return LIBRARY(T_pvar_session_create, session);
}

/* Frees one handle of a session or, with NULL, all. Returns how many it has freed. */
static int free_handles(MPI_T_pvar_session session, const struct handle *only) {
    int freed = 0;
    pthread_mutex_lock(&registry_lock);
    for (struct handle **place = &handles, *handle; (handle = *place) != NULL;) {
        if (handle->session == session && (only == NULL || handle == only)) {
            *place = handle->next;
            free(handle);
            freed++;
        } else {
            place = &handle->next;
        }
    }
    pthread_mutex_unlock(&registry_lock);
    return freed;
}

int mpiscope_T_pvar_session_free(MPI_T_pvar_session *session) {
    if (session != NULL)
        free_handles(*session, NULL);
    return LIBRARY(T_pvar_session_free, session);
}

int mpiscope_T_pvar_handle_alloc(MPI_T_pvar_session session, int index, void *object,
                                 MPI_T_pvar_handle *made, int *count) {
    struct location place = locate(KIND_PVAR, index);
    if (made == NULL || place.error != MPI_SUCCESS)
        return made == NULL ? T_ERR_INVALID : place.error;
    if (place.item == NULL)
        return LIBRARY(T_pvar_handle_alloc, session, place.library_index, object, made, count);
    if (session == NULL)
        return T_ERR_INVALID_SESSION;
    struct handle *handle = malloc(sizeof *handle);
    if (handle == NULL)
        return T_ERR_MEMORY;
    pthread_mutex_lock(&registry_lock);
    *handle = (struct handle){handles, session, (struct pvar *)place.item, .running = false};
    handles = handle;
    pthread_mutex_unlock(&registry_lock);
    *made = as_handle(handle);
    SET_OUTPUT(count, 1);
    return MPI_SUCCESS;
}

int mpiscope_T_pvar_handle_free(MPI_T_pvar_session session, MPI_T_pvar_handle *handle) {
    if (handle == NULL || from_handle(*handle) == NULL)
        return LIBRARY(T_pvar_handle_free, session, handle);
    if (free_handles(session, from_handle(*handle)) == 0)
        return T_ERR_INVALID_HANDLE;
    *handle = NULL;
    return MPI_SUCCESS;
}

enum action { START = 1, STOP = 2, READ = 4, RESET = 8, WRITE = 16 };

static int act(struct handle *handle, int action, void *out, const void *in) {
    const mpiscope_pvar *given = &handle->pvar->given;
    if (handle->pvar->item.retired)
        return T_ERR_INVALID_HANDLE;
    if (!is_sum(given) && action != READ)
        return action & (START | STOP) ? T_ERR_PVAR_NO_STARTSTOP : T_ERR_PVAR_NO_WRITE;
    if ((action & READ && out == NULL) || (action & WRITE && in == NULL))
        return T_ERR_INVALID;

    mpiscope_value now = {0};
    if (given->read != NULL)
        given->read(given->data, &now);
    else
        memcpy(&now, given->address, size_of_type(given->type));
    mpiscope_value value = is_sum(given) ? handle->held : now;
    if (handle->running && given->type == MPISCOPE_DOUBLE)
        value.as_double += now.as_double - handle->base.as_double;
    else if (handle->running)
        value.as_unsigned += now.as_unsigned - handle->base.as_unsigned;

    if (action & READ)
        memcpy(out, &value, size_of_type(given->type));
    if (action == READ)
        return MPI_SUCCESS;
    if (action & RESET)
        value.as_unsigned = 0;
    if (action & WRITE)
        memcpy(&value, in, sizeof value);
    handle->held = value;
    handle->base = now;
    handle->running = action & (START | STOP) ? action == START : handle->running;
    return MPI_SUCCESS;
}

/* Acts on one handle of a session or, with NULL, on all for which that is possible. */
static int act_in(MPI_T_pvar_session session, const void *only, int action, void *out,
                  const void *in) {
    int result = T_ERR_INVALID_HANDLE;
    pthread_mutex_lock(&registry_lock);
    for (struct handle *handle = handles; handle != NULL; handle = handle->next)
        if (handle->session == session && (only == NULL || handle == only))
            result = act(handle, action, out, in);
    pthread_mutex_unlock(&registry_lock);
    return result;
}

#define ON_ONE_OR_ALL(name, action)                                                                \
    int mpiscope_T_pvar_##name(MPI_T_pvar_session session, MPI_T_pvar_handle handle) {             \
        if (from_handle(handle) != NULL)                                                           \
            return act_in(session, from_handle(handle), action, NULL, NULL);                       \
        if (handle == constants.all_handles)                                                       \
            act_in(session, NULL, action, NULL, NULL);                                             \
        return LIBRARY(T_pvar_##name, session, handle);                                            \
    }

ON_ONE_OR_ALL(start, START)
ON_ONE_OR_ALL(stop, STOP)
ON_ONE_OR_ALL(reset, RESET)

int mpiscope_T_pvar_read(MPI_T_pvar_session session, MPI_T_pvar_handle handle, void *buffer) {
    return from_handle(handle) != NULL ? act_in(session, from_handle(handle), READ, buffer, NULL)
                                       : LIBRARY(T_pvar_read, session, handle, buffer);
}

int mpiscope_T_pvar_readreset(MPI_T_pvar_session session, MPI_T_pvar_handle handle, void *buffer) {
    return from_handle(handle) != NULL
               ? act_in(session, from_handle(handle), READ | RESET, buffer, NULL)
               : LIBRARY(T_pvar_readreset, session, handle, buffer);
}

int mpiscope_T_pvar_write(MPI_T_pvar_session session, MPI_T_pvar_handle handle,
                          const void *buffer) {
    return from_handle(handle) != NULL ? act_in(session, from_handle(handle), WRITE, NULL, buffer)
                                       : LIBRARY(T_pvar_write, session, handle, buffer);
}
