/* ClickHouse's RowBinary format: little-endian integers, and strings and arrays after their length
 * as a varint. Also its string literals. */
#pragma once
#include "shared/base/buffer.h"
#include "shared/base/cursor.h"

static inline void row_put_uint(struct buffer *out, uint64_t value, size_t bytes)
{
    value = htole64(value);
    memcpy(buffer_reserve(out, sizeof value), &value, sizeof value);
    out->size += bytes;
}

static inline void row_put_8(struct buffer *out, uint64_t value)
{
    row_put_uint(out, value, sizeof(uint8_t));
}

static inline void row_put_32(struct buffer *out, uint64_t value)
{
    row_put_uint(out, value, sizeof(uint32_t));
}

static inline void row_put_64(struct buffer *out, uint64_t value)
{
    row_put_uint(out, value, sizeof(uint64_t));
}

static inline void row_put_text(struct buffer *out, const char *text)
{
    size_t length = strlen(text);
    buffer_append_varint(out, length);
    buffer_append(out, text, length);
}

/* Splits a string off, without copying. */
static inline struct cursor row_take_text(struct cursor *row)
{
    return cursor_split(row, cursor_varint(row));
}

/* A copy as valid UTF-8, which lasts until the buffer is used again. */
const char *row_text(struct cursor text, struct buffer *room);

void sql_append_literal(struct buffer *sql, const char *text);
