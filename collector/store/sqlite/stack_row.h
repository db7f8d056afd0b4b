/* The locations of a row of _stacks: a JSON array, which as the store writes it is only digits and
 * punctuation. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

/* Reads the next id and moves past it. At the end of a sound array, text is left at "]". */
static inline bool stack_row_next(const char **text, uint64_t *location_id)
{
    const char *at = *text;
    if (*at != '[' && *at != ',')
        return false;
    *location_id = 0;
    for (unsigned digit; (digit = (unsigned)*++at - '0') <= 9;)
        *location_id = *location_id * 10 + digit;
    *text = at;
    return true;
}
