#include "collector/table/short_name.h"

#include <ctype.h>

#include "shared/base/text.h"

typedef ARRAY(const char *) scope_list;

static bool is_word_byte(char byte)
{
    return isalnum((unsigned char)byte) || byte == '_';
}

/* Returns the length of "->" or of an operator's name at `at`, or else 0. Their brackets open and
 * close nothing. Clang writes operator< with arguments as "operator<<int>". */
static size_t operator_length(const char *name, const char *at)
{
    static const char *const signs[] = {
        "<=>", "<<=", ">>=", "->*", "<<", ">>", "<=", ">=", "->", "<", ">", "()", "[]"};
    if (at[0] == '-' && at[1] == '>')
        return 2;
    const char *sign = *at == 'o' ? text_after(at, "operator") : NULL;
    if (!sign || is_word_byte(*sign) || (at > name && is_word_byte(at[-1])))
        return 0;
    if (text_starts_with(sign, "<<") && is_word_byte(sign[2]))
        return strlen("operator<");
    for (size_t i = 0; i < COUNT_OF(signs); i++)
        if (text_starts_with(sign, signs[i]))
            return strlen("operator") + strlen(signs[i]);
    return strlen("operator") + strspn(sign, "+-*/%^&|~!=,");
}

/* Returns the bracket that closes the one at `open`, or NULL. Within other brackets, < and > are
 * not counted, because they may compare. */
static const char *find_closing(const char *name, const char *open)
{
    int angles = 0, others = 0;
    for (const char *at = open; *at; at++) {
        size_t skipped = operator_length(name, at);
        if (skipped)
            at += skipped - 1;
        else if (strchr("([{", *at))
            others++;
        else if (strchr(")]}", *at))
            others--;
        else if (others == 0)
            angles += (*at == '<') - (*at == '>');
        if (angles == 0 && others == 0)
            return at;
    }
    return NULL;
}

/* Returns whether the bracket at `at` opens arguments or parameters. In "<T as Trait>::f",
 * "a::<impl T>::f", "(anonymous namespace)::f" and "pkg.(*T).f" it opens a scope instead. */
static bool opens_list(const char *name, const char *at, const char *operator_end)
{
    if (at == name)
        return false;
    if (at == operator_end || (at - 1 == operator_end && at[-1] == ' '))
        return true;
    if (*at == '<' && at[-1] == ':')
        return !text_starts_with(at, "<impl ");
    /* A tag may come between, as in "f[abi:cxx11]<int>". */
    return is_word_byte(at[-1]) || at[-1] == ']' || (*at == '(' && at[-1] == '>');
}

/* Empties in place the lists that begin with one of the brackets. The search stops at a bracket
 * that is not closed, so the time is linear. */
static void empty_lists(char *name, const char *brackets)
{
    AUTO_FREE char *whole = string_copy(name);
    const char *operator_end = NULL;
    bool is_balanced = true;
    for (const char *at = whole; *at;) {
        size_t length = operator_length(whole, at);
        const char *closing = NULL;
        if (length) {
            operator_end = at + length;
        } else if (is_balanced && strchr(brackets, *at) && opens_list(whole, at, operator_end)) {
            closing = find_closing(whole, at);
            is_balanced = closing != NULL;
        }
        name = mempcpy(name, at, MAX(length, 1));
        at = closing ?: at + MAX(length, 1);
    }
    *name = '\0';
}

void short_name_empty_templates(char *name)
{
    empty_lists(name, "<");
}

/* Returns the characters that end a scope besides "::". A native name without "::" may be Go's, but
 * not if it has a space, or is a module with an offset. */
static const char *separators_of(const char *name, bool has_language)
{
    if (has_language)
        return ".#\\";
    return strstr(name, "::") || strchr(name, ' ') || strstr(name, "+0x") ? "" : "./";
}

/* Lists where each scope of the name starts, and last the method. */
static scope_list list_scopes(const char *name, const char *separators)
{
    scope_list scopes = {0};
    ARRAY_PUSH(scopes, name);
    /* The rest of "operator std::string" is a type. */
    for (const char *at = name; at && *at && !text_starts_with(at, "operator ");) {
        size_t length = operator_length(name, at);
        if (length) {
            at += length;
        } else if (strchr("<([{", *at)) {
            at = find_closing(name, at);
        } else {
            length = text_starts_with(at, "::") ? 2 : strchr(separators, *at) != NULL;
            at += MAX(length, 1);
            if (length && *at && !text_starts_with(at, "<>"))
                ARRAY_PUSH(scopes, at);
        }
    }
    return scopes;
}

const char *short_name_method(const char *name)
{
    AUTO_FREE scope_list scopes = list_scopes(name, "");
    return scopes.items[scopes.count - 1];
}

/* Returns whether a scope is a lambda or a closure, as C++, Rust and Go compilers name them. */
static bool is_anonymous(const char *scope)
{
    const char *number = text_after(scope, "func") ?: text_after(scope, "$_") ?: scope;
    return *scope == '{' || isdigit((unsigned char)*number);
}

/* Returns the index of the last scope that the programmer named. */
static size_t last_named(const scope_list *scopes)
{
    size_t index = scopes->count - 1;
    if (index > 0 && text_starts_with(scopes->items[index], "operator()") &&
        is_anonymous(scopes->items[index - 1]))
        index--;
    while (index > 0 && is_anonymous(scopes->items[index]))
        index--;
    return index;
}

static char *drop_scopes(const char *name, bool has_language, struct name_room room)
{
    AUTO_FREE scope_list scopes = list_scopes(name, separators_of(name, has_language));
    size_t first = last_named(&scopes), last = scopes.count - 1;
    size_t left = room.width - MIN(room.width, room.width_of(room.ellipsis));
    const char *named = scopes.items[first];
    if (room.width_of(named) <= left) {
        while (first > 0 && room.width_of(scopes.items[first - 1]) <= left)
            first--;
        return string_format("%s%s", room.ellipsis, scopes.items[first]);
    }
    if (first + 1 >= last || room.width_of(named) <= room.width)
        return string_copy(named);
    /* The function that holds a lambda says more than the lambda's own name. */
    return string_format("%.*s%s%s", (int)(scopes.items[first + 1] - named), named, room.ellipsis,
                         scopes.items[last]);
}

char *short_name_create(const char *name, bool has_language, struct name_room room)
{
    AUTO_FREE char *text = string_copy(name);
    if (!has_language && room.width_of(text) > room.width)
        empty_lists(text, "<");
    if (!has_language && room.width_of(text) > room.width)
        empty_lists(text, "([");
    return room.width_of(text) <= room.width ? TAKE(text) : drop_scopes(text, has_language, room);
}
