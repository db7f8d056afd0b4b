#include "collector/inspector/dwarf/companions.h"

#include <dwarf.h>
#include <elfutils/libdwelf.h>
#include <sys/stat.h>

#include "collector/inspector/dwarf/debug_sections.h"
#include "collector/inspector/sandbox.h"
#include "shared/base/files.h"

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

static bool read_dwo_id(Dwarf_CU *unit, uint8_t wanted_type, struct binary_id *id)
{
    uint8_t type;
    uint64_t number;
    if (dwarf_cu_info(unit, NULL, &type, NULL, NULL, &number, NULL, NULL) != 0 ||
        type != wanted_type)
        return false;
    number = htobe64(number);
    return binary_id_set(id, &number, sizeof number);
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
    /* A package (.dwp), which has a .debug_cu_index, has many ids and is not supported. */
    if (!elf_file_debug_section(file, "info.dwo") || elf_file_debug_section(file, "cu_index"))
        return;
    struct error ignored;
    OWNED(debug_sections) sections = debug_sections_create(file, DEBUG_FOR_NAMES, &ignored);
    Dwarf *dwarf = sections ? sections->dwarf : NULL;
    for (Dwarf_CU *unit = NULL; dwarf_get_units(dwarf, unit, &unit, NULL, NULL, NULL, NULL) == 0;)
        if (read_dwo_id(unit, DW_UT_split_compile, &found->companion_id))
            return;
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

bool companions_attach_dwo(const struct companion_source *source, Dwarf_Die *unit,
                           size_t *dwo_bytes)
{
    struct companion dwo = {.kind = COMPANION_DWO};
    if (!read_dwo_id(unit->cu, DW_UT_skeleton, &dwo.id))
        return true;
    unsigned name = dwarf_hasattr(unit, DW_AT_dwo_name) ? DW_AT_dwo_name : DW_AT_GNU_dwo_name;
    snprintf(dwo.name, sizeof dwo.name, "%s", text_of(unit, name));
    snprintf(dwo.directory, sizeof dwo.directory, "%s", text_of(unit, DW_AT_comp_dir));
    AUTO_CLOSE fd = source ? source->open(source->context, &dwo) : -1;
    struct stat status;
    if (fd < 0 || fstat(fd, &status) != 0)
        return false;
    /* libdw calls open() with the path from the skeleton, and the sandbox gives it our descriptor
     * instead. libdw then checks the unit's id, and closes the descriptor. */
    Dwarf_Die split = {0};
    sandbox_offer_file(file_take(&fd));
    dwarf_cu_info(unit->cu, NULL, NULL, NULL, &split, NULL, NULL, NULL);
    fd = sandbox_offer_file(-1);
    if (split.addr) {
        *unit = split;
        *dwo_bytes += (size_t)status.st_size;
    }
    return true;
}
