#include "collector/binaries/source_text.h"

#include "shared/base/text.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define MAX_LINE_BYTES 1000

static void append_latin_1(struct buffer *out, const uint8_t *line, size_t size)
{
    for (const uint8_t *at = line; at < line + size; at++) {
        if (*at >= 0x80)
            buffer_append_byte(out, 0xc0 | *at >> 6);
        buffer_append_byte(out, *at >= 0x80 ? 0x80 | (*at & 0x3f) : *at);
    }
}

static void add_line(struct source_text *text, const uint8_t *line, size_t size)
{
    struct buffer *out = &text->bytes;
    size_t start = ARRAY_PUSH(text->starts, out->size);
    text_append_utf8(out, line, size);
    if (out->size - start != size) { /* Some bytes were escaped. */
        out->size = start;
        append_latin_1(out, line, size);
    }
    if (out->size - start > MAX_LINE_BYTES) {
        for (out->size = start + MAX_LINE_BYTES; (out->data[out->size] & 0xc0) == 0x80;)
            out->size--;
        buffer_append_string(out, "...");
    }
    buffer_append_byte(out, 0);
}

bool source_text_parse(struct source_text *text, const struct buffer *file, struct error *err)
{
    text->bytes.size = text->starts.count = 0;
    if (file->size == 0)
        return true;
    const uint8_t *at = file->data, *end = at + file->size;
    if (memchr(at, 0, file->size))
        return error_set(err, ERROR_INPUT, "has NUL bytes, so it is not text, or is UTF-16");
    size_t mark_size = strlen(BYTE_ORDER_MARK);
    if (file->size >= mark_size && memcmp(at, BYTE_ORDER_MARK, mark_size) == 0)
        at += mark_size;
    while (at < end) {
        const uint8_t *line = at;
        while (at < end && *at != '\n' && *at != '\r')
            at++;
        add_line(text, line, (size_t)(at - line));
        at += at < end && *at == '\r';
        at += at < end && *at == '\n';
    }
    return true;
}

void source_text_deinit(struct source_text *text)
{
    buffer_deinit(&text->bytes);
    ARRAY_FREE(text->starts);
}
