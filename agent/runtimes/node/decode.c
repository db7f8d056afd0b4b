#include "agent/runtimes/node/decode.h"

#include <ctype.h>

#include "agent/runtimes/node/layout.h"
#include "shared/base/buffer.h"

static void append_character(struct buffer *out, uint32_t code)
{
    if (code == 0 || (code >= 0xd800 && code <= 0xdfff))
        code = 0xfffd;
    unsigned extra = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    buffer_append_byte(out, (uint8_t)(extra ? 0xff80 >> extra | code >> 6 * extra : code));
    while (extra-- > 0)
        buffer_append_byte(out, 0x80 | (code >> 6 * extra & 0x3f));
}

static void append_text(struct buffer *out, const struct function_parts *parts,
                        const struct cursor texts[WALK_TEXTS], unsigned index)
{
    size_t width = 1 + (parts->numbers[NODE_NUMBER_WIDE] >> index & 1);
    for (struct cursor text = texts[index]; text.left >= width;) {
        uint32_t code = (uint32_t)cursor_uint(&text, width);
        struct cursor rest = text;
        uint32_t low = cursor_u16(&rest);
        if (code >> 10 == 0xd800 >> 10 && low >> 10 == 0xdc00 >> 10) {
            code = 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff));
            text = rest;
        }
        append_character(out, code);
    }
}

/* Returns a URL without its user, password, query and fragment, which may hold secrets. */
static char *copy_public_parts(const char *url)
{
    const char *host = strstr(url, "://") + strlen("://");
    struct buffer out = {0};
    buffer_append(&out, url, (size_t)(host - url));
    const char *user_end = memrchr(host, '@', strcspn(host, "/?#"));
    host = user_end ? user_end + 1 : host;
    buffer_append(&out, host, strcspn(host, "?#"));
    return buffer_take_string(&out);
}

/* An ES module is named by a URL. That of a file becomes its path. A data URL is the module's whole
 * source, which must not leave the host. */
static char *file_of_script(const char *name)
{
    if (strncasecmp(name, "data:", strlen("data:")) == 0)
        return string_copy("data:");
    if (strncmp(name, "file:///", strlen("file:///")) != 0)
        return strstr(name, "://") ? copy_public_parts(name) : string_copy(name);
    struct buffer path = {0};
    for (const char *at = name + strlen("file://"); *at && *at != '?' && *at != '#'; at++) {
        if (*at == '%' && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2])) {
            buffer_append_byte(&path, (uint8_t)strtoul((char[]){at[1], at[2], 0}, NULL, 16));
            at += 2;
        } else {
            buffer_append_byte(&path, (uint8_t)*at);
        }
    }
    return buffer_take_string(&path);
}

bool node_decode(const struct function_parts *parts, const struct cursor texts[WALK_TEXTS],
                 struct runtime_function *out)
{
    if (parts->numbers[NODE_NUMBER_KIND] == NODE_REGEXP) {
        out->name = string_copy("(regular expression)");
        out->is_stub = true;
        return true;
    }
    SCOPED_BUFFER name = {0};
    for (unsigned i = 0; i < NODE_NAME_PIECES; i++) {
        append_text(&name, parts, texts, i);
        if (parts->numbers[NODE_NUMBER_DOTS] >> i & 1)
            buffer_append_byte(&name, '.');
    }
    if (parts->numbers[NODE_NUMBER_IS_CUT])
        buffer_append_string(&name, "…");
    out->name = name.size ? buffer_take_string(&name) : string_copy("(anonymous)");

    SCOPED_BUFFER script = {0};
    append_text(&script, parts, texts, NODE_FILE_TEXT);
    if (script.size)
        out->file = file_of_script(buffer_string(&script));
    return true;
}
