/* A hash map from 64-bit keys to pointers. All zeros is an empty map. The caller locks. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct map_entry {
    uint64_t key;
    void *value;
};

struct map {
    struct map_entry *entries;
    size_t capacity, count;
};

static inline uint64_t spread(uint64_t key) {
    key *= UINT64_C(0x9e3779b97f4a7c15);
    return key ^ key >> 32;
}

/* An index into a table of 2 ** `bits` entries. */
static inline size_t hash_index(uint64_t key, int bits) {
    return key * UINT64_C(0x9e3779b97f4a7c15) >> (64 - bits);
}

static inline uint64_t hash_with(uint64_t hash, uint64_t value) {
    return spread(spread(hash + 1) + value);
}

static inline uint64_t hash_text(const char *text) {
    uint64_t hash = 0;
    for (; text != NULL && *text != '\0'; text++)
        hash = spread(hash + (unsigned char)*text);
    return hash;
}

/* The key's entry, or the empty one where it would go. The map must have entries. */
static inline struct map_entry *map_place(const struct map *map, uint64_t key) {
    for (size_t i = spread(key);; i++) {
        struct map_entry *entry = &map->entries[i & (map->capacity - 1)];
        if (entry->value == NULL || entry->key == key)
            return entry;
    }
}

static inline void *map_get(const struct map *map, uint64_t key) {
    return map->count != 0 ? map_place(map, key)->value : NULL;
}

/* False if there is no memory. The value must not be NULL. */
bool map_put(struct map *map, uint64_t key, void *value);
void *map_take(struct map *map, uint64_t key);
void map_clear(struct map *map);
