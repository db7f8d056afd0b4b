#include "collector/binaries/finder/dir_index.h"

#include <sys/stat.h>

#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/text.h"

enum {
    MAX_FILES = 1000000
};

struct indexed_file {
    uint64_t id_hash;
    uint32_t crc;
    bool has_build_id, has_crc;
    char path[];
};

struct sorted_file {
    uint64_t hash;
    struct indexed_file *file;
};

/* The map holds this placeholder for each file that is not a binary or a debug file, so that the
 * file is not read again. */
static struct indexed_file skipped_file;

struct dir_index {
    struct inspector *inspector;
    ARRAY(char *) roots;
    struct map files;                  /* version -> struct indexed_file */
    ARRAY(struct sorted_file) by_hash; /* Each file is here twice: by its id and by its name. */
    bool has_warned;
};

struct scan {
    struct dir_index *index;
    struct map files;
    const atomic_bool *stop;
    bool found_new;
};

static uint64_t hash_id(const struct binary_id *id)
{
    return binary_id_key(id).low;
}

static uint64_t hash_name(const char *path)
{
    return map_key_of_string(text_basename(path)).high;
}

bool dir_index_version_of(const char *path, struct map_key *version)
{
    struct stat status;
    if (stat(path, &status) != 0 || !S_ISREG(status.st_mode))
        return false;
    const uint64_t facts[] = {
        map_key_of_string(path).low,      status.st_ino,
        (uint64_t)status.st_size,         (uint64_t)status.st_ctim.tv_sec,
        (uint64_t)status.st_ctim.tv_nsec,
    };
    *version = map_key_of_bytes(facts, sizeof facts);
    return true;
}

static struct indexed_file *read_file(struct inspector *inspector, const char *path)
{
    AUTO_CLOSE fd = file_open_regular(path);
    if (fd < 0 || !binary_id_is_elf(fd) || identity_is_plain_object(fd, path))
        return &skipped_file;
    struct identity identity;
    struct error ignored;
    bool has_build_id = binary_id_from_build_id(&identity.id, fd);
    if (!has_build_id && !identity_read(inspector, fd, path, &identity, &ignored))
        return &skipped_file;
    size_t path_bytes = strlen(path) + 1;
    struct indexed_file *file = memory_zeroed(1, sizeof *file + path_bytes);
    file->id_hash = hash_id(&identity.id);
    file->has_build_id = has_build_id;
    memcpy(file->path, path, path_bytes);
    return file;
}

static bool scan_file(void *context, const char *path)
{
    struct scan *scan = context;
    struct dir_index *index = scan->index;
    struct map_key version;
    if (!dir_index_version_of(path, &version) || map_get(&scan->files, version))
        return true;
    struct indexed_file *file = map_get_pointer(&index->files, version);
    if (file) {
        map_remove(&index->files, version);
    } else {
        file = read_file(index->inspector, path);
        scan->found_new = true;
    }
    map_put_pointer(&scan->files, version, file);
    if (scan->files.count >= MAX_FILES && !index->has_warned) {
        log_warning("only the first %d files in the debug directories are searched", MAX_FILES);
        index->has_warned = true;
    }
    return scan->files.count < MAX_FILES && !*scan->stop;
}

static void free_files(struct map *files)
{
    MAP_EACH (item, files)
        if (map_pointer(item->value) != &skipped_file)
            free(map_pointer(item->value));
    map_deinit(files);
}

static void sort_files(struct dir_index *index)
{
    index->by_hash.count = 0;
    MAP_EACH (item, &index->files) {
        struct indexed_file *file = map_pointer(item->value);
        if (file == &skipped_file)
            continue;
        ARRAY_PUSH(index->by_hash, (struct sorted_file){file->id_hash, file});
        ARRAY_PUSH(index->by_hash, (struct sorted_file){hash_name(file->path), file});
    }
    ARRAY_SORT(index->by_hash, sorted_compare);
}

/* The scan moves each file that it sees again from the old map to a new one. The files left in the
 * old map have been deleted or changed. */
void dir_index_rescan(struct dir_index *index, const atomic_bool *stop)
{
    struct scan scan = {index, .stop = stop};
    ARRAY_EACH (root, index->roots)
        if (!file_walk(*root, scan_file, &scan))
            break;
    bool changed = scan.found_new || index->files.count > 0;
    free_files(&index->files);
    index->files = scan.files;
    if (changed)
        sort_files(index);
}

/* Returns the next file with this hash, or NULL. Set *position to SIZE_MAX before the first
 * call. */
static struct indexed_file *next_with_hash(const struct dir_index *index, uint64_t hash,
                                           size_t *position)
{
    if (*position == SIZE_MAX)
        *position = ARRAY_COUNT_THROUGH(index->by_hash, hash);
    if (*position == 0 || index->by_hash.items[*position - 1].hash != hash)
        return NULL;
    return index->by_hash.items[--*position].file;
}

void dir_index_each_with_id(struct dir_index *index, const struct binary_id *id,
                            dir_index_visitor *visit, void *context)
{
    size_t position = SIZE_MAX;
    for (const struct indexed_file *file; (file = next_with_hash(index, hash_id(id), &position));)
        visit(context, file->path);
}

/* Computes the file's CRC on first use, because that means reading the whole file. */
static bool has_crc(struct indexed_file *file, uint32_t crc)
{
    if (!file->has_crc) {
        AUTO_CLOSE fd = file_open_regular(file->path);
        struct checksums sums = {0};
        struct error ignored;
        file->has_crc = fd >= 0 && checksums_of_file(fd, &sums, &ignored);
        file->crc = sums.crc;
    }
    return file->has_crc && file->crc == crc;
}

void dir_index_each_linked(struct dir_index *index, const struct companion *debuglink,
                           bool binary_has_build_id, dir_index_visitor *visit, void *context)
{
    size_t position = SIZE_MAX;
    uint64_t hash = hash_name(debuglink->name);
    for (struct indexed_file *file; (file = next_with_hash(index, hash, &position));)
        if (!(binary_has_build_id && file->has_build_id) && has_crc(file, debuglink->crc))
            visit(context, file->path);
}

struct dir_index *dir_index_create(struct inspector *inspector)
{
    struct dir_index *index = NEW(struct dir_index);
    index->inspector = inspector;
    return index;
}

void dir_index_add_root(struct dir_index *index, const char *dir)
{
    ARRAY_PUSH(index->roots, string_copy(dir));
}

void dir_index_destroy(struct dir_index *index)
{
    if (!index)
        return;
    ARRAY_EACH (root, index->roots)
        free(*root);
    ARRAY_FREE(index->roots);
    ARRAY_FREE(index->by_hash);
    free_files(&index->files);
    free(index);
}
