#include "recorder/datatypes.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "recorder/checks/objects.h"
#include "recorder/lock.h"

/* The numbers of basic types fit in a byte. */
enum { MAX_BASIC = 256, MAX_SEQUENCES = 4096, MAX_RUNS = 64, MAX_LAYOUTS = 4096 };
enum { LONGEST_NAME = 256, MOST_SEQUENCE_BYTES = 1 << 30 };

struct sequence {
    uint64_t bytes;
    unsigned run_count;
    struct run {
        unsigned basic;
        uint64_t count;
    } runs[MAX_RUNS];
    char *name, *text;
};

uint64_t known_types[1 << KNOWN_TYPE_BITS], type_epoch;

/* Neither is ever freed, and a number is published only after its entry. */
static struct sequence *sequences[MAX_SEQUENCES];
static char *layouts[MAX_LAYOUTS];
static unsigned basic_count, struct_count, layout_count;
static struct map basics, structs, layout_numbers;

void reset_datatypes(void) {
    /* A new segment must be told the names again. */
    memset(known_types, 0, sizeof known_types);
    basics = structs = (struct map){0};
    basic_count = struct_count = 0;
}

const char *sequence_text(unsigned sequence) {
    return sequence != 0 ? sequences[sequence]->text : "";
}

const char *layout_text(unsigned layout) {
    return layouts[layout];
}

/* The caller holds the lock. */
static unsigned add_sequence(unsigned number, const struct sequence *made) {
    struct sequence *kept = sequences[number] = malloc(sizeof *kept);
    size_t length;
    FILE *text = kept != NULL ? (*kept = *made, open_memstream(&kept->text, &length)) : NULL;
    if (text == NULL)
        return 0;
    for (unsigned i = 0; i < kept->run_count; i++) {
        const struct sequence *basic = sequences[kept->runs[i].basic];
        fprintf(text, "%s%s:%" PRIu64 ":%" PRIu64, i > 0 ? "," : "", basic->name, basic->bytes,
                kept->runs[i].count);
    }
    return fclose(text) == 0 ? number : 0;
}

static unsigned basic_sequence(MPI_Datatype type, uint64_t bytes) {
    lock_tables();
    unsigned number = (unsigned)(uintptr_t)map_get(&basics, (uint64_t)type);
    unlock_tables();
    if (number != 0)
        return number;
    char name[LONGEST_NAME] = "";
    int length;
    REAL(Type_get_name)(type, name, &length);
    /* The program may have renamed it. */
    if (strncmp(name, "MPI_", 4) != 0 || strpbrk(name, ":,") != NULL)
        return 0;
    name_handle((uint64_t)type, name);
    lock_tables();
    struct sequence basic = {bytes, 1, {{basic_count + 1, 1}}, strdup(name)};
    if (basic.name != NULL && basic_count + 1 < MAX_BASIC)
        number = add_sequence(++basic_count, &basic);
    if (number != 0)
        map_put(&basics, (uint64_t)type, (void *)(uintptr_t)number);
    unlock_tables();
    return number;
}

static struct payload element_of(uint64_t bytes, uint64_t sequence) {
    if (sequence == 0 || bytes % sequences[sequence]->bytes != 0)
        return (struct payload){bytes, 1};
    return (struct payload){bytes, sequence << 48 | 2 * sequences[sequence]->bytes};
}

static RARE struct payload learn_basic_type(MPI_Datatype type, uint64_t bytes) {
    uint64_t sequence = basic_sequence(type, bytes);
    if (bytes < 256)
        __atomic_store_n(known_type(type),
                         (uint64_t)(uintptr_t)type << KNOWN_BITS | sequence << 8 | bytes,
                         __ATOMIC_RELAXED);
    return element_of(bytes, sequence);
}

NOINLINE __attribute__((flatten)) struct payload ask_about_type(MPI_Datatype type) {
    MPI_Count size = 0;
    if (probe.may_query && abi_is_datatype(type))
        REAL(Type_size_x)(type, &size);
    if (size <= 0)
        return NO_PAYLOAD;
    struct payload element = {(uint64_t)size, 1};
    lock_tables();
    struct live_object *made = find_type(type);
    if (made != NULL && made->references > 0) {
        if (UNLIKELY(made->element.bytes != element.bytes))
            made->element =
                element_of(element.bytes, made->element.bytes == 0 ? made->sequence : 0);
        element = made->element;
    }
    unlock_tables();
    return made == NULL && is_predefined((uint64_t)type) ? learn_basic_type(type, element.bytes)
                                                         : element;
}

unsigned sequence_of(MPI_Datatype type) {
    return sequence_in(elements_of(1, type).signature);
}

/* False if there is no room. */
static bool append(struct sequence *to, const struct sequence *part, uint64_t bytes) {
    uint64_t repeats = bytes / part->bytes, factor = part->run_count == 1 ? repeats : 1;
    for (uint64_t done = 0; done < repeats; done += factor) {
        for (unsigned i = 0; i < part->run_count; i++) {
            if (to->run_count == 0 || to->runs[to->run_count - 1].basic != part->runs[i].basic) {
                if (to->run_count == MAX_RUNS)
                    return false;
                to->runs[to->run_count++] = (struct run){part->runs[i].basic, 0};
            }
            to->runs[to->run_count - 1].count += part->runs[i].count * factor;
        }
    }
    to->bytes += bytes;
    return to->bytes <= MOST_SEQUENCE_BYTES;
}

static unsigned number_struct(const struct sequence *made) {
    uint64_t hash = 0;
    for (unsigned i = 0; i < made->run_count; i++)
        hash = hash_with(hash_with(hash, made->runs[i].basic), made->runs[i].count);
    lock_tables();
    unsigned number = (unsigned)(uintptr_t)map_get(&structs, hash);
    if (number == 0 && MAX_BASIC + struct_count < MAX_SEQUENCES &&
        (number = add_sequence(MAX_BASIC + struct_count++, made)) != 0)
        map_put(&structs, hash, (void *)(uintptr_t)number);
    unlock_tables();
    return number;
}

unsigned sequence_of_struct(const struct buffer *members, MPI_Count count) {
    struct sequence made = {0};
    unsigned only = 0;
    bool is_mixed = false, fits = true;
    for (int i = 0; i < count; i++) {
        struct payload member = elements_of(count_at(members, i), type_at(members, i));
        unsigned sequence = sequence_in(member.signature);
        if (member.bytes == 0)
            continue;
        if (sequence == 0)
            return 0;
        is_mixed |= only != 0 && only != sequence;
        only = sequence;
        fits = fits && append(&made, sequences[sequence], member.bytes);
    }
    return !is_mixed ? only : fits ? number_struct(&made) : 0;
}

RARE unsigned layout_at(const void *buffer, uint64_t bytes) {
    const struct array *array = probe.python != NULL ? probe.python->array_at(buffer) : NULL;
    if (array == NULL || array->layout[0] == '\0' || array->bytes != bytes)
        return 0;
    uint64_t hash = hash_text(array->layout);
    lock_tables();
    unsigned number = (unsigned)(uintptr_t)map_get(&layout_numbers, hash);
    if (number == 0 && layout_count + 1 < MAX_LAYOUTS &&
        (layouts[layout_count + 1] = strdup(array->layout)) != NULL)
        map_put(&layout_numbers, hash, (void *)(uintptr_t)(number = ++layout_count));
    unlock_tables();
    return number;
}
