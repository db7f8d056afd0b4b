/* Neither file says which runtime wrote it, so a name is recognised by its form alone. Each parser
 * gets a copy of the raw name, which it may cut up and overwrite even if it then declines. */
#include "collector/model/jit_name.h"

#include <ctype.h>

#include "shared/base/text.h"

#define DIGITS "0123456789"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

enum {
    MAX_NUMBER_DIGITS = 9,
};

/* Removes the prefix from the text, if it has it. */
static bool skip(char **text, const char *prefix)
{
    bool has_prefix = text_starts_with(*text, prefix);
    *text += has_prefix ? strlen(prefix) : 0;
    return has_prefix;
}

static bool cut_suffix(char *text, const char *suffix)
{
    bool has_suffix = text_ends_with(text, suffix);
    if (has_suffix)
        text[strlen(text) - strlen(suffix)] = '\0';
    return has_suffix;
}

/* Removes a separator and a number from the end of the text, if it ends with them. */
static bool cut_number(char *text, char separator, uint32_t *number)
{
    char *at = strrchr(text, separator);
    size_t digits = at ? strspn(at + 1, DIGITS) : 0;
    if (digits == 0 || digits > MAX_NUMBER_DIGITS || at[1 + digits])
        return false;
    *number = (uint32_t)strtoul(at + 1, NULL, 10);
    *at = '\0';
    return true;
}

/* Removes a prefix, a number and a separator from the start of the text. */
static bool skip_numbered(char **text, const char *prefix, const char *separator)
{
    if (!skip(text, prefix) || strspn(*text, DIGITS) == 0)
        return false;
    *text += strspn(*text, DIGITS);
    return skip(text, separator);
}

static bool skip_v8_tag(char **text)
{
    return skip(text, "JS:") || skip(text, "LazyCompile:") || skip(text, "Function:") ||
           skip(text, "InterpretedFunction:") || skip(text, "Eval:") || skip(text, "Script:");
}

/* Returns the space between a function's name and its script's. Both may have spaces of their own,
 * so this prefers one that comes before an absolute path or a URL. */
static char *find_v8_script(char *text)
{
    for (char *space = text + strlen(text); (space = memrchr(text, ' ', (size_t)(space - text)));)
        if (space[1] == '/' || text_starts_with(space + 1 + strspn(space + 1, LETTERS), "://"))
            return space;
    return strrchr(text, ' ');
}

/* JS:*turn /srv/mill.js:5:14, where older versions have other tags and no column. The tier is ~, ^,
 * + or *. An o before it marks on-stack replacement, and a ' after it code for one closure only. */
static bool parse_javascript(char *text, struct frame *frame)
{
    if (!skip_v8_tag(&text) || !cut_number(text, ':', &frame->line))
        return false;
    cut_number(text, ':', &frame->line);
    if (skip(&text, "o+") || skip(&text, "o*") || skip(&text, "+") || skip(&text, "*"))
        skip(&text, "'");
    else if (*text == '~' || *text == '^')
        text++;
    char *space = find_v8_script(text);
    if (!space)
        return false;
    *space = '\0';
    frame->function = *text ? text : "(anonymous)";
    frame->file = space + 1;
    frame->language = LANGUAGE_JAVASCRIPT;
    return true;
}

/* JS:turn-3-liftoff, where 3 is the function's index in its WebAssembly module. */
static bool parse_v8_wasm(char *text, struct frame *frame)
{
    uint32_t index;
    if (!skip_v8_tag(&text) || !(cut_suffix(text, "-liftoff") || cut_suffix(text, "-turbofan")))
        return false;
    frame->function = text;
    return cut_number(text, '-', &index);
}

/* Removes a marker and the digits that end a class's name, but for the marker's first bytes. */
static void remove_number(char *name, const char *marker, const char *digits, size_t kept_bytes)
{
    char *at = strstr(name, marker);
    char *method = at ? at + strlen(marker) + strspn(at + strlen(marker), digits) : NULL;
    if (method && *method == '.')
        memmove(at + kept_bytes, method, strlen(method) + 1);
}

/* A hidden class has its address in its name, and a lambda's class may have a serial number. Both
 * differ from run to run. */
static void remove_class_numbers(char *name)
{
    remove_number(name, "/0x", DIGITS "abcdef", 0);
    remove_number(name, ".0x", DIGITS "abcdef", 0);
    remove_number(name, "$$Lambda$", DIGITS, strlen("$$Lambda"));
}

/* long shop.Mill.turn(long, int[]), as HotSpot writes it. */
static bool parse_java_declaration(char *text, struct frame *frame)
{
    char *name = strchr(text, ' '), *parameters = strchr(text, '(');
    if (!name || !parameters || parameters < name || strpbrk(text, ":*&") ||
        strcmp(parameters + 1 + strcspn(parameters + 1, "()"), ")") != 0)
        return false;
    *parameters = '\0';
    /* Kotlin and Groovy allow spaces in the name of a method. */
    name++;
    if (name[strcspn(name, " .")] != '.')
        return false;
    remove_class_numbers(name);
    frame->function = name;
    frame->language = LANGUAGE_JAVA;
    return true;
}

/* Lshop/Mill;::turn, as JVMTI agents write it. The :: may be a dot or absent, and a signature and
 * (Mill.java:12) may follow. Some join the names of inlined methods, and those stay as they are. */
static bool parse_java_descriptor(char *text, struct frame *frame)
{
    char *class_end = text + strcspn(text, "; (:");
    if (!skip(&text, "L") || *class_end != ';' || class_end == text || strstr(text, "->") ||
        strchr(text, ' '))
        return false;
    char *method = class_end + 1, *place = strrchr(method, '(');
    if (place && cut_suffix(place, ")") && cut_number(place, ':', &frame->line))
        frame->file = place + 1;
    if (!skip(&method, "::"))
        skip(&method, ".");
    size_t length = strcspn(method, "(");
    if (length == 0)
        return false;
    *class_end = '.';
    memmove(class_end + 1, method, length);
    class_end[1 + length] = '\0';
    for (char *slash = text; (slash = strchr(slash, '/'));)
        *slash = '.';
    remove_class_numbers(text);
    frame->function = text;
    frame->language = LANGUAGE_JAVA;
    return true;
}

/* py::Mill.turn:/srv/mill.py */
static bool parse_python(char *text, struct frame *frame)
{
    if (!skip(&text, "py::"))
        return false;
    frame->function = strsep(&text, ":");
    frame->file = text;
    frame->language = LANGUAGE_PYTHON;
    return text != NULL;
}

/* [JIT] turn@mill.rb:5, or [JIT] Mill#turn in Ruby 3.3. An operator's name may end with an @. */
static bool parse_ruby(char *text, struct frame *frame)
{
    if (!skip(&text, "[JIT] "))
        return false;
    frame->function = text;
    frame->language = LANGUAGE_RUBY;
    char *at = strchr(text, '@');
    if (!at || !cut_number(at, ':', &frame->line))
        return strchr(text, '#') != NULL;
    at += at[1] == '@';
    *at = '\0';
    frame->file = at + 1;
    return true;
}

/* JIT$Mill::turn for a function, and TRACE-7$Mill::turn$12 for a trace that starts in it. Code
 * outside any function has its file's path for a name, and a stub's name starts with a second $. */
static bool parse_php(char *text, struct frame *frame)
{
    if (!skip(&text, "JIT$") &&
        !(skip_numbered(&text, "TRACE-", "$") && cut_number(text, '$', &frame->line)))
        return false;
    frame->function = text;
    frame->language = LANGUAGE_PHP;
    if (*text == '/') {
        frame->function = "{main}";
        frame->file = text;
    }
    /* PHP 8.4 adds a closure's place to its name. */
    char *closure = strstr(text, "{closure:");
    if (closure && *text != '/')
        memcpy(closure, "{closure}", sizeof "{closure}");
    return *text != '$';
}

/* instance void [Shop] Shop.Mill::Turn(int32)[OptimizedTier1], where [Shop] is the assembly. */
static bool parse_dotnet(char *text, struct frame *frame)
{
    char *tier = strrchr(text, ')'), *method = strstr(text, "::");
    char *parameters = method ? strchr(method, '(') : NULL;
    if (!tier || !parameters || (tier[1] && (tier[1] != '[' || !text_ends_with(tier, "]"))))
        return false;
    *parameters = '\0';
    for (char *at = text; (at = strstr(at, "] ")) && at < method; at++)
        frame->function = at + 2;
    return strstr(text, " [") != NULL;
}

/* Shop.Mill:Turn (int,string) */
static bool parse_mono(char *text, struct frame *frame)
{
    char *method = strchr(text, ':');
    char *parameters = method ? strstr(method, " (") : NULL;
    if (!parameters || strchr(method + 1, ':') || !text_ends_with(parameters, ")") ||
        text_starts_with(text, "RegExp"))
        return false;
    *parameters = '\0';
    frame->function = text;
    return true;
}

/* $lists:reverse/2, and $lists:reverse/2-CodeInfoPrologue for its first instructions. */
static bool parse_erlang(char *text, struct frame *frame)
{
    if (!skip(&text, "$") || !strchr(text, ':'))
        return false;
    cut_suffix(text, "-CodeInfoPrologue");
    const char *arity = strrchr(text, '/');
    frame->function = text;
    return arity && arity[1] && !arity[1 + strspn(arity + 1, DIGITS)];
}

/* TRACE_7::mill.lua:12. LuaJIT names no function, so the traces that start at a line count as one.
 */
static bool parse_luajit(char *text, struct frame *frame)
{
    frame->function = skip_numbered(&text, "TRACE_", "::") ? text : NULL;
    return true;
}

/* A jitdump's line is more exact than the name's, which is where the function starts. But a line in
 * another file belongs to a function that was inlined into this one. */
static void merge_places(struct frame *tidy, const struct frame *given)
{
    bool has_file = tidy->file && *tidy->file, is_given_file = given->file && *given->file;
    if (has_file && is_given_file && strcmp(tidy->file, given->file) != 0)
        return;
    tidy->file = has_file ? tidy->file : given->file;
    tidy->line = given->line ?: tidy->line;
}

/* Replaces the file: URL of an ES module by its path, if that is valid UTF-8. */
static void decode_file_url(char *url)
{
    if (!text_starts_with(url, "file:///"))
        return;
    SCOPED_BUFFER path = {0};
    for (const char *at = url + strlen("file://"); *at && *at != '?' && *at != '#'; at++) {
        uint8_t byte = (uint8_t)*at;
        if (*at == '%' && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2])) {
            text_from_hex((char[]){at[1], at[2], '\0'}, &byte, 1);
            at += 2;
        }
        buffer_append_byte(&path, byte);
    }
    AUTO_FREE char *valid = text_copy_utf8(path.data, path.size);
    if (strlen(valid) == path.size)
        memcpy(url, valid, path.size + 1);
}

struct frame jit_name_tidy(struct frame frame, struct buffer *storage)
{
    static bool (*const parsers[])(char *text, struct frame *frame) = {
        parse_javascript,
        parse_v8_wasm,
        parse_python,
        parse_ruby,
        parse_php,
        parse_java_declaration,
        parse_java_descriptor,
        parse_dotnet,
        parse_erlang,
        parse_luajit,
        parse_mono,
    };
    for (size_t i = 0; frame.function && i < COUNT_OF(parsers); i++) {
        storage->size = 0;
        buffer_append(storage, frame.function, strlen(frame.function) + 1);
        struct frame tidy = {.symbol = frame.function};
        if (parsers[i]((char *)storage->data, &tidy) && tidy.function && *tidy.function) {
            char *named_file = (char *)tidy.file; /* It lies in `storage`. */
            merge_places(&tidy, &frame);
            if (named_file)
                decode_file_url(named_file);
            return tidy;
        }
    }
    return frame;
}
