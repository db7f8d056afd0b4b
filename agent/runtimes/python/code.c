/* CPython's source describes the formats of line tables in Objects/lnotab_notes.txt and, from 3.11
 * on, Objects/locations.md or InternalDocs/code_objects.md. Positions count bytes of bytecode. */
#include "agent/runtimes/python/code.h"

#include "agent/runtimes/python/layout.h"
#include "shared/base/buffer.h"

static void append_character(struct buffer *out, uint32_t code)
{
    /* Python keeps each byte of a file's name that is not UTF-8 as one of these surrogates. */
    if (code >= 0xdc80 && code <= 0xdcff) {
        buffer_append_byte(out, (uint8_t)code);
        return;
    }
    if (code == 0 || (code >= 0xd800 && code <= 0xdfff) || code > 0x10ffff)
        code = 0xfffd;
    unsigned extra = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    buffer_append_byte(out, (uint8_t)(extra ? 0xff80 >> extra | code >> 6 * extra : code));
    while (extra-- > 0)
        buffer_append_byte(out, 0x80 | (code >> 6 * extra & 0x3f));
}

/* Returns NULL if the text is empty or the width is not one of Python's. */
static char *decode_string(struct cursor text, uint64_t width)
{
    if ((width != 1 && width != 2 && width != 4) || text.left < width)
        return NULL;
    struct buffer out = {0};
    while (text.left >= width)
        append_character(&out, (uint32_t)cursor_uint(&text, width));
    return buffer_take_string(&out);
}

/* Before 3.10, each pair of bytes advances the position and then the line. */
static void decode_line_steps(struct cursor table, uint32_t line, bool is_cut,
                              struct runtime_function *out)
{
    uint32_t position = 0;
    while (table.left >= 2) {
        uint8_t size = cursor_u8(&table);
        if (size > 0)
            runtime_function_add_line(out, position, line);
        position += size;
        line += (uint32_t)(int8_t)cursor_u8(&table);
    }
    runtime_function_add_line(out, position, is_cut ? 0 : line);
}

/* In 3.10, each pair of bytes gives the size of a range and the change of line at its start. */
static void decode_line_ranges(struct cursor table, uint32_t line, struct runtime_function *out)
{
    uint32_t position = 0;
    while (table.left >= 2) {
        uint8_t size = cursor_u8(&table);
        int8_t change = (int8_t)cursor_u8(&table);
        bool has_line = change != INT8_MIN;
        if (has_line)
            line += (uint32_t)change;
        if (size > 0)
            runtime_function_add_line(out, position, has_line ? line : 0);
        position += size;
    }
    runtime_function_add_line(out, position, 0);
}

/* Reads a number with six bits in each byte, whose lowest bit is the sign. */
static uint32_t read_signed(struct cursor *table)
{
    uint64_t value = 0, byte = 64;
    for (unsigned shift = 0; byte & 64 && shift < 36; shift += 6) {
        byte = cursor_u8(table);
        value |= (byte & 63) << shift;
    }
    return (uint32_t)(value & 1 ? -(value >> 1) : value >> 1);
}

/* From 3.11 on, an entry's first byte has its top bit set, and gives its form and how many
 * instructions it covers. The bytes that give columns are skipped. */
static void decode_locations(struct cursor table, uint32_t line, struct runtime_function *out)
{
    enum {
        FORM_SAME_LINE = 10,
        FORM_NO_COLUMNS = 13,
        FORM_LONG = 14,
        FORM_NO_LINE = 15
    };
    uint32_t position = 0;
    while (table.left > 0) {
        unsigned head = cursor_u8(&table), form = head >> 3 & 15;
        if (!(head & 128))
            continue;
        if (form == FORM_NO_COLUMNS || form == FORM_LONG)
            line += read_signed(&table);
        else if (form >= FORM_SAME_LINE && form < FORM_NO_COLUMNS)
            line += form - FORM_SAME_LINE;
        if (table.failed)
            break;
        runtime_function_add_line(out, position, form == FORM_NO_LINE ? 0 : line);
        position += 2 * ((head & 7) + 1);
    }
    runtime_function_add_line(out, position, 0);
}

bool python_decode(const struct function_parts *parts, const struct cursor texts[WALK_TEXTS],
                   struct runtime_function *out)
{
    out->name = decode_string(texts[PYTHON_TEXT_NAME], parts->numbers[PYTHON_NUMBER_NAME_WIDTH]);
    out->file = decode_string(texts[PYTHON_TEXT_FILE], parts->numbers[PYTHON_NUMBER_FILE_WIDTH]);
    struct cursor table = texts[PYTHON_TEXT_LINES];
    uint32_t line = (uint32_t)parts->numbers[PYTHON_NUMBER_FIRST_LINE];
    if (parts->numbers[PYTHON_NUMBER_MINOR] >= 11)
        decode_locations(table, line, out);
    else if (parts->numbers[PYTHON_NUMBER_MINOR] == 10)
        decode_line_ranges(table, line, out);
    else
        decode_line_steps(table, line, table.left < parts->sizes[PYTHON_TEXT_LINES], out);
    return out->name != NULL;
}
