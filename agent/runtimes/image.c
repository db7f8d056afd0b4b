#include "agent/runtimes/image.h"

enum {
    MAX_DYNAMIC_ENTRIES = 1024,
    MAX_CHAIN_LENGTH = 64,
    MAX_NAME_BYTES = 256,
};

bool image_read(const struct image *image, uint64_t elf_addr, void *out, size_t size)
{
    ARRAY_EACH (segment, image->headers.segments) {
        uint64_t offset = elf_addr - segment->p_vaddr;
        if (segment->p_type == PT_LOAD && offset < segment->p_filesz &&
            size <= segment->p_filesz - offset)
            return file_part_read(image->file, out, size, segment->p_offset + offset);
    }
    return false;
}

uint64_t image_dynamic_value(const struct image *image, int64_t tag)
{
    ARRAY_EACH (entry, image->dynamic) {
        if (entry->d_tag == tag)
            return entry->d_un.d_val;
        if (entry->d_tag == DT_NULL)
            break;
    }
    return 0;
}

static void read_hash_table(struct image *image)
{
    uint64_t gnu_addr = image_dynamic_value(image, DT_GNU_HASH);
    uint64_t table_addr = gnu_addr ? gnu_addr : image_dynamic_value(image, DT_HASH);
    struct {
        uint32_t bucket_count, first_symbol, filter_words, filter_shift;
    } head; /* The older table has only the first member, and one more word. */
    if (!table_addr || !image_read(image, table_addr, &head, sizeof head))
        return;
    image->has_gnu_hash = gnu_addr != 0;
    image->bucket_count = head.bucket_count;
    image->buckets_addr =
        table_addr +
        (gnu_addr ? sizeof head + head.filter_words * sizeof(uint64_t) : 2 * sizeof(uint32_t));
    image->chains_addr = image->buckets_addr + head.bucket_count * sizeof(uint32_t) -
                         (gnu_addr ? head.first_symbol * sizeof(uint32_t) : 0);
}

bool image_read_headers(struct image *image, struct file_part file)
{
    image->file = file;
    if (!elf_headers_read(&image->headers, file) ||
        image->headers.file.e_ident[EI_CLASS] != ELFCLASS64)
        return false;
    ARRAY_EACH (segment, image->headers.segments) {
        if (segment->p_type != PT_DYNAMIC || image->dynamic.items)
            continue;
        size_t count = MIN(segment->p_filesz / sizeof(Elf64_Dyn), MAX_DYNAMIC_ENTRIES);
        ARRAY_RESERVE(image->dynamic, count + 1);
        if (file_part_read(file, image->dynamic.items, count * sizeof(Elf64_Dyn),
                           segment->p_offset))
            image->dynamic.count = count;
    }
    image->symbols_addr = image_dynamic_value(image, DT_SYMTAB);
    image->names_addr = image_dynamic_value(image, DT_STRTAB);
    read_hash_table(image);
    return true;
}

void image_deinit(struct image *image)
{
    elf_headers_deinit(&image->headers);
    ARRAY_FREE(image->dynamic);
}

static uint32_t hash_name(const char *name, bool is_gnu)
{
    uint32_t hash = is_gnu ? 5381 : 0;
    for (const uint8_t *byte = (const uint8_t *)name; *byte; byte++) {
        hash = hash * (is_gnu ? 33 : 16) + *byte;
        if (!is_gnu)
            hash = (hash ^ (hash >> 24 & 0xf0)) & 0x0fffffff;
    }
    return hash;
}

/* Returns an entry of a table of 32-bit words, or 0. */
static uint32_t read_entry(const struct image *image, uint64_t table_addr, uint32_t index)
{
    uint32_t entry;
    return image_read(image, table_addr + index * sizeof entry, &entry, sizeof entry) ? entry : 0;
}

static bool defines(const struct image *image, uint32_t index, const char *name, Elf64_Sym *out)
{
    char found[MAX_NAME_BYTES];
    size_t size = strlen(name) + 1;
    return size <= sizeof found &&
           image_read(image, image->symbols_addr + index * sizeof *out, out, sizeof *out) &&
           out->st_shndx != SHN_UNDEF &&
           image_read(image, image->names_addr + out->st_name, found, size) &&
           memcmp(found, name, size) == 0;
}

bool image_symbol(const struct image *image, const char *name, Elf64_Sym *out)
{
    if (image->bucket_count == 0)
        return false;
    uint32_t hash = hash_name(name, image->has_gnu_hash);
    uint32_t index = read_entry(image, image->buckets_addr, hash % image->bucket_count);
    for (size_t i = 0; index && i < MAX_CHAIN_LENGTH; i++) {
        /* In a GNU table the entry is the symbol's hash, whose lowest bit ends the chain. In the
         * older table it is the index of the next symbol. */
        uint32_t entry = read_entry(image, image->chains_addr, index);
        if ((!image->has_gnu_hash || (entry | 1) == (hash | 1)) && defines(image, index, name, out))
            return true;
        if (image->has_gnu_hash)
            index = entry & 1 ? 0 : index + 1;
        else
            index = entry;
    }
    return false;
}

uint64_t image_address(const struct image *image, const char *name)
{
    Elf64_Sym symbol;
    return image_symbol(image, name, &symbol) ? symbol.st_value : 0;
}
