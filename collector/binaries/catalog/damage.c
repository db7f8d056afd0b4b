/* Notices stored files that are missing, truncated or changed, and has them fetched again.
 *
 * A check normally costs one stat for each file. A file is hashed only if its ctime is not the one
 * that it had when it was last hashed, which is so after any write, and after a restore. */
#include <errno.h>
#include <sys/stat.h>

#include "collector/binaries/catalog/entry.h"
#include "shared/base/files.h"
#include "shared/base/log.h"

enum file_health {
    FILE_INTACT,
    FILE_UNCHECKED,
    FILE_DAMAGED,
};

static int64_t ctime_of(const struct stat *status)
{
    return status->st_ctim.tv_sec * 1000000000 + status->st_ctim.tv_nsec;
}

void catalog_mark_checked(const char *path, struct binary_file *file)
{
    struct stat status;
    file->checked_ctime_ns = stat(path, &status) == 0 ? ctime_of(&status) : 0;
}

/* Updates file->checked_ctime_ns if it has hashed the file. It needs no lock. */
static enum file_health examine(const struct catalog *catalog, struct binary_file *file,
                                uint64_t max_hashed_bytes)
{
    AUTO_FREE char *path = catalog_file_path(catalog, file->sha256);
    struct stat status;
    if (stat(path, &status) != 0)
        return errno == ENOENT ? FILE_DAMAGED : FILE_UNCHECKED;
    if ((uint64_t)status.st_size != file->size)
        return FILE_DAMAGED;
    if (ctime_of(&status) == file->checked_ctime_ns)
        return FILE_INTACT;
    AUTO_CLOSE fd = file->size <= max_hashed_bytes ? file_open_regular(path) : -1;
    if (fd < 0)
        return FILE_UNCHECKED;
    struct checksums sums;
    struct error err;
    if (!checksums_of_file(fd, &sums, &err))
        return err.errno_value == EIO ? FILE_DAMAGED : FILE_UNCHECKED;
    file->checked_ctime_ns = ctime_of(&status);
    return strcmp(sums.sha256, file->sha256) == 0 ? FILE_INTACT : FILE_DAMAGED;
}

static void forget_file(struct catalog *catalog, struct entry *entry, const char *sha256)
{
    struct binary_record *record = &entry->known.record;
    struct binary_file *code = &record->files[FILE_ROLE_CODE];
    struct binary_file *names = &record->files[FILE_ROLE_NAMES];
    if (strcmp(code->sha256, sha256) == 0)
        *code = (struct binary_file){0};
    if (strcmp(names->sha256, sha256) == 0)
        *names = *code;
    entry_set_version(entry);
    if (entry->is_sampled && !binary_record_has_required_file(record))
        string_replace(&entry->agent_failure, "the stored copy was damaged or missing");
    entry->changed = true;
    entry_request_search(catalog, entry, true);
    entry_update(catalog, entry);
}

static void delete_damaged_file(struct catalog *catalog, struct binary_file file)
{
    if (log_budget_take(&catalog->damage_log))
        log_warning(
            "%s/%s (%s) is damaged or missing; %s", catalog->files_dir, file.sha256, file.origin,
            file.source == FILE_SOURCE_OPERATOR ? "add it again with 'farstack debuginfo add'"
                                                : "it will be fetched again if possible");
    for (struct entry *holder; (holder = entry_find_by_file(catalog, file.sha256));)
        forget_file(catalog, holder, file.sha256);
    catalog_delete_file(catalog, file.sha256, file.size);
}

void entry_check_file_sizes(struct catalog *catalog, struct entry *entry)
{
    struct binary_file *files = entry->known.record.files;
    for (int role = 0; role < FILE_ROLE_COUNT; role++)
        if (files[role].sha256[0] && examine(catalog, &files[role], 0) == FILE_DAMAGED)
            delete_damaged_file(catalog, files[role]);
}

static bool is_same_copy(const struct binary_file *a, const struct binary_file *b)
{
    return strcmp(a->sha256, b->sha256) == 0 && a->checked_ctime_ns == b->checked_ctime_ns;
}

/* Records what examining the file `before` has shown, unless it was replaced in the meantime. */
static void record_health(struct catalog *catalog, const struct binary_id *id,
                          const struct binary_file *before, enum file_health health,
                          int64_t ctime_ns)
{
    HOLD_CATALOG(catalog);
    struct entry *entry = entry_find(catalog, id);
    for (int role = 0; entry && role < FILE_ROLE_COUNT; role++) {
        struct binary_file *file = &entry->known.record.files[role];
        if (!is_same_copy(file, before))
            continue;
        if (health == FILE_DAMAGED) {
            delete_damaged_file(catalog, *file);
            return;
        }
        file->checked_ctime_ns = ctime_ns;
        entry->changed = true;
    }
    if (entry && entry->changed) {
        entry_set_version(entry);
        entry_update(catalog, entry);
    }
}

bool catalog_check_files(struct catalog *catalog, const struct binary_id *id,
                         uint64_t max_hashed_bytes)
{
    struct binary_record record;
    if (!catalog_describe(catalog, id, &record))
        return false;
    bool are_intact = true;
    for (int role = 0; role < FILE_ROLE_COUNT; role++) {
        const struct binary_file *before = &record.files[role];
        if (!before->sha256[0] || (role > 0 && is_same_copy(before, before - 1)))
            continue;
        struct binary_file after = *before;
        enum file_health health = examine(catalog, &after, max_hashed_bytes);
        are_intact &= health == FILE_INTACT;
        if (health == FILE_DAMAGED || !is_same_copy(before, &after))
            record_health(catalog, id, before, health, after.checked_ctime_ns);
    }
    return are_intact;
}
