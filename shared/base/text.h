/* String helpers, including the escaping that untrusted names need before they are shown. */
#pragma once
#include "shared/base/buffer.h"

/* Appends the bytes as valid UTF-8. NULs and bytes that are not UTF-8 are written as \xNN. */
void text_append_utf8(struct buffer *out, const void *bytes, size_t size);
char *text_copy_utf8(const void *bytes, size_t size);
/* Appends text as text_append_utf8 does, and also escapes control and direction characters, so that
 * the text can neither control a terminal nor make XML invalid. */
void text_append_printable(struct buffer *out, const char *text);

bool text_starts_with(const char *text, const char *prefix);
bool text_ends_with(const char *text, const char *suffix);
/* Returns what follows the prefix, or NULL if the text does not start with it. */
const char *text_after(const char *text, const char *prefix);
char *text_trim(char *text); /* Trims white space in place, and returns the new start. */
const char *text_basename(const char *path);

/* out must have room for 2 * size + 1 bytes. */
void text_to_hex(const uint8_t *bytes, size_t size, char *out);
/* Returns the number of bytes, or 0 if hex is malformed or needs more than capacity. */
size_t text_from_hex(const char *hex, uint8_t *out, size_t capacity);

/* Finds the word that a user most likely meant. Set `word`, then pass each candidate to
 * text_guess_consider. */
struct text_guess {
    const char *word;
    const char *best; /* NULL while nothing is close. */
    size_t distance;
};
void text_guess_consider(struct text_guess *guess, const char *candidate);
