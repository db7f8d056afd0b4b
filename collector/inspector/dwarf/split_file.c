/* A package has the sections of its .dwo files one after another, with the strings merged. Its
 * .debug_cu_index says which part of each section belongs to a unit (DWARF 5, section 7.3.5). The
 * GNU extension for DWARF 4 has the same layout, and calls it version 2.
 *
 * libdw reads packages only from version 0.191, and insists on opening split DWARF by its path. So
 * each unit gets an ELF file in memory that has only headers, and whose sections are pointed at the
 * unit's parts. libdw takes that for a .dwo file, and nothing is copied. */
#include "collector/inspector/dwarf/split_file.h"

#include <dwarf.h>
#include <inttypes.h>

#include "collector/inspector/dwarf/debug_sections.h"
#include "shared/base/map.h"
#include "shared/base/text.h"

enum part {
    PART_INFO,
    PART_ABBREV,
    PART_STR_OFFSETS,
    PART_STR,
    PART_RNGLISTS,
    PART_COUNT,
};

static const struct {
    const char *name;
    uint32_t column; /* Its DW_SECT_ number in the index, or 0 if all units share the section. */
} part_kinds[PART_COUNT] = {
    [PART_INFO] = {"info.dwo", DW_SECT_INFO},
    [PART_ABBREV] = {"abbrev.dwo", DW_SECT_ABBREV},
    [PART_STR_OFFSETS] = {"str_offsets.dwo", DW_SECT_STR_OFFSETS},
    [PART_STR] = {"str.dwo"},
    /* In version 2 this number means macros, but DWARF 4 has no .debug_rnglists.dwo either. */
    [PART_RNGLISTS] = {"rnglists.dwo", DW_SECT_RNGLISTS},
};

struct unit_parts {
    uint64_t dwo_id;
    struct cursor parts[PART_COUNT];
};

struct split_file {
    struct debug_sections *sections;
    ARRAY(struct unit_parts) units;
    struct map numbers; /* Maps a dwo id to an index + 1 into units. */
};

/* An ELF file whose sections are the table of names, and then the parts. */
struct bare_elf {
    Elf64_Ehdr header;
    Elf64_Shdr null_section, names_section, parts[PART_COUNT];
    char names[128];
};

static struct bare_elf *make_bare_elf(void)
{
    struct bare_elf *bare = NEW(struct bare_elf);
    bare->header = (Elf64_Ehdr){
        .e_ident = {ELFMAG0, ELFMAG1, ELFMAG2, ELFMAG3, ELFCLASS64, ELFDATA2LSB, EV_CURRENT},
        .e_type = ET_REL,
        .e_version = EV_CURRENT,
        .e_shoff = offsetof(struct bare_elf, null_section),
        .e_ehsize = sizeof(Elf64_Ehdr),
        .e_shentsize = sizeof(Elf64_Shdr),
        .e_shnum = 2 + PART_COUNT,
        .e_shstrndx = 1};
    bare->names_section = (Elf64_Shdr){.sh_type = SHT_STRTAB,
                                       .sh_offset = offsetof(struct bare_elf, names),
                                       .sh_size = sizeof bare->names};
    size_t used = 1;
    for (enum part part = 0; part < PART_COUNT; part++) {
        bare->parts[part] =
            (Elf64_Shdr){.sh_name = (Elf64_Word)used, .sh_type = SHT_PROGBITS, .sh_size = 1};
        used += 1 + (size_t)snprintf(bare->names + used, sizeof bare->names - used, ".debug_%s",
                                     part_kinds[part].name);
    }
    return bare;
}

static bool open_parts(const struct unit_parts *unit, struct split_handle *handle)
{
    handle->headers = make_bare_elf();
    handle->elf = elf_memory(handle->headers, sizeof(struct bare_elf));
    handle->info = unit->parts[PART_INFO];
    handle->range_lists = unit->parts[PART_RNGLISTS];
    for (enum part part = 0; part < PART_COUNT; part++) {
        Elf_Data *data = elf_getdata(elf_getscn(handle->elf, 2 + part), NULL);
        if (!data)
            return false;
        data->d_buf = (void *)unit->parts[part].at;
        data->d_size = unit->parts[part].left;
    }
    handle->dwarf = dwarf_begin_elf(handle->elf, DWARF_C_READ, NULL);
    return handle->dwarf != NULL;
}

void split_handle_deinit(struct split_handle *handle)
{
    dwarf_end(handle->dwarf);
    elf_end(handle->elf);
    free(handle->headers);
    *handle = (struct split_handle){0};
}

/* Moves handle->die to the next unit of code, and returns false if there is none. */
static bool next_unit(struct split_handle *handle, uint64_t *dwo_id)
{
    Dwarf_CU *unit = handle->die.cu;
    uint8_t type;
    /* libdw takes a DWARF 4 unit without children for a skeleton. */
    while (dwarf_get_units(handle->dwarf, unit, &unit, NULL, &type, &handle->die, NULL) == 0)
        if (type == DW_UT_split_compile || type == DW_UT_skeleton)
            return dwarf_cu_info(unit, NULL, NULL, NULL, NULL, dwo_id, NULL, NULL) == 0;
    return false;
}

static void add_unit(struct split_file *split, const struct unit_parts *unit)
{
    uint64_t *number = map_slot(&split->numbers, MAP_KEY(unit->dwo_id, 0));
    if (*number == 0) {
        ARRAY_PUSH(split->units, *unit);
        *number = split->units.count;
    }
}

/* With -fdebug-types-section, GCC gives each type a .debug_info.dwo of its own. */
static void read_dwo(struct split_file *split, const struct elf_file *file, struct unit_parts unit)
{
    ARRAY_EACH (section, file->sections) {
        if (!text_ends_with(section->name, "debug_info.dwo"))
            continue;
        unit.parts[PART_INFO] = debug_sections_contents(split->sections, section);
        SCOPED(split_handle) handle = {0};
        for (bool is_open = open_parts(&unit, &handle);
             is_open && next_unit(&handle, &unit.dwo_id);)
            add_unit(split, &unit);
    }
}

/* The tables of a .debug_cu_index. `offsets` and `sizes` have a row for each unit. */
struct package_index {
    uint32_t column_count, unit_count;
    struct cursor columns, offsets, sizes;
};

/* Narrows each of the whole sections to the part that a row of the index gives. Rows count from 1.
 */
static bool narrow_to_row(const struct package_index *index, uint32_t row, struct unit_parts *unit)
{
    uint64_t row_offset = (uint64_t)(row - 1) * index->column_count * sizeof(uint32_t);
    struct cursor columns = index->columns, offsets = cursor_from(index->offsets, row_offset),
                  sizes = cursor_from(index->sizes, row_offset);
    for (uint32_t i = 0; i < index->column_count; i++) {
        uint32_t column = cursor_u32(&columns), offset = cursor_u32(&offsets),
                 size = cursor_u32(&sizes);
        for (enum part part = 0; part < PART_COUNT; part++) {
            if (column == 0 || column != part_kinds[part].column || unit->parts[part].failed)
                continue;
            struct cursor rest = cursor_from(unit->parts[part], offset);
            unit->parts[part] = cursor_split(&rest, size);
            if (rest.failed)
                return false;
        }
    }
    return !sizes.failed;
}

static bool read_package(struct split_file *split, struct cursor in, struct unit_parts whole,
                         struct error *err)
{
    enum {
        MAX_COLUMNS = 16
    };
    uint32_t version = cursor_u32(&in);
    if (!in.failed && version != 2 && version != 5)
        return error_set(err, ERROR_INPUT, "its .debug_cu_index has the unknown version %" PRIu32,
                         version);
    struct package_index index = {.column_count = cursor_u32(&in)};
    index.unit_count = cursor_u32(&in);
    if (index.column_count > MAX_COLUMNS)
        cursor_fail(&in);
    uint64_t slot_count = cursor_u32(&in), row_bytes = index.column_count * sizeof(uint32_t);
    struct cursor ids = cursor_split(&in, slot_count * sizeof(uint64_t));
    struct cursor rows = cursor_split(&in, slot_count * sizeof(uint32_t));
    index.columns = cursor_split(&in, row_bytes);
    index.offsets = cursor_split(&in, row_bytes * index.unit_count);
    index.sizes = cursor_split(&in, row_bytes * index.unit_count);
    while (!in.failed && rows.left > 0) {
        struct unit_parts unit = whole;
        unit.dwo_id = cursor_u64(&ids);
        uint32_t row = cursor_u32(&rows);
        if (row != 0 && narrow_to_row(&index, row, &unit))
            add_unit(split, &unit);
        else if (row != 0)
            cursor_fail(&in);
    }
    return !in.failed || error_set(err, ERROR_INPUT, "its .debug_cu_index is damaged");
}

struct split_file *split_file_create(const struct elf_file *file, struct error *err)
{
    OWNED(split_file) split = NEW(struct split_file);
    split->sections = debug_sections_create(file, DEBUG_FOR_SPLIT_UNITS, err);
    if (!split->sections)
        return NULL;
    struct unit_parts whole = {0};
    for (enum part part = 0; part < PART_COUNT; part++)
        whole.parts[part] = debug_sections_read(split->sections, part_kinds[part].name);
    if (!elf_file_debug_section(file, "cu_index"))
        read_dwo(split, file, whole);
    else if (!read_package(split, debug_sections_read(split->sections, "cu_index"), whole, err))
        return NULL;
    return TAKE(split);
}

void split_file_destroy(struct split_file *split)
{
    if (!split)
        return;
    debug_sections_destroy(split->sections);
    ARRAY_FREE(split->units);
    map_deinit(&split->numbers);
    free(split);
}

size_t split_file_bytes(const struct split_file *split)
{
    return split->sections->bytes + split->units.capacity * sizeof(struct unit_parts) +
           map_bytes(&split->numbers);
}

bool split_file_open_unit(const struct split_file *split, uint64_t dwo_id,
                          struct split_handle *handle)
{
    uint64_t number = map_get(&split->numbers, MAP_KEY(dwo_id, 0));
    if (number == 0 || !open_parts(&split->units.items[number - 1], handle))
        return false;
    for (uint64_t found; next_unit(handle, &found);)
        if (found == dwo_id)
            return true;
    return false;
}

static bool list_units(const struct elf_file *file, dwo_id_list *ids, struct error *err)
{
    OWNED(split_file) split = split_file_create(file, err);
    if (!split)
        return false;
    ARRAY_EACH (unit, split->units) {
        SCOPED(split_handle) handle = {0};
        if (!split_file_open_unit(split, unit->dwo_id, &handle))
            return error_set(err, ERROR_INPUT, "its unit %016" PRIx64 " is damaged", unit->dwo_id);
        ARRAY_PUSH(*ids, split_file_id(unit->dwo_id));
    }
    return ids->count > 0 ||
           error_set(err, ERROR_INPUT, "it has no unit; for GNU dwp, compile with -gdwarf-4");
}

bool split_file_list_units(const struct elf_file *file, dwo_id_list *ids, struct error *err)
{
    if (file->header.e_type != ET_REL)
        return true;
    if (file->sections.count == 0)
        return error_set(err, ERROR_INPUT, "its section headers are missing; is it cut short?");
    bool is_split =
        elf_file_debug_section(file, "info.dwo") || elf_file_debug_section(file, "cu_index");
    if (!is_split || list_units(file, ids, err))
        return true;
    return error_wrap(err, "reading its split DWARF");
}
