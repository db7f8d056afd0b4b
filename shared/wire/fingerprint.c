#include "shared/wire/fingerprint.h"

#include <xxhash.h>

#include "shared/base/buffer.h"
#include "shared/base/files.h"
#include "shared/base/text.h"
#include "shared/wire/elf_headers.h"

enum {
    BLOCK_BYTES = 48 * 1024, /* A whole number of symbols, of either width. */
    NAME_WINDOW_BYTES = 2048,
    MAX_HASHED_NAME_BYTES = 256,
};

struct extent {
    uint64_t file_offset, size;
};

/* What a file's headers say about where its digest comes from. */
struct survey {
    ARRAY(struct extent) code;
    struct extent symbols, strings, mini_debuginfo;
    struct elf_digest digest; /* Without the hashes. */
    bool is_wide, is_debug_file;
};

static struct extent extent_of(const Elf64_Shdr *section)
{
    return (struct extent){section->sh_offset, section->sh_size};
}

static void survey_names(const struct elf_headers *headers, const Elf64_Shdr *section,
                         struct survey *survey)
{
    const char *name = elf_headers_section_name(headers, section);
    enum names_level level = NAMES_SYMBOLS;
    if (section->sh_type == SHT_SYMTAB && section->sh_link < headers->sections.count) {
        survey->symbols = extent_of(section);
        survey->strings = extent_of(&headers->sections.items[section->sh_link]);
    } else if (strcmp(name, ".gnu_debugdata") == 0) {
        survey->mini_debuginfo = extent_of(section);
    } else {
        bool is_dwarf = strcmp(name, ".debug_info") == 0 || strcmp(name, ".zdebug_info") == 0;
        level = is_dwarf ? NAMES_DWARF : NAMES_NONE;
    }
    survey->digest.level = MAX(survey->digest.level, level);
}

/* Sections are preferred to segments, because a code segment can also hold the ELF header and
 * padding, which strip rewrites. */
static void survey_sections(const struct elf_headers *headers, struct survey *survey)
{
    SCOPED_BUFFER shape = {0};
    bool has_code = false;
    ARRAY_EACH (section, headers->sections) {
        bool is_code = (section->sh_flags & SHF_ALLOC) && (section->sh_flags & SHF_EXECINSTR);
        if (is_code && section->sh_size > 0) {
            buffer_append_varint(&shape, section->sh_addr);
            buffer_append_varint(&shape, section->sh_size);
        }
        if (section->sh_type == SHT_NOBITS || section->sh_size == 0)
            continue;
        has_code |= is_code;
        /* Go's table and the exported names survive stripping, so they count as code. The hash
         * table stands for those names, because .dynstr also holds the run path, which installers
         * edit. */
        const char *name = elf_headers_section_name(headers, section);
        if (is_code || section->sh_type == SHT_GNU_HASH || text_ends_with(name, ".gopclntab"))
            ARRAY_PUSH(survey->code, extent_of(section));
        survey_names(headers, section, survey);
    }
    survey->is_debug_file = shape.size > 0 && !has_code;
    if (!has_code)
        survey->code.count = 0;
    if (shape.size > 0)
        survey->digest.layout =
            (uint32_t)(1 + XXH3_64bits(shape.data, shape.size) % FINGERPRINT_SHAPE);
}

/* Returns whether the file has a segment of code. */
static bool survey_segments(const struct elf_headers *headers, struct survey *survey)
{
    bool has_shape = survey->digest.layout != 0, has_code_segment = false;
    uint64_t free_offset = 0, placement = 0;
    ARRAY_EACH (segment, headers->segments) {
        if (segment->p_type != PT_LOAD)
            continue;
        uint64_t file_offset =
            survey->is_debug_file ? elf_original_offset(segment, free_offset) : segment->p_offset;
        free_offset = file_offset + segment->p_memsz;
        if (!(segment->p_flags & PF_X))
            continue;
        has_code_segment = true;
        placement = placement * 31 + ((file_offset - segment->p_vaddr) >> 12);
        if (!has_shape)
            ARRAY_PUSH(survey->code, (struct extent){file_offset, segment->p_filesz});
    }
    survey->digest.layout |= placement << 20 & FINGERPRINT_PLACEMENT;
    return has_code_segment;
}

static void clip(struct extent *extent, uint64_t file_bytes)
{
    extent->file_offset = MIN(extent->file_offset, file_bytes);
    extent->size = MIN(extent->size, file_bytes - extent->file_offset);
}

/* Returns false if the file describes no code. */
static bool survey_file(struct file_part file, struct survey *survey)
{
    SCOPED(elf_headers) headers = {0};
    if (!elf_headers_read(&headers, file))
        return false;
    survey->is_wide = headers.file.e_ident[EI_CLASS] == ELFCLASS64;
    elf_headers_read_sections(&headers, file);
    survey_sections(&headers, survey);
    bool has_code_segment = survey_segments(&headers, survey);
    uint64_t file_bytes = file.size, budget_bytes = file_bytes;
    ARRAY_EACH (extent, survey->code) {
        clip(extent, file_bytes);
        /* Overlapping sections must not make us read more than the file holds. */
        extent->size = MIN(extent->size, budget_bytes);
        budget_bytes -= extent->size;
    }
    clip(&survey->symbols, file_bytes);
    clip(&survey->strings, file_bytes);
    clip(&survey->mini_debuginfo, file_bytes);
    return has_code_segment;
}

uint32_t fingerprint_read_layout(struct file_part file)
{
    AUTO_FREE struct survey survey = {0};
    return survey_file(file, &survey) ? survey.digest.layout : 0;
}

/* Reads a file in pieces, so that a file of any size takes little memory. */
struct reader {
    struct file_part file;
    bool failed;
    struct extent window; /* The part of the string table that `names` holds. */
    char names[NAME_WINDOW_BYTES];
    _Alignas(Elf64_Sym) uint8_t block[BLOCK_BYTES];
};

/* Reads the start of an extent into `out`, and removes it from the extent. Returns its size. */
static size_t take(struct reader *reader, struct extent *extent, void *out, size_t max_bytes)
{
    size_t size = MIN(extent->size, max_bytes);
    reader->failed =
        reader->failed || !file_part_read(reader->file, out, size, extent->file_offset);
    extent->file_offset += size;
    extent->size -= size;
    return reader->failed ? 0 : size;
}

/* The hashes are added up, because patchelf reorders the sections. */
static uint32_t hash_extents(struct reader *reader, const struct extent *extents, size_t count)
{
    uint32_t sum = 0;
    for (size_t i = 0; i < count; i++) {
        struct extent rest = extents[i];
        uint64_t hash = 0;
        for (size_t size; (size = take(reader, &rest, reader->block, BLOCK_BYTES));)
            hash = XXH3_64bits_withSeed(reader->block, size, hash);
        sum += (uint32_t)hash;
    }
    return sum;
}

static uint32_t hash_symbol(struct reader *reader, struct extent strings, const Elf64_Sym *symbol)
{
    uint64_t start = MIN(symbol->st_name, strings.size);
    size_t most = MIN(strings.size - start, MAX_HASHED_NAME_BYTES);
    struct extent *window = &reader->window;
    if (start < window->file_offset || start + most > window->file_offset + window->size) {
        struct extent rest = {strings.file_offset + start, strings.size - start};
        *window = (struct extent){start, take(reader, &rest, reader->names, NAME_WINDOW_BYTES)};
    }
    const char *name = reader->names + (start - window->file_offset);
    return (uint32_t)XXH3_64bits_withSeed(name, strnlen(name, most), symbol->st_value);
}

static Elf64_Sym symbol_at(const void *table, size_t index, bool is_wide)
{
    if (is_wide)
        return ((const Elf64_Sym *)table)[index];
    const Elf32_Sym *symbol = (const Elf32_Sym *)table + index;
    return (Elf64_Sym){symbol->st_name, symbol->st_info, 0, symbol->st_shndx, symbol->st_value};
}

/* The hashes are added up, because strip and objcopy reorder the symbols. */
static uint32_t hash_symbols(struct reader *reader, const struct survey *survey)
{
    size_t symbol_bytes = survey->is_wide ? sizeof(Elf64_Sym) : sizeof(Elf32_Sym);
    uint32_t sum = 0;
    struct extent rest = survey->symbols;
    for (size_t size; (size = take(reader, &rest, reader->block, BLOCK_BYTES));) {
        for (size_t i = 0; i < size / symbol_bytes; i++) {
            Elf64_Sym symbol = symbol_at(reader->block, i, survey->is_wide);
            if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && symbol.st_shndx != SHN_UNDEF)
                sum += hash_symbol(reader, survey->strings, &symbol);
        }
    }
    return sum;
}

bool fingerprint_read_digest(struct file_part file, struct elf_digest *digest)
{
    AUTO_FREE struct survey survey = {0};
    *digest = (struct elf_digest){0};
    if (!survey_file(file, &survey))
        return true;
    AUTO_FREE struct reader *reader = NEW(struct reader);
    reader->file = file;
    *digest = survey.digest;
    digest->code = hash_extents(reader, survey.code.items, survey.code.count);
    digest->symbols = survey.symbols.size > 0 ? hash_symbols(reader, &survey)
                                              : hash_extents(reader, &survey.mini_debuginfo, 1);
    return !reader->failed;
}

bool fingerprint_read(struct file_part file, uint64_t *fingerprint)
{
    struct elf_digest digest;
    bool ok = fingerprint_read_digest(file, &digest);
    *fingerprint = ok ? fingerprint_of(digest) : 0;
    return ok;
}
