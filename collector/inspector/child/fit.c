/* Two files with code are compared by their instructions. A separate debug file has none, so there
 * the evidence is weaker: the sections must lie at the same addresses, and the debug file's
 * functions must agree with the other file's symbols and unwind tables. */
#include "collector/inspector/child/fit.h"

#include <elfutils/libdwelf.h>

#include "collector/inspector/cfi/cfi.h"
#include "shared/base/map.h"

/* The size that hand-written assembly gives a function may differ from that of its CFI. So a few
 * such functions are tolerated: up to one in this many. */
#define FUNCTIONS_PER_ODD_ONE 20

/* The functions in a file's symbol table. */
struct functions {
    struct map sizes;   /* address -> the size of the largest symbol there */
    struct map by_name; /* address and a hash of the name -> 1 */
    bool is_complete;   /* They come from .symtab, and not from .dynsym. */
};

static void functions_deinit(struct functions *functions)
{
    map_deinit(&functions->sizes);
    map_deinit(&functions->by_name);
}

static void read_functions(const struct elf_file *file, struct functions *functions)
{
    const struct elf_section *table = elf_file_section(file, ".symtab");
    struct cursor strings = {.failed = true};
    Elf_Data *symbols = NULL;
    if (table && table->header.sh_link < file->sections.count) {
        symbols = elf_getdata(table->handle, NULL);
        strings = elf_file_contents(file, file->sections.items[table->header.sh_link].name);
        functions->is_complete = true;
    } else {
        symbols = elf_file_dynamic_symbols(file, &strings);
    }
    GElf_Sym symbol;
    for (int i = 0; symbols && gelf_getsym(symbols, i, &symbol); i++) {
        struct cursor in = cursor_from(strings, symbol.st_name);
        const char *name = cursor_string(&in);
        if (GELF_ST_TYPE(symbol.st_info) != STT_FUNC || symbol.st_shndx == SHN_UNDEF ||
            symbol.st_size == 0 || in.failed)
            continue;
        uint64_t *size = map_slot(&functions->sizes, MAP_KEY(0, symbol.st_value));
        *size = MAX(*size, symbol.st_size);
        /* Only .symtab appends a symbol's version to its name. */
        uint64_t name_hash = map_key_of_bytes(name, strcspn(name, "@")).low;
        map_put(&functions->by_name, MAP_KEY(name_hash, symbol.st_value), 1);
    }
}

/* Returns false if the tables have a function at the same address, but under no common name. A
 * function that only one has proves nothing, because strip can remove some symbols and keep others.
 */
static bool names_agree(const struct functions *a, const struct functions *b)
{
    SCOPED(map) agreed = {0};
    MAP_EACH (item, &a->by_name)
        if (map_get(&b->by_name, item->key))
            map_put(&agreed, MAP_KEY(0, item->key.low), 1);
    MAP_EACH (item, &a->sizes)
        if (map_get(&b->sizes, item->key) && !map_get(&agreed, item->key))
            return false;
    return true;
}

static bool have_same_functions(const struct functions *a, const struct functions *b)
{
    MAP_EACH (item, &a->sizes)
        if (map_get(&b->sizes, item->key) != item->value)
            return false;
    return a->is_complete && b->is_complete && a->sizes.count == b->sizes.count &&
           a->sizes.count > 0;
}

/* Returns whether the functions start and end where the code's unwind tables say. */
static bool bounds_agree(const struct elf_file *code, const struct functions *functions)
{
    SCOPED(cfi) cfi = {0};
    cfi_read_eh_frame(&cfi, code);
    size_t compared = 0, odd = 0;
    MAP_EACH (item, &functions->sizes) {
        uint64_t start = item->key.low, end = start + item->value;
        const struct range *first = ranges_find(&cfi.functions, start);
        const struct range *last = ranges_find(&cfi.functions, end - 1);
        if (!first)
            continue;
        compared++;
        /* In assembly, a symbol can be a second entry into a function, or span several. */
        odd += first->start == start ? !last || last->end != end : first->end < end;
    }
    return odd * FUNCTIONS_PER_ODD_ONE <= compared;
}

/* patchelf moves the loader's tables and the notes, but never these. */
static bool has_fixed_address(const struct elf_section *section)
{
    static const char *const names[] = {".rodata", ".eh_frame", ".data"};
    bool is_fixed = elf_section_is_code(section);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        is_fixed |= strcmp(section->name, names[i]) == 0;
    return is_fixed && section->header.sh_size > 0;
}

static bool has_section(const struct elf_file *file, const struct elf_section *wanted)
{
    const GElf_Shdr *header = &wanted->header;
    if (file->sections.count == 0)
        return !elf_section_is_code(wanted) ||
               (elf_file_is_executable(file, header->sh_addr) &&
                elf_file_is_executable(file, header->sh_addr + header->sh_size - 1));
    bool has_name = false;
    ARRAY_EACH (section, file->sections) {
        if (section->header.sh_addr == header->sh_addr &&
            section->header.sh_size == header->sh_size)
            return true;
        has_name |= strcmp(section->name, wanted->name) == 0;
    }
    return !has_name && !elf_section_is_code(wanted);
}

static bool has_sections_of(const struct elf_file *file, const struct elf_file *other)
{
    ARRAY_EACH (section, other->sections)
        if (has_fixed_address(section) && !has_section(file, section))
            return false;
    return true;
}

static bool bytes_agree(const struct elf_file *a, const struct elf_file *b, uint64_t elf_addr,
                        uint64_t size)
{
    struct cursor left = elf_file_read(a, elf_addr), right = elf_file_read(b, elf_addr);
    return left.left >= size && right.left >= size &&
           (size == 0 || memcmp(left.at, right.at, size) == 0);
}

static bool instructions_agree(const struct elf_file *a, const struct elf_file *b)
{
    const struct elf_file *with_sections = a->sections.count > 0 ? a : b;
    ARRAY_EACH (section, with_sections->sections)
        if (elf_section_is_code(section) &&
            !bytes_agree(a, b, section->header.sh_addr, section->header.sh_size))
            return false;
    ARRAY_EACH (segment, a->segments)
        if (with_sections->sections.count == 0 && segment->is_executable &&
            !bytes_agree(a, b, segment->elf_addr, segment->size))
            return false;
    return true;
}

enum file_fit fit_compare(struct elf_file *file, struct elf_file *other, uint32_t other_crc)
{
    if (file->is_symbol_list || other->is_symbol_list ||
        file->header.e_machine != other->header.e_machine)
        return FIT_NO;
    /* A different CRC proves nothing, because dwz and objcopy rewrite debug files afterwards. */
    uint32_t linked_crc;
    if (dwelf_elf_gnu_debuglink(file->elf, &linked_crc) && linked_crc == other_crc)
        return FIT_PROVEN;
    bool both_have_code = file->has_code && other->has_code;
    if (both_have_code ? !instructions_agree(file, other)
                       : !has_sections_of(file, other) || !has_sections_of(other, file))
        return FIT_NO;

    SCOPED(functions) own = {0}, others = {0};
    read_functions(file, &own);
    read_functions(other, &others);
    if (!names_agree(&own, &others))
        return FIT_NO;
    if (have_same_functions(&own, &others))
        return FIT_PROVEN;
    if (both_have_code)
        return FIT_POSSIBLE;
    bool may_fit = (!file->has_code || bounds_agree(file, &others)) &&
                   (!other->has_code || bounds_agree(other, &own));
    return may_fit ? FIT_POSSIBLE : FIT_NO;
}
