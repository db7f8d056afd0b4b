#include "collector/inspector/symbols/manglings.h"

#include <ctype.h>

#include "shared/base/text.h"

/* Fortran compilers put names into lower case, which leaves the capitals free for their marks. */
#define FORTRAN_NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyz0123456789_"

static bool is_upper(char letter)
{
    return letter >= 'A' && letter <= 'Z';
}

static bool is_lower(char letter)
{
    return letter >= 'a' && letter <= 'z';
}

static void append_until(struct buffer *out, const char *start, const char *end)
{
    buffer_append(out, start, (size_t)(end - start));
}

/* Returns where the "_123" before `end` starts, or `end` if there is no such number. */
static const char *before_number(const char *start, const char *end)
{
    const char *digits = end;
    while (digits > start && isdigit((unsigned char)digits[-1]))
        digits--;
    return digits < end && digits > start + 1 && digits[-1] == '_' ? digits - 1 : end;
}

/* Returns where the function's name starts, and sets *module_end. Returns NULL if nothing separates
 * the two. The separator is a dot from OCaml 5.1, a dollar sign in some later builds, and "__"
 * before 5.1. */
static const char *find_ocaml_function(const char *module, const char **module_end)
{
    *module_end = strchr(module, '.');
    if (*module_end)
        return *module_end + 1;
    /* A name never starts with a digit, so a dollar sign before one starts an escape. */
    *module_end = strchr(module, '$');
    if (*module_end && !isdigit((unsigned char)(*module_end)[1]))
        return *module_end + 1;
    /* Both kinds of name may contain "__". Only the name of a module starts with a capital. */
    *module_end = strstr(module, "__");
    for (const char *at = *module_end; at; at = strstr(at + 1, "__"))
        if (is_upper(at[2]))
            *module_end = strstr(at + 2, "__") ?: at;
    return *module_end ? *module_end + 2 : NULL;
}

/* Appends a name in which "$2b" or "$$2b" stands for the byte 0x2b. */
static bool append_ocaml_name(struct buffer *out, const char *at, const char *end)
{
    while (at < end) {
        uint8_t byte = (uint8_t)*at++;
        if (byte == '$') {
            at += *at == '$';
            if (end - at < 2 || !text_from_hex((char[]){at[0], at[1], '\0'}, &byte, 1) || !byte)
                return false;
            at += 2;
        }
        buffer_append_byte(out, byte);
    }
    return true;
}

bool mangling_append_ocaml(struct buffer *out, const char *symbol)
{
    const char *module = text_after(symbol, "caml"), *module_end;
    const char *name =
        module && is_upper(*module) ? find_ocaml_function(module, &module_end) : NULL;
    if (!name)
        return false;
    /* The compiler numbers every function but a module's `entry`. The number changes with any edit
     * of the file, so it is dropped, unless the function is anonymous and has nothing else. */
    const char *end = name + strlen(name), *name_end = before_number(name, end);
    if (name_end == end && strcmp(name, "entry") != 0)
        return false;
    if (name_end == name + strlen("fun") && text_starts_with(name, "fun"))
        name_end = end;

    /* Dune and the standard library call the module List of the library Stdlib Stdlib__List. */
    for (const char *at = module; at < module_end; at++) {
        bool is_separator = text_starts_with(at, "__") && is_upper(at[2]);
        buffer_append_byte(out, is_separator ? '.' : (uint8_t)*at);
        at += is_separator;
    }
    buffer_append_byte(out, '.');
    return append_ocaml_name(out, name, name_end);
}

bool mangling_append_gfortran(struct buffer *out, const char *symbol)
{
    const char *module = text_after(symbol, "__");
    const char *mark = module && is_lower(*module) ? strstr(module, "_MOD_") : NULL;
    /* A submodule is called MODULE.SUBMODULE. */
    if (!mark || module + strspn(module, FORTRAN_NAME_CHARACTERS ".") < mark)
        return false;
    const char *procedure = mark + strlen("_MOD_");
    append_until(out, module, mark);
    buffer_printf(out, "::%s", procedure);
    return is_lower(*procedure) || *procedure == '_';
}

/* Each name follows a letter: M for a module, S for a submodule, F for a procedure that contains
 * others, and P for the procedure itself. The main program is an F without a name. */
bool mangling_append_flang(struct buffer *out, const char *symbol)
{
    size_t start = out->size;
    for (const char *at = text_after(symbol, "_Q"); at && *at && strchr("MSFP", *at);) {
        char kind = *at++;
        size_t length = strspn(at, FORTRAN_NAME_CHARACTERS ".");
        if (length > 0 && out->size > start)
            buffer_append_string(out, kind == 'S' ? "." : "::");
        buffer_append(out, at, length);
        if (kind == 'P')
            return is_lower(*at) && at[length] == '\0';
        at += length;
    }
    return false;
}

/* _mp_ or _MP_ follows a module's name, and _IP_ that of a procedure which contains others. */
bool mangling_append_intel_fortran(struct buffer *out, const char *symbol)
{
    if (!is_lower(*symbol) || !text_ends_with(symbol, "_"))
        return false;
    size_t marks = 0;
    for (const char *at = symbol; at[1];) {
        bool is_mark =
            (marks == 0 && (text_starts_with(at, "_mp_") || text_starts_with(at, "_MP_"))) ||
            text_starts_with(at, "_IP_");
        if (is_mark && is_lower(at[4])) {
            buffer_append_string(out, "::");
            at += 4;
            marks++;
        } else {
            buffer_append_byte(out, (uint8_t)*at++);
        }
    }
    return marks > 0;
}

/* Appends a dot and one name, without the types of parameters that follow it after dollar signs. */
static void append_pascal_name(struct buffer *out, const char *name, const char *end)
{
    name += *name == '$'; /* Operators and other names that the compiler makes up start so. */
    if (name >= end)
        return;
    buffer_append_byte(out, '.');
    buffer_append(out, name, MIN(strcspn(name, "$"), (size_t)(end - name)));
}

/* The form is UNIT, then "$_$" and the scopes if there are any, then "_$$_" and the routine. Each
 * class among the scopes ends with "_$_". A program is a unit whose name starts with "P$". */
bool mangling_append_free_pascal(struct buffer *out, const char *symbol)
{
    const char *mark = is_upper(*symbol) ? strstr(symbol, "_$$_") : NULL;
    if (!mark)
        return false;
    const char *unit = text_after(symbol, "P$") ?: symbol, *scope = strstr(unit, "$_$");
    if (!scope || scope > mark)
        scope = mark;
    if (scope <= unit)
        return false;
    append_until(out, unit, scope);
    for (scope += strlen("$_$"); scope < mark;) {
        const char *end = memmem(scope, (size_t)(mark - scope), "_$_", 3) ?: mark;
        append_pascal_name(out, scope, end);
        scope = end + strlen("_$_");
    }
    const char *routine = mark + strlen("_$$_");
    append_pascal_name(out, routine, routine + strlen(routine));
    return *routine != '\0';
}
