#include "collector/table/abbreviate.h"

#include <ctype.h>
#include <stdbool.h>
#include <string.h>

#define OPERATOR "operator"

/* Whether a '<' after this text opens arguments. Rust's "<T as Trait>::f" is better kept. */
static bool takes_arguments(const char *text, size_t length)
{
    size_t word = strlen(OPERATOR);
    return length > 0 && (isalnum((unsigned char)text[length - 1]) || text[length - 1] == '_') &&
           !(length >= word && memcmp(text + length - word, OPERATOR, word) == 0);
}

/* The '>' that closes the '<' at open, or NULL. */
static const char *find_closing(const char *open)
{
    size_t depth = 0;
    for (const char *at = open; *at; at++) {
        if (*at == '<')
            depth++;
        else if (*at == '>' && at[-1] != '-' && --depth == 0)
            return at;
    }
    return NULL;
}

void abbreviate_templates(char *text)
{
    size_t length = 0;
    bool is_balanced = true; /* Giving up keeps the time linear. */
    for (const char *at = text; *at;) {
        const char *next = at + 1;
        if (is_balanced && *at == '<' && takes_arguments(text, length)) {
            const char *closing = find_closing(at);
            is_balanced = closing != NULL;
            next = closing ?: next;
        }
        text[length++] = *at;
        at = next;
    }
    text[length] = '\0';
}

const char *abbreviate_scopes(const char *name, size_t bytes)
{
    const char *end = name + strlen(name), *scope;
    while ((size_t)(end - name) > bytes && (scope = strstr(name, "::")) && scope[2])
        name = scope + 2;
    return name;
}
