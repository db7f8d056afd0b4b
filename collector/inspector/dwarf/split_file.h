/* A file of split DWARF: a .dwo file, or a .dwp package of many. It finds a unit by its dwo id and
 * opens it with libdw. */
#pragma once
#include "collector/inspector/elf/elf_file.h"
#include "collector/model/binary.h"

struct split_file;

/* One unit, as libdw sees it. A struct of all zeroes is a closed one. */
struct split_handle {
    Dwarf_Die die;                   /* The unit's root. */
    struct cursor info, range_lists; /* Its parts of .debug_info.dwo and .debug_rnglists.dwo. */
    Dwarf *dwarf;
    Elf *elf;
    void *headers;
};

void split_handle_deinit(struct split_handle *handle);

/* `file` must outlive the result, but its descriptor may be closed. */
struct split_file *split_file_create(const struct elf_file *file, struct error *err);
void split_file_destroy(struct split_file *split); /* Accepts NULL. */
DEFINE_OWNED(split_file)
size_t split_file_bytes(const struct split_file *split);

/* Opens a unit into a zeroed handle, which must be released before the file, even after a failure.
 * Returns false if the unit is absent or damaged. */
bool split_file_open_unit(const struct split_file *split, uint64_t dwo_id,
                          struct split_handle *handle);

typedef ARRAY(struct binary_id) dwo_id_list;

/* Lists the units of split DWARF in any ELF file. Fails if a .dwo or .dwp file is damaged. */
bool split_file_list_units(const struct elf_file *file, dwo_id_list *ids, struct error *err);

/* Returns a dwo id as the catalog has it. */
static inline struct binary_id split_file_id(uint64_t dwo_id)
{
    struct binary_id id;
    dwo_id = htobe64(dwo_id);
    binary_id_set(&id, &dwo_id, sizeof dwo_id);
    return id;
}
