/* Allocation, growing arrays, and locals that are freed when they leave scope.
 *
 * Every queue and cache has a budget, so a failed allocation means a bug or a dying machine. These
 * functions therefore abort rather than return NULL. */
#pragma once
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "shared/base/error.h"

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#ifndef MIN
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#endif
#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))
#define CACHE_LINE_BYTES 64
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)

/* Sanitizers reserve terabytes of address space, so a build with one cannot limit its memory. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define IS_SANITIZED true
#elif defined(__clang__)
#define IS_SANITIZED (__has_feature(address_sanitizer) || __has_feature(thread_sanitizer))
#else
#define IS_SANITIZED false
#endif

#define NEVER_NULL __attribute__((returns_nonnull))
void *memory_zeroed(size_t count, size_t size) NEVER_NULL;
void *memory_resize(void *block, size_t count, size_t size) NEVER_NULL;
void *memory_copy(const void *bytes, size_t size) NEVER_NULL;
char *string_copy(const char *text) NEVER_NULL;
char *string_copy_n(const char *text, size_t length) NEVER_NULL;
char *string_format(const char *format, ...) PRINTF_LIKE(1) NEVER_NULL;
char *string_vformat(const char *format, va_list args) NEVER_NULL;
/* Frees *slot and stores a copy of text, which may be NULL, in it. */
void string_replace(char **slot, const char *text);

/* Makes later large allocations use huge pages, which saves page faults in a short-lived process
 * that fills large arrays. Call it before starting any thread. */
void memory_prefer_huge_pages(void);
/* Has a failed allocation call the handler, which must end the process, instead of aborting. */
void memory_on_exhaustion(void (*handler)(void));

#define NEW(type) ((type *)memory_zeroed(1, sizeof(type)))
#define NEW_ARRAY(type, count) ((type *)memory_zeroed(count, sizeof(type)))

/* Declares a growing array. A zeroed one is empty. Pushing may move the items. */
#define ARRAY(...)              \
    struct {                    \
        __VA_ARGS__ *items;     \
        size_t count, capacity; \
    }
void *array_grow(void *items, size_t *capacity, size_t wanted, size_t item_size) NEVER_NULL;
#define ARRAY_RESERVE(array, wanted)                                                     \
    ((wanted) > (array).capacity                                                         \
         ? (void)((array).items = array_grow((array).items, &(array).capacity, (wanted), \
                                             sizeof(__typeof__(*(array).items))))        \
         : (void)0)
#define ARRAY_PUSH(array, ...) \
    (ARRAY_RESERVE(array, (array).count + 1), (array).items[(array).count++] = (__VA_ARGS__))
#define ARRAY_EACH(item, array)                            \
    for (__typeof__(*(array).items) *item = (array).items; \
         (item) && (item) < (array).items + (array).count; (item)++)
#define ARRAY_SORT(array, compare)                                                          \
    ((array).count > 1                                                                      \
         ? qsort((array).items, (array).count, sizeof(__typeof__(*(array).items)), compare) \
         : (void)0)
#define ARRAY_FREE(array) \
    (free((array).items), (array).items = NULL, (array).count = (array).capacity = 0)

/* Binary search over items that are sorted by a uint64_t first member. Returns how many of them
 * have a first member that is at most key. For sorted ranges, the last of those items is the only
 * one that can contain the key. */
size_t sorted_count_through(const void *items, size_t count, size_t item_size,
                            unsigned long long key);
int sorted_compare(const void *left, const void *right);
#define ARRAY_COUNT_THROUGH(array, key) \
    sorted_count_through((array).items, (array).count, sizeof(*(array).items), key)

/* OWNED(type) declares a pointer that type_destroy frees at the end of the scope, and SCOPED(type)
 * declares a struct that type_deinit releases. Initialise both where you declare them. */
#define OWNED(type) __attribute__((cleanup(type##_drop))) struct type *
#define DEFINE_OWNED(type)                               \
    static inline void type##_drop(struct type **object) \
    {                                                    \
        type##_destroy(*object);                         \
    }
#define SCOPED(type) __attribute__((cleanup(type##_deinit))) struct type

/* Returns a pointer and sets the variable to NULL, which passes ownership to the receiver. */
#define TAKE(pointer)                           \
    ({                                          \
        __typeof__(pointer) taken_ = (pointer); \
        (pointer) = NULL;                       \
        taken_;                                 \
    })

/* AUTO_FREE frees a malloc'd pointer at the end of the scope. It also works on an ARRAY, whose
 * first member is such a pointer. */
void memory_drop(void *pointer_address);
#define AUTO_FREE __attribute__((cleanup(memory_drop)))
