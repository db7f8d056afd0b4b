/* Reads the integers in the store's JSON columns. The store writes them without spaces or signs, so
 * no JSON library is needed, and one would take most of a report's time. */
#pragma once
#include <endian.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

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

/* Does the same for a text whose end is known. It converts up to seven digits at once, which takes
 * half the time when their number varies too much for the processor to predict. */
static inline bool id_text_next_short(const char **text, const char *end, uint64_t *value)
{
    const uint64_t each_byte = UINT64_C(0x0101010101010101);
    uint64_t word = 0;
    if (end - *text <= (long)sizeof(word))
        return id_text_next(text, value);
    memcpy(&word, *text + 1, sizeof(word));
    word = le64toh(word) ^ '0' * each_byte;
    uint64_t non_digits = (word | (word + (0x80 - 10) * each_byte)) & 0x80 * each_byte;
    unsigned digits = non_digits ? (unsigned)__builtin_ctzll(non_digits) / 8 : 0;
    if (digits == 0)
        return id_text_next(text, value);
    /* Neighbouring digits are combined into pairs, then into fours, and then into all eight. */
    word <<= 64 - 8 * digits;
    word = (word * 10 + (word >> 8)) & UINT64_C(0x00ff00ff00ff00ff);
    word = (word * 100 + (word >> 16)) & UINT64_C(0x0000ffff0000ffff);
    *value = (uint32_t)(word * 10000 + (word >> 32));
    *text += digits + 1;
    return true;
}
