/* A pack holds the source files of one build-id. `farstack debuginfo add --sources` writes and
 * uploads it, and the collector keeps it as debuginfo/sources/BUILD-ID.
 *
 * It starts with SOURCE_PACK_MAGIC and the build-id in hex, which both end in NUL. Each file is
 * then its normal path with a NUL, a size as a varint, and a zstd frame of that size. */
#pragma once
#include "shared/base/buffer.h"
#include "shared/wire/binary_id.h"

#define SOURCE_PACK_MAGIC "farstack sources 1"
#define SOURCE_PACKS_DIR "sources"
#define SOURCE_MAX_BYTES (16 * MIB)

/* Returns the path with a leading slash, and without ".", ".." or repeated slashes, so that all
 * spellings of a path are equal and none leads out of a directory. The caller frees it. */
char *source_path_normalize(const char *path);

void source_pack_write_head(struct buffer *out, const struct binary_id *id);
void source_pack_write_file(struct buffer *out, const char *path, const struct buffer *text);

/* A zeroed struct is a pack without files. */
struct source_pack {
    struct binary_id id;
    struct cursor mapping, files;
};

struct packed_source {
    const char *path;
    struct cursor frame;
    struct cursor record; /* All the bytes that the file takes in the pack. */
};

bool source_pack_is_in(int fd);
/* Returns where the pack of a build-id is stored. The caller frees the path. */
char *source_pack_path(const char *files_dir, const struct binary_id *id);
/* If there is no such pack, these fail with the errno_value ENOENT. */
bool source_pack_open(struct source_pack *pack, const char *path, struct error *err);
bool source_pack_open_stored(struct source_pack *pack, const char *files_dir,
                             const struct binary_id *id, struct error *err);
void source_pack_deinit(struct source_pack *pack);

/* Takes the next file from a copy of pack->files. Returns false at the end, and at damage. */
bool source_pack_next(struct cursor *files, struct packed_source *file);
/* Replaces `text` with a file's contents. If there is no such file, the errno_value is ENOENT. */
bool source_pack_read(const struct source_pack *pack, const char *path, struct buffer *text,
                      struct error *err);
