/* Interns strings under dense numbers from 0. All zeroes is an empty set. One thread at a time. */
#pragma once
#include <assert.h>

#include "shared/base/map.h"
#include "shared/base/memory.h"

struct names {
    ARRAY(char *) list;
    struct map numbers; /* Text to its number plus one. */
};

uint32_t names_intern(struct names *names, const char *text); /* Copies text. */
void names_deinit(struct names *names);

static inline bool names_has(const struct names *names, const char *text)
{
    return map_get(&names->numbers, map_key_of_string(text)) != 0;
}

static inline const char *names_text(const struct names *names, uint32_t number)
{
    assert(names->list.items && number < names->list.count);
    return names->list.items[number];
}
