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

/* Gives the byte offsets of the header fields that locate notes. There is one layout for program
 * headers and one for section headers, in each of the 32-bit and 64-bit ELF classes. */
struct header_layout {
    uint8_t table_at, count_at; /* These two are in the file header. */
    uint8_t size, type_at, offset_at, length_at, alignment_at;
    uint32_t note_type;
};

#define PROGRAM_LAYOUT(E)                                                           \
    {                                                                               \
        offsetof(E##_Ehdr, e_phoff), offsetof(E##_Ehdr, e_phnum), sizeof(E##_Phdr), \
            offsetof(E##_Phdr, p_type), offsetof(E##_Phdr, p_offset),               \
            offsetof(E##_Phdr, p_filesz), offsetof(E##_Phdr, p_align), PT_NOTE      \
    }
#define SECTION_LAYOUT(E)                                                           \
    {                                                                               \
        offsetof(E##_Ehdr, e_shoff), offsetof(E##_Ehdr, e_shnum), sizeof(E##_Shdr), \
            offsetof(E##_Shdr, sh_type), offsetof(E##_Shdr, sh_offset),             \
            offsetof(E##_Shdr, sh_size), offsetof(E##_Shdr, sh_addralign), SHT_NOTE \
    }

static uint64_t field(struct cursor record, size_t at, size_t bytes)
{
    record = cursor_from(record, at);
    return cursor_uint(&record, bytes);
}

static bool search_headers(struct binary_id *id, int fd, struct cursor file_header, size_t word,
                           const struct header_layout *layout)
{
    size_t count = MIN(field(file_header, layout->count_at, 2), MAX_HEADERS);
    AUTO_FREE uint8_t *table = memory_zeroed(count, layout->size);
    if (!file_read_at(fd, table, count * layout->size, field(file_header, layout->table_at, word)))
        return false;
    for (size_t i = 0; i < count; i++) {
        struct cursor header = cursor_over(table + i * layout->size, layout->size);
        if (field(header, layout->type_at, 4) != layout->note_type)
            continue;
        size_t length = MIN(field(header, layout->length_at, word), MAX_NOTE_BYTES);
        AUTO_FREE uint8_t *notes = memory_zeroed(length, 1);
        if (file_read_at(fd, notes, length, field(header, layout->offset_at, word)) &&
            binary_id_from_notes(id, cursor_over(notes, length),
                                 field(header, layout->alignment_at, word)))
            return true;
    }
    return false;
}

bool binary_id_is_elf(int fd)
{
    char magic[SELFMAG];
    return file_read_at(fd, magic, SELFMAG, 0) && memcmp(magic, ELFMAG, SELFMAG) == 0;
}

bool binary_id_from_build_id(struct binary_id *id, int elf_fd)
{
    /* Section headers are searched too, because a debug file's program headers point at data that
     * was stripped. */
    static const struct header_layout layouts[2][2] = {
        {PROGRAM_LAYOUT(Elf32), SECTION_LAYOUT(Elf32)},
        {PROGRAM_LAYOUT(Elf64), SECTION_LAYOUT(Elf64)},
    };
    uint8_t bytes[sizeof(Elf64_Ehdr)];
    *id = (struct binary_id){0};
    if (!file_read_at(elf_fd, bytes, sizeof bytes, 0) || memcmp(bytes, ELFMAG, SELFMAG) != 0)
        return false;
    bool wide = bytes[EI_CLASS] == ELFCLASS64;
    struct cursor header = cursor_over(bytes, sizeof bytes);
    return search_headers(id, elf_fd, header, wide ? 8 : 4, &layouts[wide][0]) ||
           search_headers(id, elf_fd, header, wide ? 8 : 4, &layouts[wide][1]);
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
