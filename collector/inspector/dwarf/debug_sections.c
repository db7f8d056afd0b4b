#include "collector/inspector/dwarf/debug_sections.h"

#include <libdeflate.h>
#include <zstd.h>

#include "shared/base/text.h"

#define MAX_SECTION_BYTES (4 * GIB)
/* The best possible ratio: zstd can encode 128 KiB in 4 bytes, and zlib needs more. */
#define MAX_COMPRESSION_RATIO 32768
#define GNU_COMPRESSION_MAGIC "ZLIB"
#define COMPRESSION_ZSTD 2 /* This is ELFCOMPRESS_ZSTD, which older headers do not define. */

static bool is_needed(const char *name, enum debug_purpose purpose)
{
    static const char *const for_names[] = {"info", "abbrev",   "str",    "str_offsets", "addr",
                                            "line", "line_str", "ranges", "rnglists"};
    if (purpose == DEBUG_FOR_FRAMES)
        return strcmp(name, "frame") == 0;
    bool is_split = purpose == DEBUG_FOR_SPLIT_UNITS;
    if (is_split && strcmp(name, "cu_index") == 0)
        return true;
    for (size_t i = 0; i < COUNT_OF(for_names); i++) {
        const char *rest = text_after(name, for_names[i]);
        if (rest && strcmp(rest, is_split ? ".dwo" : "") == 0)
            return true;
    }
    return false;
}

/* libelf can inflate zlib itself, but libdeflate is twice as fast: the 10 MB of DWARF in Debian
 * 12's debug file for libc take 23 ms instead of 47 ms. libelf 0.188 cannot read zstd at all. */
static bool decompress(uint32_t method, struct cursor in, void *out, size_t size)
{
    if (method == COMPRESSION_ZSTD)
        return ZSTD_decompress(out, size, in.at, in.left) == size;
    struct libdeflate_decompressor *zlib = libdeflate_alloc_decompressor();
    bool ok =
        zlib && method == ELFCOMPRESS_ZLIB &&
        libdeflate_zlib_decompress(zlib, in.at, in.left, out, size, NULL) == LIBDEFLATE_SUCCESS;
    libdeflate_free_decompressor(zlib);
    return ok;
}

/* Reads the method and the inflated size of a section, and advances past them. A section with
 * SHF_COMPRESSED has an ELF header for them. A .zdebug section has "ZLIB" and a big-endian size. */
static bool read_compression_header(Elf *elf, Elf_Scn *handle, bool is_zdebug, struct cursor *in,
                                    GElf_Chdr *header)
{
    if (!is_zdebug)
        return gelf_getchdr(handle, header) &&
               cursor_take(in, gelf_fsize(elf, ELF_T_CHDR, 1, EV_CURRENT));
    const uint8_t *magic = cursor_take(in, strlen(GNU_COMPRESSION_MAGIC));
    *header = (GElf_Chdr){.ch_type = ELFCOMPRESS_ZLIB, .ch_size = be64toh(cursor_u64(in))};
    return !in->failed && memcmp(magic, GNU_COMPRESSION_MAGIC, strlen(GNU_COMPRESSION_MAGIC)) == 0;
}

/* Returns the contents of a section, or NULL. If it is compressed, this replaces libelf's copy with
 * the inflated bytes, so that libdw finds nothing left to inflate. */
static Elf_Data *inflate(struct debug_sections *sections, const struct elf_section *section,
                         Elf_Scn *handle)
{
    Elf_Data *data = elf_getdata(handle, NULL);
    GElf_Shdr header;
    if (!data || !gelf_getshdr(handle, &header))
        return NULL;
    bool has_flag = header.sh_flags & SHF_COMPRESSED;
    if (!has_flag && !text_starts_with(section->name, ".zdebug_"))
        return data;
    struct cursor in = cursor_over(data->d_buf, data->d_size);
    GElf_Chdr compression;
    if (!read_compression_header(sections->elf, handle, !has_flag, &in, &compression) ||
        compression.ch_size >= MAX_SECTION_BYTES ||
        compression.ch_size / MAX_COMPRESSION_RATIO > in.left)
        return NULL;
    size_t size = compression.ch_size;
    /* If memory has run out, this aborts, and the parent repeats the request in a new child. */
    void *inflated = memory_resize(NULL, MAX(size, 1), 1);
    ARRAY_PUSH(sections->copies, inflated);
    if (!decompress(compression.ch_type, in, inflated, size))
        return NULL;
    sections->bytes += size;
    data->d_buf = inflated;
    data->d_size = header.sh_size = size;
    data->d_type = ELF_T_BYTE;
    header.sh_flags &= ~(uint64_t)SHF_COMPRESSED;
    return gelf_update_shdr(handle, &header) ? data : NULL;
}

/* Returns the width of an absolute relocation, which is the kind that DWARF uses, or else 0. */
static size_t relocation_bytes(bool is_arm64, uint64_t type)
{
    if (type == (is_arm64 ? R_AARCH64_ABS64 : R_X86_64_64))
        return 8;
    return type == (is_arm64 ? R_AARCH64_ABS32 : R_X86_64_32) ? 4 : 0;
}

static bool relocate(struct debug_sections *sections, const struct elf_section *table,
                     Elf_Data *target)
{
    const struct elf_file *file = sections->file;
    if (table->header.sh_type != SHT_RELA || !target || !target->d_buf ||
        (file->arch != &arch_x86_64 && file->arch != &arch_arm64))
        return false;
    target->d_buf = memory_copy(target->d_buf, target->d_size);
    ARRAY_PUSH(sections->copies, target->d_buf);
    sections->bytes += target->d_size;
    Elf_Data *entries = elf_getdata(table->handle, NULL);
    Elf_Data *symbols = elf_getdata(elf_getscn(file->elf, table->header.sh_link), NULL);
    GElf_Rela entry;
    for (int i = 0; gelf_getrela(entries, i, &entry); i++) {
        size_t width = relocation_bytes(file->arch == &arch_arm64, GELF_R_TYPE(entry.r_info));
        GElf_Sym symbol;
        if (!gelf_getsym(symbols, (int)GELF_R_SYM(entry.r_info), &symbol) ||
            entry.r_offset > target->d_size || width > target->d_size - entry.r_offset)
            return false;
        uint64_t value = elf_file_symbol_addr(file, &symbol) + (uint64_t)entry.r_addend;
        memcpy((char *)target->d_buf + entry.r_offset, &value, width);
    }
    return true;
}

static bool prepare_section(struct debug_sections *sections, size_t index,
                            enum debug_purpose purpose)
{
    const struct elf_file *file = sections->file;
    const struct elf_section *section = &file->sections.items[index];
    const char *name =
        text_after(section->name, ".debug_") ?: text_after(section->name, ".zdebug_");
    if (!name || section->header.sh_type == SHT_NOBITS)
        return true;
    Elf_Scn *handle = elf_getscn(sections->elf, index);
    if (!is_needed(name, purpose)) {
        GElf_Shdr hidden = section->header;
        hidden.sh_type = SHT_NOBITS;
        return gelf_update_shdr(handle, &hidden);
    }
    Elf_Data *data = inflate(sections, section, handle);
    if (!data)
        return false;
    sections->bytes += data->d_size; /* This is an estimate for the tables that libdw decodes. */
    if (file->header.e_type != ET_REL)
        return true;
    ARRAY_EACH (table, file->sections)
        if ((table->header.sh_type == SHT_RELA || table->header.sh_type == SHT_REL) &&
            table->header.sh_info == index)
            return relocate(sections, table, data);
    return true;
}

/* A dwz file may contain only strings, and libdw rejects such a file as having no DWARF. It accepts
 * any file with a .debug_frame section, which it reads only on demand. So this renames the table of
 * section names to .debug_frame. */
static void add_dummy_debug_frame(struct debug_sections *sections)
{
    static const char name[] = ".debug_frame";
    size_t index = 0;
    elf_getshdrstrndx(sections->elf, &index);
    Elf_Scn *handle = elf_getscn(sections->elf, index);
    Elf_Data *data = elf_getdata(handle, NULL);
    GElf_Shdr header;
    if (!data || !data->d_buf || !gelf_getshdr(handle, &header))
        return;
    struct buffer names = {0};
    buffer_append(&names, data->d_buf, data->d_size);
    buffer_append(&names, name, sizeof name);
    ARRAY_PUSH(sections->copies, names.data);
    header.sh_name = (GElf_Word)data->d_size;
    header.sh_size = data->d_size = names.size;
    data->d_buf = names.data;
    gelf_update_shdr(handle, &header);
}

struct debug_sections *debug_sections_create(const struct elf_file *file,
                                             enum debug_purpose purpose, struct error *err)
{
    OWNED(debug_sections) sections = NEW(struct debug_sections);
    sections->file = file;
    if (file->memory) {
        /* libelf edits section headers in place if the file is in memory, so it gets a copy. */
        char *copy = memory_copy(file->memory, file->bytes.left);
        ARRAY_PUSH(sections->copies, copy);
        sections->elf = elf_memory(copy, file->bytes.left);
    } else {
        sections->elf = elf_begin(file->fd, ELF_C_READ_MMAP, NULL);
    }
    for (size_t i = 0; i < file->sections.count; i++) {
        if (!prepare_section(sections, i, purpose)) {
            error_set(err, ERROR_INPUT, "%s is damaged or in an unknown format",
                      file->sections.items[i].name);
            return NULL;
        }
    }
    if (purpose == DEBUG_FOR_NAMES && !elf_file_debug_section(file, "info"))
        add_dummy_debug_frame(sections);
    if (purpose != DEBUG_FOR_SPLIT_UNITS)
        sections->dwarf = dwarf_begin_elf(sections->elf, DWARF_C_READ, NULL);
    elf_cntl(sections->elf, ELF_C_FDDONE);
    if (sections->dwarf || purpose == DEBUG_FOR_SPLIT_UNITS)
        return TAKE(sections);
    error_set(err, ERROR_INPUT, "%s", dwarf_errmsg(-1));
    return NULL;
}

void debug_sections_destroy(struct debug_sections *sections)
{
    if (!sections)
        return;
    dwarf_end(sections->dwarf);
    elf_end(sections->elf);
    ARRAY_EACH (copy, sections->copies)
        free(*copy);
    ARRAY_FREE(sections->copies);
    free(sections);
}

struct cursor debug_sections_read(const struct debug_sections *sections, const char *name)
{
    return debug_sections_contents(sections, elf_file_debug_section(sections->file, name));
}

struct cursor debug_sections_contents(const struct debug_sections *sections,
                                      const struct elf_section *section)
{
    Elf_Data *data =
        section ? elf_getdata(elf_getscn(sections->elf, elf_ndxscn(section->handle)), NULL) : NULL;
    return data && data->d_buf ? cursor_over(data->d_buf, data->d_size)
                               : (struct cursor){.failed = true};
}
