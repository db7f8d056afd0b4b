/* Writes and reads ClickHouse's RowBinary format. Integers are little-endian, and a string or an
 * array is preceded by its length as a varint. This file also quotes strings for SQL. */
#pragma once
#include "shared/base/buffer.h"
#include "shared/base/cursor.h"
#include "shared/base/text.h"

static inline void row_put_8(struct buffer *out, uint64_t value)
{
    buffer_append_byte(out, (uint8_t)value);
}

static inline void row_put_32(struct buffer *out, uint64_t value)
{
    uint32_t little = htole32((uint32_t)value);
    memcpy(buffer_reserve(out, sizeof little), &little, sizeof little);
    out->size += sizeof little;
}

static inline void row_put_64(struct buffer *out, uint64_t value)
{
    value = htole64(value);
    memcpy(buffer_reserve(out, sizeof value), &value, sizeof value);
    out->size += sizeof value;
}

static inline void row_put_double(struct buffer *out, double value)
{
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    row_put_64(out, bits);
}

static inline double row_take_double(struct cursor *row)
{
    uint64_t bits = cursor_u64(row);
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline void row_put_text(struct buffer *out, const char *text)
{
    size_t length = strlen(text);
    buffer_append_varint(out, length);
    buffer_append(out, text, length);
}

/* Reads a string, and returns a cursor over its bytes without copying them. */
static inline struct cursor row_take_text(struct cursor *row)
{
    return cursor_split(row, cursor_varint(row));
}

/* Copies a string into `scratch` as valid UTF-8. The copy is valid until the buffer is reused. */
static inline const char *row_text(struct cursor text, struct buffer *scratch)
{
    scratch->size = 0;
    text_append_utf8(scratch, text.at, text.left);
    return buffer_string(scratch);
}

/* Appends the text to a statement as a quoted and escaped string literal. */
static inline void sql_append_literal(struct buffer *sql, const char *text)
{
    buffer_append_byte(sql, '\'');
    for (const uint8_t *at = (const uint8_t *)text; *at; at++) {
        if (*at < ' ' || *at == '\'' || *at == '\\')
            buffer_printf(sql, "\\x%02x", *at);
        else
            buffer_append_byte(sql, *at);
    }
    buffer_append_byte(sql, '\'');
}

/* Returns the text as an SQL string, which the caller frees. */
static inline char *sql_copy_literal(const char *text)
{
    struct buffer literal = {0};
    sql_append_literal(&literal, text);
    return buffer_take_string(&literal);
}
