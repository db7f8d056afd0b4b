/* Strings, most of them other people's. */
#pragma once
#include "shared/base/buffer.h"

/* Appends the bytes as valid UTF-8 without NULs, writing each other byte as \xNN. */
void text_append_utf8(struct buffer *out, const void *bytes, size_t size);
char *text_copy_utf8(const void *bytes, size_t size);
/* The same, and control characters too, those for direction included, so that the text can neither
 * steer a terminal nor spoil XML. */
void text_append_printable(struct buffer *out, const char *text);

bool text_starts_with(const char *text, const char *prefix);
bool text_ends_with(const char *text, const char *suffix);
/* What follows the prefix, or NULL if text does not start with it. */
const char *text_after(const char *text, const char *prefix);
char *text_trim(char *text); /* In place. */
const char *text_basename(const char *path);

/* out holds 2 * size + 1 bytes. */
void text_to_hex(const uint8_t *bytes, size_t size, char *out);
/* Returns the number of bytes, or 0 if hex is malformed or needs more than capacity. */
size_t text_from_hex(const char *hex, uint8_t *out, size_t capacity);

/* Finds the candidate that a misspelt word most likely meant. */
struct text_guess {
    const char *word;
    const char *best; /* NULL while nothing is close. */
    size_t distance;
};
void text_guess_consider(struct text_guess *guess, const char *candidate);
