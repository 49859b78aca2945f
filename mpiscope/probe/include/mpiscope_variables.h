/* Lets a tool add control variables, performance variables and events to MPI_T, and use them beside
 * the library's. Include mpiscope_tool.h, not this file.
 *
 * Strings and lists are copied. What a tool has added goes when it is removed: the indices then
 * stay, as holes. A name is letters, digits and underscores, and must not be taken already. */
#pragma once

typedef enum mpiscope_type {
    MPISCOPE_INT,      /* int */
    MPISCOPE_UNSIGNED, /* unsigned long long */
    MPISCOPE_DOUBLE,
    MPISCOPE_TEXT, /* an array of char, for a cvar only */
} mpiscope_type;

typedef struct mpiscope_cvar {
    const char *name, *description;
    mpiscope_type type;
    /* Holds the default. MPISCOPE_CVAR_<name> in the environment replaces it as it is added. */
    void *address;
    int length;                 /* of the array, for MPISCOPE_TEXT */
    const char *const *choices; /* or NULL; the names of 0, 1, ... up to a NULL, for MPISCOPE_INT */
    int all_equal;              /* it must have one value on all ranks */
    /* Or NULL. Called on any thread before a value is stored; anything but 0 refuses the value. */
    int (*accept)(void *data, const void *value);
    void *data;
} mpiscope_cvar;

/* A handle on a counter, an aggregate or a timer starts, stops and resets apart from all others.
 * The other classes are continuous and read-only. */
typedef enum mpiscope_class {
    MPISCOPE_STATE,
    MPISCOPE_LEVEL,
    MPISCOPE_SIZE,
    MPISCOPE_PERCENTAGE,
    MPISCOPE_HIGHWATERMARK,
    MPISCOPE_LOWWATERMARK,
    MPISCOPE_COUNTER,
    MPISCOPE_AGGREGATE,
    MPISCOPE_TIMER,
    MPISCOPE_GENERIC,
} mpiscope_class;

typedef struct mpiscope_pvar {
    const char *name, *description;
    mpiscope_class var_class;
    mpiscope_type type;
    /* Give one of these two. `read` is called on any thread, and must make no MPI call. */
    const void *address;
    void (*read)(void *data, void *value);
    void *data;
} mpiscope_pvar;

/* MPI_T_cb_safety, which Open MPI 5 lacks. Rely on the order of the levels, not on their values. */
typedef enum mpiscope_safety {
#if defined(MPI_ABI_VERSION) && MPI_ABI_VERSION > 0
    MPISCOPE_NONE = 0x00,
    MPISCOPE_MPI_RESTRICTED = 0x03,
    MPISCOPE_THREAD_SAFE = 0x0f,
    MPISCOPE_ASYNC_SIGNAL_SAFE = 0x3f,
#else
    MPISCOPE_NONE,
    MPISCOPE_MPI_RESTRICTED,
    MPISCOPE_THREAD_SAFE,
    MPISCOPE_ASYNC_SIGNAL_SAFE,
#endif
} mpiscope_safety;

typedef struct mpiscope_field {
    const char *name;
    mpiscope_type type;
} mpiscope_field;

typedef union mpiscope_value {
    int as_int;
    unsigned long long as_unsigned;
    double as_double;
} mpiscope_value;

typedef struct mpiscope_event {
    const char *name, *description;
    mpiscope_safety demands;      /* the least that any occurrence demands of a callback */
    const mpiscope_field *fields; /* or NULL; at most 32, and then one with a NULL name */
} mpiscope_event;

typedef struct mpiscope_event_type mpiscope_event_type;

typedef void mpiscope_event_callback(void *instance, void *registration, mpiscope_safety safety,
                                     void *user_data);
typedef void mpiscope_dropped_callback(MPI_Count count, void *registration, int source_index,
                                       mpiscope_safety safety, void *user_data);
typedef void mpiscope_free_callback(void *registration, mpiscope_safety safety, void *user_data);

/* mpiscope_mpit(tool) gives this table. Later versions only add to its end. */
typedef struct mpiscope_mpit_table {
    /* These return MPI_SUCCESS, MPI_T_ERR_INVALID_NAME, MPI_T_ERR_INVALID or MPI_T_ERR_MEMORY. They
     * need no MPI_T_init_thread, so `init` may call them. */
    int (*add_cvar)(mpiscope_tool *tool, const mpiscope_cvar *cvar);
    int (*add_pvar)(mpiscope_tool *tool, const mpiscope_pvar *pvar);
    int (*add_event)(mpiscope_tool *tool, const mpiscope_event *event, mpiscope_event_type **type);
    int (*add_source)(mpiscope_tool *tool, const char *name, const char *description, int *source);

    /* Runs the callbacks on this thread, with one value for each field. `demands` adds to what the
     * type demands. It takes no lock and no memory, so a signal handler may call it. */
    void (*raise_event)(mpiscope_event_type *type, int source, mpiscope_safety demands,
                        const mpiscope_value *values);

    /* The tool that added a "cvar", "pvar", "event", "source" or "category". NULL for the
     * library's. */
    const char *(*provider)(const char *kind, int index);

    /* The rest is MPI_T itself, over the library's lists and the added ones together. The event
     * functions work on a library that has none. */
    int (*init_thread)(int required, int *provided);
    int (*finalize)(void);

    int (*enum_get_info)(MPI_T_enum enumtype, int *num, char *name, int *name_len);
    int (*enum_get_item)(MPI_T_enum enumtype, int index, int *value, char *name, int *name_len);

    int (*cvar_get_num)(int *num);
    int (*cvar_get_index)(const char *name, int *index);
    int (*cvar_get_info)(int index, char *name, int *name_len, int *verbosity,
                         MPI_Datatype *datatype, MPI_T_enum *enumtype, char *desc, int *desc_len,
                         int *bind, int *scope);
    int (*cvar_handle_alloc)(int index, void *object, MPI_T_cvar_handle *handle, int *count);
    int (*cvar_handle_free)(MPI_T_cvar_handle *handle);
    int (*cvar_read)(MPI_T_cvar_handle handle, void *buffer);
    int (*cvar_write)(MPI_T_cvar_handle handle, const void *buffer);

    int (*pvar_get_num)(int *num);
    int (*pvar_get_index)(const char *name, int var_class, int *index);
    int (*pvar_get_info)(int index, char *name, int *name_len, int *verbosity, int *var_class,
                         MPI_Datatype *datatype, MPI_T_enum *enumtype, char *desc, int *desc_len,
                         int *bind, int *readonly, int *continuous, int *atomic);
    int (*pvar_session_create)(MPI_T_pvar_session *session);
    int (*pvar_session_free)(MPI_T_pvar_session *session);
    int (*pvar_handle_alloc)(MPI_T_pvar_session session, int index, void *object,
                             MPI_T_pvar_handle *handle, int *count);
    int (*pvar_handle_free)(MPI_T_pvar_session session, MPI_T_pvar_handle *handle);
    int (*pvar_start)(MPI_T_pvar_session session, MPI_T_pvar_handle handle);
    int (*pvar_stop)(MPI_T_pvar_session session, MPI_T_pvar_handle handle);
    int (*pvar_reset)(MPI_T_pvar_session session, MPI_T_pvar_handle handle);
    int (*pvar_read)(MPI_T_pvar_session session, MPI_T_pvar_handle handle, void *buffer);
    int (*pvar_readreset)(MPI_T_pvar_session session, MPI_T_pvar_handle handle, void *buffer);
    int (*pvar_write)(MPI_T_pvar_session session, MPI_T_pvar_handle handle, const void *buffer);

    int (*category_changed)(int *update_number);
    int (*category_get_num)(int *num);
    int (*category_get_index)(const char *name, int *index);
    int (*category_get_info)(int index, char *name, int *name_len, char *desc, int *desc_len,
                             int *num_cvars, int *num_pvars, int *num_categories);
    int (*category_get_num_events)(int index, int *num_events);
    int (*category_get_cvars)(int index, int len, int indices[]);
    int (*category_get_pvars)(int index, int len, int indices[]);
    int (*category_get_events)(int index, int len, int indices[]);
    int (*category_get_categories)(int index, int len, int indices[]);

    int (*source_get_num)(int *num);
    int (*source_get_info)(int index, char *name, int *name_len, char *desc, int *desc_len,
                           int *ordering, MPI_Count *ticks_per_second, MPI_Count *max_ticks,
                           MPI_Info *info);
    int (*source_get_timestamp)(int index, MPI_Count *timestamp);

    int (*event_get_num)(int *num);
    int (*event_get_index)(const char *name, int *index);
    int (*event_get_info)(int index, char *name, int *name_len, int *verbosity,
                          MPI_Datatype datatypes[], MPI_Aint displacements[], int *num_elements,
                          MPI_T_enum *enumtype, MPI_Info *info, char *desc, int *desc_len,
                          int *bind);
    int (*event_handle_alloc)(int index, void *object, MPI_Info info, void **registration);
    int (*event_handle_free)(void *registration, void *user_data, mpiscope_free_callback *callback);
    int (*event_handle_get_info)(void *registration, MPI_Info *info);
    int (*event_handle_set_info)(void *registration, MPI_Info info);
    int (*event_register_callback)(void *registration, mpiscope_safety safety, MPI_Info info,
                                   void *user_data, mpiscope_event_callback *callback);
    int (*event_callback_get_info)(void *registration, mpiscope_safety safety, MPI_Info *info);
    int (*event_callback_set_info)(void *registration, mpiscope_safety safety, MPI_Info info);
    int (*event_set_dropped_handler)(void *registration, mpiscope_dropped_callback *handler);
    int (*event_read)(void *instance, int element, void *buffer);
    int (*event_copy)(void *instance, void *buffer);
    int (*event_get_source)(void *instance, int *source_index);
    int (*event_get_timestamp)(void *instance, MPI_Count *timestamp);
} mpiscope_mpit_table;
