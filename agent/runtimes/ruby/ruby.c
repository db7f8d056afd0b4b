/* Recognises Ruby, and finds the variables that a walk starts from. */
#include <ctype.h>
#include <stdio.h>

#include "agent/runtimes/ruby/decode.h"
#include "agent/runtimes/ruby/layout.h"
#include "shared/base/text.h"

enum {
    MAX_CODE_BYTES = 256
};

/* A row holds from its release until the next row of the same series. */
static const struct release {
    unsigned major, minor, patch;
    struct ruby_offsets offsets;
} releases[] = {
#include "agent/runtimes/ruby/releases.inc"
};

static const struct release *find_release(const char *version)
{
    char *end;
    unsigned long major = strtoul(version, &end, 10);
    unsigned long minor = *end == '.' ? strtoul(end + 1, &end, 10) : 0;
    unsigned long patch = *end == '.' ? strtoul(end + 1, &end, 10) : 0;
    const struct release *found = NULL;
    for (size_t i = 0; i < sizeof releases / sizeof *releases && !*end; i++)
        if (releases[i].major == major && releases[i].minor == minor && releases[i].patch <= patch)
            found = &releases[i];
    return found;
}

/* Takes the version from a description such as "ruby 3.1.2p20 (2022-04-12 revision 4491bb740a)".
 * It keeps a suffix such as "preview1", so that no row matches. */
static bool read_version(const struct image *image, char *out, size_t size)
{
    char description[40] = "";
    uint64_t elf_addr = image_address(image, "ruby_description");
    if (!elf_addr || !image_read(image, elf_addr, description, sizeof description - 1))
        return false;
    const char *version = text_after(description, "ruby ");
    if (!version)
        return false;
    size_t length = strspn(version, "0123456789.");
    if (version[length] != 'p' || !isdigit((unsigned char)version[length + 1]))
        length = strspn(version, "0123456789.abcdefghijklmnopqrstuvwxyz");
    snprintf(out, size, "%.*s", (int)length, version);
    return true;
}

/* ruby_global_symbols starts with the number of built-in ids, and then has two null pointers. */
static bool holds_empty_symbol_table(const struct image *image, const struct ruby_offsets *at,
                                     uint64_t elf_addr)
{
    uint64_t words[3];
    return elf_addr % 8 == 0 && image_read(image, elf_addr, words, sizeof words) &&
           words[0] > at->last_operator_id && words[0] < 1024 && !(words[1] | words[2]);
}

/* Returns the address that the last four bytes of an instruction at `code + at` refer to. */
static uint64_t relative_target(const uint8_t *code, uint64_t code_addr, size_t at)
{
    int32_t distance;
    memcpy(&distance, code + at, sizeof distance);
    return code_addr + at + sizeof distance + (uint64_t)(int64_t)distance;
}

/* Looks for an operand relative to %rip that refers to ruby_global_symbols. */
static uint64_t find_symbol_table_in(const struct image *image, const struct ruby_offsets *at,
                                     uint64_t code_addr)
{
    uint8_t code[MAX_CODE_BYTES];
    if (!image_read(image, code_addr, code, sizeof code))
        return 0;
    for (size_t i = 1; i + sizeof(int32_t) <= sizeof code; i++) {
        uint64_t target = relative_target(code, code_addr, i);
        if ((code[i - 1] & 0xc7) == 5 && holds_empty_symbol_table(image, at, target))
            return target + 16; /* Its member `ids`. */
    }
    return 0;
}

/* The table is not exported. rb_id2str reads it, or else a function that it calls or jumps to. */
static uint64_t find_symbol_table(const struct image *image, const struct ruby_offsets *at)
{
    Elf64_Sym symbol;
    uint8_t code[MAX_CODE_BYTES];
    if (!image_symbol(image, "rb_id2str", &symbol) ||
        !image_read(image, symbol.st_value, code, sizeof code))
        return 0;
    uint64_t found = find_symbol_table_in(image, at, symbol.st_value);
    for (size_t i = 1; !found && i + sizeof(int32_t) <= MIN(symbol.st_size, sizeof code); i++)
        if (code[i - 1] == 0xe8 || code[i - 1] == 0xe9)
            found = find_symbol_table_in(image, at, relative_target(code, symbol.st_value, i));
    return found;
}

static void find_other_jit(const struct image *image, struct ruby_layout *layout)
{
    static const char *const names[] = {"mjit_call_p", "rb_rjit_call_p", "rb_zjit_entry"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        Elf64_Sym symbol;
        if (image_symbol(image, names[i], &symbol)) {
            layout->other_jit = symbol.st_value;
            layout->other_jit_mask = symbol.st_size == 1 ? UINT8_MAX : UINT64_MAX;
        }
    }
}

static void find_code(const struct image *image, struct ruby_layout *layout)
{
    uint64_t function_addr = image_address(image, "rb_thread_current");
    ARRAY_EACH (segment, image->headers.segments) {
        if (segment->p_type == PT_LOAD && function_addr - segment->p_vaddr < segment->p_memsz) {
            layout->code_start = segment->p_vaddr;
            layout->code_bytes = segment->p_memsz;
        }
    }
}

/* Returns why the frames cannot be read, or NULL. */
static const char *find_layout(const struct image *image, const char *version,
                               struct ruby_layout *layout)
{
    if (image->headers.file.e_machine != EM_X86_64)
        return "the agent reads Ruby only on x86-64";
    const struct release *release = find_release(version);
    if (!release)
        return "the agent does not know this version of Ruby; use a release from 3.1 on, and the "
               "newest agent";
    if (!thread_local_find(image, "rb_thread_current", &layout->context))
        return "the agent cannot find where this build of Ruby keeps the current thread; build "
               "Ruby with its default optimisation flags";
    layout->at = release->offsets;
    layout->symbol_table = find_symbol_table(image, &layout->at);
    layout->vm = image_address(image, "ruby_current_vm_ptr");
    layout->plain_class = image_address(image, "rb_eNoMatchingPatternError");
    find_other_jit(image, layout);
    find_code(image, layout);
    return NULL;
}

static bool identify(const struct image *image, struct runtime_build *out)
{
    if (!image_address(image, "rb_thread_current") ||
        !read_version(image, out->version, sizeof out->version))
        return false;
    struct ruby_layout layout = {0};
    const char *problem = find_layout(image, out->version, &layout);
    snprintf(out->problem, sizeof out->problem, "%s", problem ? problem : "");
    _Static_assert(sizeof layout <= sizeof out->layout, "");
    memcpy(out->layout, &layout, sizeof layout);
    return true;
}

const struct runtime ruby_runtime = {
    .name = "ruby", .language = LANGUAGE_RUBY, .identify = identify, .decode = ruby_decode};
