/* Turns the texts of a Java method into its name and line table. */
#include "agent/runtimes/java/compressed.h"
#include "agent/runtimes/java/sites.h"
#include "agent/runtimes/java/vm_structs.h"
#include "shared/base/buffer.h"

/* Appends text in the JVM's modified UTF-8, which encodes each half of a surrogate pair alone. */
static void append_text(struct buffer *out, struct cursor text)
{
    while (text.left > 0) {
        const uint8_t *at = text.at;
        if (text.left < 6 || at[0] != 0xed || at[1] >> 4 != 0xa || at[3] != 0xed ||
            at[4] >> 4 != 0xb) {
            buffer_append_byte(out, cursor_u8(&text));
            continue;
        }
        uint32_t point = 0x10000 + ((at[1] & 0xfU) << 16 | (at[2] & 0x3fU) << 10 |
                                    (at[4] & 0xfU) << 6 | (at[5] & 0x3fU));
        buffer_append_byte(out, (uint8_t)(0xf0 | point >> 18));
        for (int shift = 12; shift >= 0; shift -= 6)
            buffer_append_byte(out, 0x80 | (point >> shift & 0x3f));
        cursor_take(&text, 6);
    }
}

/* Cuts off a marker that is followed only by such digits, but for the marker's first bytes. */
static void cut_number(char *class, const char *marker, const char *digits, size_t kept_bytes)
{
    for (char *at = class; (at = strstr(at, marker)); at++) {
        const char *number = at + strlen(marker);
        if (*number && number[strspn(number, digits)] == '\0') {
            at[kept_bytes] = '\0';
            return;
        }
    }
}

/* A hidden class has its address in its name, and a lambda's class may have a serial number. Both
 * differ from run to run. */
static char *copy_class_name(struct cursor text)
{
    struct buffer out = {0};
    append_text(&out, text);
    char *class = buffer_take_string(&out);
    cut_number(class, "+0x", "0123456789abcdef", 0);
    cut_number(class, "/0x", "0123456789abcdef", 0);
    cut_number(class, "$$Lambda$", "0123456789", strlen("$$Lambda"));
    return class;
}

static int compare_positions(const void *left, const void *right)
{
    const struct line_run *a = left, *b = right;
    return a->position != b->position ? COMPARE(a->position, b->position)
                                      : COMPARE(a->line, b->line);
}

/* Each entry of the table holds the changes of the bytecode index and of the line. */
static void decode_lines(struct cursor table, uint32_t excluded_bytes, struct runtime_function *out)
{
    struct line_run run = {0};
    for (uint8_t byte; (byte = cursor_u8(&table)) != 0;) {
        run.position += byte == 0xff ? java_read_signed(&table, excluded_bytes) : byte >> 3U;
        run.line += byte == 0xff ? java_read_signed(&table, excluded_bytes) : byte & 7U;
        ARRAY_PUSH(out->lines, run);
    }
    if (table.failed)
        out->lines.count = 0;
    ARRAY_SORT(out->lines, compare_positions);
}

static bool decode(const struct function_parts *parts, const struct cursor texts[WALK_TEXTS],
                   struct runtime_function *out)
{
    for (enum java_text i = JAVA_TEXT_CLASS; i <= JAVA_TEXT_FILE; i++)
        if (texts[i].left > 0 ? memchr(texts[i].at, 0, texts[i].left) != NULL : i != JAVA_TEXT_FILE)
            return false;
    if (texts[JAVA_TEXT_DESCRIPTOR].at[0] != '(')
        return false;
    AUTO_FREE char *class = copy_class_name(texts[JAVA_TEXT_CLASS]);
    struct buffer text = {0};
    buffer_append_string(&text, class);
    buffer_append_byte(&text, '.');
    append_text(&text, texts[JAVA_TEXT_NAME]);
    out->name = string_copy(buffer_string(&text));
    for (char *slash = out->name; (slash = strchr(slash, '/'));)
        *slash = '.';
    append_text(&text, texts[JAVA_TEXT_DESCRIPTOR]);
    out->symbol = string_copy(buffer_string(&text));
    text.size = 0;
    append_text(&text, texts[JAVA_TEXT_FILE]);
    if (text.size > 0)
        out->file = string_copy(buffer_string(&text));
    buffer_deinit(&text);
    decode_lines(texts[JAVA_TEXT_LINES], (uint32_t)parts->numbers[JAVA_NUMBER_EXCLUDED_BYTES], out);
    return true;
}

const struct runtime java_runtime = {
    .name = "java",
    .language = LANGUAGE_JAVA,
    .identify = vm_structs_identify,
    .decode = decode,
    .complete = vm_structs_complete,
    .name_site = java_name_site,
    .free_state = free,
};
