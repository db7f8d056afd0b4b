#include "shared/base/memory.h"

#include <malloc.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#define LEAST_HUGE_BYTES (4 * MIB)

static bool prefers_huge_pages;
static void (*on_exhaustion)(void);

static void *checked(void *block)
{
    if (!block) {
        if (on_exhaustion)
            on_exhaustion();
        fputs("farstack: out of memory\n", stderr);
        abort();
    }
    return block;
}

void memory_on_exhaustion(void (*handler)(void))
{
    on_exhaustion = handler;
}

void memory_prefer_huge_pages(void)
{
    prefers_huge_pages = true;
}

/* Asks the kernel to back a large allocation with huge pages. madvise must cover all of it, or the
 * kernel would split the mapping and realloc could no longer grow it in place. */
static void *advised(void *block, size_t bytes)
{
    if (prefers_huge_pages && bytes >= LEAST_HUGE_BYTES) {
        size_t lead = (uintptr_t)block % (size_t)sysconf(_SC_PAGESIZE);
        madvise((char *)block - lead, lead + malloc_usable_size(block), MADV_HUGEPAGE);
    }
    return block;
}

void *memory_zeroed(size_t count, size_t size)
{
    return advised(checked(calloc(MAX(count, 1), MAX(size, 1))), count * size);
}

void *memory_resize(void *block, size_t count, size_t size)
{
    return advised(checked(reallocarray(block, MAX(count, 1), MAX(size, 1))), count * size);
}

void *memory_copy(const void *bytes, size_t size)
{
    void *copy = checked(malloc(MAX(size, 1)));
    return size ? memcpy(copy, bytes, size) : copy;
}

void memory_drop(void *pointer_address)
{
    void *block;
    memcpy(&block, pointer_address, sizeof block);
    free(block);
}

char *string_copy(const char *text)
{
    return checked(strdup(text));
}

char *string_copy_n(const char *text, size_t length)
{
    return checked(strndup(length ? text : "", length));
}

char *string_vformat(const char *format, va_list args)
{
    char *text = NULL;
    return checked(vasprintf(&text, format, args) < 0 ? NULL : text);
}

char *string_format(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    char *text = string_vformat(format, args);
    va_end(args);
    return text;
}

void string_replace(char **slot, const char *text)
{
    char *copy = text ? string_copy(text) : NULL;
    free(*slot);
    *slot = copy;
}

void *array_grow(void *items, size_t *capacity, size_t wanted, size_t item_size)
{
    *capacity = MAX(wanted, *capacity + *capacity / 2 + 4);
    return memory_resize(items, *capacity, item_size);
}

size_t sorted_count_through(const void *items, size_t count, size_t item_size,
                            unsigned long long key)
{
    size_t low = 0;
    while (count > 0) {
        size_t half = count / 2;
        if (*(const uint64_t *)((const char *)items + (low + half) * item_size) <= key) {
            low += half + 1;
            count -= half + 1;
        } else {
            count = half;
        }
    }
    return low;
}

int sorted_compare(const void *left, const void *right)
{
    return COMPARE(*(const uint64_t *)left, *(const uint64_t *)right);
}
