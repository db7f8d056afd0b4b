/* A file is found by its path under .build-id, or through an index of the directories' ELF files by
 * id and by file name. */
#include "collector/binaries/finder/debug_dirs.h"

#include <errno.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/text.h"

#define SYSTEM_DIR "/usr/lib/debug"

enum {
    MAX_FILES = 1000000,
    MAX_TRIED = 65536,
};

struct indexed_file {
    uint32_t crc;
    bool has_build_id, has_crc;
    uint64_t taken_in_search; /* The number of the last search that took a unit from it. */
    const char *path;         /* It is stored after the hashes. */
    size_t id_count;          /* Only a .dwp package has more than one id. */
    uint64_t id_hashes[];
};

struct sorted_file {
    uint64_t hash;
    struct indexed_file *file;
};

/* This stands for each file that is no binary or debug file, so that it is not read again. */
static struct indexed_file skipped_file;

struct debug_dirs {
    const struct finder_sources *sources;
    struct catalog *catalog;
    struct intake *intake;
    struct inspector *inspector;
    const atomic_bool *stop;
    struct map files, old_files;       /* key from read_version -> struct indexed_file */
    ARRAY(struct sorted_file) by_hash; /* Each file is here by each of its ids, and by its name. */
    ARRAY(struct binary_id) new_ids;   /* The ids of new files, for debug_dirs_search_new. */
    bool has_warned, has_new_files;
    /* Remembers the files that were already examined. The key combines the file's read_version key
     * with the expected id. The value is why the file was refused, or "" if it was valid. */
    struct map tried;
    uint64_t search_count;
    uint64_t deleted_count; /* The value of catalog_deleted_count when `tried` was last emptied. */
};

static uint64_t hash_name(const char *path)
{
    return map_key_of_string(text_basename(path)).high;
}

/* Sets `version` to a key that changes whenever the file does. Fails unless the file is regular. */
static bool read_version(const char *path, struct map_key *version)
{
    struct stat info;
    if (stat(path, &info) != 0 || !S_ISREG(info.st_mode))
        return false;
    const uint64_t facts[] = {map_key_of_string(path).low, info.st_ino, info.st_size,
                              info.st_ctim.tv_sec, info.st_ctim.tv_nsec};
    *version = map_key_of_bytes(facts, sizeof facts);
    return true;
}

static struct indexed_file *read_file(struct debug_dirs *dirs, const char *path)
{
    AUTO_CLOSE fd = file_open_regular(path);
    if (fd < 0 || !binary_id_is_elf(fd) || identity_is_plain_object(fd, path))
        return &skipped_file;
    struct identity identity = {0};
    struct error err;
    bool has_build_id = binary_id_from_build_id(&identity.id, fd);
    if (!has_build_id && !identity_read(dirs->inspector, fd, path, &identity, &err)) {
        if (text_ends_with(path, ".dwp"))
            log_warning("%s cannot be used: %s", path, err.text);
        return &skipped_file;
    }
    ARRAY_PUSH(dirs->new_ids, identity.id);
    size_t id_count = MAX(identity.unit_count, 1);
    struct indexed_file *file =
        memory_zeroed(1, sizeof *file + id_count * sizeof(uint64_t) + strlen(path) + 1);
    file->has_build_id = has_build_id;
    file->id_count = id_count;
    for (size_t i = 0; i < id_count; i++)
        file->id_hashes[i] = binary_id_key(i ? &identity.unit_ids[i] : &identity.id).low;
    file->path = memcpy(file->id_hashes + id_count, path, strlen(path) + 1);
    return file;
}

static bool scan_file(void *context, const char *path)
{
    struct debug_dirs *dirs = context;
    struct map_key version;
    if (!read_version(path, &version) || map_get(&dirs->files, version))
        return true;
    struct indexed_file *file = map_get_pointer(&dirs->old_files, version);
    if (file) {
        map_remove(&dirs->old_files, version);
    } else {
        file = read_file(dirs, path);
        dirs->has_new_files = true;
    }
    map_put_pointer(&dirs->files, version, file);
    if (dirs->files.count >= MAX_FILES && !dirs->has_warned) {
        log_warning("only the first %d files in the debug directories are searched", MAX_FILES);
        dirs->has_warned = true;
    }
    return dirs->files.count < MAX_FILES && !*dirs->stop;
}

static void free_files(struct map *files)
{
    MAP_EACH (item, files)
        if (map_pointer(item->value) != &skipped_file)
            free(map_pointer(item->value));
    map_deinit(files);
}

/* The walk moves each file that it sees again out of old_files. The rest are gone or changed. */
void debug_dirs_rescan(struct debug_dirs *dirs)
{
    dirs->old_files = dirs->files;
    dirs->files = (struct map){0};
    dirs->has_new_files = false;
    bool is_going = true;
    ARRAY_EACH (root, dirs->sources->dirs)
        is_going = is_going && file_walk(*root, scan_file, dirs);
    if (is_going) /* Debian's dwz files have no links under .build-id, so they need the index. */
        file_walk(SYSTEM_DIR "/.dwz", scan_file, dirs);
    bool changed = dirs->has_new_files || dirs->old_files.count > 0;
    free_files(&dirs->old_files);
    if (!changed)
        return;

    dirs->by_hash.count = 0;
    MAP_EACH (item, &dirs->files) {
        struct indexed_file *file = map_pointer(item->value);
        if (file == &skipped_file)
            continue;
        for (size_t i = 0; i < file->id_count; i++)
            ARRAY_PUSH(dirs->by_hash, (struct sorted_file){file->id_hashes[i], file});
        ARRAY_PUSH(dirs->by_hash, (struct sorted_file){hash_name(file->path), file});
    }
    ARRAY_SORT(dirs->by_hash, sorted_compare);
}

void debug_dirs_search_new(struct debug_dirs *dirs)
{
    for (size_t i = 0; i < dirs->new_ids.count && !*dirs->stop; i++)
        catalog_search_for(dirs->catalog, &dirs->new_ids.items[i]);
    ARRAY_FREE(dirs->new_ids);
}

/* Makes a reflink where the file system supports that, and otherwise copies the bytes. */
static bool copy_contents(int from_fd, struct incoming_file *to, struct error *err)
{
    off_t size = lseek(from_fd, 0, SEEK_END);
    if (size < 0)
        return error_errno(err, "reading it");
    if (!intake_reserve(to, (uint64_t)size, err))
        return false;
    if (ioctl(to->fd, FICLONE, from_fd) == 0)
        return true;
    ssize_t sent;
    for (off_t offset = 0;
         (sent = sendfile(to->fd, from_fd, &offset, (size_t)(size - offset))) > 0;)
        continue;
    return sent == 0 || error_errno(err, "copying it to %s", to->path);
}

/* Copies a file into the catalog, unless examining it shows that the catalog would not keep it.
 * Sets *is_added if the catalog has kept it and did not have it before. */
static bool take_file(struct debug_dirs *dirs, const struct binary_id *id, const char *path,
                      bool *is_added, struct error *err)
{
    AUTO_CLOSE fd = file_open_regular(path);
    if (fd < 0)
        return error_errno(err, "opening it");
    struct identity identity;
    if (!identity_read(dirs->inspector, fd, path, &identity, err))
        return false;
    struct binary_id claimed = id ? binary_id_without_fingerprint(id) : identity.id;
    if (!identity_has_id(&identity, &claimed))
        return error_set(err, ERROR_INPUT, "its build-id is %s", BINARY_ID_HEX(&identity.id));
    /* A unit that is searched for is missing, even if the catalog has another with its id. */
    if (identity.unit_count == 0 &&
        !catalog_would_take(dirs->catalog, &identity, FILE_SOURCE_DEBUG_DIR))
        return true;

    struct incoming_file incoming = {.id = identity.id};
    intake_set_origin(&incoming, FILE_SOURCE_DEBUG_DIR, path);
    if (!intake_begin(dirs->intake, &incoming, err))
        return false;
    if (!copy_contents(fd, &incoming, err)) {
        intake_abandon(&incoming);
        return false;
    }
    if (!intake_run(dirs->intake, dirs->inspector, &incoming, err))
        return false;
    *is_added = incoming.result == CATALOG_ADDED;
    log_info("found %s (%s)", path, BINARY_ID_HEX(&identity.id));
    return true;
}

static void forget_tried(struct debug_dirs *dirs)
{
    MAP_EACH (item, &dirs->tried)
        free(map_pointer(item->value));
    map_clear(&dirs->tried);
}

/* Offers a file to the catalog, unless it was tried before for the id `purpose`. `id` is its
 * expected id. Both may be NULL. Returns whether this call has added the file. */
static bool try_file_for(struct debug_dirs *dirs, const struct binary_id *purpose,
                         const struct binary_id *id, const char *path, struct error *failure)
{
    struct map_key key;
    if (!read_version(path, &key))
        return false;
    key.low ^= purpose ? binary_id_key(purpose).low : 0;
    struct error err = {0};
    bool is_added = false;
    const char *refusal = map_get_pointer(&dirs->tried, key);
    if (!refusal) {
        bool taken = take_file(dirs, id, path, &is_added, &err);
        refusal = taken ? "" : err.text;
        if (dirs->tried.count >= MAX_TRIED)
            forget_tried(dirs);
        /* A system error or a lack of room may be gone by the next try. */
        if (taken || (err.kind != ERROR_SYSTEM && err.errno_value != EDQUOT))
            map_put_pointer(&dirs->tried, key, string_copy(refusal));
    }
    if (*refusal)
        error_set(failure, ERROR_INPUT, "refused %s: %s", path, refusal);
    return is_added;
}

static void try_file(struct debug_dirs *dirs, const struct binary_id *id, const char *path,
                     struct error *failure)
{
    try_file_for(dirs, id, id, path, failure);
}

/* Takes one file with a unit of split DWARF that the binary is missing. Several builds can have
 * units with that id, and only the namer can tell which fits. If it rejects this one, the binary's
 * next search takes another. */
static void search_for_unit(struct debug_dirs *dirs, const struct binary_id *binary,
                            const struct binary_id *unit, struct error *failure)
{
    uint64_t hash = binary_id_key(unit).low;
    const struct sorted_file *sorted = dirs->by_hash.items;
    size_t end = ARRAY_COUNT_THROUGH(dirs->by_hash, hash), first = end;
    for (; first > 0 && sorted[first - 1].hash == hash; first--)
        if (sorted[first - 1].file->taken_in_search == dirs->search_count)
            return; /* The unit has come in a package, along with another. */
    for (size_t i = first; i < end; i++) {
        if (try_file_for(dirs, binary, unit, sorted[i].file->path, failure)) {
            sorted[i].file->taken_in_search = dirs->search_count;
            return;
        }
    }
}

static void search_by_id(struct debug_dirs *dirs, const struct binary_id *id, struct error *failure)
{
    struct binary_id_text hex = binary_id_format(id);
    for (size_t i = 0; i <= dirs->sources->dirs.count; i++) {
        const char *root =
            i < dirs->sources->dirs.count ? dirs->sources->dirs.items[i] : SYSTEM_DIR;
        AUTO_FREE char *path = string_format("%s/.build-id/%.2s/%s", root, hex.text, hex.text + 2);
        AUTO_FREE char *debug_path = string_format("%s.debug", path);
        try_file(dirs, id, debug_path, failure);
        try_file(dirs, id, path, failure);
    }
    struct binary_id claimed = binary_id_without_fingerprint(id);
    uint64_t hash = binary_id_key(&claimed).low;
    const struct sorted_file *sorted = dirs->by_hash.items;
    for (size_t i = ARRAY_COUNT_THROUGH(dirs->by_hash, hash); i-- > 0 && sorted[i].hash == hash;)
        try_file(dirs, id, sorted[i].file->path, failure);
}

/* Tries the files that have the debuglink's name and CRC. If the binary has a build-id, files that
 * also have one are left out, because those must match by id. */
static void search_by_debuglink(struct debug_dirs *dirs, const struct missing_files *missing,
                                struct error *failure)
{
    uint64_t hash = hash_name(missing->debuglink.name);
    const struct sorted_file *sorted = dirs->by_hash.items;
    for (size_t i = ARRAY_COUNT_THROUGH(dirs->by_hash, hash); i-- > 0 && sorted[i].hash == hash;) {
        struct indexed_file *file = sorted[i].file;
        if (missing->has_build_id && file->has_build_id)
            continue;
        /* The CRC is computed only on demand, because that reads the whole file. */
        if (!file->has_crc) {
            AUTO_CLOSE fd = file_open_regular(file->path);
            struct checksums sums = {0};
            file->has_crc = fd >= 0 && checksums_of_file(fd, &sums, &(struct error){0});
            file->crc = sums.crc;
        }
        if (file->has_crc && file->crc == missing->debuglink.crc)
            try_file(dirs, NULL, file->path, failure);
    }
}

static void append_to_failure(struct error *failure, const char *text)
{
    struct error before = *failure;
    error_set(failure, before.kind, "%s; %s", before.text, text);
}

bool debug_dirs_search(struct debug_dirs *dirs, const struct binary_id *id, struct error *failure)
{
    error_set(failure, ERROR_INPUT, "not in %s",
              dirs->sources->dirs.count ? "the debug directories" : SYSTEM_DIR);
    struct binary_record record;
    if (!catalog_describe(dirs->catalog, id, &record))
        return false;
    /* If the catalog has deleted a file, one that was copied before may be needed again. */
    uint64_t deleted_count = catalog_deleted_count(dirs->catalog);
    if (deleted_count != dirs->deleted_count)
        forget_tried(dirs);
    dirs->deleted_count = deleted_count;

    search_by_id(dirs, id, failure);
    AUTO_FREE struct missing_files missing = catalog_list_missing(dirs->catalog, id);
    if (missing.debuglink.name[0])
        search_by_debuglink(dirs, &missing, failure);
    dirs->search_count++;
    bool suits_server = missing.code || missing.dwarf;
    ARRAY_EACH (companion, missing.companions) {
        suits_server |= companion->kind == COMPANION_DWZ;
        if (companion->kind == COMPANION_DWO)
            search_for_unit(dirs, id, &companion->id, failure);
        else
            search_by_id(dirs, &companion->id, failure);
    }
    if (!suits_server && missing.companions.count > 0)
        append_to_failure(failure, "a .dwp package would do as well");
    else if (suits_server && dirs->sources->urls.count == 0)
        append_to_failure(failure, BINARY_NO_DEBUGINFOD);
    return missing.code || missing.dwarf || missing.trusted_dwarf || missing.companions.count > 0;
}

struct debug_dirs *debug_dirs_create(const struct finder_sources *sources, struct catalog *catalog,
                                     struct intake *intake, const atomic_bool *stop)
{
    struct debug_dirs *dirs = NEW(struct debug_dirs);
    *dirs = (struct debug_dirs){sources, catalog, intake, intake_create_inspector(intake), stop};
    return dirs;
}

void debug_dirs_destroy(struct debug_dirs *dirs)
{
    forget_tried(dirs);
    map_deinit(&dirs->tried);
    free_files(&dirs->files);
    inspector_destroy(dirs->inspector);
    ARRAY_FREE(dirs->by_hash);
    ARRAY_FREE(dirs->new_ids);
    free(dirs);
}
