#include "collector/inspector/symbols/symbols.h"

#include <ctype.h>

#include "collector/inspector/symbols/languages.h"
#include "collector/inspector/symbols/plt.h"
#include "shared/base/sort.h"
#include "shared/base/text.h"

/* This bit of .gnu.version marks a version that is kept only for old programs. */
#define VERSION_HIDDEN 0x8000
/* An agent's symbol list may have gaps, so a symbol in it without a size covers at most this. */
#define MAX_LISTED_FUNCTION_BYTES (256 * KIB)

/* Converts an entry of an ELF symbol table. It sets only the fields that every such table has. */
static struct symbol symbol_of(const struct elf_file *file, const GElf_Sym *entry, const char *name)
{
    return (struct symbol){.start = elf_file_symbol_addr(file, entry),
                           .size = entry->st_size,
                           .name = name,
                           .is_ifunc = GELF_ST_TYPE(entry->st_info) == STT_GNU_IFUNC,
                           .is_global = GELF_ST_BIND(entry->st_info) == STB_GLOBAL};
}

static void add_table(struct symbols *symbols, const struct elf_file *file,
                      const struct elf_section *table)
{
    bool is_dynamic = table->header.sh_type == SHT_DYNSYM;
    const struct elf_section *version_section = elf_file_section(file, ".gnu.version");
    Elf_Data *versions =
        is_dynamic && version_section ? elf_getdata(version_section->handle, NULL) : NULL;
    Elf_Data *entries = elf_getdata(table->handle, NULL);
    GElf_Sym entry;
    for (int i = 1; gelf_getsym(entries, i, &entry); i++) {
        int type = GELF_ST_TYPE(entry.st_info);
        if ((type != STT_FUNC && type != STT_GNU_IFUNC && type != STT_NOTYPE) ||
            entry.st_shndx >= file->sections.count ||
            !elf_section_is_code(&file->sections.items[entry.st_shndx]))
            continue;
        /* arm64 marks runs of code and data with $x and $d, and some assemblers keep .L labels. */
        const char *name = elf_strptr(file->elf, table->header.sh_link, entry.st_name);
        if (!name || !name[0] ||
            (type == STT_NOTYPE && (name[0] == '$' || text_starts_with(name, ".L"))))
            continue;
        /* The name ends before an @, which starts an ELF symbol version. A Go name may contain an @
         * too, but only after a slash, so a name with a slash is kept whole. */
        size_t length = strcspn(name, "@/");
        if (name[length] == '/')
            length += strlen(name + length);
        GElf_Versym version = 0;
        if (versions)
            gelf_getversym(versions, i, &version);
        const GElf_Shdr *section = &file->sections.items[entry.st_shndx].header;
        struct symbol symbol = symbol_of(file, &entry, name);
        symbol.name_length = (uint32_t)length;
        symbol.is_exported = is_dynamic;
        symbol.is_old_version =
            (version & VERSION_HIDDEN) || (name[length] == '@' && name[length + 1] != '@');
        symbol.limit = section->sh_addr + section->sh_size;
        if (section->sh_addr != 0 && symbol.start >= section->sh_addr &&
            symbol.start < symbol.limit)
            ARRAY_PUSH(symbols->list, symbol);
    }
}

/* Adds the dynamic symbols of a file that has no section headers. */
static void add_dynamic(struct symbols *symbols, const struct elf_file *file)
{
    struct cursor strings = {0};
    Elf_Data *entries = elf_file_dynamic_symbols(file, &strings);
    GElf_Sym entry;
    for (int i = 1; gelf_getsym(entries, i, &entry); i++) {
        int type = GELF_ST_TYPE(entry.st_info);
        struct cursor text = cursor_from(strings, entry.st_name);
        const char *name = cursor_string(&text);
        if ((type != STT_FUNC && type != STT_GNU_IFUNC) || entry.st_shndx == SHN_UNDEF ||
            entry.st_size == 0 || !name[0])
            continue;
        struct symbol symbol = symbol_of(file, &entry, name);
        symbol.name_length = (uint32_t)strlen(name);
        symbol.is_exported = true;
        ARRAY_PUSH(symbols->list, symbol);
    }
}

/* Reads a hexadecimal number. It also consumes the next byte, and stores that byte in *after. */
static uint64_t read_hex(struct cursor *in, int *after)
{
    uint64_t value = 0;
    int digit = cursor_u8(in);
    for (; isxdigit(digit); digit = cursor_u8(in))
        value = value << 4 | (uint64_t)(digit <= '9' ? digit - '0' : (digit | 0x20) - 'a' + 10);
    *after = digit;
    return value;
}

/* Parses a line "OFFSET[+SIZE] TYPE NAME" of a symbol list into `symbols`. Ignores other lines. */
static void add_listed(struct symbols *symbols, struct cursor line)
{
    int after;
    uint64_t offset = read_hex(&line, &after);
    uint64_t size = after == '+' ? read_hex(&line, &after) : 0;
    uint8_t type = cursor_u8(&line);
    if (after != ' ' || cursor_u8(&line) != ' ' || line.left == 0)
        return;
    struct symbol symbol = {.start = offset, .size = size, .name = (const char *)line.at};
    symbol.name_length = (uint32_t)line.left;
    symbol.is_verbatim = type == 'J';
    symbol.is_global = type == 'T';
    symbol.limit = offset + MIN(MAX_LISTED_FUNCTION_BYTES, UINT64_MAX - offset);
    ARRAY_PUSH(symbols->list, symbol);
}

static void add_file(struct symbols *symbols, const struct elf_file *file)
{
    for (struct cursor text = file->bytes; file->is_symbol_list && text.left > 0;) {
        const uint8_t *end = memchr(text.at, '\n', text.left);
        add_listed(symbols, cursor_split(&text, end ? (size_t)(end - text.at) : text.left));
        cursor_u8(&text);
    }
    ARRAY_EACH (section, file->sections)
        if (section->header.sh_type == SHT_SYMTAB || section->header.sh_type == SHT_DYNSYM)
            add_table(symbols, file, section);
    if (file->sections.count == 0)
        add_dynamic(symbols, file);
}

static size_t leading_underscores(const struct symbol *symbol)
{
    size_t count = 0;
    while (count < symbol->name_length && symbol->name[count] == '_')
        count++;
    return count;
}

/* Returns whether a is a better name than b for the same address. Exported names win, so that the
 * chosen name does not change when a debug file adds local aliases. */
static bool is_better_alias(const struct symbol *a, const struct symbol *b)
{
    if (a->is_exported != b->is_exported)
        return a->is_exported;
    /* An ifunc's name wins over its resolver's, because PLT stubs are named after the ifunc. */
    if (a->is_ifunc != b->is_ifunc)
        return a->is_ifunc;
    if ((a->size == 0) != (b->size == 0))
        return a->size != 0;
    if (a->is_old_version != b->is_old_version)
        return b->is_old_version;
    if (leading_underscores(a) != leading_underscores(b))
        return leading_underscores(a) < leading_underscores(b);
    if (a->is_global != b->is_global)
        return a->is_global;
    if (a->name_length != b->name_length)
        return a->name_length < b->name_length;
    return memcmp(a->name, b->name, a->name_length) < 0;
}

/* Sorts the list, keeps the best symbol at each address, and drops labels inside functions. */
static void merge_aliases(struct symbols *symbols)
{
    RADIX_SORT(symbols->list, start);
    struct symbol *list = symbols->list.items;
    size_t kept = 0;
    uint64_t covered_end = 0;
    for (size_t i = 0; i < symbols->list.count;) {
        struct symbol best = list[i];
        uint64_t size = best.size;
        for (i++; i < symbols->list.count && list[i].start == best.start; i++) {
            size = MAX(size, list[i].size);
            if (is_better_alias(&list[i], &best))
                best = list[i];
        }
        best.size = size;
        if (size > 0 || best.start >= covered_end)
            list[kept++] = best;
        covered_end = MAX(covered_end, best.start + size);
    }
    symbols->list.count = kept;
}

void symbols_read(struct symbols *symbols, const struct elf_file *code,
                  const struct elf_file *names)
{
    add_file(symbols, code);
    if (names)
        add_file(symbols, names);
    merge_aliases(symbols);
    const struct symbol *list = symbols->list.items;
    for (size_t i = 0; i < symbols->list.count; i++) {
        uint64_t next = i + 1 < symbols->list.count ? list[i + 1].start : UINT64_MAX;
        uint64_t end = list[i].size ? list[i].start + list[i].size : MIN(next, list[i].limit);
        ranges_add(&symbols->ranges, list[i].start, end, i);
    }
    ranges_sort(&symbols->ranges);
    plt_add_stubs(symbols, code);
    if (!code->is_symbol_list)
        languages_mark_symbols(symbols, code, names);
}

void symbols_deinit(struct symbols *symbols)
{
    ARRAY_FREE(symbols->list);
    ranges_deinit(&symbols->ranges);
    ranges_deinit(&symbols->stubs);
}

const struct symbol *symbols_find(const struct symbols *symbols, uint64_t elf_addr)
{
    const struct range *range = ranges_find(&symbols->stubs, elf_addr);
    if (!range)
        range = ranges_find(&symbols->ranges, elf_addr);
    return range ? &symbols->list.items[range->value] : NULL;
}

uint64_t symbols_address_of(const struct elf_file *file, const char *name)
{
    const struct elf_section *table = elf_file_section(file, ".symtab");
    GElf_Sym entry;
    for (int i = 1; table && gelf_getsym(elf_getdata(table->handle, NULL), i, &entry); i++) {
        const char *found = elf_strptr(file->elf, table->header.sh_link, entry.st_name);
        if (found && strcmp(found, name) == 0)
            return elf_file_symbol_addr(file, &entry);
    }
    return 0;
}

size_t symbols_bytes(const struct symbols *symbols)
{
    return symbols->list.capacity * sizeof(struct symbol) + ranges_bytes(&symbols->ranges) +
           ranges_bytes(&symbols->stubs);
}
