#include "collector/inspector/symbols/demangle.h"

#define HAVE_DECL_BASENAME 1 /* Without this, libiberty.h declares a conflicting basename. */
#include <libiberty/demangle.h>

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

bool demangle_is_mangled(const char *symbol)
{
    return text_starts_with(symbol, "_Z") || text_starts_with(symbol, "_R");
}

void demangle_append(struct buffer *out, const char *symbol, size_t length)
{
    AUTO_FREE char *name = string_copy_n(symbol, length);
    cut_clone_suffixes(name);
    if (demangle_is_mangled(name)) {
        size_t size_before = out->size;
        /* Rust is tried first, because names in its legacy mangling are also valid C++ names. */
        if (rust_demangle_callback(name, DMGL_NO_OPTS, append_piece, out))
            return;
        out->size = size_before;
        if (cplus_demangle_v3_callback(name, DMGL_ANSI, append_piece, out))
            return;
        out->size = size_before;
    }
    buffer_append_string(out, name);
}
