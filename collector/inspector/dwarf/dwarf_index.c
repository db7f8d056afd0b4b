/* libdw can search the scopes at an address, but it walks the unit's whole tree of DIEs each time.
 * This file walks a unit once, and records the address ranges of its functions and the nesting of
 * its scopes. The ranges find the function at an address, and the nesting gives a declaration its
 * namespaces, because a DIE has no link to its parent. To keep the index small, a DIE is stored
 * only as a pointer to its bytes, from which die_at rebuilds it. */
#include "collector/inspector/dwarf/dwarf_index.h"

#include <dwarf.h>

#include "collector/inspector/dwarf/debug_sections.h"
#include "collector/inspector/dwarf/line_table.h"
#include "collector/inspector/dwarf/split_unit.h"
#include "collector/inspector/symbols/demangle.h"
#include "shared/base/files.h"

enum {
    MAX_NESTING = 512, /* This bounds the recursion over DIEs. */
    MAX_LINKS = 16, /* This bounds a chain of references, which may be a cycle in a damaged file. */
    MAX_QUALIFIERS = 32,
};

#define NO_PARENT UINT32_MAX
#define ATTRIBUTE_GNU_DISCRIMINATOR 0x2136 /* libdw's dwarf.h lacks it. */

/* A DIE that has children. A position is the address of a DIE's bytes in memory, so the children of
 * a scope lie between its position and last_child_position. */
struct scope {
    uint64_t position, last_child_position;
    uint32_t parent;
};

struct inlined_call {
    void *die_bytes;
    uint32_t parent, file, line, discriminator;
};

struct function {
    void *die_bytes;
    bool indexed;
    uint32_t first_range, range_count; /* The function's part of the unit's call_ranges. */
};

struct unit {
    /* With split DWARF, head is the skeleton, which refers to the line table, and die is the root
     * of `split`. Otherwise the two are the same, and `split` is NULL. */
    Dwarf_Die head, die;
    struct split_unit *split;
    bool indexed, has_read_lines;
    const char *directory;
    struct line_table lines;
    ARRAY(struct scope) scopes;
    ARRAY(struct function) functions;
    struct ranges function_ranges;
    ARRAY(struct inlined_call) calls;
    /* The code ranges of `calls`, unsorted: each inlined call precedes those inlined into it. */
    struct ranges call_ranges;
};

struct dwarf_index {
    const struct elf_file *file;
    const struct companion_source *companions;
    struct debug_sections *sections, *dwz;
    struct elf_file *dwz_file;
    bool is_dwz_missing, is_dwz_unusable; /* "Unusable" means missing or damaged. */
    ARRAY(struct unit) units;
    struct ranges unit_ranges;
    struct map unit_numbers; /* Maps a Dwarf_CU pointer to an index + 1 into units. */
    struct split_files split_files;
    size_t bytes;
};

static Dwarf_Die die_at(const struct unit *unit, void *die_bytes)
{
    return (Dwarf_Die){.addr = die_bytes, .cu = unit->die.cu};
}

static const char *string_attribute(Dwarf_Die *die, unsigned name)
{
    Dwarf_Attribute attribute;
    return dwarf_hasattr(die, name) ? dwarf_formstring(dwarf_attr(die, name, &attribute)) : NULL;
}

static uint32_t number_attribute(Dwarf_Die *die, unsigned name, uint32_t fallback)
{
    Dwarf_Attribute attribute;
    Dwarf_Word value;
    bool found = dwarf_formudata(dwarf_attr(die, name, &attribute), &value) == 0;
    return found ? (uint32_t)value : fallback;
}

/* Adds a DIE's address ranges, except those the linker discarded. Returns whether it added any. */
static bool add_ranges(const struct dwarf_index *index, const struct split_unit *split,
                       Dwarf_Die *die, struct ranges *ranges, size_t value)
{
    size_t count_before = ranges->list.count;
    if (split) {
        split_unit_add_ranges(split, die, ranges, value);
        return ranges->list.count > count_before;
    }
    Dwarf_Addr base, start, end;
    for (ptrdiff_t at = dwarf_ranges(die, 0, &base, &start, &end); at > 0;
         at = dwarf_ranges(die, at, &base, &start, &end))
        if (elf_file_was_linked(index->file, start))
            ranges_add(ranges, start, end, value);
    return ranges->list.count > count_before;
}

static bool may_hold_functions(int tag)
{
    /* Enumerations are included because Rust's enums have methods. */
    return tag == DW_TAG_subprogram || tag == DW_TAG_lexical_block || tag == DW_TAG_namespace ||
           tag == DW_TAG_module || tag == DW_TAG_class_type || tag == DW_TAG_structure_type ||
           tag == DW_TAG_union_type || tag == DW_TAG_enumeration_type ||
           tag == DW_TAG_interface_type;
}

static void index_scope(struct dwarf_index *index, struct unit *unit, Dwarf_Die *die,
                        uint32_t scope, unsigned nesting)
{
    Dwarf_Die child;
    for (int end = dwarf_child(die, &child); !end; end = dwarf_siblingof(&child, &child)) {
        if (scope != NO_PARENT)
            unit->scopes.items[scope].last_child_position = (uintptr_t)child.addr;
        int tag = dwarf_tag(&child);
        if (!may_hold_functions(tag))
            continue;
        if (tag == DW_TAG_subprogram &&
            (dwarf_hasattr(&child, DW_AT_low_pc) || dwarf_hasattr(&child, DW_AT_ranges)) &&
            add_ranges(index, unit->split, &child, &unit->function_ranges, unit->functions.count))
            ARRAY_PUSH(unit->functions, (struct function){.die_bytes = child.addr});
        if (nesting < MAX_NESTING && dwarf_haschildren(&child) > 0) {
            ARRAY_PUSH(unit->scopes,
                       (struct scope){.position = (uintptr_t)child.addr, .parent = scope});
            index_scope(index, unit, &child, (uint32_t)unit->scopes.count - 1, nesting + 1);
        }
    }
}

static void index_unit(struct dwarf_index *index, struct unit *unit)
{
    if (unit->indexed)
        return;
    unit->indexed = true;
    index_scope(index, unit, &unit->die, NO_PARENT, 0);
    ranges_sort(&unit->function_ranges);
    index->bytes += unit->scopes.capacity * sizeof(struct scope) +
                    unit->functions.capacity * sizeof(struct function) +
                    ranges_bytes(&unit->function_ranges);
}

static void index_calls(struct dwarf_index *index, struct unit *unit, Dwarf_Die *die,
                        uint32_t parent, unsigned nesting)
{
    if (nesting >= MAX_NESTING)
        return;
    Dwarf_Die child;
    for (int end = dwarf_child(die, &child); !end; end = dwarf_siblingof(&child, &child)) {
        int tag = dwarf_tag(&child);
        if (tag == DW_TAG_lexical_block || tag == DW_TAG_try_block || tag == DW_TAG_catch_block)
            index_calls(index, unit, &child, parent, nesting + 1);
        if (tag != DW_TAG_inlined_subroutine)
            continue;
        uint32_t number = (uint32_t)unit->calls.count;
        add_ranges(index, unit->split, &child, &unit->call_ranges, number);
        struct inlined_call call = {.die_bytes = child.addr, .parent = parent};
        call.file = number_attribute(&child, DW_AT_call_file, UINT32_MAX);
        call.line = number_attribute(&child, DW_AT_call_line, 0);
        call.discriminator = number_attribute(&child, ATTRIBUTE_GNU_DISCRIMINATOR, 0);
        ARRAY_PUSH(unit->calls, call);
        index_calls(index, unit, &child, number, nesting + 1);
    }
}

static uint32_t innermost_call(struct dwarf_index *index, struct unit *unit,
                               struct function *function, uint64_t elf_addr)
{
    if (!function->indexed) {
        Dwarf_Die die = die_at(unit, function->die_bytes);
        function->indexed = true;
        function->first_range = (uint32_t)unit->call_ranges.list.count;
        index_calls(index, unit, &die, NO_PARENT, 0);
        function->range_count = (uint32_t)unit->call_ranges.list.count - function->first_range;
        index->bytes +=
            function->range_count * (sizeof(struct range) + sizeof(struct inlined_call));
    }
    for (uint32_t i = function->range_count; i > 0; i--) {
        const struct range *range = &unit->call_ranges.list.items[function->first_range + i - 1];
        if (elf_addr - range->start < range->end - range->start)
            return (uint32_t)range->value;
    }
    return NO_PARENT;
}

static struct source_frame source_at(struct unit *unit, uint32_t file, uint32_t line,
                                     uint32_t discriminator)
{
    struct source_frame frame = {
        .directory = unit->directory, .line = line, .discriminator = discriminator};
    Dwarf_Files *files;
    if (dwarf_getsrcfiles(&unit->head, &files, NULL) == 0)
        frame.file = dwarf_filesrc(files, file, NULL, NULL);
    return frame;
}

static struct source_frame line_at(struct dwarf_index *index, struct unit *unit, uint64_t elf_addr)
{
    if (!unit->has_read_lines) {
        unit->has_read_lines = true;
        struct cursor programs = debug_sections_read(index->sections, "line");
        uint32_t offset = number_attribute(&unit->head, DW_AT_stmt_list, UINT32_MAX);
        index->bytes += line_table_read(&unit->lines, index->file, cursor_from(programs, offset));
    }
    const struct line_row *row = line_table_find(&unit->lines, elf_addr);
    return row ? source_at(unit, row->file, row->line, row->discriminator)
               : (struct source_frame){0};
}

/* Frees all that was read from the unit's DIEs, and its split unit. */
static void forget_dies(struct unit *unit)
{
    ARRAY_FREE(unit->scopes);
    ARRAY_FREE(unit->functions);
    ARRAY_FREE(unit->calls);
    ranges_deinit(&unit->function_ranges);
    ranges_deinit(&unit->call_ranges);
    split_unit_destroy(TAKE(unit->split));
    unit->die = unit->head;
    unit->indexed = false;
}

/* LLVM's dwo id is a hash of a unit's names and structure, and not of its addresses. After a small
 * edit, a unit from the earlier build has the right id, but would name the wrong code. */
static bool agrees_with_symbols(const struct unit *unit, const struct function_ends *ends)
{
    ARRAY_EACH (range, unit->function_ranges.list) {
        uint64_t end = ends->find(ends->context, range->start);
        if (end != 0 && end != range->end)
            return false;
    }
    return true;
}

/* Indexes the split unit of a skeleton. Returns false if that is missing, damaged or stale. */
static bool index_split_unit(struct dwarf_index *index, struct unit *unit, struct companion *dwo,
                             const struct function_ends *ends)
{
    const struct companion_source *source = index->companions;
    int fd = source ? source->open(source->context, dwo) : -1;
    if (fd < 0)
        return false;
    unit->split = split_unit_create(&index->split_files, fd, index->sections, &unit->head);
    if (unit->split) {
        unit->die = split_unit_root(unit->split);
        index_unit(index, unit);
        if (agrees_with_symbols(unit, ends))
            return true;
    }
    forget_dies(unit);
    dwo->rejects_stored_file = true;
    fd = source->open(source->context, dwo);
    file_close(&fd);
    return false;
}

static bool follow_reference(Dwarf_Die *die, unsigned name)
{
    Dwarf_Attribute attribute;
    if (!dwarf_hasattr(die, name) || !dwarf_attr(die, name, &attribute))
        return false;
    if (attribute.form != DW_FORM_ref_sup4 && attribute.form != DW_FORM_ref_sup8)
        return dwarf_formref_die(&attribute, die);
    /* libdw 0.188 would look up DW_FORM_ref_sup4 and 8 in the binary instead of the dwz file. */
    Dwarf_Off offset = 0;
    memcpy(&offset, attribute.valp, attribute.form == DW_FORM_ref_sup4 ? 4 : 8);
    return dwarf_offdie(dwarf_getalt(dwarf_cu_getdwarf(die->cu)), offset, die);
}

/* Gives the frame its function, and the line on which that is declared. */
static void set_function(struct source_frame *frame, Dwarf_Die die)
{
    frame->function = die;
    for (int links = 0; links < MAX_LINKS; links++) {
        frame->start_line = number_attribute(&die, DW_AT_decl_line, 0);
        if (frame->start_line != 0 || (!follow_reference(&die, DW_AT_abstract_origin) &&
                                       !follow_reference(&die, DW_AT_specification)))
            return;
    }
}

size_t dwarf_index_find(struct dwarf_index *index, uint64_t elf_addr,
                        const struct function_ends *ends, struct source_frame *frames,
                        size_t capacity)
{
    const struct range *range = ranges_find(&index->unit_ranges, elf_addr);
    if (!range)
        return 0;
    struct unit *unit = &index->units.items[range->value];
    frames[0] = line_at(index, unit, elf_addr);
    if (!unit->indexed) {
        struct companion dwo;
        if (companions_describe_dwo(&unit->head, &dwo) &&
            !index_split_unit(index, unit, &dwo, ends))
            return 1;
        map_put(&index->unit_numbers, MAP_KEY((uintptr_t)unit->die.cu, 0), range->value + 1);
        index_unit(index, unit);
    }
    range = ranges_find(&unit->function_ranges, elf_addr);
    if (!range)
        return 1;

    struct function *function = &unit->functions.items[range->value];
    size_t last = 0;
    for (uint32_t i = innermost_call(index, unit, function, elf_addr); i != NO_PARENT;) {
        const struct inlined_call *call = &unit->calls.items[i];
        set_function(&frames[last], die_at(unit, call->die_bytes));
        /* Without the dwz file only some of the inlined calls have names. A stack with gaps would
         * mislead, so only the outermost frame is kept. */
        last = index->is_dwz_unusable ? 0 : MIN(last + 1, capacity - 1);
        frames[last] = source_at(unit, call->file, call->line, call->discriminator);
        i = call->parent;
    }
    set_function(&frames[last], die_at(unit, function->die_bytes));
    return last + 1;
}

void dwarf_index_each_file(struct dwarf_index *index,
                           void (*visit)(void *context, const char *directory, const char *file),
                           void *context)
{
    ARRAY_EACH (unit, index->units) {
        Dwarf_Files *files;
        size_t count;
        if (dwarf_getsrcfiles(&unit->head, &files, &count) != 0)
            continue;
        for (size_t i = 0; i < count; i++) {
            const char *file = dwarf_filesrc(files, i, NULL, NULL);
            if (file && strcmp(file, "???") != 0) /* libdw's name for the file 0 of DWARF 4. */
                visit(context, unit->directory, file);
        }
    }
}

void source_path_append(struct buffer *out, const char *directory, const char *file)
{
    /* A relative directory is not prepended. It comes from a reproducible build, whose file names
     * already start with it. */
    if (file[0] != '/' && directory && directory[0] == '/')
        buffer_printf(out, "%s/", directory);
    buffer_append_string(out, file);
}

static void add_unit(struct dwarf_index *index, Dwarf_Die *die)
{
    const char *directory = string_attribute(die, DW_AT_comp_dir);
    ARRAY_PUSH(index->units, (struct unit){.head = *die, .die = *die, .directory = directory});
    map_put(&index->unit_numbers, MAP_KEY((uintptr_t)die->cu, 0), index->units.count);
}

static bool find_parent(struct dwarf_index *index, Dwarf_Die *die, Dwarf_Die *parent)
{
    uint64_t number = map_get(&index->unit_numbers, MAP_KEY((uintptr_t)die->cu, 0));
    if (number == 0) { /* The DIE is in a unit of the dwz file that has not been seen yet. */
        Dwarf_Die head;
        if (!dwarf_diecu(die, &head, NULL, NULL))
            return false;
        add_unit(index, &head);
        number = index->units.count;
    }
    struct unit *unit = &index->units.items[number - 1];
    index_unit(index, unit);
    uint64_t position = (uintptr_t)die->addr;
    size_t before = ARRAY_COUNT_THROUGH(unit->scopes, position - 1);
    uint32_t i = before ? (uint32_t)before - 1 : NO_PARENT;
    while (i != NO_PARENT && position > unit->scopes.items[i].last_child_position)
        i = unit->scopes.items[i].parent;
    if (i != NO_PARENT)
        *parent = die_at(unit, (void *)(uintptr_t)unit->scopes.items[i].position);
    return i != NO_PARENT;
}

static void attach_dwz(struct dwarf_index *index)
{
    int fd;
    if (!companions_open_dwz(index->companions, index->file, &fd))
        return;
    struct error ignored;
    index->is_dwz_missing = fd < 0;
    index->dwz_file = fd < 0 ? NULL : elf_file_map(fd, "the dwz file", &ignored);
    if (index->dwz_file) {
        index->dwz = debug_sections_create(index->dwz_file, DEBUG_FOR_NAMES, &ignored);
        file_close(&index->dwz_file->fd); /* Only debug_sections_create needs the descriptor. */
    }
    index->is_dwz_unusable = !index->dwz;
    if (index->dwz)
        dwarf_setalt(index->sections->dwarf, index->dwz->dwarf);
}

bool dwarf_index_dwz_has_arrived(const struct dwarf_index *index)
{
    AUTO_CLOSE fd = -1;
    return index->is_dwz_missing && companions_open_dwz(index->companions, index->file, &fd) &&
           fd >= 0;
}

struct dwarf_index *dwarf_index_create(const struct elf_file *file,
                                       const struct companion_source *companions, struct error *err)
{
    struct debug_sections *sections = debug_sections_create(file, DEBUG_FOR_NAMES, err);
    if (!sections)
        return NULL;
    struct dwarf_index *index = NEW(struct dwarf_index);
    *index = (struct dwarf_index){.file = file, .companions = companions, .sections = sections};
    attach_dwz(index);
    /* Address ranges are read from each unit, because clang does not write .debug_aranges. */
    Dwarf_CU *handle = NULL;
    Dwarf_Die die;
    while (dwarf_get_units(sections->dwarf, handle, &handle, NULL, NULL, &die, NULL) == 0) {
        if (!die.addr) /* libdw does not know this unit's version or type. */
            continue;
        add_ranges(index, NULL, &die, &index->unit_ranges, index->units.count);
        add_unit(index, &die);
    }
    ranges_sort(&index->unit_ranges);
    index->bytes = index->units.capacity * sizeof(struct unit) + ranges_bytes(&index->unit_ranges) +
                   map_bytes(&index->unit_numbers);
    return index;
}

void dwarf_index_destroy(struct dwarf_index *index)
{
    if (!index)
        return;
    ARRAY_EACH (unit, index->units) {
        line_table_deinit(&unit->lines);
        forget_dies(unit);
    }
    ARRAY_FREE(index->units);
    split_files_deinit(&index->split_files);
    ranges_deinit(&index->unit_ranges);
    map_deinit(&index->unit_numbers);
    debug_sections_destroy(index->sections);
    debug_sections_destroy(index->dwz);
    elf_file_destroy(index->dwz_file);
    free(index);
}

size_t dwarf_index_bytes(const struct dwarf_index *index)
{
    return index->bytes + index->split_files.bytes + index->sections->bytes +
           (index->dwz ? index->dwz->bytes : 0);
}

struct dwarf_name dwarf_name_of(Dwarf_Die *die)
{
    struct dwarf_name name = {.declaration = *die};
    Dwarf_Die at = *die;
    for (int links = 0; links < MAX_LINKS; links++) {
        const char *linkage = string_attribute(&at, DW_AT_linkage_name)
                                  ?: string_attribute(&at, DW_AT_MIPS_linkage_name);
        /* A linkage name that is not mangled is skipped. In C it is an assembler alias such as
         * __GI_memcpy, and not the name in the source. */
        if (linkage && demangle_is_mangled(linkage))
            return (struct dwarf_name){.symbol = linkage, .declaration = at};
        const char *bare = string_attribute(&at, DW_AT_name);
        if (bare)
            name = (struct dwarf_name){.symbol = bare, .declaration = at};
        if (!follow_reference(&at, DW_AT_abstract_origin) &&
            !follow_reference(&at, DW_AT_specification))
            break;
    }
    return name;
}

static int language_of(Dwarf_Die *die)
{
    Dwarf_Die unit;
    return dwarf_srclang(dwarf_diecu(die, &unit, NULL, NULL));
}

bool dwarf_is_fortran(Dwarf_Die *die)
{
    int language = language_of(die);
    return language == DW_LANG_Fortran77 || language == DW_LANG_Fortran90 ||
           language == DW_LANG_Fortran95 || language == DW_LANG_Fortran03 ||
           language == DW_LANG_Fortran08;
}

static bool is_c(int language)
{
    return language == DW_LANG_C || language == DW_LANG_C89 || language == DW_LANG_C99 ||
           language == DW_LANG_C11;
}

static void append_qualified(struct buffer *out, struct dwarf_index *index, struct dwarf_name *name,
                             unsigned depth)
{
    Dwarf_Die parent = name->declaration;
    /* In Ada, and in assembly such as OCaml's compiler writes, a function's name is its symbol. */
    int language = language_of(&parent);
    bool is_ada = language == DW_LANG_Ada83 || language == DW_LANG_Ada95;
    if (is_ada || language == DW_LANG_Mips_Assembler || demangle_is_mangled(name->symbol)) {
        demangle_append(out, name->symbol, strlen(name->symbol),
                        is_ada ? MANGLING_GNAT : MANGLING_BY_FORM);
        return;
    }
    bool has_parent = depth < MAX_QUALIFIERS && !is_c(language);
    do
        has_parent = has_parent && find_parent(index, &parent, &parent);
    while (has_parent && dwarf_tag(&parent) == DW_TAG_lexical_block);

    if (has_parent) {
        struct dwarf_name outer = dwarf_name_of(&parent);
        if (!outer.symbol && dwarf_tag(&parent) == DW_TAG_namespace)
            outer.symbol = "(anonymous namespace)";
        else if (!outer.symbol)
            outer.symbol = strstr(name->symbol, "operator()") ? "{lambda}" : "{unnamed type}";
        append_qualified(out, index, &outer, depth + 1);
        buffer_append_string(out, language == DW_LANG_D ? "." : "::");
    }
    buffer_append_string(out, name->symbol);
}

void dwarf_name_append(struct buffer *out, struct dwarf_index *index, struct dwarf_name *name)
{
    append_qualified(out, index, name, 0);
}
