#include "collector/binaries/source_pack.h"

#include <errno.h>
#include <sys/mman.h>
#include <zstd.h>

#include "shared/base/files.h"

char *source_path_normalize(const char *path)
{
    struct buffer normal = {0};
    AUTO_FREE char *copy = string_copy(path);
    for (char *part, *rest = copy; (part = strtok_r(rest, "/", &rest));) {
        if (strcmp(part, "..") == 0 && normal.size > 0)
            normal.size = (size_t)((uint8_t *)memrchr(normal.data, '/', normal.size) - normal.data);
        else if (strcmp(part, "..") != 0 && strcmp(part, ".") != 0)
            buffer_printf(&normal, "/%s", part);
    }
    return buffer_take_string(&normal);
}

void source_pack_write_head(struct buffer *out, const struct binary_id *id)
{
    buffer_append(out, SOURCE_PACK_MAGIC, sizeof SOURCE_PACK_MAGIC);
    buffer_append_string(out, BINARY_ID_HEX(id));
    buffer_append_byte(out, 0);
}

void source_pack_write_file(struct buffer *out, const char *path, const struct buffer *text)
{
    size_t capacity = ZSTD_compressBound(text->size);
    AUTO_FREE uint8_t *frame = NEW_ARRAY(uint8_t, capacity);
    ZSTD_CCtx *context = ZSTD_createCCtx();
    ZSTD_CCtx_setParameter(context, ZSTD_c_checksumFlag, true);
    size_t size = ZSTD_compress2(context, frame, capacity, text->data, text->size);
    ZSTD_freeCCtx(context);
    if (ZSTD_isError(size))
        return;
    AUTO_FREE char *normal = source_path_normalize(path);
    buffer_append(out, normal, strlen(normal) + 1);
    buffer_append_varint(out, size);
    buffer_append(out, frame, size);
}

bool source_pack_is_in(int fd)
{
    char magic[sizeof SOURCE_PACK_MAGIC];
    return file_read_at(fd, magic, sizeof magic, 0) &&
           memcmp(magic, SOURCE_PACK_MAGIC, sizeof magic) == 0;
}

char *source_pack_path(const char *files_dir, const struct binary_id *id)
{
    return string_format("%s/" SOURCE_PACKS_DIR "/%s", files_dir, BINARY_ID_HEX(id));
}

static bool report_damage(struct error *err)
{
    return error_set(err, ERROR_INPUT, "the pack of source files is damaged; add them again");
}

bool source_pack_open(struct source_pack *pack, const char *path, struct error *err)
{
    AUTO_CLOSE fd = file_open_regular(path);
    if (fd < 0)
        return error_errno(err, "opening %s", path);
    if (!source_pack_is_in(fd))
        return report_damage(err);
    uint64_t size = file_part_whole(fd).size;
    void *bytes = mmap(NULL, size, PROT_READ, MAP_PRIVATE, fd, 0);
    if (bytes == MAP_FAILED)
        return error_errno(err, "reading %s", path);
    pack->mapping = cursor_over(bytes, size);
    pack->files = cursor_from(pack->mapping, sizeof SOURCE_PACK_MAGIC);
    return binary_id_parse(&pack->id, cursor_string(&pack->files)) || report_damage(err);
}

bool source_pack_open_stored(struct source_pack *pack, const char *files_dir,
                             const struct binary_id *id, struct error *err)
{
    AUTO_FREE char *path = source_pack_path(files_dir, id);
    return source_pack_open(pack, path, err);
}

void source_pack_deinit(struct source_pack *pack)
{
    if (pack->mapping.at)
        munmap((void *)pack->mapping.at, pack->mapping.left);
}

bool source_pack_next(struct cursor *files, struct packed_source *file)
{
    if (files->left == 0)
        return false;
    file->record = *files;
    file->path = cursor_string(files);
    file->frame = cursor_split(files, cursor_varint(files));
    file->record.left -= files->left;
    return !files->failed;
}

static bool unpack(struct cursor frame, struct buffer *text, struct error *err)
{
    uint64_t size = ZSTD_getFrameContentSize(frame.at, frame.left);
    text->size = 0;
    if (size > SOURCE_MAX_BYTES ||
        ZSTD_decompress(buffer_reserve(text, size + 1), size, frame.at, frame.left) != size)
        return report_damage(err);
    text->size = size;
    return true;
}

bool source_pack_read(const struct source_pack *pack, const char *path, struct buffer *text,
                      struct error *err)
{
    AUTO_FREE char *normal = source_path_normalize(path);
    struct cursor files = pack->files;
    for (struct packed_source file; source_pack_next(&files, &file);)
        if (strcmp(file.path, normal) == 0)
            return unpack(file.frame, text, err);
    if (files.failed)
        return report_damage(err);
    errno = ENOENT;
    return error_errno(err, "%s", path);
}
