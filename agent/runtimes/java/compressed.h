/* HotSpot's compressed integers, which are the UNSIGNED5 coding of Pack200. */
#pragma once
#include "shared/base/cursor.h"

/* From Java 20 on, the coding leaves out the byte 0. */
static inline uint32_t java_read_unsigned(struct cursor *bytes, uint32_t excluded_bytes)
{
    uint32_t value = 0;
    for (unsigned shift = 0; shift <= 24; shift += 6) {
        uint32_t byte = cursor_u8(bytes);
        value += (byte - excluded_bytes) << shift;
        if (byte < 192)
            break;
    }
    return value;
}

/* Returns the value in two's complement. */
static inline uint32_t java_read_signed(struct cursor *bytes, uint32_t excluded_bytes)
{
    uint32_t value = java_read_unsigned(bytes, excluded_bytes);
    return value >> 1 ^ -(value & 1);
}
