#include "base/map.h"

#include <stdlib.h>

static __attribute__((noinline, cold)) bool grow(struct map *map) {
    struct map larger = {.capacity = map->capacity ? 2 * map->capacity : 16, .count = map->count};
    larger.entries = calloc(larger.capacity, sizeof *larger.entries);
    if (larger.entries == NULL)
        return false;
    for (size_t i = 0; i < map->capacity; i++)
        if (map->entries[i].value != NULL)
            *map_place(&larger, map->entries[i].key) = map->entries[i];
    free(map->entries);
    *map = larger;
    return true;
}

bool map_put(struct map *map, uint64_t key, void *value) {
    /* Kept sparse: a search that goes past its first entry costs a mispredicted branch. */
    if (4 * map->count >= map->capacity && !grow(map))
        return false;
    struct map_entry *entry = map_place(map, key);
    map->count += entry->value == NULL;
    *entry = (struct map_entry){key, value};
    return true;
}

void *map_take(struct map *map, uint64_t key) {
    struct map_entry *entry = map->count != 0 ? map_place(map, key) : NULL;
    if (entry == NULL || entry->value == NULL)
        return NULL;
    void *value = entry->value;
    size_t mask = map->capacity - 1, hole = (size_t)(entry - map->entries);
    /* Close the hole with any later entry whose search passes over it. */
    for (size_t i = (hole + 1) & mask; map->entries[i].value != NULL; i = (i + 1) & mask) {
        if (((i - spread(map->entries[i].key)) & mask) >= ((i - hole) & mask)) {
            map->entries[hole] = map->entries[i];
            hole = i;
        }
    }
    map->entries[hole].value = NULL;
    map->count--;
    return value;
}

void map_clear(struct map *map) {
    free(map->entries);
    *map = (struct map){0};
}
