/* Categories and enumerations, the library's and the added ones. */
#include "mpit/registry.h"

int mpiscope_T_enum_get_info(MPI_T_enum enumtype, int *num, char *name, int *name_len) {
    const struct item *item = from_handle(enumtype);
    if (item == NULL)
        return LIBRARY(T_enum_get_info, enumtype, num, name, name_len);
    SET_OUTPUT(num, item->label_count);
    output_text(item->name, name, name_len);
    return MPI_SUCCESS;
}

int mpiscope_T_enum_get_item(MPI_T_enum enumtype, int index, int *value, char *name,
                             int *name_len) {
    const struct item *item = from_handle(enumtype);
    if (item == NULL)
        return LIBRARY(T_enum_get_item, enumtype, index, value, name, name_len);
    if (index < 0 || index >= item->label_count)
        return T_ERR_INVALID_INDEX;
    SET_OUTPUT(value, index);
    output_text(item->labels[index], name, name_len);
    return MPI_SUCCESS;
}

int mpiscope_T_category_changed(int *update_number) {
    int result = LIBRARY(T_category_changed, update_number);
    if (result == MPI_SUCCESS)
        *update_number += LOAD(registry_changes);
    return result;
}

/* Returns how many members an added category has, and gives the first `room` of their indices.
 * Retired ones stay, as holes, because a category may only grow. */
static int list_members(const struct item *category, enum kind kind, int room, int *indices) {
    int count = 0;
    for (int i = 0; kind != KIND_CATEGORY && i < item_count(kind); i++) {
        if (strcmp(item_at(kind, i)->provider, category->provider) == 0) {
            if (count < room)
                indices[count] = joint_index(kind, true, i);
            count++;
        }
    }
    return count;
}

int mpiscope_T_category_get_info(int index, char *name, int *name_len, char *desc, int *desc_len,
                                 int *num_cvars, int *num_pvars, int *num_categories) {
    struct location place = locate(KIND_CATEGORY, index);
    if (place.item == NULL)
        return ERROR_OR_LIBRARY(place, T_category_get_info, place.library_index, name, name_len,
                                desc, desc_len, num_cvars, num_pvars, num_categories);
    output_text(place.item->name, name, name_len);
    output_text(place.item->description, desc, desc_len);
    SET_OUTPUT(num_cvars, list_members(place.item, KIND_CVAR, 0, NULL));
    SET_OUTPUT(num_pvars, list_members(place.item, KIND_PVAR, 0, NULL));
    SET_OUTPUT(num_categories, 0);
    return MPI_SUCCESS;
}

int mpiscope_T_category_get_num_events(int index, int *num_events) {
    struct location place = locate(KIND_CATEGORY, index);
    if (num_events == NULL || place.error != MPI_SUCCESS)
        return num_events == NULL ? T_ERR_INVALID : place.error;
    if (place.item == NULL && REAL(T_category_get_num_events) != NULL)
        return LIBRARY(T_category_get_num_events, place.library_index, num_events);
    *num_events = place.item != NULL ? list_members(place.item, KIND_EVENT, 0, NULL) : 0;
    return MPI_SUCCESS;
}

static int members_in_library(int category, enum kind kind, int len, int *indices, int *count) {
    int counts[KIND_COUNT] = {0}, no_name = 0, no_description = 0;
    if (kind == KIND_EVENT) {
        if (REAL(T_category_get_events) == NULL)
            return MPI_SUCCESS;
        LIBRARY(T_category_get_num_events, category, count);
        return LIBRARY(T_category_get_events, category, len, indices);
    }
    LIBRARY(T_category_get_info, category, NULL, &no_name, NULL, &no_description,
            &counts[KIND_CVAR], &counts[KIND_PVAR], &counts[KIND_CATEGORY]);
    *count = counts[kind];
    if (kind == KIND_CATEGORY)
        return LIBRARY(T_category_get_categories, category, len, indices);
    return kind == KIND_CVAR ? LIBRARY(T_category_get_cvars, category, len, indices)
                             : LIBRARY(T_category_get_pvars, category, len, indices);
}

static int get_members(int index, enum kind kind, int len, int *indices) {
    if (len > 0 && indices == NULL)
        return T_ERR_INVALID;
    struct location place = locate(KIND_CATEGORY, index);
    if (place.error != MPI_SUCCESS)
        return place.error;
    if (place.item != NULL) {
        list_members(place.item, kind, len, indices);
        return MPI_SUCCESS;
    }
    int count = 0, result = members_in_library(place.library_index, kind, len, indices, &count);
    for (int i = 0; result == MPI_SUCCESS && i < len && i < count; i++)
        indices[i] = joint_index(kind, false, indices[i]);
    return result;
}

#define GET_MEMBERS(name, kind)                                                                    \
    int mpiscope_T_category_get_##name(int index, int len, int indices[]) {                        \
        return get_members(index, kind, len, indices);                                             \
    }

GET_MEMBERS(cvars, KIND_CVAR)
GET_MEMBERS(pvars, KIND_PVAR)
GET_MEMBERS(events, KIND_EVENT)
GET_MEMBERS(categories, KIND_CATEGORY)
