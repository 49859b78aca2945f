/* MPI_T's lists, as the executor last read them. */
#include <fnmatch.h>
#include <stdlib.h>

#include "executor/executor.h"
#include "loader/objects.h"
#include "mpit/events.h"
#include "vendor_rules.h"

enum { NAME_BYTES = 512, DESCRIPTION_BYTES = 8192, MOST_FIELDS = 256 };

static struct list {
    struct entry *entries;
    int count;
} lists[KIND_CATEGORY];
static const char *const kinds[] = {"cvar", "pvar", "event", "source"};
static int changes_seen = -1;

/* What MPI_T says of one index. */
struct info {
    char name[NAME_BYTES], description[DESCRIPTION_BYTES];
    int name_bytes, description_bytes, verbosity, binding;
    /* A cvar's scope, a pvar's class, or the safety that an event demands. */
    int quality;
    int continuous, count;
    MPI_T_enum choices;
    MPI_Datatype datatypes[MOST_FIELDS];
};

int entry_count(enum kind kind) {
    return lists[kind].count;
}

struct entry *entry_at(enum kind kind, int index) {
    bool is_used = index >= 0 && index < lists[kind].count && lists[kind].entries[index].name;
    return is_used ? &lists[kind].entries[index] : NULL;
}

static void forget_entry(struct entry *entry) {
    free(entry->name);
    free(entry->value);
    *entry = (struct entry){0};
}

void forget_catalog(void) {
    for (struct list *list = lists; list < lists + KIND_CATEGORY; list++) {
        while (list->count > 0)
            forget_entry(&list->entries[--list->count]);
    }
    changes_seen = -1;
}

static int get_event_info(int index, struct info *info) {
    MPI_Aint displacements[MOST_FIELDS];
    info->count = MOST_FIELDS;
    info->quality = mpiscope_T_event_demand(index);
    int result = mpiscope_T_event_get_info(index, info->name, &info->name_bytes, &info->verbosity,
                                           info->datatypes, displacements, &info->count,
                                           &info->choices, NULL, info->description,
                                           &info->description_bytes, &info->binding);
    /* MPICH refuses a null argument here, and returns an enumeration that it never set. */
    if (probe.vendor != VENDOR_OPEN_MPI && locate(KIND_EVENT, index).item == NULL)
        info->choices = NULL;
    return result;
}

static int get_info(enum kind kind, int index, struct info *info) {
    int unused;
    MPI_Count unused_ticks;
    info->name[0] = info->description[0] = '\0';
    info->name_bytes = NAME_BYTES;
    info->description_bytes = DESCRIPTION_BYTES;
    info->binding = T_BIND_NO_OBJECT;
    info->verbosity = info->quality = info->continuous = 0;
    info->count = kind != KIND_SOURCE;
    info->choices = NULL;
    switch (kind) {
    case KIND_CVAR:
        return mpiscope_T_cvar_get_info(index, info->name, &info->name_bytes, &info->verbosity,
                                        info->datatypes, &info->choices, info->description,
                                        &info->description_bytes, &info->binding, &info->quality);
    case KIND_PVAR:
        return mpiscope_T_pvar_get_info(index, info->name, &info->name_bytes, &info->verbosity,
                                        &info->quality, info->datatypes, &info->choices,
                                        info->description, &info->description_bytes, &info->binding,
                                        &unused, &info->continuous, &unused);
    case KIND_EVENT:
        return get_event_info(index, info);
    default:
        return mpiscope_T_source_get_info(index, info->name, &info->name_bytes, info->description,
                                          &info->description_bytes, &unused, &unused_ticks,
                                          &unused_ticks, NULL);
    }
}

static void note_choices(struct note *note, MPI_T_enum choices) {
    char name[NAME_BYTES];
    int count = 0, value;
    if (choices != NULL)
        mpiscope_T_enum_get_info(choices, &count, name, &(int){NAME_BYTES});
    begin_list(note, "choices");
    for (int i = 0; i < count; i++) {
        if (mpiscope_T_enum_get_item(choices, i, &value, name, &(int){NAME_BYTES}) != MPI_SUCCESS)
            continue;
        note_item(note, "{\"number\":%d", value);
        note_text(note, "name", name);
        note_raw(note, "}");
    }
    note_raw(note, "]");
}

static void note_datatypes(struct note *note, const struct info *info) {
    begin_list(note, "datatypes");
    for (int i = 0; i < info->count && i < MOST_FIELDS; i++) {
        char name[NAME_BYTES] = "";
        if (abi_is_datatype(info->datatypes[i]))
            REAL(Type_get_name)(info->datatypes[i], name, &(int){0});
        /* The program may have renamed it. */
        name[strspn(name, "ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_")] = '\0';
        note_item(note, "\"%s\"", name);
    }
    note_raw(note, "]");
}

static bool defines(const struct object *object, void *symbol) {
    return object_symbol(object, symbol) != NULL;
}

static bool has_lost_storage(const char *cvar) {
    for (const char *const *name = dangling_in_open_mpi; *name != NULL; name++)
        if (strcmp(*name, cvar) == 0)
            return true;
    for (const struct unloadable *each = unloadable_in_open_mpi; each->pattern != NULL; each++)
        if (fnmatch(each->pattern, cvar, 0) == 0)
            return !each_object(defines, (void *)each->symbol);
    return false;
}

/* The synonym of a cvar that has gone is still described, and fails only when it is read. */
static bool can_read(int index, const struct entry *cvar, int *count) {
    char *value = NULL;
    size_t bytes;
    if (probe.vendor == VENDOR_OPEN_MPI && has_lost_storage(cvar->name))
        return false;
    bool fine = cvar->binding != T_BIND_NO_OBJECT || cvar->element_bytes == 0 ||
                read_cvar(index, cvar, &value, &bytes, count).problem == NULL;
    free(value);
    return fine;
}

static void add_entry(struct note *note, enum kind kind, int index, const struct info *info) {
    const char *tool = locate(kind, index).provider;
    struct entry *entry = &lists[kind].entries[index];
    *entry = (struct entry){strdup(info->name), .is_added = tool != NULL, .binding = info->binding,
                            .is_continuous = info->continuous, .fields = info->count};
    if (kind <= KIND_PVAR && abi_is_datatype(info->datatypes[0])) {
        REAL(Type_size)(info->datatypes[0], &entry->element_bytes);
        entry->is_text = info->datatypes[0] == constants.datatypes[MPISCOPE_TEXT];
    }
    int count = 0;
    if (entry->name == NULL || (kind == KIND_CVAR && !can_read(index, entry, &count))) {
        forget_entry(entry);
        return;
    }
    note_item(note, "{\"kind\":\"%s\"", kinds[kind]);
    note_number(note, "index", index);
    note_text(note, "name", info->name);
    note_text(note, "description", info->description);
    note_text(note, "tool", tool);
    note_number(note, "binding", info->binding);
    note_number(note, "quality", info->quality);
    note_number(note, "count", count);
    note_datatypes(note, info);
    note_choices(note, info->choices);
    note_raw(note, "}");
}

static bool grow(struct list *list, int count) {
    if (count <= list->count)
        return false;
    struct entry *entries = realloc(list->entries, (size_t)count * sizeof *entries);
    if (entries == NULL)
        return false;
    memset(entries + list->count, 0, (size_t)(count - list->count) * sizeof *entries);
    *list = (struct list){entries, count};
    return true;
}

static void note_category(struct note *note, int index) {
    static const char *const names[] = {"cvars", "pvars", "events"};
    int (*const get[])(int, int, int *) = {mpiscope_T_category_get_cvars,
                                           mpiscope_T_category_get_pvars,
                                           mpiscope_T_category_get_events};
    char name[NAME_BYTES], description[DESCRIPTION_BYTES];
    int counts[] = {0, 0, 0}, unused;
    if (mpiscope_T_category_get_info(index, name, &(int){NAME_BYTES}, description,
                                     &(int){DESCRIPTION_BYTES}, &counts[KIND_CVAR],
                                     &counts[KIND_PVAR], &unused) != MPI_SUCCESS)
        return;
    mpiscope_T_category_get_num_events(index, &counts[KIND_EVENT]);
    note_item(note, "{\"index\":%d", index);
    note_text(note, "name", name);
    for (enum kind kind = KIND_CVAR; kind <= KIND_EVENT; kind++) {
        int *members = counts[kind] > 0 ? calloc((size_t)counts[kind], sizeof *members) : NULL;
        begin_list(note, names[kind]);
        if (members != NULL && get[kind](index, counts[kind], members) == MPI_SUCCESS)
            for (int i = 0; i < counts[kind]; i++)
                note_item(note, "%d", members[i]);
        note_raw(note, "]");
        free(members);
    }
    note_raw(note, "}");
}

static bool has_changed(void) {
    int changes = 0, before = changes_seen;
    mpiscope_T_category_changed(&changes);
    bool changed = (changes_seen = changes) != before;
    for (enum kind kind = KIND_CVAR; kind < KIND_CATEGORY; kind++) {
        int count = 0;
        number_all(kind, &count);
        changed |= grow(&lists[kind], count);
    }
    return changed;
}

bool update_catalog(void) {
    static struct info info;
    if (!has_changed())
        return false;
    struct note note = begin_note("catalog"), gone = {0};
    begin_list(&note, "added");
    begin_list(&gone, "gone");
    for (enum kind kind = KIND_CVAR; kind < KIND_CATEGORY; kind++) {
        for (int index = 0; index < lists[kind].count; index++) {
            struct entry *known = entry_at(kind, index);
            bool exists = get_info(kind, index, &info) == MPI_SUCCESS;
            if (exists && known == NULL) {
                add_entry(&note, kind, index, &info);
            } else if (!exists && known != NULL) {
                note_item(&gone, "[\"%s\",%d]", kinds[kind], index);
                forget_entry(known);
            }
        }
    }
    note.failed |= gone.failed;
    note_raw(&note, "]%s]", gone.failed ? "" : gone.text);
    free(gone.text);
    int categories = 0;
    number_all(KIND_CATEGORY, &categories);
    begin_list(&note, "categories");
    for (int index = 0; index < categories; index++)
        note_category(&note, index);
    note_raw(&note, "]");
    send_note(&note, false);
    return true;
}
