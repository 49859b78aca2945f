/* The joint list of each kind. An index is given once and never changes, whichever side grows, so
 * the list is a sequence of runs from either side. It is read without a lock. */
#include "mpit/registry.h"

struct run {
    int first, own_first, count;
    bool added;
};

/* Runs alternate between the two sides, and each added one has at least one item. */
static struct run runs[KIND_COUNT][2 * MAX_ITEMS + 1];
static int run_counts[KIND_COUNT], totals[KIND_COUNT], numbered[KIND_COUNT][2];

static int count_in_library(enum kind kind, int *count) {
    int unused;
    switch (kind) {
    case KIND_CVAR:
        return LIBRARY(T_cvar_get_num, count);
    case KIND_PVAR:
        return LIBRARY(T_pvar_get_num, count);
    case KIND_CATEGORY:
        return LIBRARY(T_category_get_num, count);
    default:
        /* Without event functions there is still the question whether MPI_T is initialized. */
        if (REAL(T_event_get_num) == NULL)
            return LIBRARY(T_cvar_get_num, &unused);
        return kind == KIND_EVENT ? LIBRARY(T_event_get_num, count)
                                  : LIBRARY(T_source_get_num, count);
    }
}

static void extend(enum kind kind, bool added, int count) {
    int fresh = count - numbered[kind][added], used = run_counts[kind];
    if (fresh <= 0)
        return;
    if (used > 0 && runs[kind][used - 1].added == added) {
        STORE(runs[kind][used - 1].count, runs[kind][used - 1].count + fresh);
    } else {
        runs[kind][used] = (struct run){totals[kind], numbered[kind][added], fresh, added};
        STORE(run_counts[kind], used + 1);
    }
    numbered[kind][added] = count;
    totals[kind] += fresh;
}

int number_all(enum kind kind, int *count) {
    int in_library = 0, result = count_in_library(kind, &in_library);
    if (result != MPI_SUCCESS)
        return result;
    pthread_mutex_lock(&registry_lock);
    extend(kind, false, in_library);
    extend(kind, true, item_count(kind));
    SET_OUTPUT(count, totals[kind]);
    pthread_mutex_unlock(&registry_lock);
    return MPI_SUCCESS;
}

static const struct run *run_with(enum kind kind, int index) {
    for (int i = 0; i < LOAD(run_counts[kind]); i++) {
        const struct run *run = &runs[kind][i];
        if (index >= run->first && index - run->first < LOAD(run->count))
            return run;
    }
    return NULL;
}

struct location locate(enum kind kind, int index) {
    int error = run_with(kind, index) == NULL ? number_all(kind, NULL) : MPI_SUCCESS;
    const struct run *run = run_with(kind, index);
    if (error != MPI_SUCCESS || run == NULL)
        return (struct location){.error = error != MPI_SUCCESS ? error : T_ERR_INVALID_INDEX};
    int own = run->own_first + index - run->first;
    if (!run->added)
        return (struct location){.library_index = own};
    struct item *item = item_at(kind, own);
    if (LOAD(item->retired))
        return (struct location){.provider = item->provider, .error = T_ERR_INVALID_INDEX};
    return (struct location){item, item->provider};
}

int joint_index(enum kind kind, bool added, int own_index) {
    for (int attempt = 0; attempt < 2; attempt++) {
        for (int i = 0; i < LOAD(run_counts[kind]); i++) {
            const struct run *run = &runs[kind][i];
            int offset = own_index - run->own_first;
            if (run->added == added && offset >= 0 && offset < LOAD(run->count))
                return run->first + offset;
        }
        if (attempt == 0)
            number_all(kind, NULL);
    }
    return -1;
}

int index_by_name(enum kind kind, const char *name, int *index) {
    if (name == NULL || index == NULL)
        return T_ERR_INVALID;
    const struct item *item = find_item(kind, name);
    if (item == NULL)
        return T_ERR_INVALID_NAME;
    int result = number_all(kind, NULL);
    if (result == MPI_SUCCESS)
        *index = joint_index(kind, true, item->number);
    return result;
}

const char *mpiscope_T_provider(const char *kind, int index) {
    static const char *const names[] = {"cvar", "pvar", "event", "source", "category"};
    for (enum kind each = KIND_CVAR; kind != NULL && each < KIND_COUNT; each++)
        if (strcmp(kind, names[each]) == 0)
            return locate(each, index).provider;
    return NULL;
}

#define GET_NUM(name, kind)                                                                        \
    int mpiscope_T_##name##_get_num(int *num) {                                                    \
        return num != NULL ? number_all(kind, num) : T_ERR_INVALID;                                \
    }

GET_NUM(cvar, KIND_CVAR)
GET_NUM(pvar, KIND_PVAR)
GET_NUM(event, KIND_EVENT)
GET_NUM(source, KIND_SOURCE)
GET_NUM(category, KIND_CATEGORY)

#define GET_INDEX(name, kind)                                                                      \
    int mpiscope_T_##name##_get_index(const char *text, int *index) {                              \
        int result = index_by_name(kind, text, index);                                             \
        if (result != T_ERR_INVALID_NAME || REAL(T_##name##_get_index) == NULL)                    \
            return result;                                                                         \
        if ((result = LIBRARY(T_##name##_get_index, text, index)) == MPI_SUCCESS)                  \
            *index = joint_index(kind, false, *index);                                             \
        return result;                                                                             \
    }

GET_INDEX(cvar, KIND_CVAR)
GET_INDEX(event, KIND_EVENT)
GET_INDEX(category, KIND_CATEGORY)

int mpiscope_T_init_thread(int required, int *provided) {
    return LIBRARY(T_init_thread, required, provided);
}

int mpiscope_T_finalize(void) {
    return LIBRARY(T_finalize, );
}
