/* A byte string that grows as needed. A zeroed struct is an empty buffer. */
#pragma once
#include <stdint.h>

#include "shared/base/memory.h"

enum {
    VARINT_MAX_BYTES = 10
};

struct buffer {
    uint8_t *data;
    size_t size, capacity;
};

#define SCOPED_BUFFER SCOPED(buffer)

void buffer_deinit(struct buffer *buffer);
void buffer_append(struct buffer *buffer, const void *bytes, size_t size);
void buffer_append_string(struct buffer *buffer, const char *text);
void buffer_append_decimal(struct buffer *buffer, uint64_t value);
void buffer_printf(struct buffer *buffer, const char *format, ...) PRINTF_LIKE(2);
/* Returns the contents as a NUL-terminated string, which is valid until the buffer changes. */
char *buffer_string(struct buffer *buffer);
/* Returns the contents as a string that the caller frees, and leaves the buffer empty. */
char *buffer_take_string(struct buffer *buffer);

/* Makes room for extra bytes and returns where they go. The caller then increases buffer->size. */
static inline uint8_t *buffer_reserve(struct buffer *buffer, size_t extra)
{
    if (!buffer->data || buffer->capacity - buffer->size < extra)
        buffer->data = array_grow(buffer->data, &buffer->capacity, buffer->size + extra, 1);
    return buffer->data + buffer->size;
}

static inline void buffer_append_byte(struct buffer *buffer, uint8_t byte)
{
    *buffer_reserve(buffer, 1) = byte;
    buffer->size++;
}

/* Writes an unsigned LEB128 number and returns its end. out needs room for VARINT_MAX_BYTES. */
static inline uint8_t *varint_write(uint8_t *out, uint64_t value)
{
    for (; value >= 0x80; value >>= 7)
        *out++ = (uint8_t)(value | 0x80);
    *out++ = (uint8_t)value;
    return out;
}

static inline void buffer_append_varint(struct buffer *buffer, uint64_t value)
{
    uint8_t *end = varint_write(buffer_reserve(buffer, VARINT_MAX_BYTES), value);
    buffer->size = (size_t)(end - buffer->data);
}

/* Zigzag encoding turns a small positive or negative difference into a small unsigned number, so
 * that its varint is short. */
static inline uint64_t zigzag_encode(uint64_t difference)
{
    return (difference << 1) ^ (0 - (difference >> 63));
}

static inline uint64_t zigzag_decode(uint64_t encoded)
{
    return (encoded >> 1) ^ (0 - (encoded & 1));
}
