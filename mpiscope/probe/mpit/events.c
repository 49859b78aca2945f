/* Types of events, their sources and their occurrences, the library's and the added ones. */
#include "mpit/events.h"

EXPORT int mpiscope_provide_event(const char *provider, const mpiscope_event *given,
                                  mpiscope_event_type **made) {
    if (given == NULL || made == NULL || safety_index(given->demands) == SAFETY_LEVELS)
        return T_ERR_INVALID;
    int count = 0;
    for (; given->fields != NULL && given->fields[count].name != NULL; count++)
        if (count == MAX_FIELDS || (unsigned)given->fields[count].type >= MPISCOPE_TEXT)
            return T_ERR_INVALID;
    mpiscope_event_type *type = new_item(sizeof *type, provider, given->name, given->description);
    if (type == NULL)
        return T_ERR_MEMORY;
    type->demands = given->demands;
    type->counter = &type->listening;
    for (int i = 0; i < count; i++) {
        type->types[i] = given->fields[i].type;
        if (!add_label(&type->item, given->fields[i].name))
            return T_ERR_MEMORY;
    }
    int result = publish_item(KIND_EVENT, &type->item);
    if (result == MPI_SUCCESS)
        *made = type;
    return result;
}

int mpiscope_T_event_get_info(int index, char *name, int *name_len, int *verbosity,
                              MPI_Datatype datatypes[], MPI_Aint displacements[], int *num_elements,
                              MPI_T_enum *enumtype, MPI_Info *info, char *desc, int *desc_len,
                              int *bind) {
    struct location place = locate(KIND_EVENT, index);
    const mpiscope_event_type *type = (mpiscope_event_type *)place.item;
    if (type == NULL)
        return ERROR_OR_LIBRARY(place, T_event_get_info, place.library_index, name, name_len,
                                verbosity, datatypes, displacements, num_elements, enumtype, info,
                                desc, desc_len, bind);
    output_text(type->item.name, name, name_len);
    output_text(type->item.description, desc, desc_len);
    for (int i = 0; num_elements != NULL && i < *num_elements && i < type->item.label_count; i++) {
        if (datatypes != NULL)
            datatypes[i] = constants.datatypes[type->types[i]];
        if (displacements != NULL)
            displacements[i] = i * (MPI_Aint)sizeof(mpiscope_value);
    }
    SET_OUTPUT(num_elements, type->item.label_count);
    SET_OUTPUT(enumtype, type->item.label_count > 0 ? as_handle(type) : NULL);
    SET_OUTPUT(verbosity, T_VERBOSITY_USER_BASIC);
    SET_OUTPUT(bind, T_BIND_NO_OBJECT);
    return output_info(info);
}

/* The index of the least that an added event demands, which MPI_T has no way to ask. */
EXPORT int mpiscope_T_event_demand(int index) {
    const mpiscope_event_type *type = (mpiscope_event_type *)locate(KIND_EVENT, index).item;
    return type != NULL ? safety_index(type->demands) : 0;
}

int mpiscope_T_event_handle_alloc(int index, void *object, MPI_Info info, void **registration) {
    struct location place = locate(KIND_EVENT, index);
    if (registration == NULL || place.error != MPI_SUCCESS)
        return registration == NULL ? T_ERR_INVALID : place.error;
    /* Now, so that a callback can ask for its source's index without taking a lock. */
    number_all(KIND_SOURCE, NULL);
    if (place.item == NULL)
        return LIBRARY(T_event_handle_alloc, place.library_index, object, info, registration);
    return add_listener((mpiscope_event_type *)place.item, registration);
}

int mpiscope_T_event_read(void *handle, int element, void *buffer) {
    const struct instance *instance = from_handle(handle);
    if (instance == NULL)
        return LIBRARY(T_event_read, handle, element, buffer);
    if (element < 0 || element >= instance->type->item.label_count)
        return T_ERR_INVALID_INDEX;
    if (buffer == NULL)
        return T_ERR_INVALID;
    memcpy(buffer, &instance->values[element], size_of_type(instance->type->types[element]));
    return MPI_SUCCESS;
}

int mpiscope_T_event_copy(void *handle, void *buffer) {
    const struct instance *instance = from_handle(handle);
    if (instance == NULL)
        return LIBRARY(T_event_copy, handle, buffer);
    /* One by one, since the buffer need only reach to the end of the last element. */
    int result = buffer != NULL ? MPI_SUCCESS : T_ERR_INVALID;
    for (int i = 0; result == MPI_SUCCESS && i < instance->type->item.label_count; i++)
        result = mpiscope_T_event_read(handle, i, (mpiscope_value *)buffer + i);
    return result;
}

int mpiscope_T_event_get_source(void *handle, int *source_index) {
    const struct instance *instance = from_handle(handle);
    int own = instance != NULL ? instance->source : 0;
    int result = instance != NULL ? MPI_SUCCESS : LIBRARY(T_event_get_source, handle, &own);
    if (result == MPI_SUCCESS)
        SET_OUTPUT(source_index, joint_index(KIND_SOURCE, instance != NULL, own));
    return result;
}

int mpiscope_T_event_get_timestamp(void *handle, MPI_Count *timestamp) {
    const struct instance *instance = from_handle(handle);
    if (instance == NULL)
        return LIBRARY(T_event_get_timestamp, handle, timestamp);
    SET_OUTPUT(timestamp, (MPI_Count)instance->time_ns);
    return MPI_SUCCESS;
}

int mpiscope_T_source_get_info(int index, char *name, int *name_len, char *desc, int *desc_len,
                               int *ordering, MPI_Count *ticks_per_second, MPI_Count *max_ticks,
                               MPI_Info *info) {
    struct location place = locate(KIND_SOURCE, index);
    if (place.item == NULL)
        return ERROR_OR_LIBRARY(place, T_source_get_info, place.library_index, name, name_len, desc,
                                desc_len, ordering, ticks_per_second, max_ticks, info);
    output_text(place.item->name, name, name_len);
    output_text(place.item->description, desc, desc_len);
    /* Threads may raise events at once, and nothing makes them wait for each other. */
    SET_OUTPUT(ordering, T_SOURCE_UNORDERED);
    SET_OUTPUT(ticks_per_second, 1000000000);
    SET_OUTPUT(max_ticks, INT64_MAX);
    return output_info(info);
}

int mpiscope_T_source_get_timestamp(int index, MPI_Count *timestamp) {
    struct location place = locate(KIND_SOURCE, index);
    if (place.item == NULL)
        return ERROR_OR_LIBRARY(place, T_source_get_timestamp, place.library_index, timestamp);
    SET_OUTPUT(timestamp, (MPI_Count)monotonic_ns());
    return MPI_SUCCESS;
}

bool take_drops(int *cursor, struct event_drops *drops) {
    while (*cursor / MAX_SOURCES < item_count(KIND_EVENT)) {
        int source = *cursor % MAX_SOURCES;
        mpiscope_event_type *type = (void *)item_at(KIND_EVENT, (*cursor)++ / MAX_SOURCES);
        struct losses *losses = &type->losses[source];
        if (LOAD(losses->dropped) == 0 && LOAD(losses->reported) == 0)
            continue;
        drops->event = type->item.name;
        drops->source = item_at(KIND_SOURCE, source)->name;
        drops->reported = __atomic_exchange_n(&losses->reported, 0, __ATOMIC_ACQ_REL);
        drops->dropped = __atomic_exchange_n(&losses->dropped, 0, __ATOMIC_ACQ_REL);
        drops->demanded = LOAD(losses->demanded);
        return true;
    }
    return false;
}
