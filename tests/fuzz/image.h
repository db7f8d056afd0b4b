/* What the fuzz targets for the inspector's readers share. They run in process what the confined
 * child runs, so that a crash is reported and not contained. */
#pragma once
#include "collector/inspector/child/disassembly.h"
#include "collector/inspector/child/function_code.h"
#include "collector/inspector/child/names.h"
#include "collector/inspector/child/sites.h"
#include "collector/inspector/child/source_paths.h"
#include "collector/inspector/protocol.h"
#include "tests/fuzz/fuzz.h"

enum {
    FUZZ_LOCATIONS = 128
};

/* A damaged size may ask for more memory than there is. The readers must then report an error. */
const char *__asan_default_options(void); /* NOLINT(bugprone-reserved-identifier) */
const char *__asan_default_options(void)  /* NOLINT(bugprone-reserved-identifier) */
{
    return "allocator_may_return_null=1:max_allocation_size_mb=256";
}

/* The copy has the input's exact size, so that ASan sees a read past its end. */
static inline struct elf_file *fuzz_elf_file(const uint8_t *data, size_t size)
{
    return elf_file_adopt(memory_copy(data, size), size);
}

/* Takes ownership of the file. Returns NULL if the file is NULL or unusable. */
static inline struct image *fuzz_image(struct elf_file *file, enum code_kind kind, bool use_dwarf)
{
    struct image_parts parts = {
        .files[FILE_ROLE_CODE] = file, .kind = kind, .use_dwarf = use_dwarf};
    struct error err;
    return file ? image_create(&parts, &err) : NULL;
}

/* Spreads the locations over the file's first executable segment, or over the first bytes. */
static inline void fuzz_locations(const struct image *image, struct location *locations)
{
    uint64_t start = 0, step = 3;
    ARRAY_EACH (segment, image_main_file(image)->segments) {
        if (segment->is_executable) {
            start = segment->file_offset;
            step = segment->size / FUZZ_LOCATIONS | 1;
            break;
        }
    }
    for (size_t i = 0; i < FUZZ_LOCATIONS; i++)
        locations[i] = (struct location){.offset = start + i * step, .is_return = i % 2};
}

static inline void fuzz_names(struct image *image)
{
    struct location locations[FUZZ_LOCATIONS];
    SCOPED_BUFFER response = {0};
    fuzz_locations(image, locations);
    names_write(&response, image, locations, FUZZ_LOCATIONS);
    source_paths_write(&response, image);
    disassembly_write(&response, image, locations + FUZZ_LOCATIONS / 2, 2);
}

/* Also checks that the parent would accept each rule that the child made. */
static inline void fuzz_sites(struct image *image)
{
    struct location locations[FUZZ_LOCATIONS];
    SCOPED_BUFFER response = {0};
    fuzz_locations(image, locations);
    sites_write(&response, image, locations, FUZZ_LOCATIONS);
    function_code_find(image, locations[FUZZ_LOCATIONS / 2].offset);

    struct cursor in = cursor_over(response.data, response.size);
    int32_t rule_count = 0;
    for (size_t i = 0; i < FUZZ_LOCATIONS; i++) {
        struct code_site site;
        struct unwind_rule rule;
        cursor_read(&in, &site, sizeof site);
        if (site.rule == rule_count) {
            protocol_read_rule(&in, &rule);
            rule_count++;
        }
        if (in.failed || site.rule >= rule_count)
            abort();
    }
}
