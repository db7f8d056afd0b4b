#include "collector/inspector/symbols/demangle.h"

#define HAVE_DECL_BASENAME 1 /* Without this, libiberty.h declares a conflicting basename. */
#include <libiberty/demangle.h>

#include "collector/inspector/symbols/manglings.h"
#include "shared/base/text.h"

static const struct clone_suffix {
    const char *text;
    /* The suffix counts only with a number after it, as it could be in a Go name. */
    bool needs_number;
} clone_suffixes[] = {
    {".cold", false},       {".localalias", false}, {".part", true}, {".isra", true},
    {".constprop", true},   {".lto_priv", true},    {".llvm", true}, {".__uniq", true},
    {".specialized", true}, {".abi0", false},
};

/* If the text starts with a compiler's suffix such as ".isra.0", returns the rest, or else NULL. */
static const char *skip_clone_suffix(const char *text)
{
    for (size_t i = 0; i < COUNT_OF(clone_suffixes); i++) {
        const char *numbers = text_after(text, clone_suffixes[i].text);
        const char *rest = numbers;
        while (rest && rest[0] == '.' && rest[1] >= '0' && rest[1] <= '9')
            rest += 1 + strspn(rest + 1, "0123456789");
        if (rest && (rest > numbers || !clone_suffixes[i].needs_number))
            return rest;
    }
    return NULL;
}

static void cut_clone_suffixes(char *name)
{
    for (char *dot = strchr(name, '.'); dot; dot = strchr(dot + 1, '.')) {
        const char *rest = dot;
        while (rest && *rest)
            rest = skip_clone_suffix(rest);
        if (rest && dot > name) {
            *dot = '\0';
            return;
        }
    }
}

static void append_piece(const char *text, size_t length, void *out)
{
    buffer_append(out, text, length);
}

/* GCC numbers a function that is nested in another, such as a contained Fortran procedure. A name
 * with more dots is left alone, because it may be Go's. */
static void cut_number(char *name)
{
    char *dot = strchr(name, '.');
    if (dot && dot > name && dot[1] && !dot[1 + strspn(dot + 1, "0123456789")])
        *dot = '\0';
}

static bool append_rust(struct buffer *out, const char *symbol)
{
    return (text_starts_with(symbol, "_Z") || text_starts_with(symbol, "_R")) &&
           rust_demangle_callback(symbol, DMGL_NO_OPTS, append_piece, out);
}

static bool append_cpp(struct buffer *out, const char *symbol)
{
    return text_starts_with(symbol, "_Z") &&
           cplus_demangle_v3_callback(symbol, DMGL_ANSI, append_piece, out);
}

/* Returns libiberty's name for a D symbol, which the caller frees, or NULL. */
static char *demangle_d(const char *symbol)
{
    /* An interface's thunk counts as a part of its method. gdc and ldc each have their own form. */
    const char *thunk = text_after(symbol, "_DTi") ?: text_after(symbol, "_DThn");
    const char *rest = text_after(symbol, "_D");
    if (thunk) {
        thunk += strspn(thunk, "0123456789");
        rest = text_after(thunk, "_D") ?: text_after(thunk, "_");
    }
    if (!rest)
        return NULL;
    AUTO_FREE char *copy = string_format("_D%s", rest);
    char *name = dlang_demangle(copy, DMGL_DLANG);
    if (name)
        return name;
    /* libiberty reads a parameter that is `return scope` only in the order `scope return`. */
    for (char *at = copy; (at = strstr(at, "NkM")); at += 3)
        memmove(at, (char[]){'M', 'N', 'k'}, 3);
    return dlang_demangle(copy, DMGL_DLANG);
}

/* libiberty always writes a D function's parameters, as in mill.turn!(int).turn(int) const. This
 * drops them and the attributes after them, and keeps the arguments of templates. */
static bool append_d(struct buffer *out, const char *symbol)
{
    AUTO_FREE char *name = demangle_d(symbol);
    if (!name)
        return false;
    size_t start = out->size;
    int depth = 0;
    bool is_skipping = false;
    for (const char *at = name; *at; at++) {
        if (depth == 0 && *at == '(')
            is_skipping = at == name || at[-1] != '!';
        else if (depth == 0 && *at == '.')
            is_skipping = false;
        depth += (*at == '(') - (*at == ')');
        if (!is_skipping)
            buffer_append_byte(out, (uint8_t)*at);
    }
    if (depth != 0) { /* A string among the template's arguments has a lone parenthesis. */
        out->size = start;
        buffer_append_string(out, name);
    }
    return true;
}

static void append_ada(struct buffer *out, const char *symbol)
{
    AUTO_FREE char *name = ada_demangle(symbol, DMGL_GNAT);
    if (name[0] != '<') {
        buffer_append_string(out, name);
        return;
    }
    /* libiberty puts a name that it cannot read in angle brackets. Those are of subprograms that
     * GNAT generates, such as mill__stoneIP, which initialises a record. */
    for (const char *at = symbol; *at; at++) {
        bool is_separator = at > symbol && text_starts_with(at, "__") && at[-1] != '_';
        buffer_append_byte(out, is_separator ? '.' : (uint8_t)*at);
        at += is_separator;
    }
}

typedef bool demangler(struct buffer *out, const char *symbol);

static bool try_demangler(demangler *append, struct buffer *out, const char *symbol)
{
    size_t size_before = out->size;
    if (append(out, symbol))
        return true;
    out->size = size_before;
    return false;
}

bool demangle_is_mangled(const char *symbol)
{
    if (symbol[0] != '_')
        return false;
    if (symbol[1] == 'D')
        return (symbol[2] >= '0' && symbol[2] <= '9') || strcmp(symbol, "_Dmain") == 0;
    if (symbol[1] == 'Q')
        return symbol[2] == 'M' || symbol[2] == 'F';
    return symbol[1] == 'Z' || symbol[1] == 'R' || (symbol[1] == '_' && strstr(symbol, "_MOD_"));
}

void demangle_append(struct buffer *out, const char *symbol, size_t length, enum mangling mangling)
{
    /* Rust is tried first, because names in its legacy mangling are also valid C++ names. */
    static demangler *const by_form[] = {
        append_rust,
        append_cpp,
        append_d,
        mangling_append_ocaml,
        mangling_append_flang,
        mangling_append_gfortran,
        mangling_append_free_pascal,
    };
    AUTO_FREE char *name = string_copy_n(symbol, length);
    cut_clone_suffixes(name);
    cut_number(name);
    if (mangling == MANGLING_GNAT) {
        append_ada(out, name);
        return;
    }
    if (mangling == MANGLING_INTEL_FORTRAN &&
        try_demangler(mangling_append_intel_fortran, out, name))
        return;
    for (size_t i = 0; i < COUNT_OF(by_form); i++)
        if (try_demangler(by_form[i], out, name))
            return;
    buffer_append_string(out, name);
}
