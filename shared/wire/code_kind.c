#include "shared/wire/code_kind.h"

#include "shared/base/text.h"

static const struct { /* NOLINT(clang-analyzer-optin.performance.Padding): it has few rows. */
    unsigned traits;
    const char *module;
    enum language language;
} kinds[CODE_KIND_COUNT] = {
    [CODE_ELF] = {CODE_HAS_ID | CODE_HAS_BUILD_ID | CODE_NEEDS_FILE_TO_UNWIND |
                  CODE_MAY_USE_FRAME_POINTER},
    [CODE_KERNEL] = {CODE_IN_KERNEL | CODE_HAS_ID | CODE_HAS_BUILD_ID | CODE_TAKES_SYMBOL_LIST |
                         CODE_OFFSETS_FROM_TEXT,
                     "[kernel]"},
    [CODE_MODULE] = {CODE_IN_KERNEL | CODE_HAS_ID | CODE_HAS_BUILD_ID | CODE_TAKES_SYMBOL_LIST |
                     CODE_OFFSETS_FROM_TEXT},
    [CODE_ANONYMOUS] = {CODE_IS_JIT | CODE_HAS_ID | CODE_TAKES_SYMBOL_LIST |
                        CODE_MAY_USE_FRAME_POINTER},
    [CODE_JIT_FUNCTION] = {CODE_IS_JIT | CODE_IS_NAMED | CODE_MAY_USE_FRAME_POINTER, "[jit]"},
    [CODE_KERNEL_FUNCTION] = {CODE_IN_KERNEL | CODE_IS_NAMED, "[bpf]"},
    [CODE_UNKNOWN] = {0, "[unknown]"},
    [CODE_UNKNOWN_KERNEL] = {CODE_IN_KERNEL, "[unknown]"},
    [CODE_PYTHON] = {CODE_IS_RUNTIME | CODE_IS_NAMED, "[python]", LANGUAGE_PYTHON},
    [CODE_RUBY] = {CODE_IS_RUNTIME | CODE_IS_NAMED, "[ruby]", LANGUAGE_RUBY},
    [CODE_PHP] = {CODE_IS_RUNTIME | CODE_IS_NAMED, "[php]", LANGUAGE_PHP},
    [CODE_JAVA] = {CODE_IS_RUNTIME | CODE_IS_NAMED, "[java]", LANGUAGE_JAVA},
    [CODE_JAVASCRIPT] = {CODE_IS_RUNTIME | CODE_IS_NAMED, "[javascript]", LANGUAGE_JAVASCRIPT},
};

bool code_kind_has(enum code_kind kind, enum code_trait trait)
{
    return kinds[kind < CODE_KIND_COUNT ? kind : CODE_UNKNOWN].traits & trait;
}

enum frame_category code_kind_category(enum code_kind kind)
{
    if (code_kind_has(kind, CODE_IN_KERNEL))
        return FRAME_KERNEL;
    if (code_kind_has(kind, CODE_IS_RUNTIME))
        return FRAME_RUNTIME;
    return code_kind_has(kind, CODE_IS_JIT) ? FRAME_JIT : FRAME_USER;
}

const char *code_kind_module(enum code_kind kind)
{
    return kinds[kind < CODE_KIND_COUNT ? kind : CODE_UNKNOWN].module;
}

enum language code_kind_language(enum code_kind kind)
{
    return kinds[kind < CODE_KIND_COUNT ? kind : CODE_UNKNOWN].language;
}

enum code_kind code_kind_of_language(enum language language)
{
    for (enum code_kind kind = 0; kind < CODE_KIND_COUNT; kind++)
        if (language != LANGUAGE_NONE && kinds[kind].language == language)
            return kind;
    return CODE_UNKNOWN;
}

char *code_kind_expand_sql(const char *sql)
{
    static const struct {
        const char *name;
        enum code_trait trait;
    } placeholders[] = {
        {"{CODE_IN_KERNEL}", CODE_IN_KERNEL}, {"{CODE_IS_JIT}", CODE_IS_JIT},
        {"{CODE_HAS_ID}", CODE_HAS_ID},       {"{CODE_HAS_BUILD_ID}", CODE_HAS_BUILD_ID},
        {"{CODE_IS_NAMED}", CODE_IS_NAMED},   {"{CODE_IS_RUNTIME}", CODE_IS_RUNTIME},
    };
    struct buffer out = {0};
    while (*sql) {
        size_t i = 0;
        while (i < COUNT_OF(placeholders) &&
               !(*sql == '{' && text_starts_with(sql, placeholders[i].name)))
            i++;
        if (i == COUNT_OF(placeholders)) {
            buffer_append_byte(&out, (uint8_t)*sql++);
            continue;
        }
        sql += strlen(placeholders[i].name);
        size_t start = out.size;
        for (enum code_kind kind = 0; kind < CODE_KIND_COUNT; kind++)
            if (code_kind_has(kind, placeholders[i].trait))
                buffer_printf(&out, "%s%d", out.size == start ? "(" : ", ", kind);
        buffer_append_byte(&out, ')');
    }
    return buffer_take_string(&out);
}
