/* A split unit has no addresses, only indexes into the binary's .debug_addr. libdw follows those
 * only in a file that it has opened itself, so this file reads the ranges of DIEs (DWARF 5, section
 * 2.17). In DWARF 4 the lists of ranges are in the binary, and in DWARF 5 they are in the unit. */
#include "collector/inspector/dwarf/split_unit.h"

#include <dwarf.h>
#include <sys/stat.h>

#include "shared/base/files.h"

/* About this much is what libdw and libelf allocate for each file that they open. */
#define HANDLE_BYTES (24 * KIB)

struct opened_file {
    struct elf_file *elf;
    struct split_file *split;
};

struct split_unit {
    struct split_handle handle;
    const struct elf_file *binary;
    struct cursor addresses, ranges; /* The unit's parts of .debug_addr and .debug_ranges. */
    uint64_t base_addr;
    uint16_t version;
    uint8_t address_bytes, offset_bytes;
};

/* Where the ranges of one DIE go. */
struct range_output {
    const struct split_unit *unit;
    struct ranges *ranges;
    size_t value;
};

void split_files_deinit(struct split_files *files)
{
    MAP_EACH (item, &files->by_inode) {
        AUTO_FREE struct opened_file *file = map_pointer(item->value);
        split_file_destroy(file->split);
        elf_file_destroy(file->elf);
    }
    map_deinit(&files->by_inode);
}

/* Stored files never change, and a mapped file keeps its inode, so that identifies the contents. */
static const struct split_file *open_file(struct split_files *files, int owned_fd)
{
    AUTO_CLOSE fd = owned_fd;
    struct stat status;
    if (fstat(fd, &status) != 0)
        return NULL;
    struct map_key key = MAP_KEY(status.st_dev, status.st_ino);
    const struct opened_file *known = map_get_pointer(&files->by_inode, key);
    if (known)
        return known->split;
    struct error ignored;
    OWNED(elf_file) elf = elf_file_map(file_take(&fd), "the split DWARF", &ignored);
    struct split_file *split = elf ? split_file_create(elf, &ignored) : NULL;
    if (!split)
        return NULL;
    file_close(&elf->fd);
    struct opened_file file = {TAKE(elf), split};
    map_put_pointer(&files->by_inode, key, memory_copy(&file, sizeof file));
    files->bytes += split_file_bytes(split);
    return split;
}

/* Returns where the unit's part of one of the binary's sections starts. */
static uint64_t section_base(Dwarf_Die *skeleton, unsigned name)
{
    Dwarf_Attribute attribute;
    Dwarf_Word offset;
    return dwarf_formudata(dwarf_attr(skeleton, name, &attribute), &offset) == 0 ? offset : 0;
}

struct split_unit *split_unit_create(struct split_files *files, int fd,
                                     const struct debug_sections *binary, Dwarf_Die *skeleton)
{
    const struct split_file *file = open_file(files, fd);
    struct split_unit unit = {.binary = binary->file};
    uint64_t dwo_id;
    if (!file ||
        dwarf_cu_info(skeleton->cu, &unit.version, NULL, NULL, NULL, &dwo_id, &unit.address_bytes,
                      &unit.offset_bytes) != 0 ||
        !split_file_open_unit(file, dwo_id, &unit.handle)) {
        split_handle_deinit(&unit.handle);
        return NULL;
    }
    unsigned addr_base = unit.version >= 5 ? DW_AT_addr_base : DW_AT_GNU_addr_base;
    unit.addresses =
        cursor_from(debug_sections_read(binary, "addr"), section_base(skeleton, addr_base));
    unit.ranges = cursor_from(debug_sections_read(binary, "ranges"),
                              section_base(skeleton, DW_AT_GNU_ranges_base));
    dwarf_lowpc(skeleton, &unit.base_addr);
    files->bytes += HANDLE_BYTES;
    return memory_copy(&unit, sizeof unit);
}

void split_unit_destroy(struct split_unit *unit)
{
    if (unit)
        split_handle_deinit(&unit->handle);
    free(unit);
}

Dwarf_Die split_unit_root(const struct split_unit *unit)
{
    return unit->handle.die;
}

/* Returns 0, which is the address of discarded code, if the index is too large. */
static uint64_t address_at(const struct split_unit *unit, uint64_t index)
{
    struct cursor in = unit->addresses;
    cursor_take_array(&in, index, unit->address_bytes);
    return cursor_uint(&in, unit->address_bytes);
}

static void add_range(const struct range_output *out, uint64_t start, uint64_t end)
{
    if (elf_file_was_linked(out->unit->binary, start))
        ranges_add(out->ranges, start, end, out->value);
}

/* Reads a list of DWARF 4: pairs of offsets from a base, up to a pair of zeroes. */
static void add_pairs(const struct range_output *out, struct cursor in)
{
    size_t bytes = out->unit->address_bytes;
    uint64_t base = out->unit->base_addr, sets_base = bytes == 4 ? UINT32_MAX : UINT64_MAX;
    for (;;) {
        uint64_t start = cursor_uint(&in, bytes), end = cursor_uint(&in, bytes);
        if (in.failed || (start == 0 && end == 0))
            return;
        if (start == sets_base)
            base = end;
        else
            add_range(out, base + start, base + end);
    }
}

/* Reads a list of DWARF 5. The kinds of entry that hold an address cannot occur in a split unit,
 * because nothing would relocate them. */
static void add_entries(const struct range_output *out, struct cursor in)
{
    const struct split_unit *unit = out->unit;
    for (uint64_t base = unit->base_addr; in.at && in.left > 0;) {
        uint8_t kind = cursor_u8(&in);
        uint64_t first = cursor_varint(&in);
        if (kind == DW_RLE_base_addressx) {
            base = address_at(unit, first);
            continue;
        }
        uint64_t second = cursor_varint(&in);
        if (in.failed)
            return;
        if (kind == DW_RLE_offset_pair)
            add_range(out, base + first, base + second);
        else if (kind == DW_RLE_startx_length)
            add_range(out, address_at(unit, first), address_at(unit, first) + second);
        else if (kind == DW_RLE_startx_endx)
            add_range(out, address_at(unit, first), address_at(unit, second));
        else
            return;
    }
}

static void add_list(const struct range_output *out, Dwarf_Attribute *attribute)
{
    const struct split_unit *unit = out->unit;
    struct cursor info = unit->handle.info, lists = unit->handle.range_lists;
    /* dwarf_formudata would refuse an offset into a section that libdw does not have. */
    struct cursor value = cursor_from(info, (uint64_t)(attribute->valp - info.at));
    bool is_index = attribute->form == DW_FORM_rnglistx;
    uint64_t number = is_index ? cursor_varint(&value) : cursor_uint(&value, unit->offset_bytes);
    if (value.failed)
        return;
    if (unit->version < 5) {
        add_pairs(out, cursor_from(unit->ranges, number));
        return;
    }
    if (is_index) { /* A table of offsets follows the header, and they count from its start. */
        lists = cursor_from(lists, unit->offset_bytes == 4 ? 12 : 20);
        struct cursor table = lists;
        cursor_take_array(&table, number, unit->offset_bytes);
        number = cursor_uint(&table, unit->offset_bytes);
        if (table.failed)
            return;
    }
    add_entries(out, cursor_from(lists, number));
}

static bool is_address_index(unsigned form)
{
    return form == DW_FORM_GNU_addr_index || form == DW_FORM_addrx ||
           (form >= DW_FORM_addrx1 && form <= DW_FORM_addrx4);
}

void split_unit_add_ranges(const struct split_unit *unit, Dwarf_Die *die, struct ranges *ranges,
                           size_t value)
{
    struct range_output out = {unit, ranges, value};
    Dwarf_Attribute list, low, high;
    Dwarf_Word low_value, high_value;
    if (dwarf_attr(die, DW_AT_ranges, &list)) {
        add_list(&out, &list);
    } else if (dwarf_formudata(dwarf_attr(die, DW_AT_low_pc, &low), &low_value) == 0 &&
               dwarf_formudata(dwarf_attr(die, DW_AT_high_pc, &high), &high_value) == 0 &&
               is_address_index(low.form)) {
        uint64_t start = address_at(unit, low_value);
        add_range(&out, start,
                  is_address_index(high.form) ? address_at(unit, high_value) : start + high_value);
    }
}
