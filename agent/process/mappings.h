/* The executable mappings of an address space. Forked processes share one list until either changes
 * it; NULL is an empty list. One thread at a time. */
#pragma once
#include "agent/process/binaries.h"
#include "shared/wire/arch.h"

struct mapping {
    uint64_t start, end, file_offset;
    struct binary *binary; /* NULL for generated code. */
};

struct mappings {
    unsigned references;
    ARRAY(struct mapping) list; /* Sorted and disjoint. */
    size_t widest_gap;          /* The index of the mapping after it, or 0. */
};

struct mappings *mappings_share(struct mappings *mappings);
void mappings_release(struct mappings *mappings);

/* Adds a mapping, which replaces whatever it overlaps, and holds its binary. */
void mappings_add(struct mappings **mappings, const struct mapping *added);

/* The bits of a signed code address that are the address. Kernels leave 36 to 52 of them, which
 * only the highest mapping tells. arch may be NULL. */
uint64_t mappings_code_mask(const struct mappings *mappings, const struct arch *arch);

/* The first mapping that ends above the address, or NULL. */
static inline const struct mapping *mappings_from(const struct mappings *mappings,
                                                  uint64_t runtime_addr)
{
    if (!mappings)
        return NULL;
    /* Stack words make the comparison unpredictable, so the search is free of branches. */
    const struct mapping *first = mappings->list.items;
    for (size_t count = mappings->list.count; count > 1; count -= count / 2)
        first = first[count / 2 - 1].end <= runtime_addr ? first + count / 2 : first;
    return first->end > runtime_addr ? first : NULL;
}

static inline const struct mapping *mappings_find(const struct mappings *mappings,
                                                  uint64_t runtime_addr)
{
    const struct mapping *mapping = mappings_from(mappings, runtime_addr);
    return mapping && mapping->start <= runtime_addr ? mapping : NULL;
}
