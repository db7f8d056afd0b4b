/* Parses the `locations` column of _stacks. The column is a JSON array of ids, and the store writes
 * it without spaces, so no JSON library is needed. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

/* Reads the next location id and advances *text past it. Returns false at the end, where *text
 * points to "]" if the array is well formed. */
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
