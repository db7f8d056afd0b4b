/* Translates a POSIX extended regular expression, as glibc reads it, into PCRE2's syntax. */
#pragma once
#include "shared/base/buffer.h"

enum {
    PATTERN_MAX_NESTING = 250
};

struct translation {
    /* If this is set, the result is right only for names in ASCII. Otherwise it leaves character
     * classes and word boundaries to callouts, which pattern_callout_holds decides. */
    bool is_for_ascii;
    bool has_back_references;
    struct buffer text;
};

void translation_deinit(struct translation *translation);
/* Set is_for_ascii and zero the rest. A failure is an ERROR_USAGE. */
bool pattern_translate(const char *posix, struct translation *translation, struct error *err);

/* Returns a copy of the text with a backslash before the brackets that function names have and no
 * well-formed expression has, as in operator[], (*T).Method and {lambda()#1}. The caller frees it.
 */
char *pattern_escape_name_pieces(const char *text);

/* Returns whether the callout of that number succeeds at an offset in a name of valid UTF-8. */
bool pattern_callout_holds(unsigned number, const char *name, size_t offset);
