#include "collector/inspect/image.h"

#include "collector/store/model.h"

enum {
    STARTUP_CODE_BYTES = 256, /* What the C runtime links into every file without CFI. */
    LIBDW_BYTES_PER_FDE = 96,
};

enum cfi_source {
    CFI_EH_FRAME,
    CFI_CODE_DEBUG_FRAME,
    CFI_NAMES_DEBUG_FRAME,
    CFI_SOURCE_COUNT,
};

struct image {
    struct elf_file *main, *extra; /* The second, if any, is a different file with names. */
    bool use_dwarf;
    struct error problem;

    struct cfi *cfi[CFI_SOURCE_COUNT];
    bool tried_cfi[CFI_SOURCE_COUNT];
    struct symbols *symbols;
    struct dwarf_index *dwarf;
    bool tried_dwarf;
};

struct image *image_create(const char *code_path, const char *names_path, bool use_dwarf,
                           struct error *err)
{
    struct image *image = NEW(struct image);
    image->use_dwarf = use_dwarf;
    if (code_path[0])
        image->main = elf_file_create(code_path, &image->problem);
    if (names_path[0] && strcmp(names_path, code_path) != 0)
        image->extra = elf_file_create(names_path, &image->problem);
    if (!image->main)
        image->main = TAKE(image->extra);
    if (image->main)
        return image;
    if (image->problem.kind == ERROR_NONE)
        error_set(err, ERROR_INPUT, "the binary has no file");
    else
        *err = image->problem;
    image_destroy(image);
    return NULL;
}

void image_destroy(struct image *image)
{
    if (!image)
        return;
    for (size_t i = 0; i < CFI_SOURCE_COUNT; i++)
        cfi_destroy(image->cfi[i]);
    symbols_destroy(image->symbols);
    dwarf_index_destroy(image->dwarf);
    elf_file_destroy(image->main);
    elf_file_destroy(image->extra);
    free(image);
}

const struct elf_file *image_main_file(const struct image *image)
{
    return image->main;
}

const char *image_problem(const struct image *image)
{
    return image->problem.text;
}

size_t image_bytes(const struct image *image)
{
    size_t bytes = elf_file_bytes(image->main);
    if (image->extra)
        bytes += elf_file_bytes(image->extra);
    for (size_t i = 0; i < CFI_SOURCE_COUNT; i++)
        if (image->cfi[i])
            bytes += cfi_functions(image->cfi[i])->list.count *
                     (sizeof(struct range) + LIBDW_BYTES_PER_FDE);
    if (image->symbols)
        bytes += symbols_bytes(image->symbols);
    if (image->dwarf)
        bytes += dwarf_index_bytes(image->dwarf);
    return bytes;
}

bool image_to_addr(const struct image *image, uint64_t file_offset, uint64_t *elf_addr)
{
    *elf_addr = file_offset;
    return image->main->is_symbol_list || elf_file_to_addr(image->main, file_offset, elf_addr);
}

uint64_t image_to_offset(const struct image *image, uint64_t elf_addr)
{
    uint64_t file_offset = elf_addr;
    if (image->main->is_symbol_list || elf_file_to_offset(image->main, elf_addr, &file_offset))
        return file_offset;
    return SITE_NO_OFFSET;
}

static struct cfi *open_cfi(struct image *image, enum cfi_source source)
{
    struct elf_file *file = source == CFI_NAMES_DEBUG_FRAME ? image->extra : image->main;
    if (source == CFI_EH_FRAME)
        return cfi_create_eh_frame(file);
    return file && image->use_dwarf ? cfi_create_debug_frame(file) : NULL;
}

struct cfi *image_cfi_at(struct image *image, uint64_t elf_addr, uint64_t *function_addr)
{
    for (enum cfi_source source = 0; source < CFI_SOURCE_COUNT; source++) {
        if (!image->tried_cfi[source])
            image->cfi[source] = open_cfi(image, source);
        image->tried_cfi[source] = true;
        struct cfi *cfi = image->cfi[source];
        const struct range *function = cfi ? ranges_find(cfi_functions(cfi), elf_addr) : NULL;
        if (function) {
            *function_addr = function->start;
            return cfi;
        }
    }
    return NULL;
}

const struct symbol *image_symbol_at(struct image *image, uint64_t elf_addr)
{
    if (!image->symbols)
        image->symbols = symbols_create(image->main, image->extra);
    const struct symbol *symbol = symbols_find(image->symbols, elf_addr);
    /* In a stripped file, a label without a size would reach over nameless functions. */
    uint64_t function_addr;
    if (symbol && symbol->size == 0 && image_cfi_at(image, elf_addr, &function_addr) &&
        function_addr > symbol->start)
        return NULL;
    return symbol;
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
        image->dwarf = dwarf_index_create(files[i]);
        if (!image->dwarf)
            error_set(&image->problem, ERROR_INPUT,
                      "its DWARF cannot be read (%s); supply an intact debug file, uncompressed or "
                      "compressed with zlib",
                      dwarf_errmsg(-1));
    }
    return image->dwarf;
}

static bool eh_frame_covers_code(struct elf_file *file)
{
    OWNED(cfi) cfi = cfi_create_eh_frame(file);
    if (!cfi)
        return false;
    uint64_t code_bytes = 0, covered_bytes = 0;
    ARRAY_EACH (section, file->sections)
        if (elf_section_is_code(section))
            code_bytes += section->header.sh_size;
    ARRAY_EACH (function, cfi_functions(cfi)->list)
        covered_bytes += function->end - function->start;
    return covered_bytes > 0 && 2 * covered_bytes + STARTUP_CODE_BYTES >= code_bytes;
}

unsigned image_file_features(struct elf_file *file)
{
    unsigned features = 0;
    if (file->has_code)
        features |= FILE_HAS_CODE;
    if (file->is_symbol_list || elf_file_section(file, ".symtab"))
        features |= FILE_HAS_SYMBOLS;
    if (elf_file_debug_section(file, "info") || elf_file_debug_section(file, "info.dwo"))
        features |= FILE_HAS_DWARF;
    if (elf_file_debug_section(file, "frame") || eh_frame_covers_code(file))
        features |= FILE_HAS_CFI;
    return features;
}
