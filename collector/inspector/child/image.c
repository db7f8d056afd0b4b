#include "collector/inspector/child/image.h"

#include "collector/inspector/code/extent.h"
#include "collector/inspector/code/x86_flow.h"

/* The C runtime links about this much code into every file, and that code has no CFI. */
#define STARTUP_CODE_BYTES 256

enum cfi_source {
    CFI_EH_FRAME,
    CFI_CODE_DEBUG_FRAME,
    CFI_NAMES_DEBUG_FRAME,
    CFI_SOURCE_COUNT,
};

struct image {
    /* The main file has the code. The extra file, which may be NULL, is a separate debug file or
     * symbol list. A binary that has only one of the two uses it as the main file. */
    struct elf_file *main, *extra;
    const struct companion_source *companions;
    bool use_dwarf, is_kernel;
    /* The offsets of locations count from base_addr, not from the file's start. */
    bool counts_from_base;
    uint64_t base_addr; /* For the kernel or a module, the ELF address that offsets count from. */
    struct error problem;

    /* Each of the tables below is built when it is first needed. */
    bool tried_cfi[CFI_SOURCE_COUNT], has_symbols, tried_dwarf, tried_go;
    struct cfi cfi[CFI_SOURCE_COUNT];
    struct symbols symbols;
    struct elf_file *mini;
    struct dwarf_index *dwarf;
    struct go_table *go;
    struct x86_flow flow;
    struct extents extents;
    struct map symbol_ends; /* the start of an exported symbol without a size -> its end */
};

static int kernel_file_rank(const struct elf_file *file)
{
    if (file->is_symbol_list)
        return 1;
    return elf_file_section(file, ".symtab") ? 2 : 0;
}

/* Keeps only the better of the two files for the kernel or a module, and finds its base address. An
 * ELF file with a symbol table is best, then an agent's symbol list, then a stripped ELF file. */
static bool choose_kernel_file(struct image *image)
{
    if (image->extra && kernel_file_rank(image->extra) >= kernel_file_rank(image->main)) {
        elf_file_destroy(image->main);
        image->main = TAKE(image->extra);
    }
    elf_file_destroy(TAKE(image->extra));
    if (image->main->is_symbol_list)
        return true;
    bool is_module = image->main->header.e_type == ET_REL;
    ARRAY_EACH (section, image->main->sections)
        if (is_module && strcmp(section->name, ".text") == 0)
            image->base_addr = section->header.sh_addr;
    if (!is_module)
        image->base_addr = symbols_address_of(image->main, "_stext");
    return image->base_addr != 0 ||
           error_set(&image->problem, ERROR_INPUT,
                     "its file has no %s; supply an unstripped vmlinux or module",
                     is_module ? ".text" : "_stext");
}

static bool check_files(struct image *image, enum code_kind kind)
{
    if (!image->main && image->problem.kind == ERROR_NONE)
        error_set(&image->problem, ERROR_INPUT, "the binary has no file");
    if (!image->main)
        return false;
    image->is_kernel = code_kind_has(kind, CODE_OFFSETS_FROM_TEXT);
    image->counts_from_base = image->is_kernel || image->main->is_symbol_list;
    if (image->is_kernel)
        return choose_kernel_file(image);
    return !image->main->is_symbol_list || code_kind_has(kind, CODE_TAKES_SYMBOL_LIST) ||
           error_set(&image->problem, ERROR_INPUT,
                     "a program needs an ELF file, not a symbol list");
}

struct image *image_create(const struct image_parts *parts, struct error *err)
{
    struct image *image = NEW(struct image);
    image->main = parts->files[FILE_ROLE_CODE];
    image->extra = parts->files[FILE_ROLE_NAMES];
    image->companions = parts->companions;
    image->use_dwarf = parts->use_dwarf;
    image->problem = parts->problem;
    if (!image->main)
        image->main = TAKE(image->extra);
    if (check_files(image, parts->kind))
        return image;
    *err = image->problem;
    image_destroy(image);
    return NULL;
}

void image_destroy(struct image *image)
{
    if (!image)
        return;
    for (size_t i = 0; i < CFI_SOURCE_COUNT; i++)
        cfi_deinit(&image->cfi[i]);
    symbols_deinit(&image->symbols);
    dwarf_index_destroy(image->dwarf);
    free(image->go);
    x86_flow_deinit(&image->flow);
    map_deinit(&image->symbol_ends);
    ranges_deinit(&image->extents.functions);
    elf_file_destroy(image->mini);
    elf_file_destroy(image->main);
    elf_file_destroy(image->extra);
    free(image);
}

const struct elf_file *image_main_file(const struct image *image)
{
    return image->main;
}

const struct elf_file *image_extra_file(const struct image *image)
{
    return image->extra;
}

const char *image_problem(const struct image *image)
{
    return image->problem.text;
}

struct image_size image_size(const struct image *image)
{
    size_t heap_bytes = symbols_bytes(&image->symbols) + x86_flow_bytes(&image->flow);
    heap_bytes += map_bytes(&image->symbol_ends) + ranges_bytes(&image->extents.functions);
    heap_bytes += image->mini ? image->mini->bytes.left : 0;
    heap_bytes += image->dwarf ? dwarf_index_bytes(image->dwarf) : 0;
    for (size_t i = 0; i < CFI_SOURCE_COUNT; i++)
        heap_bytes += cfi_bytes(&image->cfi[i]);
    size_t extra_bytes = image->extra ? image->extra->bytes.left : 0;
    return (struct image_size){heap_bytes, image->main->bytes.left + extra_bytes};
}

bool image_to_addr(const struct image *image, uint64_t file_offset, uint64_t *elf_addr)
{
    *elf_addr = image->base_addr + file_offset;
    return image->counts_from_base || elf_file_to_addr(image->main, file_offset, elf_addr);
}

uint64_t image_to_offset(const struct image *image, uint64_t elf_addr)
{
    uint64_t file_offset = elf_addr - image->base_addr;
    if (image->counts_from_base || elf_file_to_offset(image->main, elf_addr, &file_offset))
        return file_offset;
    return SITE_NO_OFFSET;
}

struct cfi *image_cfi_at(struct image *image, uint64_t elf_addr, uint64_t *function_addr)
{
    for (enum cfi_source source = 0; source < CFI_SOURCE_COUNT; source++) {
        struct cfi *cfi = &image->cfi[source];
        struct elf_file *file = source == CFI_NAMES_DEBUG_FRAME ? image->extra : image->main;
        /* The kernel needs no CFI, because it unwinds its own stacks. */
        if (!image->tried_cfi[source] && file && !image->is_kernel) {
            image->tried_cfi[source] = true;
            if (source == CFI_EH_FRAME)
                cfi_read_eh_frame(cfi, file);
            else if (image->use_dwarf)
                cfi_read_debug_frame(cfi, file, &image->problem);
        }
        const struct range *function = ranges_find(&cfi->functions, elf_addr);
        if (function) {
            *function_addr = function->start;
            return cfi;
        }
    }
    return NULL;
}

/* Returns whether an address lies past the code of a symbol without a size. In a stripped file, the
 * hidden functions of an assembly file follow its last exported one. */
static bool is_past_exported_code(struct image *image, const struct symbol *symbol,
                                  uint64_t elf_addr)
{
    const struct elf_file *file = image->main;
    if (!symbol->is_exported || !file->arch || !file->has_code ||
        elf_file_section(file, ".symtab") || image->mini ||
        (image->extra && elf_file_section(image->extra, ".symtab")))
        return false;
    uint64_t *end_addr = map_slot(&image->symbol_ends, MAP_KEY(symbol->start, 0));
    if (*end_addr == 0)
        *end_addr = extent_find_end(file, symbol->start);
    return elf_addr >= *end_addr;
}

const struct symbol *image_symbol_at(struct image *image, uint64_t elf_addr)
{
    if (!image->has_symbols) {
        image->has_symbols = true;
        bool has_table = image->extra && elf_file_section(image->extra, ".symtab");
        image->mini = has_table ? NULL : elf_file_mini_debuginfo(image->main, &image->problem);
        symbols_read(&image->symbols, image->main, image->mini ? image->mini : image->extra);
    }
    const struct symbol *symbol = symbols_find(&image->symbols, elf_addr);
    /* A symbol without a size extends to the next symbol, which in a stripped file may be several
     * functions away. So the symbol is ignored if the CFI puts elf_addr in a later function. */
    uint64_t function_addr;
    if (!symbol || symbol->size > 0 || symbol->is_plt_stub)
        return symbol;
    if (image_cfi_at(image, elf_addr, &function_addr))
        return function_addr > symbol->start ? NULL : symbol;
    return is_past_exported_code(image, symbol, elf_addr) ? NULL : symbol;
}

struct dwarf_index *image_dwarf(struct image *image)
{
    if (image->tried_dwarf || !image->use_dwarf)
        return image->dwarf;
    image->tried_dwarf = true;
    struct elf_file *files[] = {image->extra, image->main};
    for (size_t i = 0; i < COUNT_OF(files) && !image->dwarf; i++) {
        if (!files[i] || !elf_file_debug_section(files[i], "info"))
            continue;
        struct error err;
        image->dwarf = dwarf_index_create(files[i], image->companions, &err);
        if (!image->dwarf)
            error_set(&image->problem, ERROR_INPUT,
                      "its DWARF cannot be read (%s); supply an intact debug file", err.text);
    }
    return image->dwarf;
}

void image_retry_dwz(struct image *image)
{
    /* libdw remembers which strings it failed to read, so a late dwz file needs a new index. */
    if (image->dwarf && dwarf_index_dwz_has_arrived(image->dwarf)) {
        dwarf_index_destroy(TAKE(image->dwarf));
        image->tried_dwarf = false;
    }
}

const struct go_table *image_go_table(struct image *image)
{
    if (!image->tried_go)
        image->go = go_table_create(image->main);
    image->tried_go = true;
    return image->go;
}

/* Returns the range around an address that has no CFI. The range ends at the neighbouring functions
 * with CFI, and at the bounds of the section, or of the segment if there are no sections. */
static struct range code_without_cfi(const struct image *image, uint64_t elf_addr)
{
    struct range code = {0};
    ARRAY_EACH (segment, image->main->segments)
        if (elf_addr - segment->elf_addr < segment->size)
            code = (struct range){segment->elf_addr, segment->elf_addr + segment->size};
    ARRAY_EACH (section, image->main->sections) {
        const GElf_Shdr *header = &section->header;
        if (elf_section_is_code(section) && elf_addr - header->sh_addr < header->sh_size)
            code = (struct range){header->sh_addr, header->sh_addr + header->sh_size};
    }
    for (size_t i = 0; i < CFI_SOURCE_COUNT; i++)
        ranges_narrow_to_gap(&image->cfi[i].functions, elf_addr, &code);
    return code;
}

uint64_t image_function_start(struct image *image, uint64_t elf_addr)
{
    uint64_t function_addr;
    if (image_cfi_at(image, elf_addr, &function_addr))
        return function_addr;
    if (!image->main->arch || !image->main->has_code || image->is_kernel ||
        !elf_file_is_executable(image->main, elf_addr))
        return elf_addr;
    struct range code = code_without_cfi(image, elf_addr);
    return extents_find_start(&image->extents, image->main, &code, elf_addr);
}

bool image_infer_rule(struct image *image, uint64_t elf_addr, bool is_return,
                      struct unwind_rule *rule)
{
    if (image->main->arch != &arch_x86_64 || !image->main->has_code || image->is_kernel)
        return false;
    image->flow.file = image->main;
    const struct symbol *symbol = image_symbol_at(image, elf_addr);
    struct range function;
    if (symbol && symbol->size > 0) {
        /* x86_flow_rule assumes that the code is entered by a call. The .cold part of a function is
         * entered by a jump, with the function's frame already in place. */
        if (symbol->is_plt_stub || symbol_is_cold_part(symbol))
            return false;
        function = (struct range){symbol->start, symbol->start + symbol->size};
    } else {
        function = code_without_cfi(image, elf_addr);
        if (!x86_flow_find_function(&image->flow, elf_addr, &function))
            return false;
        /* The function must end at the next symbol. Otherwise the analysis would continue past a
         * call that never returns, into the exported function that follows. */
        struct range gap = function;
        if (!symbol)
            ranges_narrow_to_gap(&image->symbols.ranges, elf_addr, &gap);
        if (gap.start != function.start)
            return false;
        function.end = gap.end;
    }
    return x86_flow_rule(&image->flow, &function, elf_addr + is_return, is_return, rule);
}

static bool eh_frame_covers_code(struct elf_file *file)
{
    SCOPED(cfi) cfi = {0};
    cfi_read_eh_frame(&cfi, file);
    uint64_t code_bytes = 0, covered_bytes = 0;
    ARRAY_EACH (section, file->sections)
        if (elf_section_is_code(section))
            code_bytes += section->header.sh_size;
    ARRAY_EACH (function, cfi.functions.list)
        covered_bytes += function->end - function->start;
    return covered_bytes > 0 && 2 * covered_bytes + STARTUP_CODE_BYTES >= code_bytes;
}

struct examination image_examine_file(struct elf_file *file)
{
    struct examination found = {.features = file->has_code ? FILE_HAS_CODE : 0};
    AUTO_FREE struct go_table *go = go_table_create(file);
    if (go || file->is_symbol_list || elf_file_section(file, ".symtab") ||
        elf_file_section(file, MINI_DEBUGINFO_SECTION))
        found.features |= FILE_HAS_SYMBOLS;
    if (elf_file_debug_section(file, "info") || elf_file_debug_section(file, "info.dwo"))
        found.features |= FILE_HAS_DWARF;
    if (go || elf_file_debug_section(file, "frame") || eh_frame_covers_code(file))
        found.features |= FILE_HAS_CFI;
    companions_examine(file, &found);
    return found;
}
