#include "shared/base/text.h"

#include <ctype.h>

/* Returns the length of the UTF-8 character at the start, or 0 if it is NUL or ill-formed by table
 * 3-7 of the Unicode standard. libc's mbrtowc cannot be used, because it depends on the locale. */
static size_t character_length(const uint8_t *at, size_t left)
{
    uint8_t lead = at[0];
    if (lead < 0x80)
        return lead != 0;
    size_t length = lead < 0xc2 ? 0 : lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : lead < 0xf5 ? 4 : 0;
    if (length == 0 || length > left)
        return 0;
    uint8_t least = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    uint8_t most = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    if (at[1] < least || at[1] > most)
        return 0;
    for (size_t i = 2; i < length; i++)
        if ((at[i] & 0xc0) != 0x80)
            return 0;
    return length;
}

static bool is_control(const uint8_t *at, size_t length)
{
    static const struct {
        uint32_t first, last;
    } ranges[] = {
        {0x0000, 0x001f}, {0x007f, 0x009f}, /* Terminals take these as control codes. */
        {0x061c, 0x061c}, {0x200e, 0x200f}, /* These change the text's direction. */
        {0x2066, 0x2069}, {0x2028, 0x202e}, /* These change the direction or end a line. */
        {0xfffe, 0xffff},                   /* XML forbids these. */
    };
    uint32_t character = length == 1 ? at[0] : at[0] & 0x7fU >> length;
    if (character >= ' ' && character <= '~' && length == 1)
        return false;
    for (size_t i = 1; i < length; i++)
        character = character << 6 | (at[i] & 0x3fU);
    for (size_t i = 0; i < COUNT_OF(ranges); i++)
        if (character >= ranges[i].first && character <= ranges[i].last)
            return true;
    return false;
}

static void append_escaped(struct buffer *out, const uint8_t *at, size_t left, bool controls)
{
    while (left > 0) {
        size_t run = 0, length;
        while (run < left && (length = character_length(at + run, left - run)) > 0 &&
               !(controls && is_control(at + run, length)))
            run += length;
        buffer_append(out, at, run);
        if (run < left)
            buffer_printf(out, "\\x%02x", at[run++]);
        at += run;
        left -= run;
    }
}

void text_append_utf8(struct buffer *out, const void *bytes, size_t size)
{
    append_escaped(out, bytes, size, false);
}

char *text_copy_utf8(const void *bytes, size_t size)
{
    struct buffer text = {0};
    buffer_reserve(&text, size + 1);
    text_append_utf8(&text, bytes, size);
    return buffer_take_string(&text);
}

void text_append_printable(struct buffer *out, const char *text)
{
    append_escaped(out, (const uint8_t *)text, strlen(text), true);
}

const char *text_after(const char *text, const char *prefix)
{
    size_t length = strlen(prefix);
    return strncmp(text, prefix, length) == 0 ? text + length : NULL;
}

bool text_starts_with(const char *text, const char *prefix)
{
    return text_after(text, prefix) != NULL;
}

bool text_ends_with(const char *text, const char *suffix)
{
    size_t length = strlen(text), suffix_length = strlen(suffix);
    return length >= suffix_length && strcmp(text + length - suffix_length, suffix) == 0;
}

char *text_trim(char *text)
{
    while (isspace((unsigned char)*text))
        text++;
    size_t length = strlen(text);
    while (length > 0 && isspace((unsigned char)text[length - 1]))
        text[--length] = '\0';
    return text;
}

const char *text_basename(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash && slash[1] ? slash + 1 : path;
}

void text_to_hex(const uint8_t *bytes, size_t size, char *out)
{
    for (size_t i = 0; i < size; i++) {
        *out++ = "0123456789abcdef"[bytes[i] >> 4];
        *out++ = "0123456789abcdef"[bytes[i] & 15];
    }
    *out = '\0';
}

size_t text_from_hex(const char *hex, uint8_t *out, size_t capacity)
{
    size_t digits = strspn(hex, "0123456789abcdefABCDEF");
    if (hex[digits] != '\0' || digits % 2 != 0 || digits / 2 > capacity)
        return 0;
    for (size_t i = 0; i < digits / 2; i++)
        out[i] = (uint8_t)strtoul((char[]){hex[2 * i], hex[2 * i + 1], '\0'}, NULL, 16);
    return digits / 2;
}

void text_guess_consider(struct text_guess *guess, const char *candidate)
{
    size_t row[64]; /* The edit distance from each prefix of the word. */
    size_t length = strlen(guess->word);
    if (length >= COUNT_OF(row))
        return;
    for (size_t i = 0; i <= length; i++)
        row[i] = i;
    for (const char *at = candidate; *at; at++) {
        size_t diagonal = row[0]++;
        for (size_t i = 1; i <= length; i++) {
            size_t replace = diagonal + (tolower((unsigned char)guess->word[i - 1]) != *at);
            diagonal = row[i];
            row[i] = MIN(replace, MIN(row[i], row[i - 1]) + 1);
        }
    }
    size_t distance = row[length];
    if (distance <= MAX(2, length / 2) && (!guess->best || distance < guess->distance)) {
        guess->best = candidate;
        guess->distance = distance;
    }
}
