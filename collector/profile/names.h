/* A set of strings, numbered from 0 in the order in which they were added. A zeroed struct is an
 * empty set. Use it from one thread at a time. */
#pragma once
#include <assert.h>

#include "shared/base/map.h"
#include "shared/base/memory.h"

struct names {
    ARRAY(char *) list;
    struct map numbers; /* Maps each string to its number plus one. */
};

/* Returns the number of the text, and first adds a copy of it if it is new. */
static inline uint32_t names_intern(struct names *names, const char *text)
{
    uint64_t *slot = map_slot(&names->numbers, map_key_of_string(text));
    if (*slot == 0) {
        ARRAY_PUSH(names->list, string_copy(text));
        *slot = names->list.count;
    }
    return (uint32_t)(*slot - 1);
}

static inline bool names_has(const struct names *names, const char *text)
{
    return map_get(&names->numbers, map_key_of_string(text)) != 0;
}

static inline const char *names_text(const struct names *names, uint32_t number)
{
    assert(names->list.items && number < names->list.count);
    return names->list.items[number];
}

/* Returns the set's own copy of the text, which stays valid until the set is released. */
static inline const char *names_copy(struct names *names, const char *text)
{
    return names_text(names, names_intern(names, text));
}

static inline void names_deinit(struct names *names)
{
    ARRAY_EACH (text, names->list)
        free(*text);
    ARRAY_FREE(names->list);
    map_deinit(&names->numbers);
}
