/* Keeps the packs of source files. They use the same room as binaries do, and a pack is deleted
 * with the last binary that has its build-id. The database does not list them. */
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "collector/binaries/catalog/entry.h"
#include "collector/binaries/source_pack.h"
#include "shared/base/files.h"

static uint64_t room_of(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 ? catalog_in_blocks((uint64_t)status.st_size) : 0;
}

static bool add_room(void *sum, const char *path)
{
    *(uint64_t *)sum += room_of(path);
    return true;
}

uint64_t catalog_measure_sources(const char *files_dir)
{
    AUTO_FREE char *dir = string_format("%s/" SOURCE_PACKS_DIR, files_dir);
    uint64_t bytes = 0;
    file_walk(dir, add_room, &bytes);
    return bytes;
}

/* If the store cannot be read, a binary is assumed to exist. */
static bool has_binary(struct catalog *catalog, const struct binary_id *id)
{
    uint64_t read_failures = catalog->read_failures;
    struct binary_id build_id = binary_id_without_fingerprint(id);
    AUTO_FREE entry_list relatives = entry_list_relatives(catalog, &build_id);
    return relatives.count > 0 || catalog->read_failures != read_failures;
}

uint64_t catalog_release_sources(struct catalog *catalog, const struct binary_id *id)
{
    AUTO_FREE char *path = source_pack_path(catalog->files_dir, id);
    uint64_t bytes = room_of(path);
    if (bytes == 0 || has_binary(catalog, id) || unlink(path) != 0)
        return 0;
    catalog->used_bytes -= MIN(bytes, catalog->used_bytes);
    return bytes;
}

static struct map_key key_of_record(const struct packed_source *file)
{
    return map_key_of_bytes(file->record.at, file->record.left);
}

/* Collects the records of the old pack's files that the new pack lacks, and sets *result. */
static bool compare_packs(const struct source_pack *pack, const struct source_pack *old,
                          struct buffer *kept, enum catalog_result *result, struct error *err)
{
    SCOPED(map) paths = {0};
    SCOPED(map) new_records = {0};
    struct packed_source file;
    struct cursor files = pack->files;
    while (source_pack_next(&files, &file)) {
        map_put(&paths, map_key_of_string(file.path), true);
        map_put(&new_records, key_of_record(&file), true);
    }
    if (files.failed)
        return error_set(err, ERROR_INPUT, "the pack of source files is cut short");
    for (files = old->files; source_pack_next(&files, &file);) {
        map_remove(&new_records, key_of_record(&file));
        if (!map_get(&paths, map_key_of_string(file.path)))
            buffer_append(kept, file.record.at, file.record.left);
    }
    *result = new_records.count > 0 ? CATALOG_ADDED : CATALOG_DUPLICATE;
    return true;
}

static bool move_in(struct catalog *catalog, const char *path, const char *stored_path,
                    const struct binary_id *id, uint64_t *reserved_bytes, struct error *err)
{
    HOLD_CATALOG(catalog);
    if (!has_binary(catalog, id))
        return error_set(err, ERROR_INPUT, "no binary has the build-id %s; add that first",
                         BINARY_ID_HEX(id));
    uint64_t old_bytes = room_of(stored_path);
    if (rename(path, stored_path) != 0)
        return error_errno(err, "creating %s", stored_path);
    catalog->used_bytes -= MIN(old_bytes, catalog->used_bytes);
    *reserved_bytes = 0;
    return true;
}

bool catalog_add_sources(struct catalog *catalog, const char *path, struct binary_id *id,
                         uint64_t *reserved_bytes, enum catalog_result *result, struct error *err)
{
    SCOPED(source_pack) pack = {0};
    if (!source_pack_open(&pack, path, err))
        return false;
    *id = pack.id;
    AUTO_FREE char *stored_path = source_pack_path(catalog->files_dir, id);
    SCOPED(source_pack) old = {0};
    source_pack_open(&old, stored_path, &(struct error){0}); /* A damaged pack is replaced. */
    SCOPED_BUFFER kept = {0};
    if (!compare_packs(&pack, &old, &kept, result, err))
        return false;
    if (*result == CATALOG_DUPLICATE)
        return true;
    if (!catalog_reserve(catalog, pack.mapping.left + kept.size, reserved_bytes, err))
        return false;
    AUTO_CLOSE fd = open(path, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (fd < 0 || !file_write_all(fd, kept.data, kept.size) || fsync(fd) != 0)
        return error_errno(err, "writing %s", path);
    AUTO_FREE char *dir = string_format("%s/" SOURCE_PACKS_DIR, catalog->files_dir);
    return file_make_dirs(dir, 0700, err) && file_sync_parent(dir, err) &&
           move_in(catalog, path, stored_path, id, reserved_bytes, err) &&
           file_sync_parent(stored_path, err);
}
