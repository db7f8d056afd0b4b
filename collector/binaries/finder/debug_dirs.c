#include "collector/binaries/finder/debug_dirs.h"

#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>

#include "collector/binaries/finder/dir_index.h"
#include "shared/base/files.h"
#include "shared/base/log.h"

#define SYSTEM_DIR "/usr/lib/debug"
/* Debian's dwz files have no links under .build-id, so this directory has to be indexed. */
#define SYSTEM_DWZ_DIR SYSTEM_DIR "/.dwz"

enum {
    MAX_TRIED = 65536
};

struct debug_dirs {
    ARRAY(const char *) roots;
    struct catalog *catalog;
    struct intake *intake;
    struct inspector *inspector;
    struct dir_index *index;
    /* Remembers the files that were already examined. The key combines a file's version with the
     * expected id. The value is the reason why the file was refused, or "" if it was valid. */
    struct map tried;
    uint64_t release_count; /* The value of catalog_release_count when `tried` was last emptied. */
};

struct attempt {
    struct debug_dirs *dirs;
    const struct binary_id *id; /* The id that the file must have, or NULL for any. */
    struct error *failure;
};

/* Makes a reflink where the file system supports that, and otherwise copies the bytes. */
static bool copy_contents(int from_fd, int to_fd)
{
    if (ioctl(to_fd, FICLONE, from_fd) == 0)
        return true;
    ssize_t sent;
    for (off_t offset = 0; (sent = sendfile(to_fd, from_fd, &offset, 64 * MIB)) > 0;)
        continue;
    return sent == 0;
}

/* Copies a file to the intake. It examines the original first, to avoid copying a file that the
 * catalog would not keep. */
static bool take_file(const struct attempt *attempt, const char *path, struct error *err)
{
    struct debug_dirs *dirs = attempt->dirs;
    AUTO_CLOSE fd = file_open_regular(path);
    if (fd < 0)
        return error_errno(err, "opening it");
    struct identity identity;
    if (!identity_read(dirs->inspector, fd, path, &identity, err))
        return false;
    if (attempt->id && !binary_id_equal(&identity.id, attempt->id))
        return error_set(err, ERROR_INPUT, "its build-id is %s", BINARY_ID_HEX(&identity.id));
    if (!catalog_would_take(dirs->catalog, &identity, FILE_SOURCE_DEBUG_DIR))
        return true;

    struct incoming_file incoming = {.id = identity.id};
    intake_set_origin(&incoming, FILE_SOURCE_DEBUG_DIR, path);
    if (!intake_begin(dirs->intake, &incoming, err))
        return false;
    if (!copy_contents(fd, incoming.fd)) {
        error_errno(err, "copying it to %s", incoming.path);
        intake_abandon(&incoming);
        return false;
    }
    if (!intake_run(dirs->intake, dirs->inspector, &incoming, err))
        return false;
    log_info("found %s (%s)", path, BINARY_ID_HEX(&identity.id));
    return true;
}

static void forget_tried(struct debug_dirs *dirs)
{
    MAP_EACH (item, &dirs->tried)
        free(map_pointer(item->value));
    map_clear(&dirs->tried);
}

static void try_file(void *context, const char *path)
{
    const struct attempt *attempt = context;
    struct debug_dirs *dirs = attempt->dirs;
    struct map_key key;
    if (!dir_index_version_of(path, &key))
        return;
    key.low ^= attempt->id ? binary_id_key(attempt->id).low : 0;
    struct error err = {0};
    const char *refusal = map_get_pointer(&dirs->tried, key);
    if (!refusal) {
        bool taken = take_file(attempt, path, &err);
        refusal = taken ? "" : err.text;
        if (dirs->tried.count >= MAX_TRIED)
            forget_tried(dirs);
        /* A system error, such as a full disk, may be gone by the next try. */
        if (taken || err.kind != ERROR_SYSTEM)
            map_put_pointer(&dirs->tried, key, string_copy(refusal));
    }
    if (*refusal)
        error_set(attempt->failure, ERROR_INPUT, "refused %s: %s", path, refusal);
}

static void search_by_id(struct debug_dirs *dirs, const struct binary_id *id, struct error *failure)
{
    static const char *const suffixes[] = {".debug", ""};
    struct attempt attempt = {dirs, id, failure};
    struct binary_id_text hex = binary_id_format(id);
    ARRAY_EACH (root, dirs->roots) {
        for (size_t i = 0; i < COUNT_OF(suffixes); i++) {
            AUTO_FREE char *path =
                string_format("%s/.build-id/%.2s/%s%s", *root, hex.text, hex.text + 2, suffixes[i]);
            try_file(&attempt, path);
        }
    }
    dir_index_each_with_id(dirs->index, id, try_file, &attempt);
}

bool debug_dirs_search(struct debug_dirs *dirs, const struct binary_id *id, struct error *failure)
{
    error_set(failure, ERROR_INPUT, "not in %s",
              dirs->roots.count > 1 ? "the debug directories" : SYSTEM_DIR);
    struct binary_record record;
    if (!catalog_describe(dirs->catalog, id, &record))
        return false;
    /* If retention has deleted a binary, a file that was already taken may be needed again. */
    uint64_t release_count = catalog_release_count(dirs->catalog);
    if (release_count != dirs->release_count)
        forget_tried(dirs);
    dirs->release_count = release_count;

    search_by_id(dirs, id, failure);
    SCOPED(missing_files) missing = {0};
    catalog_list_missing(dirs->catalog, id, &missing);
    if (missing.debuglink.name[0])
        dir_index_each_linked(dirs->index, &missing.debuglink, missing.has_build_id, try_file,
                              &(struct attempt){dirs, NULL, failure});
    ARRAY_EACH (companion, missing.companions)
        search_by_id(dirs, &companion->id, failure);
    return missing.code || missing.dwarf || missing.trusted_dwarf || missing.companions.count > 0;
}

void debug_dirs_rescan(struct debug_dirs *dirs, const atomic_bool *stop)
{
    dir_index_rescan(dirs->index, stop);
}

struct debug_dirs *debug_dirs_create(const char *const *paths, size_t count,
                                     struct catalog *catalog, struct intake *intake)
{
    struct debug_dirs *dirs = NEW(struct debug_dirs);
    dirs->catalog = catalog;
    dirs->intake = intake;
    dirs->inspector = intake_create_inspector(intake);
    dirs->index = dir_index_create(dirs->inspector);
    for (size_t i = 0; i < count; i++) {
        ARRAY_PUSH(dirs->roots, paths[i]);
        dir_index_add_root(dirs->index, paths[i]);
    }
    ARRAY_PUSH(dirs->roots, SYSTEM_DIR);
    dir_index_add_root(dirs->index, SYSTEM_DWZ_DIR);
    return dirs;
}

void debug_dirs_destroy(struct debug_dirs *dirs)
{
    if (!dirs)
        return;
    forget_tried(dirs);
    map_deinit(&dirs->tried);
    dir_index_destroy(dirs->index);
    inspector_destroy(dirs->inspector);
    ARRAY_FREE(dirs->roots);
    free(dirs);
}
