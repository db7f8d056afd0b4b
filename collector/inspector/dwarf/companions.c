#include "collector/inspector/dwarf/companions.h"

#include <dwarf.h>
#include <elfutils/libdwelf.h>

#include "collector/inspector/dwarf/split_file.h"

/* Reads the dwz file's name and id from .debug_sup (DWARF 5, section 7.3.6). Both a dwz file and
 * its users have this section. Returns false if its flag differs from is_supplementary. */
static bool read_debug_sup(const struct elf_file *file, bool is_supplementary,
                           struct companion *dwz)
{
    struct cursor in = elf_file_contents(file, ".debug_sup");
    cursor_u16(&in);
    if (cursor_u8(&in) != is_supplementary)
        return false;
    snprintf(dwz->name, sizeof dwz->name, "%s", cursor_string(&in));
    struct cursor checksum = cursor_split(&in, cursor_varint(&in));
    return !in.failed && binary_id_set(&dwz->id, checksum.at, checksum.left);
}

static const char *text_of(Dwarf_Die *die, unsigned name)
{
    Dwarf_Attribute attribute;
    const char *text = dwarf_formstring(dwarf_attr(die, name, &attribute));
    return text ? text : "";
}

void companions_examine(struct elf_file *file, struct examination *found)
{
    struct companion *link = &found->debuglink, own;
    const char *name = file->is_symbol_list ? NULL : dwelf_elf_gnu_debuglink(file->elf, &link->crc);
    snprintf(link->name, sizeof link->name, "%s", name ? name : "");

    if (read_debug_sup(file, true, &own))
        found->companion_id = own.id;
}

bool companions_open_dwz(const struct companion_source *source, const struct elf_file *file,
                         int *fd)
{
    struct companion dwz = {.kind = COMPANION_DWZ};
    struct cursor in = elf_file_contents(file, ".gnu_debugaltlink");
    snprintf(dwz.name, sizeof dwz.name, "%s", cursor_string(&in));
    if (in.failed ? !read_debug_sup(file, false, &dwz) : !binary_id_set(&dwz.id, in.at, in.left))
        return false;
    *fd = source ? source->open(source->context, &dwz) : -1;
    return true;
}

bool companions_describe_dwo(Dwarf_Die *unit, struct companion *dwo)
{
    uint8_t type;
    uint64_t dwo_id;
    if (dwarf_cu_info(unit->cu, NULL, &type, NULL, NULL, &dwo_id, NULL, NULL) != 0 ||
        type != DW_UT_skeleton)
        return false;
    *dwo = (struct companion){.kind = COMPANION_DWO, .id = split_file_id(dwo_id)};
    unsigned name = dwarf_hasattr(unit, DW_AT_dwo_name) ? DW_AT_dwo_name : DW_AT_GNU_dwo_name;
    snprintf(dwo->name, sizeof dwo->name, "%s", text_of(unit, name));
    snprintf(dwo->directory, sizeof dwo->directory, "%s", text_of(unit, DW_AT_comp_dir));
    return true;
}
