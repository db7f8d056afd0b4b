#include "collector/inspector/elf/elf_file.h"

#include <lzma.h>

#include "shared/base/files.h"
#include "shared/base/text.h"
#include "shared/wire/elf_headers.h"
#include "shared/wire/wire.h"

/* A kernel module's code is placed at this address. Any address would do, except 0, 1 and -1, which
 * linkers use to mark discarded code. */
#define MODULE_CODE_ADDR 0x1000000
#define MAX_MINI_DEBUGINFO_BYTES (256 * MIB)
#define XZ_STEP_BYTES (64 * KIB)

static void read_sections(struct elf_file *file)
{
    size_t count, names_index;
    if (elf_getshdrnum(file->elf, &count) != 0 || elf_getshdrstrndx(file->elf, &names_index) != 0)
        return;
    for (size_t i = 0; i < count; i++) {
        struct elf_section section = {.handle = elf_getscn(file->elf, i)};
        if (!gelf_getshdr(section.handle, &section.header))
            return;
        const char *name = elf_strptr(file->elf, names_index, section.header.sh_name);
        section.name = name ? name : "";
        ARRAY_PUSH(file->sections, section);
    }
}

static bool is_debug_only(const struct elf_file *file)
{
    bool has_empty_code_section = false;
    ARRAY_EACH (section, file->sections) {
        if (elf_section_is_code(section) && section->header.sh_type != SHT_NOBITS)
            return false;
        has_empty_code_section |= elf_section_is_code(section);
    }
    return has_empty_code_section;
}

static uint64_t original_offset(const struct elf_file *file, const GElf_Phdr *header)
{
    size_t count = file->segments.count;
    const struct elf_segment *previous = count ? &file->segments.items[count - 1] : NULL;
    return elf_original_offset(header, previous ? previous->file_offset + previous->size : 0);
}

static void read_segments(struct elf_file *file)
{
    bool debug_only = is_debug_only(file);
    GElf_Phdr header;
    for (int i = 0; gelf_getphdr(file->elf, i, &header); i++) {
        if (header.p_type == PT_INTERP)
            file->has_interpreter = true;
        if (header.p_type == PT_GNU_EH_FRAME)
            file->eh_frame_hdr_addr = header.p_vaddr;
        if (header.p_type == PT_DYNAMIC)
            file->dynamic_addr = header.p_vaddr;
        if (header.p_type != PT_LOAD)
            continue;
        struct elf_segment segment = {.elf_addr = header.p_vaddr,
                                      .file_offset = debug_only ? original_offset(file, &header)
                                                                : header.p_offset,
                                      .size = debug_only ? header.p_memsz : header.p_filesz,
                                      .is_executable = header.p_flags & PF_X};
        ARRAY_PUSH(file->segments, segment);
        if (!debug_only && segment.is_executable && segment.size > 0 &&
            segment.size <= cursor_from(file->bytes, segment.file_offset).left)
            file->has_code = true;
    }
}

/* Assigns addresses to a module's code sections. The kernel packs them in the order of the file
 * (layout_sections in kernel/module/main.c). The .init sections, which the kernel frees after
 * loading, stay at address 0 like discarded code. */
static void lay_out_module(struct elf_file *file)
{
    uint64_t free_addr = MODULE_CODE_ADDR;
    ARRAY_EACH (section, file->sections) {
        GElf_Shdr *header = &section->header;
        header->sh_addr = 0;
        if (!elf_section_is_code(section) || text_starts_with(section->name, ".init"))
            continue;
        header->sh_addr = free_addr + (0 - free_addr) % MAX(header->sh_addralign, 1);
        free_addr = header->sh_addr + header->sh_size;
    }
    struct elf_segment code = {.elf_addr = MODULE_CODE_ADDR, .size = free_addr - MODULE_CODE_ADDR};
    code.is_executable = true;
    ARRAY_PUSH(file->segments, code);
}

static bool read_layout(struct elf_file *file)
{
    if (!gelf_getehdr(file->elf, &file->header))
        return false;
    if (file->header.e_ident[EI_DATA] == ELFDATA2LSB)
        file->arch = arch_by_elf_machine(file->header.e_machine);
    read_sections(file);
    if (file->header.e_type == ET_REL)
        lay_out_module(file);
    else
        read_segments(file);
    return true;
}

struct elf_file *elf_file_map(int fd, const char *name, struct error *err)
{
    elf_version(EV_CURRENT);
    OWNED(elf_file) file = NEW(struct elf_file);
    file->fd = fd;
    /* libelf maps a file of any kind, so this also works for a symbol list. */
    file->elf = elf_begin(fd, ELF_C_READ_MMAP, NULL);
    size_t size = 0;
    const char *bytes = elf_rawfile(file->elf, &size);
    elf_cntl(file->elf, ELF_C_FDDONE);
    file->bytes = cursor_over(bytes, size);

    size_t magic_bytes = strlen(WIRE_SYMBOLS_MAGIC);
    file->is_symbol_list =
        bytes && size >= magic_bytes && !memcmp(bytes, WIRE_SYMBOLS_MAGIC, magic_bytes);
    if (file->is_symbol_list || (bytes && read_layout(file)))
        return TAKE(file);
    error_set(err, ERROR_INPUT, "%s is neither an ELF file nor a symbol list", name);
    return NULL;
}

struct elf_file *elf_file_adopt(void *memory, size_t size)
{
    elf_version(EV_CURRENT);
    OWNED(elf_file) file = NEW(struct elf_file);
    *file = (struct elf_file){.fd = -1, .memory = memory, .bytes = cursor_over(memory, size)};
    file->elf = elf_memory(memory, size);
    return read_layout(file) ? TAKE(file) : NULL;
}

void elf_file_destroy(struct elf_file *file)
{
    if (!file)
        return;
    elf_end(file->elf);
    free(file->memory);
    file_close(&file->fd);
    ARRAY_FREE(file->segments);
    ARRAY_FREE(file->sections);
    free(file);
}

bool elf_file_to_addr(const struct elf_file *file, uint64_t file_offset, uint64_t *elf_addr)
{
    ARRAY_EACH (segment, file->segments) {
        *elf_addr = file_offset - segment->file_offset + segment->elf_addr;
        if (file_offset - segment->file_offset < segment->size)
            return true;
    }
    return false;
}

static const struct elf_segment *segment_at(const struct elf_file *file, uint64_t elf_addr)
{
    ARRAY_EACH (segment, file->segments)
        if (elf_addr - segment->elf_addr < segment->size)
            return segment;
    return NULL;
}

bool elf_file_to_offset(const struct elf_file *file, uint64_t elf_addr, uint64_t *file_offset)
{
    const struct elf_segment *segment = segment_at(file, elf_addr);
    if (segment)
        *file_offset = elf_addr - segment->elf_addr + segment->file_offset;
    return segment != NULL;
}

bool elf_file_is_executable(const struct elf_file *file, uint64_t elf_addr)
{
    const struct elf_segment *segment = segment_at(file, elf_addr);
    return segment && segment->is_executable;
}

bool elf_file_was_linked(const struct elf_file *file, uint64_t elf_addr)
{
    /* Linkers leave discarded code at 0, 1 or -1. */
    return elf_addr > 1 && elf_file_is_executable(file, elf_addr);
}

struct cursor elf_file_read(const struct elf_file *file, uint64_t elf_addr)
{
    const struct elf_segment *segment = segment_at(file, elf_addr);
    if (!segment || !file->has_code)
        return (struct cursor){.failed = true};
    struct cursor bytes = cursor_from(file->bytes, segment->file_offset);
    bytes.left = MIN(bytes.left, segment->size);
    return cursor_from(bytes, elf_addr - segment->elf_addr);
}

const struct elf_section *elf_file_section(const struct elf_file *file, const char *name)
{
    ARRAY_EACH (section, file->sections)
        if (section->header.sh_type != SHT_NOBITS && section->header.sh_size > 0 &&
            strcmp(section->name, name) == 0)
            return section;
    return NULL;
}

const struct elf_section *elf_file_debug_section(const struct elf_file *file, const char *name)
{
    char full_name[32];
    snprintf(full_name, sizeof full_name, ".zdebug_%s", name);
    const struct elf_section *compressed = elf_file_section(file, full_name);
    snprintf(full_name, sizeof full_name, ".debug_%s", name);
    return elf_file_section(file, full_name) ?: compressed;
}

struct cursor elf_file_contents(const struct elf_file *file, const char *name)
{
    const struct elf_section *section = elf_file_section(file, name);
    if (!section)
        return (struct cursor){.failed = true};
    struct cursor rest = cursor_from(file->bytes, section->header.sh_offset);
    return cursor_split(&rest, section->header.sh_size);
}

bool elf_section_is_code(const struct elf_section *section)
{
    return (section->header.sh_flags & SHF_EXECINSTR) && (section->header.sh_flags & SHF_ALLOC);
}

bool elf_section_is_plt(const struct elf_section *section)
{
    return elf_section_is_code(section) &&
           (text_starts_with(section->name, ".plt") || strcmp(section->name, ".iplt") == 0);
}

uint64_t elf_file_symbol_addr(const struct elf_file *file, const GElf_Sym *symbol)
{
    bool is_relative = file->header.e_type == ET_REL && symbol->st_shndx < file->sections.count;
    return symbol->st_value +
           (is_relative ? file->sections.items[symbol->st_shndx].header.sh_addr : 0);
}

size_t elf_file_word_bytes(const struct elf_file *file)
{
    return file->header.e_ident[EI_CLASS] == ELFCLASS32 ? 4 : 8;
}

uint64_t elf_file_dynamic_value(const struct elf_file *file, uint64_t tag)
{
    struct cursor in = elf_file_read(file, file->dynamic_addr);
    while (file->dynamic_addr != 0 && in.left > 0) {
        uint64_t entry_tag = cursor_uint(&in, elf_file_word_bytes(file));
        uint64_t value = cursor_uint(&in, elf_file_word_bytes(file));
        if (entry_tag == DT_NULL)
            break;
        if (entry_tag == tag)
            return value;
    }
    return 0;
}

/* Returns the number of dynamic symbols, which only the hash tables reveal. DT_HASH states it. In
 * DT_GNU_HASH, the chain that starts last ends with the last symbol, and the lowest bit of an entry
 * marks the end of its chain. */
static uint64_t count_symbols(const struct elf_file *file)
{
    uint64_t table_addr = elf_file_dynamic_value(file, DT_HASH);
    if (table_addr) {
        struct cursor in = cursor_from(elf_file_read(file, table_addr), sizeof(uint32_t));
        return cursor_u32(&in);
    }
    table_addr = elf_file_dynamic_value(file, DT_GNU_HASH);
    if (!table_addr)
        return 0;
    struct cursor in = elf_file_read(file, table_addr);
    uint32_t bucket_count = cursor_u32(&in), first_hashed = cursor_u32(&in);
    uint32_t bloom_words = cursor_u32(&in);
    cursor_u32(&in);
    cursor_take_array(&in, bloom_words, elf_file_word_bytes(file));
    uint64_t last = 0;
    for (uint32_t i = 0; i < bucket_count && !in.failed; i++) {
        uint32_t chain_start = cursor_u32(&in);
        last = MAX(last, chain_start);
    }
    if (last < first_hashed)
        return first_hashed;
    cursor_take_array(&in, last - first_hashed, sizeof(uint32_t));
    while (!(cursor_u32(&in) & 1) && !in.failed)
        last++;
    return in.failed ? 0 : last + 1;
}

Elf_Data *elf_file_dynamic_symbols(const struct elf_file *file, struct cursor *strings)
{
    uint64_t table_addr = elf_file_dynamic_value(file, DT_SYMTAB), file_offset;
    if (!table_addr || !elf_file_to_offset(file, table_addr, &file_offset))
        return NULL;
    *strings = elf_file_read(file, elf_file_dynamic_value(file, DT_STRTAB));
    size_t size = gelf_fsize(file->elf, ELF_T_SYM, count_symbols(file), EV_CURRENT);
    return elf_getdata_rawchunk(file->elf, (int64_t)file_offset, size, ELF_T_SYM);
}

struct elf_file *elf_file_mini_debuginfo(const struct elf_file *file, struct error *err)
{
    struct cursor packed = elf_file_contents(file, MINI_DEBUGINFO_SECTION);
    if (packed.failed)
        return NULL;
    SCOPED_BUFFER out = {0};
    lzma_stream stream = LZMA_STREAM_INIT;
    lzma_ret status = lzma_stream_decoder(&stream, MAX_MINI_DEBUGINFO_BYTES, 0);
    stream.next_in = packed.at;
    stream.avail_in = packed.left;
    while (status == LZMA_OK && out.size < MAX_MINI_DEBUGINFO_BYTES) {
        stream.next_out = buffer_reserve(&out, XZ_STEP_BYTES);
        stream.avail_out = XZ_STEP_BYTES;
        status = lzma_code(&stream, LZMA_FINISH);
        out.size = stream.total_out;
    }
    lzma_end(&stream);
    struct elf_file *inner = NULL;
    if (status == LZMA_STREAM_END)
        inner = elf_file_adopt(TAKE(out.data), out.size);
    if (!inner)
        error_set(err, ERROR_INPUT,
                  "its " MINI_DEBUGINFO_SECTION " is damaged or too large; supply its debug file");
    return inner;
}
