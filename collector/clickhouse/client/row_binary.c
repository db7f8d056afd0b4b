#include "collector/clickhouse/client/row_binary.h"

#include "shared/base/text.h"

const char *row_text(struct cursor text, struct buffer *room)
{
    room->size = 0;
    text_append_utf8(room, text.at, text.left);
    return buffer_string(room);
}

void sql_append_literal(struct buffer *sql, const char *text)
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
