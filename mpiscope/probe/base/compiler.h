/* Short names for attributes, hints and atomic accesses. */
#pragma once

#define EXPORT __attribute__((visibility("default")))
#define UNUSED __attribute__((unused))
#define NOINLINE __attribute__((noinline))
#define RARE __attribute__((noinline, cold))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define STORE(place, value) __atomic_store_n(&(place), (value), __ATOMIC_RELEASE)
/* For a word that the executor reads at any time. It is stored whole, but in no certain order. */
#define STORE_RELAXED(place, value) __atomic_store_n(&(place), (value), __ATOMIC_RELAXED)
