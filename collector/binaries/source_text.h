/* A source file as lines of UTF-8, however its author saved it. A zeroed struct has no lines. */
#pragma once
#include "shared/base/buffer.h"
#include "shared/base/error.h"

struct source_text {
    struct buffer bytes;
    ARRAY(size_t) starts;
};

/* Replaces the lines with those of a file. It drops a byte order mark, ends lines at LF, CRLF or CR
 * as compilers do, reads a line that is not UTF-8 as Latin-1, and cuts very long lines. It fails if
 * the file is not text. */
bool source_text_parse(struct source_text *text, const struct buffer *file, struct error *err);
void source_text_deinit(struct source_text *text);

/* `number` runs from 1 to starts.count. */
static inline const char *source_text_line(const struct source_text *text, size_t number)
{
    return (const char *)text->bytes.data + text->starts.items[number - 1];
}
