#include "collector/inspector/code/plt.h"

#include "collector/inspector/code/instructions.h"
#include "shared/base/map.h"

struct search {
    const struct elf_file *file;
    struct plt_stubs *stubs;
    struct map by_slot; /* A GOT slot's address to its stub's index + 1. */
};

static void add_stub(void *context, uint64_t start_addr, uint64_t end_addr, uint64_t slot_addr)
{
    struct search *search = context;
    ARRAY_PUSH(search->stubs->list,
               (struct plt_stub){.start = start_addr, .size = end_addr - start_addr});
    map_put(&search->by_slot, MAP_KEY(slot_addr, 0), search->stubs->list.count);
}

static bool read_relocation(const struct elf_section *table, Elf_Data *data, int i, GElf_Rela *out)
{
    if (table->header.sh_type == SHT_RELA)
        return gelf_getrela(data, i, out) != NULL;
    GElf_Rel entry;
    if (!gelf_getrel(data, i, &entry))
        return false;
    *out = (GElf_Rela){.r_offset = entry.r_offset, .r_info = entry.r_info};
    return true;
}

static const char *symbol_name(const struct elf_file *file, size_t table_index, size_t i)
{
    if (table_index >= file->sections.count)
        return NULL;
    const struct elf_section *table = &file->sections.items[table_index];
    GElf_Sym entry;
    if (!gelf_getsym(elf_getdata(table->handle, NULL), (int)i, &entry))
        return NULL;
    return elf_strptr(file->elf, table->header.sh_link, entry.st_name);
}

static void apply_relocations(struct search *search, const struct elf_section *table)
{
    const struct elf_file *file = search->file;
    Elf_Data *data = elf_getdata(table->handle, NULL);
    GElf_Rela relocation;
    for (int i = 0; read_relocation(table, data, i, &relocation); i++) {
        uint64_t number = map_get(&search->by_slot, MAP_KEY(relocation.r_offset, 0));
        if (number == 0)
            continue;
        struct plt_stub *stub = &search->stubs->list.items[number - 1];
        if (GELF_R_SYM(relocation.r_info) != STN_UNDEF) {
            stub->name = symbol_name(file, table->header.sh_link, GELF_R_SYM(relocation.r_info));
        } else if (table->header.sh_type == SHT_RELA) {
            stub->resolver_addr = (uint64_t)relocation.r_addend;
        } else { /* REL keeps the addend in the slot. */
            struct cursor slot = elf_file_read(file, relocation.r_offset);
            stub->resolver_addr = cursor_uint(&slot, file->arch->word_bytes);
        }
    }
}

void plt_find_stubs(const struct elf_file *file, struct plt_stubs *stubs)
{
    struct search search = {.file = file, .stubs = stubs};
    ARRAY_EACH (section, file->sections)
        if (instructions_is_plt(section))
            instructions_each_plt_stub(file, section, add_stub, &search);
    ARRAY_EACH (section, file->sections)
        if ((section->header.sh_type == SHT_RELA || section->header.sh_type == SHT_REL) &&
            (section->header.sh_flags & SHF_ALLOC))
            apply_relocations(&search, section);
    map_deinit(&search.by_slot);
}
