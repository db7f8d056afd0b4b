/* A binary's id is its GNU build-id, or a hash of the whole file if it has none. On a live system
 * the sampler must never read a whole file, because its rings would overflow meanwhile. So such a
 * binary is added under a provisional id, made from the file's inode, size and modification time,
 * and the "hash" thread replaces that id later. The binary stays in by_id under its provisional id,
 * which is how the next mapping of the same file finds it. */
#include "agent/process/binaries.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/text.h"
#include "shared/base/thread.h"
#include "shared/wire/framing.h"

#define IDLE_TIMEOUT_MS 20000
#define MAX_CACHED_IDS 4096

struct binaries {
    bool may_upload;
    pthread_mutex_t mutex; /* Guards by_id, and each binary's id, fd, file_version and idle time. */
    struct map by_id;

    struct work_queue *hash_queue; /* NULL until the first file needs hashing. */
    pthread_cond_t hash_finished;
    atomic_bool is_closing;

    /* Caches the ids of files that were read before. Maps version_of a file to 1 + its index in
     * cached_ids. */
    struct map cached_id_by_version;
    ARRAY(struct binary_id) cached_ids;
};

/* A file to hash. A binary has at most one job, so the number of binaries bounds the queue. */
struct hash_job {
    struct work_item item;
    struct binary *binary; /* The job holds a reference. */
    int fd;
    struct map_key file_version;
};

struct binaries *binaries_create(bool may_upload)
{
    struct binaries *binaries = NEW(struct binaries);
    binaries->may_upload = may_upload;
    pthread_mutex_init(&binaries->mutex, NULL);
    pthread_cond_init(&binaries->hash_finished, NULL);
    return binaries;
}

static void binary_free(struct binary *binary)
{
    file_close(&binary->fd);
    free(binary->name);
    free(binary);
}

void binaries_destroy(struct binaries *binaries)
{
    if (!binaries)
        return;
    binaries->is_closing = true;
    work_queue_destroy(binaries->hash_queue);
    MAP_EACH (entry, &binaries->by_id)
        binary_free(map_pointer(entry->value));
    map_deinit(&binaries->by_id);
    map_deinit(&binaries->cached_id_by_version);
    ARRAY_FREE(binaries->cached_ids);
    pthread_cond_destroy(&binaries->hash_finished);
    pthread_mutex_destroy(&binaries->mutex);
    free(binaries);
}

/* Returns a key that changes whenever the file is replaced or written to. */
static struct map_key version_of(const struct stat *file)
{
    uint64_t facts[] = {file->st_dev, file->st_ino, (uint64_t)file->st_size,
                        (uint64_t)file->st_mtim.tv_sec, (uint64_t)file->st_mtim.tv_nsec};
    return map_key_of_bytes(facts, sizeof facts);
}

static bool has_version(int fd, struct map_key expected)
{
    struct stat file;
    if (fd < 0 || fstat(fd, &file) != 0)
        return false;
    struct map_key version = version_of(&file);
    return version.high == expected.high && version.low == expected.low;
}

/* Returns whether the file is open and unchanged. Even an open file can be overwritten in place. */
static bool has_intact_file(const struct binary *binary)
{
    return has_version(binary->fd, binary->file_version);
}

/* Returns a reference to the binary with this id, and adds the binary if it is new. */
static struct binary *intern(struct binaries *binaries, enum code_kind kind,
                             const struct binary_id *id, const char *name)
{
    HOLD_LOCK(&binaries->mutex);
    struct binary *binary = map_get_pointer(&binaries->by_id, binary_id_key(id));
    if (!binary) {
        binary = NEW(struct binary);
        *binary = (struct binary){.kind = kind, .id = *id, .name = string_copy(name), .fd = -1};
        binary->key = binary_id_key(id);
        map_put_pointer(&binaries->by_id, binary->key, binary);
    }
    binary->idle_since_ms = 0;
    return binary_hold(binary);
}

struct binary *binaries_for_kernel(struct binaries *binaries, enum code_kind kind,
                                   const struct binary_id *id, const char *name)
{
    struct binary *binary = intern(binaries, kind, id, name);
    binary->is_running_kernel = true;
    return binary;
}

/* Reads the id of a file, which is empty if the file is not ELF. Returns false, without an id, if
 * the file would have to be hashed and may_hash is not set. */
static bool read_id(struct binaries *binaries, int fd, struct map_key version, bool may_hash,
                    struct binary_id *id)
{
    uint64_t position = map_get(&binaries->cached_id_by_version, version);
    if (position) {
        *id = binaries->cached_ids.items[position - 1];
        return true;
    }
    if (may_hash)
        binary_id_of_elf(id, fd);
    else if (!binary_id_from_build_id(id, fd) && binary_id_is_elf(fd))
        return false;
    if (binaries->cached_ids.count == MAX_CACHED_IDS) {
        map_clear(&binaries->cached_id_by_version);
        binaries->cached_ids.count = 0;
    }
    ARRAY_PUSH(binaries->cached_ids, *id);
    map_put(&binaries->cached_id_by_version, version, binaries->cached_ids.count);
    return true;
}

/* Runs on the hash thread. A file that has changed since it was mapped keeps its provisional id,
 * because its hash would describe other code than the code that ran. */
static void run_hash_job(void *context, struct work_item *item)
{
    struct binaries *binaries = context;
    AUTO_FREE struct hash_job *job = CONTAINER_OF(item, struct hash_job, item);
    struct binary_id id;
    bool is_hashed = !binaries->is_closing && binary_id_of_elf(&id, job->fd) &&
                     has_version(job->fd, job->file_version);
    file_close(&job->fd);
    if (!is_hashed && !binaries->is_closing)
        log_warning("%s has no build-id, and changed or became unreadable before it could be "
                    "hashed, so its frames will have no names; link it with --build-id",
                    job->binary->name);
    HOLD_LOCK(&binaries->mutex);
    if (is_hashed)
        job->binary->id = id;
    job->binary->id_state = is_hashed ? BINARY_ID_FINAL : BINARY_ID_HASH_FAILED;
    binary_release(job->binary);
    pthread_cond_broadcast(&binaries->hash_finished);
}

/* Queues the file for hashing, unless the binary is being hashed or has been. Duplicates fd. */
static void start_hashing(struct binaries *binaries, struct binary *binary, int fd,
                          struct map_key version)
{
    if (binary->was_queued_for_hashing && binary->id_state != BINARY_ID_HASH_FAILED)
        return;
    binary->was_queued_for_hashing = true;
    binary->id_state = BINARY_ID_HASHING;
    struct hash_job *job = NEW(struct hash_job);
    *job = (struct hash_job){.binary = binary_hold(binary),
                             .fd = fcntl(fd, F_DUPFD_CLOEXEC, 0),
                             .file_version = version};
    if (!binaries->hash_queue)
        binaries->hash_queue = work_queue_create("hash", run_hash_job, binaries);
    work_queue_push(binaries->hash_queue, &job->item);
}

/* The state of a search for the file behind a mapping. */
struct search {
    struct binaries *binaries;
    const struct record_mapping *mapping;
    bool is_live;
    /* The remaining fields describe the last file that was checked. */
    bool needs_hashing; /* The file has no build-id, so id is a placeholder for its hash. */
    struct binary_id id;
    struct map_key version;
};

/* Returns whether fd is the file that was mapped. Device numbers are not compared, because stat and
 * the mapping report different ones on overlayfs and btrfs. */
static bool is_mapped_file(void *context, int fd)
{
    struct search *search = context;
    const struct record_mapping *mapping = search->mapping;
    struct stat file;
    if (fstat(fd, &file) != 0 || (mapping->inode && file.st_ino != mapping->inode))
        return false;
    search->version = version_of(&file);
    search->needs_hashing =
        !read_id(search->binaries, fd, search->version, !search->is_live, &search->id);
    if (search->needs_hashing)
        search->id = binary_id_from_key(search->version);
    return !mapping->build_id.size || binary_id_equal(&search->id, &mapping->build_id);
}

static int find_file(struct search *search, struct system *system, uint32_t tid)
{
    if (!system->open_mapped)
        return -1;
    return system->open_mapped(system, tid, search->mapping, is_mapped_file, search);
}

/* Makes fd the file to upload for the binary. Takes ownership of fd. */
static void attach_file(struct binaries *binaries, struct binary *binary, int fd,
                        struct map_key version)
{
    HOLD_LOCK(&binaries->mutex);
    file_close(&binary->fd);
    binary->fd = fd;
    binary->file_version = version;
}

struct binary *binaries_for_symbols(struct binaries *binaries, enum code_kind kind,
                                    const struct binary_id *id, const char *name, int list_fd)
{
    struct binary *binary = intern(binaries, kind, id, name);
    if (list_fd >= 0)
        binaries_attach_symbols(binaries, binary, list_fd);
    return binary;
}

struct binary *binaries_for_memory(struct binaries *binaries)
{
    struct wire_uuid random = wire_uuid_random();
    struct binary_id id;
    binary_id_set(&id, &random, sizeof random);
    return intern(binaries, CODE_ANONYMOUS, &id, "[anon]");
}

void binaries_attach_symbols(struct binaries *binaries, struct binary *binary, int fd)
{
    struct stat file = {0};
    fstat(fd, &file);
    attach_file(binaries, binary, fd, version_of(&file));
}

struct binary *binaries_for_earlier_run(struct binaries *binaries, enum code_kind kind,
                                        const struct binary_id *id, const char *name)
{
    struct binary *binary = intern(binaries, kind, id, name);
    binary->was_announced = binaries->may_upload;
    if (!binaries->may_upload || !code_kind_has(kind, CODE_NEEDS_FILE_TO_UNWIND) ||
        binary->fd >= 0 || name[0] != '/')
        return binary;
    AUTO_CLOSE fd = file_open_regular(name);
    struct stat file;
    if (fd < 0 || fstat(fd, &file) != 0)
        return binary;
    struct binary_id found;
    read_id(binaries, fd, version_of(&file), true, &found);
    if (binary_id_equal(&found, id))
        attach_file(binaries, binary, file_take(&fd), version_of(&file));
    return binary;
}

static bool is_anonymous(const char *path)
{
    static const char *const prefixes[] = {"//anon", "/dev/zero", "/anon_hugepage", "/SYSV"};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (text_starts_with(path, prefixes[i]))
            return true;
    return path[0] != '/' && strcmp(path, "[vdso]") != 0;
}

struct binary *binaries_for_mapping(struct binaries *binaries, struct system *system, uint32_t tid,
                                    const struct record_mapping *mapping)
{
    if (is_anonymous(mapping->path))
        return NULL;
    struct search search = {
        .binaries = binaries, .mapping = mapping, .is_live = system_is_live(system)};
    struct binary_id id = mapping->build_id;
    AUTO_CLOSE fd = -1;
    if (!id.size) {
        fd = find_file(&search, system, tid);
        /* Runtimes also map generated code from memfds, and from files that are not ELF. */
        bool is_generated = fd >= 0 ? !search.id.size : text_starts_with(mapping->path, "/memfd:");
        if (is_generated)
            return NULL;
        /* A file that cannot be opened gets an id that is made up from its path and inode. */
        struct map_key key = map_key_of_string(mapping->path);
        key = MAP_KEY(key.high ^ mapping->device, key.low ^ mapping->inode);
        id = fd >= 0 ? search.id : binary_id_from_key(key);
    }

    struct binary *binary = intern(binaries, CODE_ELF, &id, mapping->path);
    if (fd >= 0 && search.needs_hashing)
        start_hashing(binaries, binary, fd, search.version);
    if (!binaries->may_upload || has_intact_file(binary))
        return binary;
    if (mapping->build_id.size)
        fd = find_file(&search, system, tid);
    attach_file(binaries, binary, file_take(&fd), search.version);
    return binary;
}

void binaries_wait_for_hash(struct binaries *binaries, const struct binary *binary,
                            int64_t deadline_ms)
{
    HOLD_LOCK(&binaries->mutex);
    while (binary->id_state == BINARY_ID_HASHING &&
           thread_wait_until(&binaries->hash_finished, &binaries->mutex, deadline_ms))
        continue;
}

struct binary_id binary_current_id(const struct binary *binary)
{
    return binary->id_state == BINARY_ID_FINAL ? binary->id : binary_id_from_key(binary->key);
}

bool binaries_announce(struct binaries *binaries, struct binary *binary)
{
    bool is_available = binaries->may_upload && binary->id_state == BINARY_ID_FINAL &&
                        (binary->is_running_kernel || binary->fd >= 0);
    if (is_available)
        binary->was_announced = true;
    return is_available;
}

struct binary *binaries_find_announced(struct binaries *binaries, const struct binary_id *id)
{
    HOLD_LOCK(&binaries->mutex);
    struct binary *found = NULL;
    /* A binary whose id is a file hash has another key in by_id, so all binaries are searched.
     * Copies of one file share a hash, and a copy that can still be read is preferred. */
    MAP_EACH (entry, &binaries->by_id) {
        struct binary *binary = map_pointer(entry->value);
        if (binary->was_announced && binary_id_equal(&binary->id, id) &&
            (!found || !has_intact_file(found)))
            found = binary;
    }
    return binary_hold(found);
}

int binaries_open(struct binaries *binaries, const struct binary *binary, struct error *err)
{
    pthread_mutex_lock(&binaries->mutex);
    bool is_intact = has_intact_file(binary);
    AUTO_CLOSE fd = fcntl(binary->fd, F_DUPFD_CLOEXEC, 0);
    pthread_mutex_unlock(&binaries->mutex);
    struct binary_id id;
    if (fd < 0 && errno == EBADF)
        error_set(err, ERROR_INPUT, "%s was removed or replaced after it ran", binary->name);
    else if (fd < 0)
        error_errno(err, "opening %s again", binary->name);
    else if (is_intact || (binary_id_of_elf(&id, fd) && binary_id_equal(&id, &binary->id)))
        return file_take(&fd);
    else
        error_set(err, ERROR_INPUT, "%s was overwritten after it ran", binary->name);
    return -1;
}

void binaries_expire(struct binaries *binaries, int64_t now_ms)
{
    HOLD_LOCK(&binaries->mutex);
    AUTO_FREE ARRAY(struct binary *) expired = {0};
    MAP_EACH (entry, &binaries->by_id) {
        struct binary *binary = map_pointer(entry->value);
        if (binary->references > 0)
            binary->idle_since_ms = 0;
        else if (!binary->idle_since_ms)
            binary->idle_since_ms = now_ms;
        else if (now_ms - binary->idle_since_ms >= IDLE_TIMEOUT_MS)
            ARRAY_PUSH(expired, binary);
    }
    ARRAY_EACH (binary, expired) {
        map_remove(&binaries->by_id, (*binary)->key);
        binary_free(*binary);
    }
}
