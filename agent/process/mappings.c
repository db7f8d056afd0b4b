#include "agent/process/mappings.h"

#define USUAL_CODE_MASK ((UINT64_C(1) << 48) - 1)

struct mappings *mappings_share(struct mappings *mappings)
{
    if (mappings)
        mappings->references++;
    return mappings;
}

void mappings_release(struct mappings *mappings)
{
    if (!mappings || --mappings->references > 0)
        return;
    ARRAY_EACH (mapping, mappings->list)
        binary_release(mapping->binary);
    ARRAY_FREE(mappings->list);
    free(mappings);
}

/* Returns a list that only the caller refers to, and copies the shared list if necessary. */
static struct mappings *make_private(struct mappings *shared)
{
    if (shared && shared->references == 1)
        return shared;
    struct mappings *copy = NEW(struct mappings);
    copy->references = 1;
    for (size_t i = 0; shared && i < shared->list.count; i++) {
        ARRAY_PUSH(copy->list, shared->list.items[i]);
        binary_hold(shared->list.items[i].binary);
    }
    mappings_release(shared);
    return copy;
}

static void find_widest_gap(struct mappings *mappings)
{
    const struct mapping *items = mappings->list.items;
    uint64_t widest = 0;
    mappings->widest_gap = 0;
    for (size_t i = 1; i < mappings->list.count; i++) {
        if (items[i].start - items[i - 1].end > widest) {
            widest = items[i].start - items[i - 1].end;
            mappings->widest_gap = i;
        }
    }
}

void mappings_add(struct mappings **mappings, const struct mapping *added)
{
    if (added->start >= added->end)
        return;
    const struct mapping *next = mappings_from(*mappings, added->start);
    /* The kernel reports JIT code again whenever its protection changes, which needs no update. */
    if (next && !next->binary && !added->binary && next->start <= added->start &&
        added->end <= next->end)
        return;

    *mappings = make_private(*mappings);
    struct mapping *items = (*mappings)->list.items;
    size_t count = (*mappings)->list.count, first = 0;
    while (first < count && items[first].end <= added->start)
        first++;
    size_t last = first;
    while (last < count && items[last].start < added->end)
        last++;

    /* The pieces replace the overlapped mappings, from index first up to but excluding last. */
    struct mapping pieces[3];
    size_t piece_count = 0;
    if (first < last && items[first].start < added->start) {
        pieces[piece_count] = items[first];
        pieces[piece_count++].end = added->start;
    }
    pieces[piece_count++] = *added;
    if (first < last && items[last - 1].end > added->end) {
        struct mapping rest = items[last - 1];
        rest.file_offset += added->end - rest.start;
        rest.start = added->end;
        pieces[piece_count++] = rest;
    }
    for (size_t i = 0; i < piece_count; i++)
        binary_hold(pieces[i].binary);
    for (size_t i = first; i < last; i++)
        binary_release(items[i].binary);
    (*mappings)->list.count = first + piece_count + (count - last);
    ARRAY_RESERVE((*mappings)->list, (*mappings)->list.count);
    items = (*mappings)->list.items;
    memmove(items + first + piece_count, items + last, (count - last) * sizeof *items);
    memcpy(items + first, pieces, piece_count * sizeof *items);
    find_widest_gap(*mappings);
}

uint64_t mappings_code_mask(const struct mappings *mappings, const struct arch *arch)
{
    if (!arch || !arch->signs_code_addresses || !mappings)
        return UINT64_MAX;
    /* If only a static program's low addresses are known, they do not reveal the address width. */
    uint64_t highest_addr = mappings->list.items[mappings->list.count - 1].end - 1;
    return highest_addr <= UINT32_MAX ? USUAL_CODE_MASK
                                      : UINT64_MAX >> __builtin_clzll(highest_addr);
}
