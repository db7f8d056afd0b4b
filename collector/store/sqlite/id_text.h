/* Reads the integers in the store's JSON columns. The store writes them without spaces or signs, so
 * no JSON library is needed, and one would take most of a report's time. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

/* Skips one separator, such as a comma, and reads the digits that follow it. Returns false, and
 * leaves *text on the separator, if there are none. The text must end with a NUL. */
static inline bool id_text_next(const char **text, uint64_t *value)
{
    const char *at = *text;
    if (!*at || (unsigned)at[1] - '0' > 9)
        return false;
    uint64_t number = 0;
    for (unsigned digit; (digit = (unsigned)*++at - '0') <= 9;)
        number = number * 10 + digit;
    *value = number;
    *text = at;
    return true;
}
