/* The identity of a binary: its GNU build-id, or a hash of its contents where it has none.
 * Different programs can claim one build-id, so the id of an ELF file may also have a fingerprint.
 */
#pragma once
#include "shared/base/cursor.h"
#include "shared/base/map.h"
#include "shared/wire/fingerprint.h"

enum {
    BINARY_ID_MAX_BYTES = 64
};

struct binary_id {
    uint8_t size;
    uint8_t bytes[BINARY_ID_MAX_BYTES];
    uint64_t fingerprint; /* 0 if the build-id is all that is known. Users never see it. */
};

static inline struct binary_id binary_id_without_fingerprint(const struct binary_id *id)
{
    struct binary_id bare = *id;
    bare.fingerprint = 0;
    return bare;
}

struct binary_id_text {
    char text[2 * BINARY_ID_MAX_BYTES + 1];
};

/* Formats the id in hex, without its fingerprint. The string lasts until the statement ends. */
#define BINARY_ID_HEX(id) (binary_id_format(id).text)
struct binary_id_text binary_id_format(const struct binary_id *id);

/* These four return false and leave the id empty if they find no id, or one that is too long. */
bool binary_id_set(struct binary_id *id, const void *bytes, size_t size);
bool binary_id_parse(struct binary_id *id, const char *hex);
bool binary_id_from_notes(struct binary_id *id, struct cursor notes, size_t alignment);
bool binary_id_from_build_id(struct binary_id *id, int elf_fd);

/* Sets the id to the file's build-id, or to a hash of its contents if it has none. Returns false if
 * the file is not ELF or cannot be read. */
bool binary_id_of_elf(struct binary_id *id, int fd);
/* These two do the same for an ELF file that may lie inside an archive. */
bool binary_id_from_build_id_in(struct binary_id *id, struct file_part file);
bool binary_id_of_elf_in(struct binary_id *id, struct file_part file);
/* Makes an id from a hash, for code that has no file. */
struct binary_id binary_id_from_key(struct map_key key);
bool binary_id_is_elf(int fd);

/* These two include the fingerprint. */
bool binary_id_equal(const struct binary_id *a, const struct binary_id *b);
struct map_key binary_id_key(const struct binary_id *id);
