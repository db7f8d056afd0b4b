/* The agent links no ELF library, so the few headers needed to find a build-id are read here. */
#include "shared/wire/binary_id.h"

#include <elf.h>
#include <unistd.h>
#include <xxhash.h>

#include "shared/base/files.h"
#include "shared/base/text.h"

enum {
    MAX_HEADERS = 4096,
    MAX_NOTE_BYTES = 65536
};

struct binary_id_text binary_id_format(const struct binary_id *id)
{
    struct binary_id_text hex;
    text_to_hex(id->bytes, id->size, hex.text);
    return hex;
}

bool binary_id_set(struct binary_id *id, const void *bytes, size_t size)
{
    *id = (struct binary_id){0};
    if (size == 0 || size > BINARY_ID_MAX_BYTES)
        return false;
    id->size = (uint8_t)size;
    memcpy(id->bytes, bytes, size);
    return true;
}

bool binary_id_parse(struct binary_id *id, const char *hex)
{
    uint8_t bytes[BINARY_ID_MAX_BYTES];
    return binary_id_set(id, bytes, text_from_hex(hex, bytes, sizeof bytes));
}

bool binary_id_from_notes(struct binary_id *id, struct cursor notes, size_t alignment)
{
    const uint8_t *start = notes.at;
    size_t mask = alignment == 8 ? 7 : 3;
    while (notes.left >= sizeof(Elf64_Nhdr)) {
        Elf64_Nhdr header;
        cursor_read(&notes, &header, sizeof header);
        const uint8_t *name = cursor_take(&notes, header.n_namesz);
        cursor_take(&notes, (size_t)(start - notes.at) & mask);
        const uint8_t *description = cursor_take(&notes, header.n_descsz);
        if (description && name && header.n_type == NT_GNU_BUILD_ID && header.n_namesz == 4 &&
            memcmp(name, "GNU", 4) == 0)
            return binary_id_set(id, description, header.n_descsz);
        cursor_take(&notes, (size_t)(start - notes.at) & mask);
    }
    return binary_id_set(id, NULL, 0);
}

/* Reads a field of an ELF header in its 64-bit layout if `wide` is set, and else in its 32-bit one.
 */
#define FIELD(wide, header, type, name) \
    ((wide) ? ((const Elf64_##type *)(header))->name : ((const Elf32_##type *)(header))->name)

static bool search_notes(struct binary_id *id, int fd, uint64_t at, uint64_t size, size_t align)
{
    size = MIN(size, MAX_NOTE_BYTES);
    AUTO_FREE uint8_t *notes = memory_zeroed(size, 1);
    return file_read_at(fd, notes, size, at) &&
           binary_id_from_notes(id, cursor_over(notes, size), align);
}

/* Returns a table of headers, which the caller frees. It holds zeroes if it cannot be read. */
static uint8_t *read_table(int fd, uint64_t at, size_t count, size_t size)
{
    uint8_t *table = memory_zeroed(count, size);
    return file_read_at(fd, table, count * size, at) ? table : memset(table, 0, count * size);
}

bool binary_id_is_elf(int fd)
{
    char magic[SELFMAG];
    return file_read_at(fd, magic, SELFMAG, 0) && memcmp(magic, ELFMAG, SELFMAG) == 0;
}

bool binary_id_from_build_id(struct binary_id *id, int elf_fd)
{
    AUTO_FREE uint8_t *file = read_table(elf_fd, 0, 1, sizeof(Elf64_Ehdr));
    *id = (struct binary_id){0};
    if (memcmp(file, ELFMAG, SELFMAG) != 0)
        return false;
    bool wide = file[EI_CLASS] == ELFCLASS64;

    size_t size = wide ? sizeof(Elf64_Phdr) : sizeof(Elf32_Phdr);
    size_t count = MIN(FIELD(wide, file, Ehdr, e_phnum), MAX_HEADERS);
    AUTO_FREE uint8_t *segments = read_table(elf_fd, FIELD(wide, file, Ehdr, e_phoff), count, size);
    for (const uint8_t *at = segments; at < segments + count * size; at += size)
        if (FIELD(wide, at, Phdr, p_type) == PT_NOTE &&
            search_notes(id, elf_fd, FIELD(wide, at, Phdr, p_offset),
                         FIELD(wide, at, Phdr, p_filesz), FIELD(wide, at, Phdr, p_align)))
            return true;

    /* A debug file's program headers point at data that was stripped, so try the sections too. */
    size = wide ? sizeof(Elf64_Shdr) : sizeof(Elf32_Shdr);
    count = MIN(FIELD(wide, file, Ehdr, e_shnum), MAX_HEADERS);
    AUTO_FREE uint8_t *sections = read_table(elf_fd, FIELD(wide, file, Ehdr, e_shoff), count, size);
    for (const uint8_t *at = sections; at < sections + count * size; at += size)
        if (FIELD(wide, at, Shdr, sh_type) == SHT_NOTE &&
            search_notes(id, elf_fd, FIELD(wide, at, Shdr, sh_offset),
                         FIELD(wide, at, Shdr, sh_size), FIELD(wide, at, Shdr, sh_addralign)))
            return true;
    return false;
}

struct binary_id binary_id_from_key(struct map_key key)
{
    XXH128_canonical_t canonical;
    XXH128_canonicalFromHash(&canonical, (XXH128_hash_t){.high64 = key.high, .low64 = key.low});
    struct binary_id id;
    binary_id_set(&id, canonical.digest, sizeof canonical.digest);
    return id;
}

bool binary_id_of_elf(struct binary_id *id, int fd)
{
    if (binary_id_from_build_id(id, fd))
        return true;
    XXH3_state_t *state = binary_id_is_elf(fd) ? XXH3_createState() : NULL;
    if (!state)
        return false;
    XXH3_128bits_reset(state);
    AUTO_FREE uint8_t *block = memory_zeroed(64, KIB);
    ssize_t got;
    for (off_t offset = 0; (got = pread(fd, block, 64 * KIB, offset)) > 0; offset += got)
        XXH3_128bits_update(state, block, (size_t)got);
    XXH128_hash_t hash = XXH3_128bits_digest(state);
    XXH3_freeState(state);
    if (got == 0)
        *id = binary_id_from_key(MAP_KEY(hash.high64, hash.low64));
    return got == 0;
}

bool binary_id_equal(const struct binary_id *a, const struct binary_id *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

struct map_key binary_id_key(const struct binary_id *id)
{
    return map_key_of_bytes(id->bytes, id->size);
}
