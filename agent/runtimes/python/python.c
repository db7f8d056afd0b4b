/* Recognises CPython, and decodes its code objects. */
#include <stdio.h>

#include "agent/runtimes/python/layout.h"
#include "agent/runtimes/runtime.h"
#include "shared/base/buffer.h"

static const struct python_layout layout_3_11 = {.runtime_interpreters = 40,
                                                 .interpreter_next = 0,
                                                 .interpreter_threads = 16,
                                                 .thread_next = 8,
                                                 .thread_id = 152,
                                                 .thread_cframe = 56,
                                                 .cframe_frame = 8,
                                                 .cframe_previous = 16,
                                                 .frame_previous = 48,
                                                 .frame_code = 32,
                                                 .frame_instruction = 56,
                                                 .frame_is_entry = 68,
                                                 .object_type = 8,
                                                 .code_name = 128,
                                                 .code_file = 112,
                                                 .code_lines = 136,
                                                 .code_first_line = 72,
                                                 .code_instructions = 184,
                                                 .string_length = 16,
                                                 .string_state = 32,
                                                 .string_ascii_data = 48,
                                                 .string_compact_data = 72,
                                                 .bytes_size = 16,
                                                 .bytes_data = 32};

static bool identify(const struct image *image, struct runtime_build *out)
{
    struct python_layout layout = layout_3_11;
    layout.runtime = image_address(image, "_PyRuntime");
    layout.loop = layout.runtime ? image_address(image, "_PyEval_EvalFrameDefault") : 0;
    if (!layout.loop)
        return false;
    layout.code_type = image_address(image, "PyCode_Type");
    layout.string_type = image_address(image, "PyUnicode_Type");
    uint32_t version = 0;
    uint64_t version_addr = image_address(image, "Py_Version");
    if (version_addr && image_read(image, version_addr, &version, sizeof version))
        snprintf(out->version, sizeof out->version, "%u.%u.%u", version >> 24, version >> 16 & 255,
                 version >> 8 & 255);
    if (version >> 16 != 0x030b)
        snprintf(out->problem, sizeof out->problem, "the agent does not know this version");
    _Static_assert(sizeof layout <= sizeof out->layout, "");
    memcpy(out->layout, &layout, sizeof layout);
    return true;
}

static char *decode_string(struct cursor text, uint64_t width)
{
    struct buffer out = {0};
    while (text.left >= width) {
        uint32_t code = (uint32_t)cursor_uint(&text, width);
        unsigned extra = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
        buffer_append_byte(&out, (uint8_t)(extra ? 0xff80 >> extra | code >> 6 * extra : code));
        while (extra-- > 0)
            buffer_append_byte(&out, 0x80 | (code >> 6 * extra & 0x3f));
    }
    return buffer_take_string(&out);
}

static uint32_t read_signed(struct cursor *table)
{
    uint64_t value = 0, byte = 64;
    for (unsigned shift = 0; byte & 64 && shift < 36; shift += 6)
        value |= ((byte = cursor_u8(table)) & 63) << shift;
    return (uint32_t)(value & 1 ? -(value >> 1) : value >> 1);
}

static void decode_lines(struct cursor table, uint32_t line, struct runtime_function *out)
{
    uint32_t position = 0;
    while (table.left > 0) {
        unsigned head = cursor_u8(&table), form = head >> 3 & 15;
        if (!(head & 128))
            continue;
        if (form == 13 || form == 14)
            line += read_signed(&table);
        else if (form >= 10 && form <= 12)
            line += form - 10;
        runtime_function_add_line(out, position, form == 15 ? 0 : line);
        position += 2 * ((head & 7) + 1);
    }
}

static bool decode(const struct function_parts *parts, const struct cursor texts[WALK_TEXTS],
                   struct runtime_function *out)
{
    out->name = decode_string(texts[PYTHON_TEXT_NAME], parts->numbers[PYTHON_NUMBER_NAME_WIDTH]);
    out->file = decode_string(texts[PYTHON_TEXT_FILE], parts->numbers[PYTHON_NUMBER_FILE_WIDTH]);
    decode_lines(texts[PYTHON_TEXT_LINES], (uint32_t)parts->numbers[PYTHON_NUMBER_FIRST_LINE], out);
    return true;
}

const struct runtime python_runtime = {"python", LANGUAGE_PYTHON, identify, decode};
