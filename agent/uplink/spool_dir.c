#include "agent/uplink/spool_dir.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "agent/uplink/spool_file.h"
#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/text.h"

#define SUFFIX ".batch"
#define RESERVE_NAME "farstack-reserve"
#define BLOCK_BYTES (4 * KIB)
#define RESERVE_BYTES (4 * BLOCK_BYTES)

enum {
    POSITION_DIGITS = 16
};

struct spool_dir {
    char *path;
    int fd; /* Holds the lock. */
    bool has_reserve;
};

static bool lock(struct spool_dir *dir, struct error *err)
{
    if (!file_make_dirs(dir->path, 0700, err))
        return false;
    dir->fd = open(dir->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (dir->fd < 0 || faccessat(AT_FDCWD, dir->path, W_OK | X_OK, AT_EACCESS) != 0)
        return error_errno(err, "%s must be a directory that the agent can write to", dir->path);
    if (flock(dir->fd, LOCK_EX | LOCK_NB) == 0)
        return true;
    if (errno != EWOULDBLOCK)
        return error_errno(err, "locking %s", dir->path);
    return error_set(err, ERROR_BUSY,
                     "another farstack-agent uses %s; stop it, or give each its own directory",
                     dir->path);
}

struct spool_dir *spool_dir_create(const char *path, struct error *err)
{
    struct spool_dir *dir = NEW(struct spool_dir);
    *dir = (struct spool_dir){string_copy(path), -1};
    if (lock(dir, err))
        return dir;
    spool_dir_destroy(dir);
    return NULL;
}

static void release_reserve(struct spool_dir *dir)
{
    unlinkat(dir->fd, RESERVE_NAME, 0);
    dir->has_reserve = false;
}

static bool claim_reserve(struct spool_dir *dir, struct error *err)
{
    if (dir->has_reserve)
        return true;
    release_reserve(dir); /* A killed agent leaves it behind. */
    AUTO_CLOSE fd = openat(dir->fd, RESERVE_NAME, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd >= 0)
        errno = posix_fallocate(fd, 0, RESERVE_BYTES);
    dir->has_reserve = fd >= 0 && errno == 0;
    return dir->has_reserve || error_errno(err, "writing to %s", dir->path);
}

void spool_dir_destroy(struct spool_dir *dir)
{
    if (!dir)
        return;
    if (dir->has_reserve)
        release_reserve(dir);
    file_close(&dir->fd);
    free(dir->path);
    free(dir);
}

size_t spool_dir_footprint(size_t bytes)
{
    return (MAX(bytes, 1) + BLOCK_BYTES - 1) / BLOCK_BYTES * BLOCK_BYTES;
}

static char *path_of(const struct spool_dir *dir, const struct spool_slot *slot)
{
    struct binary_id store = {0};
    if (slot->is_pinned)
        binary_id_set(&store, &slot->store, sizeof slot->store);
    return string_format("%s/%0*" PRIx64 "%s%s" SUFFIX, dir->path, POSITION_DIGITS, slot->position,
                         slot->is_pinned ? "-" : "", BINARY_ID_HEX(&store));
}

/* Returns what follows a slot's name, or NULL if the name does not start with one. */
static const char *parse_name(const char *name, struct spool_slot *slot)
{
    static const char digits[] = "0123456789abcdef";
    if (strspn(name, digits) != POSITION_DIGITS)
        return NULL;
    *slot = (struct spool_slot){.position = strtoull(name, NULL, 16)};
    name += POSITION_DIGITS;
    if (*name == '-' && strspn(name + 1, digits) == 2 * sizeof slot->store) {
        AUTO_FREE char *hex = string_copy_n(name + 1, 2 * sizeof slot->store);
        struct binary_id store;
        slot->is_pinned = binary_id_parse(&store, hex);
        memcpy(&slot->store, store.bytes, sizeof slot->store);
        name += 1 + strlen(hex);
    }
    return text_starts_with(name, SUFFIX) ? name + strlen(SUFFIX) : NULL;
}

static struct batch *read_ledger(const char *path, struct spool_slot *slot,
                                 struct binaries *binaries, struct error *err)
{
    AUTO_CLOSE fd = file_open_regular(path);
    struct stat file;
    if (fd < 0 || fstat(fd, &file) != 0) {
        error_errno(err, "opening it");
        return NULL;
    }
    /* A ledger names files to upload, so another user must not be able to supply one. */
    if (file.st_uid != geteuid()) {
        error_set(err, ERROR_USAGE, "it belongs to another user");
        return NULL;
    }
    slot->file_bytes = spool_dir_footprint((size_t)file.st_size);
    return spool_file_read_ledger(fd, binaries, err);
}

static struct batch *load_slot(const struct spool_dir *dir, struct spool_slot *slot,
                               struct binaries *binaries)
{
    AUTO_FREE char *path = path_of(dir, slot);
    struct error err;
    struct batch *batch = read_ledger(path, slot, binaries, &err);
    if (!batch && err.kind == ERROR_INPUT) {
        log_warning("deleting %s, whose samples can be neither sent nor counted: %s", path,
                    err.text);
        unlink(path);
    } else if (!batch) {
        log_warning("leaving %s alone: %s", path, err.text);
    }
    return batch;
}

uint64_t spool_dir_load(struct spool_dir *dir, struct binaries *binaries,
                        void (*take)(void *context, struct batch *batch, struct spool_slot slot),
                        void *context)
{
    AUTO_FREE ARRAY(struct spool_slot) slots = {0};
    AUTO_CLOSEDIR listing = opendir(dir->path);
    for (const struct dirent *file; listing && (file = readdir(listing));) {
        struct spool_slot slot;
        const char *rest = parse_name(file->d_name, &slot);
        if (rest && !*rest)
            ARRAY_PUSH(slots, slot);
        else if (rest && text_ends_with(rest, ".tmp")) /* A write that was cut short. */
            unlinkat(dir->fd, file->d_name, 0);
    }
    ARRAY_SORT(slots, sorted_compare);
    fsync(dir->fd); /* A killed agent may have pinned a batch without getting this far. */
    struct error ignored;
    claim_reserve(dir, &ignored);

    uint64_t highest = 0;
    ARRAY_EACH (slot, slots) {
        highest = slot->position;
        struct batch *batch = load_slot(dir, slot, binaries);
        if (batch)
            take(context, batch, *slot);
    }
    return highest;
}

bool spool_dir_write(struct spool_dir *dir, struct spool_slot *slot, const struct batch *batch,
                     struct error *err)
{
    if (!batch->is_tombstone && !claim_reserve(dir, err))
        return false;
    AUTO_FREE char *path = path_of(dir, slot);
    SCOPED_BUFFER bytes = {0};
    spool_file_encode(batch, &bytes);
    bool is_written = file_write_durably(path, bytes.data, bytes.size, err);
    if (!is_written && batch->is_tombstone) {
        release_reserve(dir);
        is_written = file_write_durably(path, bytes.data, bytes.size, err);
    }
    /* The file is there all the same if only flushing the directory failed. */
    if (is_written || (!slot->file_bytes && access(path, F_OK) == 0))
        slot->file_bytes = spool_dir_footprint(bytes.size);
    return is_written;
}

bool spool_dir_read_body(const struct spool_dir *dir, const struct spool_slot *slot,
                         struct buffer *body, struct error *err)
{
    AUTO_FREE char *path = path_of(dir, slot);
    AUTO_CLOSE fd = file_open_regular(path);
    if (fd < 0)
        return error_errno(err, "reading %s", path);
    return spool_file_read_body(fd, body, err) || error_wrap(err, "reading %s", path);
}

bool spool_dir_pin(struct spool_dir *dir, struct spool_slot *slot, const struct wire_uuid *store,
                   struct error *err)
{
    struct spool_slot pinned = {slot->position, true, *store, slot->file_bytes};
    if (!slot->file_bytes) {
        *slot = pinned;
        return true;
    }
    AUTO_FREE char *from = path_of(dir, slot);
    AUTO_FREE char *to = path_of(dir, &pinned);
    if (rename(from, to) != 0)
        return error_errno(err, "renaming %s", from);
    *slot = pinned;
    return file_sync_parent(to, err);
}

bool spool_dir_remove(struct spool_dir *dir, struct spool_slot *slot)
{
    if (!slot->file_bytes)
        return true;
    AUTO_FREE char *path = path_of(dir, slot);
    if (unlink(path) != 0 && errno != ENOENT)
        return false;
    /* A pinned file that comes back after a power cut is only a duplicate. */
    if (!slot->is_pinned)
        fsync(dir->fd);
    slot->file_bytes = 0;
    return true;
}
