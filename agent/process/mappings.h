/* The executable mappings of an address space. A forked process shares its parent's list until one
 * of them changes it. NULL is an empty list. One thread at a time. */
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
    size_t widest_gap;          /* The index of the mapping after the largest hole, or 0. */
};

struct mappings *mappings_share(struct mappings *mappings);
void mappings_release(struct mappings *mappings);

/* Adds a mapping, which replaces whatever it overlaps. The list takes a reference to its binary. */
void mappings_add(struct mappings **mappings, const struct mapping *added);

/* Returns the mask that removes the pointer-authentication signature from a code address. Kernels
 * use 36 to 52 address bits, and the highest mapping shows how many. arch may be NULL. */
uint64_t mappings_code_mask(const struct mappings *mappings, const struct arch *arch);

/* Returns the first mapping that ends above the address, or NULL. */
static inline const struct mapping *mappings_from(const struct mappings *mappings,
                                                  uint64_t runtime_addr)
{
    if (!mappings)
        return NULL;
    /* This binary search has no branches, because the CPU cannot predict them for the arbitrary
     * values that are looked up from a stack. */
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
