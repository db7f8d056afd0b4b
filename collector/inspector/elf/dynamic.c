#include "collector/inspector/elf/dynamic.h"

uint64_t dynamic_value(const struct elf_file *file, uint64_t tag)
{
    if (file->dynamic_addr == 0)
        return 0;
    struct cursor in = elf_file_read(file, file->dynamic_addr);
    for (uint64_t found; (found = cursor_uint(&in, elf_file_word_bytes(file))) != DT_NULL;) {
        uint64_t value = cursor_uint(&in, elf_file_word_bytes(file));
        if (found == tag)
            return value;
    }
    return 0;
}

/* Only the hash tables tell how many symbols there are. In GNU's, the chain that starts last ends
 * with the last symbol, and the low bit marks the end of a chain. */
static uint64_t count_symbols(const struct elf_file *file)
{
    uint64_t table_addr = dynamic_value(file, DT_HASH);
    if (table_addr) {
        struct cursor in = cursor_from(elf_file_read(file, table_addr), sizeof(uint32_t));
        return cursor_u32(&in);
    }
    table_addr = dynamic_value(file, DT_GNU_HASH);
    if (!table_addr)
        return 0;
    struct cursor in = elf_file_read(file, table_addr);
    uint32_t bucket_count = cursor_u32(&in), first_hashed = cursor_u32(&in);
    uint32_t bloom_words = cursor_u32(&in);
    cursor_u32(&in);
    cursor_take_array(&in, bloom_words, elf_file_word_bytes(file));
    uint64_t last = 0;
    for (uint32_t i = 0; i < bucket_count && !in.failed; i++) {
        uint32_t chain_start = cursor_u32(&in);
        last = MAX(last, chain_start);
    }
    if (last < first_hashed)
        return first_hashed;
    cursor_take_array(&in, last - first_hashed, sizeof(uint32_t));
    while (!(cursor_u32(&in) & 1) && !in.failed)
        last++;
    return in.failed ? 0 : last + 1;
}

Elf_Data *dynamic_symbols(const struct elf_file *file, struct cursor *strings)
{
    uint64_t table_addr = dynamic_value(file, DT_SYMTAB), file_offset;
    if (!table_addr || !elf_file_to_offset(file, table_addr, &file_offset))
        return NULL;
    *strings = elf_file_read(file, dynamic_value(file, DT_STRTAB));
    size_t size = gelf_fsize(file->elf, ELF_T_SYM, count_symbols(file), EV_CURRENT);
    return elf_getdata_rawchunk(file->elf, (int64_t)file_offset, size, ELF_T_SYM);
}
