#include "collector/table/short_names.h"

#include <ctype.h>

#include "shared/base/text.h"

static bool is_word_character(char character)
{
    return isalnum((unsigned char)character) || character == '_';
}

/* If an operator's name such as "operator<<" starts at `at`, returns its end, and otherwise NULL.
 * The brackets in such a name open and close nothing. */
static const char *skip_operator(const char *at, bool follows_word)
{
    static const char *const symbols[] = {
        "<=>", "<<=", ">>=", "->*", "<<", ">>", "<=", ">=", "->", "()", "[]", "<", ">"};
    const char *symbol = *at == 'o' && !follows_word ? text_after(at, "operator") : NULL;
    if (!symbol || is_word_character(*symbol))
        return NULL;
    /* Some demanglers write no space in "operator< <char>". */
    if (text_starts_with(symbol, "<<") && is_word_character(symbol[2]))
        return symbol + 1;
    for (size_t i = 0; i < COUNT_OF(symbols); i++)
        if (text_starts_with(symbol, symbols[i]))
            return symbol + strlen(symbols[i]);
    return symbol + strspn(symbol, "+-*/%^&|~!=,");
}

/* Returns the bracket that closes the one at `open`, or NULL. Within parentheses, '<' and '>' may
 * be comparisons, so they do not count. */
static const char *find_closing(const char *open)
{
    size_t angles = 0, others = 0;
    for (const char *at = open; *at; at++) {
        const char *end = at == open ? NULL : skip_operator(at, is_word_character(at[-1]));
        if (end)
            at = end - 1;
        else if (strchr("([{", *at))
            others++;
        else if (strchr(")]}", *at) && others > 0)
            others--;
        else if (*at == '<' && others == 0)
            angles++;
        else if (*at == '>' && others == 0 && at[-1] != '-')
            angles--;
        if (angles == 0 && others == 0)
            return at;
    }
    return NULL;
}

/* Template arguments follow a word or an operator's name. Any other '<' is Rust's, as in
 * "<T as Trait>::f", where the brackets hold the useful part. */
void abbreviate_templates(char *text)
{
    size_t length = 0;
    bool takes_arguments = false;
    bool is_balanced = true; /* The search stops after an unclosed '<', so the time is linear. */
    for (const char *at = text; *at;) {
        const char *end = skip_operator(at, length > 0 && is_word_character(text[length - 1]));
        if (end) {
            end += text_starts_with(end, " <");
            while (at < end)
                text[length++] = *at++;
            takes_arguments = true;
            continue;
        }
        const char *closing = NULL;
        if (is_balanced && *at == '<' && takes_arguments) {
            closing = find_closing(at);
            is_balanced = closing != NULL;
        }
        takes_arguments = is_word_character(*at) || *at == ']'; /* As in "f[abi:cxx11]<int>". */
        text[length++] = *at;
        at = closing ?: at + 1;
    }
    text[length] = '\0';
}

/* Returns what follows the first scope, or NULL if the name has none. */
static const char *skip_scope(const char *name)
{
    for (const char *at = name; *at; at++) {
        const char *end = skip_operator(at, at != name && is_word_character(at[-1]));
        /* The scopes of a conversion's type are not the function's. */
        if (end && end[0] == ' ' && is_word_character(end[1]))
            return NULL;
        if (end)
            at = end - 1;
        else if (strchr("<([{", *at))
            at = find_closing(at);
        else if (at[0] == ':' && at[1] == ':' && at[2] && at[2] != '<') /* Rust has "f::<T>". */
            return at + 2;
        if (!at)
            break;
    }
    return NULL;
}

const char *abbreviate_scopes(const char *name, size_t max_bytes)
{
    const char *end = name + strlen(name);
    for (const char *rest; (size_t)(end - name) > max_bytes && (rest = skip_scope(name));)
        name = rest;
    return name;
}
