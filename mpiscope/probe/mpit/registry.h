/* The items that tools have added to MPI_T, and the joint lists of those and the library's. */
#pragma once

#include <pthread.h>

#include "mpit/constants.h"
#include "process/probe.h"

#define MPISCOPE_TOOL_ABI ABI_NAME
#include "include/mpiscope_tool.h"

/* Each MPI_T_name has a mpiscope_T_name over the joint lists, which Python calls by that symbol. */
/* clang-format off */
#define EACH_T_FUNCTION(X) \
    X(init_thread) X(finalize) X(enum_get_info) \
    X(enum_get_item) X(cvar_get_num) X(cvar_get_index) \
    X(cvar_get_info) X(cvar_handle_alloc) X(cvar_handle_free) \
    X(cvar_read) X(cvar_write) X(pvar_get_num) \
    X(pvar_get_index) X(pvar_get_info) X(pvar_session_create) \
    X(pvar_session_free) X(pvar_handle_alloc) X(pvar_handle_free) \
    X(pvar_start) X(pvar_stop) X(pvar_reset) \
    X(pvar_read) X(pvar_readreset) X(pvar_write) \
    X(category_changed) X(category_get_num) X(category_get_index) \
    X(category_get_info) X(category_get_num_events) X(category_get_cvars) \
    X(category_get_pvars) X(category_get_events) X(category_get_categories) \
    X(source_get_num) X(source_get_info) X(source_get_timestamp) \
    X(event_get_num) X(event_get_index) X(event_get_info) \
    X(event_handle_alloc) X(event_handle_free) X(event_handle_get_info) \
    X(event_handle_set_info) X(event_register_callback) X(event_callback_get_info) \
    X(event_callback_set_info) X(event_set_dropped_handler) X(event_read) \
    X(event_copy) X(event_get_source) X(event_get_timestamp)
/* clang-format on */

#define DECLARE_JOINT(name) EXPORT __typeof__(*((mpiscope_mpit_table *)0)->name) mpiscope_T_##name;
EACH_T_FUNCTION(DECLARE_JOINT)
DECLARE_JOINT(provider)
DECLARE_JOINT(raise_event)

enum kind { KIND_CVAR, KIND_PVAR, KIND_EVENT, KIND_SOURCE, KIND_CATEGORY, KIND_COUNT };
enum { MAX_ITEMS = 4096, MAX_SOURCES = 64, MAX_FIELDS = 32 };

/* The first member of every added item. None is ever freed, so a handle can outlive its tool. */
struct item {
    const char *name, *description, *provider;
    int number; /* among the added items of its kind */
    bool retired;
    /* The enumeration of a cvar's choices or an event's fields. */
    int label_count;
    const char **labels;
};

/* Guards additions, retirement and the reading and writing of added variables. It is recursive,
 * and is never held across a call into the library. */
extern pthread_mutex_t registry_lock;

/* new_item gives NULL without memory. publish_item lists an item, or frees it and gives an error.
 */
void *new_item(size_t bytes, const char *provider, const char *name, const char *description);
bool add_label(struct item *item, const char *label);
int publish_item(enum kind kind, struct item *item);
/* The same as the header's functions, for the recorder and for Python's tools. */
int mpiscope_provide_cvar(const char *provider, const mpiscope_cvar *cvar);
int mpiscope_provide_pvar(const char *provider, const mpiscope_pvar *pvar);
int mpiscope_provide_event(const char *provider, const mpiscope_event *event,
                           mpiscope_event_type **type);
int mpiscope_provide_source(const char *provider, const char *name, const char *description,
                            int *source);
/* When this returns, none of the provider's addresses and functions is in use or will be. */
void mpiscope_retire(const char *provider);

/* NULL unless an item that is not retired has the name. */
struct item *find_item(enum kind kind, const char *name);
int item_count(enum kind kind);
struct item *item_at(enum kind kind, int number);
/* Rises whenever something is added or retired. */
extern int registry_changes;

/* Where an index of the joint list leads: to an item, an index of the library's, or an error. */
struct location {
    struct item *item;
    const char *provider; /* also of a retired item */
    int library_index, error;
};

/* Gives an index to all that is new, the library's first. `count` may be NULL. */
int number_all(enum kind kind, int *count);
struct location locate(enum kind kind, int index);
/* Finds an added item only. Returns an MPI_T error. */
int index_by_name(enum kind kind, const char *name, int *index);
/* The joint index of an item's number or of a library's index, or -1. */
int joint_index(enum kind kind, bool added, int own_index);

/* Handles of ours have their lowest bit set, which the libraries' aligned pointers never have. */
static inline void *as_handle(const void *ours) {
    return (void *)((uintptr_t)ours | 1);
}

static inline void *from_handle(const void *handle) {
    return (uintptr_t)handle & 1 && handle != (void *)-1 ? (void *)((uintptr_t)handle - 1) : NULL;
}

#define SET_OUTPUT(place, value) ((place) != NULL ? (void)(*(place) = (value)) : (void)0)
/* Returns a string in the way of MPI_T. */
void output_text(const char *text, char *buffer, int *length);
int output_info(MPI_Info *info);

extern struct library_constants {
    MPI_Datatype datatypes[MPISCOPE_TEXT + 1];
    MPI_Info no_info;
    void *all_handles;
} constants;

void bind_constants(void *(*find)(const char *));

/* A mpiscope_safety has the ABI's values. Its index, from 0 to 3, is the same in every ABI. */
enum { SAFETY_LEVELS = 4 };
EXPORT mpiscope_safety mpiscope_safety_at(int index);
/* SAFETY_LEVELS for a value that is no level. */
int safety_index(mpiscope_safety safety);

static inline size_t size_of_type(mpiscope_type type) {
    return type == MPISCOPE_INT ? sizeof(int) : sizeof(mpiscope_value);
}

/* How many calls of ours this thread has under way to the library, which expose_mpit lets pass. */
extern __thread int calls_to_library;

/* Calls MPI_`name` as its caller would have: through the stack, or the part of it below a tool. */
#define LIBRARY(name, ...)                                                                         \
    __extension__({                                                                                \
        any_function *function_ =                                                                  \
            is_watched() ? functions[FN_##name].entry : probe.real[FN_##name];                     \
        calls_to_library++;                                                                        \
        int result_ =                                                                              \
            REAL(name) != NULL ? ((type_##name *)function_)(__VA_ARGS__) : T_ERR_INVALID;          \
        calls_to_library--;                                                                        \
        result_;                                                                                   \
    })

/* For a location without an item: its error, or else what the library's function returns. */
#define ERROR_OR_LIBRARY(place, ...)                                                               \
    ((place).error != MPI_SUCCESS ? (place).error : LIBRARY(__VA_ARGS__))
