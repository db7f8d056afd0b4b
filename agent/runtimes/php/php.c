/* Recognises PHP, and names its functions. */
#include <ctype.h>
#include <stdio.h>

#include "agent/runtimes/php/versions.h"
#include "agent/runtimes/runtime.h"
#include "shared/base/buffer.h"

#define SEARCH_CHUNK_BYTES (64 * KIB)
#define MAX_SEARCHED_BYTES (256 * MIB)

/* PHP exports no variable that holds its version, but has it among its string constants. */
struct constants {
    char version[32];  /* From the header that it sends, such as "8.2.1". */
    char build_id[32]; /* What an extension must match, such as "20220829,NTS". */
};

/* Copies the rest of the first string that starts with the prefix and a digit, if `out` is empty.
 */
static void find_constant(const char *bytes, size_t size, const char *prefix, char out[32])
{
    const char *end = bytes + size;
    size_t prefix_size = strlen(prefix);
    while (!*out && (bytes = memmem(bytes, (size_t)(end - bytes), prefix, prefix_size))) {
        bytes += prefix_size;
        size_t length = 0, room = MIN((size_t)(end - bytes), 32);
        while (length < room && isgraph((unsigned char)bytes[length]))
            length++;
        if (length < room && !bytes[length] && isdigit((unsigned char)*bytes) &&
            strpbrk(bytes, ".,"))
            memcpy(out, bytes, length + 1);
    }
}

static struct constants find_constants(const struct image *image)
{
    enum {
        OVERLAP_BYTES = 64
    }; /* A constant may straddle two chunks. */
    struct constants found = {0};
    AUTO_FREE char *chunk = memory_resize(NULL, 1, SEARCH_CHUNK_BYTES + OVERLAP_BYTES);
    uint64_t searched_bytes = 0;
    /* Linkers that give constants a segment of their own put it after the code. */
    for (size_t i = image->headers.segments.count; i-- > 0;) {
        const Elf64_Phdr *segment = &image->headers.segments.items[i];
        if (segment->p_type != PT_LOAD || segment->p_flags & PF_W)
            continue;
        for (uint64_t offset = 0; offset < segment->p_filesz; offset += SEARCH_CHUNK_BYTES) {
            size_t size = MIN(segment->p_filesz - offset, SEARCH_CHUNK_BYTES + OVERLAP_BYTES);
            searched_bytes += size;
            if ((*found.version && *found.build_id) || searched_bytes > MAX_SEARCHED_BYTES ||
                !file_part_read(image->file, chunk, size, segment->p_offset + offset))
                return found;
            find_constant(chunk, size, "X-Powered-By: PHP/", found.version);
            find_constant(chunk, size, "API4", found.build_id);
        }
    }
    return found;
}

/* PHP keeps its structs unchanged as long as the API number is. A snapshot of the next series may
 * still have the old number, so the series must match too. */
static const struct php_version *find_version(const struct constants *constants)
{
    for (size_t i = 0; i < sizeof php_versions / sizeof *php_versions; i++) {
        const struct php_version *known = &php_versions[i];
        size_t length = strlen(known->series);
        if (strncmp(constants->version, known->series, length) == 0 &&
            constants->version[length] == '.' &&
            strtoul(constants->build_id, NULL, 10) == known->api_number)
            return known;
    }
    return NULL;
}

/* Finds the variable that points to a thread's storage. For the sake of its JIT, PHP has a function
 * that loads the variable's offset into rax, from the GOT or as a constant. With musl that function
 * returns 0, and any other that reads the globals shows where the variable is. */
static bool find_storage(const struct image *image, struct thread_local_variable *out)
{
    static const uint8_t load_from_got[] = {0x48, 0x8b, 0x05}, load_constant[] = {0x48, 0xc7, 0xc0};
    enum {
        OPCODE_BYTES = 3,
        INSTRUCTION_BYTES = 7
    };
    Elf64_Sym symbol;
    uint8_t code[32];
    size_t size = 0;
    if (image->headers.file.e_machine == EM_X86_64 &&
        image_symbol(image, "tsrm_get_ls_cache_tcb_offset", &symbol) &&
        symbol.st_size <= sizeof code && image_read(image, symbol.st_value, code, symbol.st_size))
        size = symbol.st_size;
    for (size_t at = 0; at + INSTRUCTION_BYTES <= size; at++) {
        int32_t operand;
        memcpy(&operand, code + at + OPCODE_BYTES, sizeof operand);
        out->place = (uint64_t)(int64_t)operand;
        if (memcmp(code + at, load_constant, OPCODE_BYTES) == 0 && operand < 0) {
            out->model = THREAD_LOCAL_FIXED;
            return true;
        }
        if (memcmp(code + at, load_from_got, OPCODE_BYTES) == 0) {
            out->model = THREAD_LOCAL_OFFSET;
            out->place += symbol.st_value + at + INSTRUCTION_BYTES;
            return true;
        }
    }
    return thread_local_find(image, "zend_is_executing", out);
}

static bool identify(const struct image *image, struct runtime_build *out)
{
    struct php_layout layout = {.loop = image_address(image, "execute_ex")};
    if (!layout.loop || !image_address(image, "zend_execute_ex"))
        return false;
    layout.globals = image_address(image, "executor_globals");
    layout.globals_offset = image_address(image, "executor_globals_offset");
    layout.frameless_functions = image_address(image, "zend_flf_functions");

    struct constants constants = find_constants(image);
    snprintf(out->version, sizeof out->version, "%s", constants.version);
    const struct php_version *version = find_version(&constants);
    if (!version) {
        snprintf(
            out->problem, sizeof out->problem,
            "the agent knows only releases of PHP %s to %s; use one of those, or a newer agent",
            php_versions[0].series,
            php_versions[sizeof php_versions / sizeof *php_versions - 1].series);
        return true;
    }
    layout.offsets = version->offsets;
    if (!layout.globals && !(layout.globals_offset && find_storage(image, &layout.storage)))
        snprintf(out->problem, sizeof out->problem,
                 "the agent cannot find the threads of this thread-safe build; use a build without "
                 "--enable-zts");
    _Static_assert(sizeof layout <= sizeof out->layout, "");
    memcpy(out->layout, &layout, sizeof layout);
    return true;
}

static const char *top_level_name(uint64_t include)
{
    switch (include) {
    case PHP_EVAL:
        return "eval";
    case PHP_INCLUDE:
        return "include";
    case PHP_INCLUDE_ONCE:
        return "include_once";
    case PHP_REQUIRE:
        return "require";
    case PHP_REQUIRE_ONCE:
        return "require_once";
    default:
        return "{main}";
    }
}

/* Appends a text without its NULs. PHP can include code from a data: URL, which then is the name of
 * the file and part of the names of its closures and anonymous classes. Such a URL is cut off. */
static void append_text(struct buffer *out, struct cursor text)
{
    size_t start = out->size;
    while (text.left > 0) {
        uint8_t byte = cursor_u8(&text);
        if (byte)
            buffer_append_byte(out, byte);
    }
    const char *appended = buffer_string(out) + start;
    for (const char *url = appended; (url = strstr(url, "data:")); url++) {
        if (strchr(url, ',')) {
            out->size = start + (size_t)(url - appended) + strlen("data:");
            break;
        }
    }
}

static char *join_name(struct cursor class, struct cursor function)
{
    struct buffer out = {0};
    append_text(&out, class);
    if (class.left > 0)
        buffer_append_string(&out, "::");
    append_text(&out, function);
    return buffer_take_string(&out);
}

/* Returns a function's name without the place that PHP 8.4 adds to that of a closure. Earlier
 * versions add its namespace, which a class has already. */
static struct cursor shorten_closure(struct cursor function, bool has_class)
{
    static const char closure[] = "{closure}";
    const uint8_t *found = memmem(function.at, function.left, closure, strlen("{closure"));
    if (found && (has_class || found == function.at))
        return cursor_over(closure, strlen(closure));
    return function;
}

static bool decode(const struct function_parts *parts, const struct cursor texts[WALK_TEXTS],
                   struct runtime_function *out)
{
    struct cursor class = texts[PHP_TEXT_CLASS], function = texts[PHP_TEXT_NAME];
    out->positions_are_lines = true;
    if (texts[PHP_TEXT_FILE].left > 0)
        out->file = join_name((struct cursor){0}, texts[PHP_TEXT_FILE]);
    if (function.left == 0) {
        out->name = string_copy(top_level_name(parts->numbers[PHP_NUMBER_INCLUDE]));
        return parts->sizes[PHP_TEXT_NAME] == 0;
    }
    /* The name of an anonymous class goes on after a NUL, with its place. */
    struct cursor short_class = class;
    if (class.left > 0)
        short_class.left = strnlen((const char *)class.at, class.left);
    out->name = join_name(short_class, shorten_closure(function, class.left > 0));
    AUTO_FREE char *symbol = join_name(class, function);
    if (strcmp(symbol, out->name) != 0)
        out->symbol = TAKE(symbol);
    return true;
}

const struct runtime php_runtime = {"php", LANGUAGE_PHP, identify, decode};
