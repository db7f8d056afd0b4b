/* A cursor reads untrusted little-endian bytes without running past their end. Once a read fails,
 * `failed` stays set and all later reads return zero, so a parser can read a whole record and check
 * once before it uses the values. */
#pragma once
#include <endian.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

struct cursor {
    const uint8_t *at;
    size_t left;
    bool failed;
};

static inline struct cursor cursor_over(const void *bytes, size_t size)
{
    return (struct cursor){.at = bytes, .left = size};
}

static inline void cursor_fail(struct cursor *c)
{
    c->failed = true;
    c->left = 0;
}

/* Skips n bytes and returns where they start. Returns NULL if fewer are left. */
static inline const uint8_t *cursor_take(struct cursor *c, uint64_t n)
{
    if (c->failed || n > c->left) {
        cursor_fail(c);
        return NULL;
    }
    const uint8_t *start = c->at;
    if (n > 0)
        c->at += n;
    c->left -= n;
    return start;
}

static inline const uint8_t *cursor_take_array(struct cursor *c, uint64_t count, size_t item_size)
{
    if (count > c->left / item_size)
        cursor_fail(c);
    return cursor_take(c, count * item_size);
}

/* Returns a cursor over the bytes from that offset to the end. */
static inline struct cursor cursor_from(struct cursor whole, uint64_t offset)
{
    cursor_take(&whole, offset);
    return whole;
}

/* Skips n bytes and returns a cursor over just those bytes. */
static inline struct cursor cursor_split(struct cursor *c, uint64_t n)
{
    const uint8_t *start = cursor_take(c, n);
    return (struct cursor){.at = start, .left = c->failed ? 0 : n, .failed = c->failed};
}

static inline void cursor_read(struct cursor *c, void *out, size_t n)
{
    const uint8_t *start = cursor_take(c, n);
    if (start)
        memcpy(out, start, n);
    else
        memset(out, 0, n);
}

/* Reads an unsigned integer of up to eight bytes. */
static inline uint64_t cursor_uint(struct cursor *c, size_t bytes)
{
    uint64_t value = 0;
    cursor_read(c, &value, bytes);
    return value;
}

static inline uint8_t cursor_u8(struct cursor *c)
{
    return (uint8_t)cursor_uint(c, 1);
}

static inline uint16_t cursor_u16(struct cursor *c)
{
    return (uint16_t)cursor_uint(c, 2);
}

static inline uint32_t cursor_u32(struct cursor *c)
{
    return (uint32_t)cursor_uint(c, 4);
}

static inline uint64_t cursor_u64(struct cursor *c)
{
    return cursor_uint(c, 8);
}

/* Reads an unsigned LEB128 number. */
static inline uint64_t cursor_varint(struct cursor *c)
{
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 64 && c->left > 0; shift += 7) {
        uint8_t byte = *c->at++;
        c->left--;
        value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return value;
    }
    cursor_fail(c);
    return 0;
}

/* Reads an unsigned LEB128 number with fewer branches than cursor_varint. It is faster when the
 * lengths vary too much for the processor to predict. */
static inline uint64_t cursor_irregular_varint(struct cursor *c)
{
    uint32_t word = UINT32_MAX;
    if (c->left >= sizeof word)
        memcpy(&word, c->at, sizeof word);
    word = le32toh(word);
    uint32_t ends = ~word & 0x80808080;
    if (!ends)
        return cursor_varint(c);
    size_t size = (size_t)__builtin_ctz(ends) / 8 + 1;
    c->at += size;
    c->left -= size;
    word &= ends ^ (ends - 1);
    return (word & 0x7f) | (word >> 1 & 0x3f80) | (word >> 2 & 0x1fc000) | (word >> 3 & 0xfe00000);
}

/* Reads a varint, and fails the cursor unless it is less than limit. */
static inline uint32_t cursor_index(struct cursor *c, size_t limit)
{
    uint64_t value = cursor_varint(c);
    if (value < limit)
        return (uint32_t)value;
    cursor_fail(c);
    return 0;
}

/* Reads a NUL-terminated string. If the NUL is missing, it fails the cursor and returns "". */
static inline const char *cursor_string(struct cursor *c)
{
    const uint8_t *end = c->left ? memchr(c->at, 0, c->left) : NULL;
    const uint8_t *text = cursor_take(c, end ? (size_t)(end - c->at) + 1 : UINT64_MAX);
    return text ? (const char *)text : "";
}
