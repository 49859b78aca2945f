#include "mpit/registry.h"

#include <stdlib.h>

struct library_constants constants;
int registry_changes;
__thread int calls_to_library;

pthread_mutex_t registry_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static struct item *items[KIND_COUNT][MAX_ITEMS];
static int counts[KIND_COUNT];

void bind_constants(void *(*find)(const char *)) {
    (void)find;
    constants = (struct library_constants){
        {T_INT(find), T_UNSIGNED_LONG_LONG(find), T_DOUBLE(find), T_CHAR(find)},
        T_INFO_NULL(find),
        T_PVAR_ALL_HANDLES(find)};
}

mpiscope_safety mpiscope_safety_at(int index) {
    static const mpiscope_safety levels[SAFETY_LEVELS] = {
        MPISCOPE_NONE, MPISCOPE_MPI_RESTRICTED, MPISCOPE_THREAD_SAFE, MPISCOPE_ASYNC_SIGNAL_SAFE};
    return (unsigned)index < SAFETY_LEVELS ? levels[index] : (mpiscope_safety)-1;
}

int safety_index(mpiscope_safety safety) {
    /* Open MPI's libmpi_abi gives callbacks the numbers of its own ABI. */
    if (probe.vendor == VENDOR_OPEN_MPI && (safety == 1 || safety == 2))
        return (int)safety;
    int index = 0;
    while (index < SAFETY_LEVELS && mpiscope_safety_at(index) != safety)
        index++;
    return index;
}

int item_count(enum kind kind) {
    return LOAD(counts[kind]);
}

struct item *item_at(enum kind kind, int number) {
    return items[kind][number];
}

void *new_item(size_t bytes, const char *provider, const char *name, const char *description) {
    const char *texts[] = {provider, name != NULL ? name : "",
                           description != NULL ? description : ""};
    struct item *item =
        calloc(1, bytes + strlen(texts[0]) + strlen(texts[1]) + strlen(texts[2]) + 3);
    if (item == NULL)
        return NULL;
    char *space = (char *)item + bytes;
    const char **copies[] = {&item->provider, &item->name, &item->description};
    for (int i = 0; i < 3; i++) {
        *copies[i] = space;
        space = stpcpy(space, texts[i]) + 1;
    }
    return item;
}

bool add_label(struct item *item, const char *label) {
    const char **labels = realloc(item->labels, ((size_t)item->label_count + 1) * sizeof *labels);
    if (labels == NULL)
        return false;
    item->labels = labels;
    labels[item->label_count] = strdup(label);
    return labels[item->label_count] != NULL && ++item->label_count > 0;
}

struct item *find_item(enum kind kind, const char *name) {
    for (int i = 0; i < item_count(kind); i++)
        if (!LOAD(items[kind][i]->retired) && strcmp(items[kind][i]->name, name) == 0)
            return items[kind][i];
    return NULL;
}

static bool is_name(const char *name) {
    static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
    size_t length = strlen(name);
    return length > 0 && length < 256 && strspn(name, letters) == length;
}

static int list(enum kind kind, struct item *item) {
    if (item == NULL || counts[kind] == (kind == KIND_SOURCE ? MAX_SOURCES : MAX_ITEMS))
        return T_ERR_MEMORY;
    item->number = counts[kind];
    items[kind][item->number] = item;
    STORE(counts[kind], item->number + 1);
    STORE(registry_changes, registry_changes + 1);
    return MPI_SUCCESS;
}

/* Each provider has one category, which outlasts it. */
static void add_category(const char *provider) {
    if (find_item(KIND_CATEGORY, provider) != NULL)
        return;
    struct item *category =
        new_item(sizeof *category, provider, provider, "What this tool of mpiscope has added");
    if (list(KIND_CATEGORY, category) != MPI_SUCCESS)
        free(category);
}

int publish_item(enum kind kind, struct item *item) {
    if (item == NULL)
        return T_ERR_MEMORY;
    pthread_mutex_lock(&registry_lock);
    bool free_name = is_name(item->name) && find_item(kind, item->name) == NULL;
    int result = free_name ? list(kind, item) : T_ERR_INVALID_NAME;
    if (result == MPI_SUCCESS)
        add_category(item->provider);
    pthread_mutex_unlock(&registry_lock);
    if (result != MPI_SUCCESS) {
        for (int i = 0; i < item->label_count; i++)
            free((void *)item->labels[i]);
        free(item->labels);
        free(item);
    }
    return result;
}

/* A source is only a name, so a tool that comes back gets the one that it had. */
EXPORT int mpiscope_provide_source(const char *provider, const char *name, const char *description,
                                   int *source) {
    if (name == NULL || source == NULL)
        return T_ERR_INVALID;
    pthread_mutex_lock(&registry_lock);
    struct item *item = find_item(KIND_SOURCE, name);
    int result = MPI_SUCCESS;
    if (item == NULL || strcmp(item->provider, provider) != 0)
        result =
            publish_item(KIND_SOURCE, item = new_item(sizeof *item, provider, name, description));
    if (result == MPI_SUCCESS)
        *source = item->number;
    pthread_mutex_unlock(&registry_lock);
    return result;
}

EXPORT void mpiscope_retire(const char *provider) {
    pthread_mutex_lock(&registry_lock);
    for (enum kind kind = KIND_CVAR; kind <= KIND_EVENT; kind++) {
        for (int i = 0; i < counts[kind]; i++) {
            struct item *item = items[kind][i];
            if (!item->retired && strcmp(item->provider, provider) == 0) {
                STORE(item->retired, true);
                STORE(registry_changes, registry_changes + 1);
            }
        }
    }
    pthread_mutex_unlock(&registry_lock);
}

void output_text(const char *text, char *buffer, int *length) {
    if (length == NULL)
        return;
    size_t bytes = strlen(text);
    if (buffer != NULL && *length > 0) {
        bytes = bytes < (size_t)*length ? bytes : (size_t)*length - 1;
        *(char *)mempcpy(buffer, text, bytes) = '\0';
    }
    *length = (int)bytes + 1;
}

/* Nothing added has hints. Open MPI 4 cannot make an info object before MPI_Init. */
int output_info(MPI_Info *info) {
    if (info == NULL)
        return MPI_SUCCESS;
    *info = constants.no_info;
    bool possible = REAL(Info_create) != NULL && (REAL(Session_init) != NULL || probe.may_query);
    return possible ? REAL(Info_create)(info) : MPI_SUCCESS;
}
