/* Control variables, the library's and the added ones. A handle on an added one is the item. */
#include "mpit/registry.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

struct cvar {
    struct item item;
    mpiscope_cvar given; /* its strings are the tool's, so only the item's are used */
};

static int store(struct cvar *cvar, const void *buffer) {
    const mpiscope_cvar *given = &cvar->given;
    mpiscope_value value = {0};
    if (given->type == MPISCOPE_TEXT) {
        if (strnlen(buffer, (size_t)given->length) == (size_t)given->length)
            return T_ERR_INVALID;
    } else {
        memcpy(&value, buffer, size_of_type(given->type));
    }
    int choices = cvar->item.label_count;
    if ((choices > 0 && (value.as_int < 0 || value.as_int >= choices)) ||
        (given->accept != NULL && given->accept(given->data, buffer) != 0))
        return T_ERR_INVALID;
    /* The tool reads a number without a lock, so it is stored in one piece. */
    if (given->type == MPISCOPE_TEXT)
        strcpy(given->address, buffer);
    else if (given->type == MPISCOPE_INT)
        STORE(*(int *)given->address, value.as_int);
    else
        STORE(*(unsigned long long *)given->address, value.as_unsigned);
    return MPI_SUCCESS;
}

static bool parse(const struct cvar *cvar, const char *text, mpiscope_value *value) {
    for (value->as_int = 0; value->as_int < cvar->item.label_count; value->as_int++)
        if (strcasecmp(text, cvar->item.labels[value->as_int]) == 0)
            return true;
    char *end;
    bool fits = true;
    errno = 0;
    if (cvar->given.type == MPISCOPE_DOUBLE) {
        value->as_double = strtod(text, &end);
    } else if (cvar->given.type == MPISCOPE_UNSIGNED) {
        value->as_unsigned = strtoull(text, &end, 10);
        fits = strchr(text, '-') == NULL;
    } else {
        long number = strtol(text, &end, 10);
        value->as_int = (int)number;
        fits = number >= INT_MIN && number <= INT_MAX;
    }
    return fits && errno == 0 && end != text && *end == '\0';
}

static void set_from_environment(struct cvar *cvar) {
    char variable[300];
    snprintf(variable, sizeof variable, "MPISCOPE_CVAR_%s", cvar->item.name);
    const char *text = getenv(variable);
    mpiscope_value value;
    bool is_text = cvar->given.type == MPISCOPE_TEXT;
    if (text != NULL && ((!is_text && !parse(cvar, text, &value)) ||
                         store(cvar, is_text ? (const void *)text : &value) != MPI_SUCCESS))
        fprintf(stderr, "mpiscope: the cvar %s cannot be \"%s\", and keeps its default.\n",
                cvar->item.name, text);
}

EXPORT int mpiscope_provide_cvar(const char *provider, const mpiscope_cvar *given) {
    if (given == NULL || given->address == NULL || (unsigned)given->type > MPISCOPE_TEXT ||
        (given->type == MPISCOPE_TEXT && given->length < 1) ||
        (given->type != MPISCOPE_INT && given->choices != NULL))
        return T_ERR_INVALID;
    struct cvar *cvar = new_item(sizeof *cvar, provider, given->name, given->description);
    if (cvar == NULL)
        return T_ERR_MEMORY;
    cvar->given = *given;
    for (const char *const *choice = given->choices; choice != NULL && *choice != NULL; choice++)
        if (!add_label(&cvar->item, *choice))
            return T_ERR_MEMORY;
    pthread_mutex_lock(&registry_lock);
    int result = publish_item(KIND_CVAR, &cvar->item);
    if (result == MPI_SUCCESS)
        set_from_environment(cvar);
    pthread_mutex_unlock(&registry_lock);
    return result;
}

int mpiscope_T_cvar_get_info(int index, char *name, int *name_len, int *verbosity,
                             MPI_Datatype *datatype, MPI_T_enum *enumtype, char *desc,
                             int *desc_len, int *bind, int *scope) {
    struct location place = locate(KIND_CVAR, index);
    const struct cvar *cvar = (struct cvar *)place.item;
    if (cvar == NULL)
        return ERROR_OR_LIBRARY(place, T_cvar_get_info, place.library_index, name, name_len,
                                verbosity, datatype, enumtype, desc, desc_len, bind, scope);
    output_text(cvar->item.name, name, name_len);
    output_text(cvar->item.description, desc, desc_len);
    SET_OUTPUT(verbosity, T_VERBOSITY_USER_BASIC);
    SET_OUTPUT(datatype, constants.datatypes[cvar->given.type]);
    SET_OUTPUT(enumtype, cvar->item.label_count > 0 ? as_handle(cvar) : NULL);
    SET_OUTPUT(bind, T_BIND_NO_OBJECT);
    SET_OUTPUT(scope, cvar->given.all_equal ? T_SCOPE_ALL_EQ : T_SCOPE_LOCAL);
    return MPI_SUCCESS;
}

int mpiscope_T_cvar_handle_alloc(int index, void *object, MPI_T_cvar_handle *handle, int *count) {
    struct location place = locate(KIND_CVAR, index);
    if (handle == NULL || place.error != MPI_SUCCESS)
        return handle == NULL ? T_ERR_INVALID : place.error;
    const struct cvar *cvar = (struct cvar *)place.item;
    if (cvar == NULL)
        return LIBRARY(T_cvar_handle_alloc, place.library_index, object, handle, count);
    *handle = as_handle(cvar);
    SET_OUTPUT(count, cvar->given.type == MPISCOPE_TEXT ? cvar->given.length : 1);
    return MPI_SUCCESS;
}

int mpiscope_T_cvar_handle_free(MPI_T_cvar_handle *handle) {
    if (handle == NULL || from_handle(*handle) == NULL)
        return LIBRARY(T_cvar_handle_free, handle);
    *handle = NULL;
    return MPI_SUCCESS;
}

int mpiscope_T_cvar_read(MPI_T_cvar_handle handle, void *buffer) {
    const struct cvar *cvar = from_handle(handle);
    if (cvar == NULL)
        return LIBRARY(T_cvar_read, handle, buffer);
    const mpiscope_cvar *given = &cvar->given;
    pthread_mutex_lock(&registry_lock);
    int result = buffer == NULL       ? T_ERR_INVALID
                 : cvar->item.retired ? T_ERR_INVALID_HANDLE
                                      : MPI_SUCCESS;
    if (result == MPI_SUCCESS && given->type == MPISCOPE_TEXT)
        snprintf(buffer, (size_t)given->length, "%.*s", given->length - 1, (char *)given->address);
    else if (result == MPI_SUCCESS)
        memcpy(buffer, given->address, size_of_type(given->type));
    pthread_mutex_unlock(&registry_lock);
    return result;
}

int mpiscope_T_cvar_write(MPI_T_cvar_handle handle, const void *buffer) {
    struct cvar *cvar = from_handle(handle);
    if (cvar == NULL)
        return LIBRARY(T_cvar_write, handle, buffer);
    pthread_mutex_lock(&registry_lock);
    int result = buffer == NULL       ? T_ERR_INVALID
                 : cvar->item.retired ? T_ERR_INVALID_HANDLE
                                      : store(cvar, buffer);
    pthread_mutex_unlock(&registry_lock);
    return result;
}
