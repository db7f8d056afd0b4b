#include "shared/wire/binary_id.h"

#include <xxhash.h>

#include "shared/base/files.h"
#include "shared/base/text.h"
#include "shared/wire/elf_headers.h"

#define MAX_NOTE_BYTES (64 * KIB)
#define HASH_BLOCK_BYTES (64 * KIB)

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

static bool search_notes(struct binary_id *id, struct file_part file, uint64_t at, uint64_t size,
                         size_t align)
{
    size = MIN(size, MAX_NOTE_BYTES);
    AUTO_FREE uint8_t *notes = memory_zeroed(size, 1);
    return file_part_read(file, notes, size, at) &&
           binary_id_from_notes(id, cursor_over(notes, size), align);
}

bool binary_id_is_elf(int fd)
{
    return elf_has_magic(file_part_whole(fd));
}

bool binary_id_from_build_id_in(struct binary_id *id, struct file_part file)
{
    SCOPED(elf_headers) headers = {0};
    *id = (struct binary_id){0};
    if (!elf_headers_read(&headers, file))
        return false;
    ARRAY_EACH (segment, headers.segments)
        if (segment->p_type == PT_NOTE &&
            search_notes(id, file, segment->p_offset, segment->p_filesz, segment->p_align))
            return true;
    /* A debug file's program headers point at data that was stripped, so try the sections too. */
    elf_headers_read_sections(&headers, file);
    ARRAY_EACH (section, headers.sections)
        if (section->sh_type == SHT_NOTE &&
            search_notes(id, file, section->sh_offset, section->sh_size, section->sh_addralign))
            return true;
    return false;
}

bool binary_id_from_build_id(struct binary_id *id, int elf_fd)
{
    return binary_id_from_build_id_in(id, file_part_whole(elf_fd));
}

struct binary_id binary_id_from_key(struct map_key key)
{
    XXH128_canonical_t canonical;
    XXH128_canonicalFromHash(&canonical, (XXH128_hash_t){.high64 = key.high, .low64 = key.low});
    struct binary_id id;
    binary_id_set(&id, canonical.digest, sizeof canonical.digest);
    return id;
}

bool binary_id_of_elf_in(struct binary_id *id, struct file_part file)
{
    if (binary_id_from_build_id_in(id, file))
        return true;
    XXH3_state_t *state = elf_has_magic(file) ? XXH3_createState() : NULL;
    if (!state)
        return false;
    XXH3_128bits_reset(state);
    AUTO_FREE uint8_t *block = memory_zeroed(HASH_BLOCK_BYTES, 1);
    bool is_read = true;
    for (uint64_t offset = 0; is_read && offset < file.size; offset += HASH_BLOCK_BYTES) {
        size_t size = MIN(HASH_BLOCK_BYTES, file.size - offset);
        is_read = file_part_read(file, block, size, offset);
        XXH3_128bits_update(state, block, size);
    }
    XXH128_hash_t hash = XXH3_128bits_digest(state);
    XXH3_freeState(state);
    if (is_read)
        *id = binary_id_from_key(MAP_KEY(hash.high64, hash.low64));
    return is_read;
}

bool binary_id_of_elf(struct binary_id *id, int fd)
{
    return binary_id_of_elf_in(id, file_part_whole(fd));
}

bool binary_id_equal(const struct binary_id *a, const struct binary_id *b)
{
    return a->size == b->size && a->fingerprint == b->fingerprint &&
           memcmp(a->bytes, b->bytes, a->size) == 0;
}

struct map_key binary_id_key(const struct binary_id *id)
{
    struct map_key key = map_key_of_bytes(id->bytes, id->size);
    return id->fingerprint ? map_key_extend(key, id->fingerprint) : key;
}
