/* A binary's id is its GNU build-id with a fingerprint of its code, or a hash of the whole file if
 * it has no build-id. On a live system the sampler must never read a whole file, because its rings
 * would overflow meanwhile. So a binary is added under a key that is made from the file's inode,
 * size and times, and the "hash" thread completes its id later. The binary keeps that key, which is
 * how the next mapping of the same file finds it. A batch waits for the ids of its binaries.
 *
 * Most mapped files are never sampled, so a large one gets its fingerprint only when a batch first
 * refers to it. A small one gets it at once, in case it is overwritten soon. */
#include "agent/process/binaries.h"

#include <sys/stat.h>

#include "agent/process/archive.h"
#include "shared/base/log.h"
#include "shared/base/text.h"
#include "shared/base/thread.h"
#include "shared/wire/elf_headers.h"
#include "shared/wire/framing.h"

#define IDLE_TIMEOUT_MS 20000
#define MAX_CACHED_IDS 4096
#define SMALL_FILE_BYTES MIB

struct cached_id {
    struct binary_id id;
    bool is_build_id;
};

struct binaries {
    bool may_upload;
    pthread_mutex_t mutex; /* Guards the next three, and each binary's id, file and idle time. */
    struct map by_key;
    struct held_files files;
    struct map fingerprints; /* A cache for binaries that have expired: key -> fingerprint */

    struct work_queue *hash_queue; /* NULL until the first file needs hashing. */
    pthread_cond_t hash_finished;
    atomic_bool is_closing;

    /* Caches the ids of files that were read before. Maps file_stamp.local to 1 + an index in
     * cached_ids. */
    struct map cached_id_by_version;
    ARRAY(struct cached_id) cached_ids;
};

/* A file to hash. A binary has at most one job, so the number of binaries bounds the queue. */
struct hash_job {
    struct work_item item;
    struct binary *binary; /* The job holds a reference. */
};

struct binaries *binaries_create(bool may_upload)
{
    struct binaries *binaries = NEW(struct binaries);
    binaries->may_upload = may_upload;
    pthread_mutex_init(&binaries->mutex, NULL);
    pthread_cond_init(&binaries->hash_finished, NULL);
    return binaries;
}

static void binary_free(struct binaries *binaries, struct binary *binary)
{
    held_files_remove(&binaries->files, &binary->file);
    free(binary->name);
    free(binary->runtime);
    free(binary);
}

void binaries_destroy(struct binaries *binaries)
{
    if (!binaries)
        return;
    binaries->is_closing = true;
    work_queue_destroy(binaries->hash_queue);
    MAP_EACH (entry, &binaries->by_key)
        binary_free(binaries, map_pointer(entry->value));
    ARRAY_FREE(binaries->files.open);
    map_deinit(&binaries->by_key);
    map_deinit(&binaries->fingerprints);
    map_deinit(&binaries->cached_id_by_version);
    ARRAY_FREE(binaries->cached_ids);
    pthread_cond_destroy(&binaries->hash_finished);
    pthread_mutex_destroy(&binaries->mutex);
    free(binaries);
}

/* Tells apart the versions of a file, and the members of an archive. */
static struct map_key key_of_part(struct file_part part, struct map_key version)
{
    return MAP_KEY(version.high, version.low + part.offset);
}

/* Two keys for the contents of a file. They include the ctime, because a deployment can give a new
 * file the inode number, the size and the modification time of the one that it replaces. */
struct file_stamp {
    struct map_key local;
    /* This leaves out the device, which differs between containers that share an image's files. */
    struct map_key shared;
};

static struct file_stamp stamp_of(struct file_part part)
{
    struct stat file = {0};
    fstat(part.fd, &file);
    const int64_t facts[] = {(int64_t)file.st_ino, file.st_size,         (int64_t)part.offset,
                             file.st_mtim.tv_sec,  file.st_mtim.tv_nsec, file.st_ctim.tv_sec,
                             file.st_ctim.tv_nsec};
    struct map_key shared = map_key_of_bytes(facts, sizeof facts);
    return (struct file_stamp){map_key_extend(shared, file.st_dev), shared};
}

static struct map_key key_with_id(struct map_key key, const struct binary_id *id)
{
    return map_key_extend(key, binary_id_key(id).low);
}

/* Returns a reference to the binary with this key, and adds the binary if it is new. */
static struct binary *intern_by_key(struct binaries *binaries, struct map_key key,
                                    enum code_kind kind, const struct binary_id *id,
                                    const char *name)
{
    HOLD_LOCK(&binaries->mutex);
    struct binary *binary = map_get_pointer(&binaries->by_key, key);
    if (!binary) {
        binary = NEW(struct binary);
        *binary = (struct binary){.kind = kind, .id = *id, .name = string_copy(name), .key = key};
        map_put_pointer(&binaries->by_key, key, binary);
    }
    binary->idle_since_ms = 0;
    return binary_hold(binary);
}

static struct binary *intern(struct binaries *binaries, enum code_kind kind,
                             const struct binary_id *id, const char *name)
{
    return intern_by_key(binaries, binary_id_key(id), kind, id, name);
}

struct binary *binaries_for_kernel(struct binaries *binaries, enum code_kind kind,
                                   const struct binary_id *id, const char *name)
{
    struct binary *binary = intern(binaries, kind, id, name);
    binary->is_running_kernel = true;
    return binary;
}

/* Reads the id of a file, without a fingerprint. It is empty if the file is not ELF. Returns false,
 * without an id, if the file would have to be hashed and may_hash is not set. */
static bool read_id(struct binaries *binaries, struct file_part file, struct file_stamp stamp,
                    bool may_hash, struct cached_id *found)
{
    uint64_t position = map_get(&binaries->cached_id_by_version, stamp.local);
    if (position) {
        *found = binaries->cached_ids.items[position - 1];
        return true;
    }
    found->is_build_id = binary_id_from_build_id_in(&found->id, file);
    if (!found->is_build_id && elf_has_magic(file)) {
        if (!may_hash)
            return false;
        binary_id_of_elf_in(&found->id, file);
    }
    if (binaries->cached_ids.count == MAX_CACHED_IDS) {
        map_clear(&binaries->cached_id_by_version);
        binaries->cached_ids.count = 0;
    }
    ARRAY_PUSH(binaries->cached_ids, *found);
    map_put(&binaries->cached_id_by_version, stamp.local, binaries->cached_ids.count);
    return true;
}

static uint64_t cached_fingerprint(struct binaries *binaries, struct map_key key)
{
    HOLD_LOCK(&binaries->mutex);
    return map_get(&binaries->fingerprints, key);
}

static void cache_fingerprint(struct binaries *binaries, struct map_key key, uint64_t fingerprint)
{
    HOLD_LOCK(&binaries->mutex);
    if (binaries->fingerprints.count >= MAX_CACHED_IDS)
        map_clear(&binaries->fingerprints);
    if (fingerprint)
        map_put(&binaries->fingerprints, key, fingerprint);
}

static struct file_part open_file(struct binaries *binaries, const struct binary *binary,
                                  bool *is_changed)
{
    HOLD_LOCK(&binaries->mutex);
    return held_file_open(&binary->file, is_changed);
}

static bool is_same_build(const struct binary *binary, struct file_part file)
{
    struct binary_id found, expected = binary_id_without_fingerprint(&binary->id);
    return binary_id_of_elf_in(&found, file) && binary_id_equal(&found, &expected);
}

/* Returns a fingerprint that matches no file, which keeps the collector from using the names of
 * another program with the same build-id. */
static uint64_t made_up_fingerprint(const struct binary *binary)
{
    return binary->key.low | 1;
}

/* Fails if the file is no longer the one that was mapped. One that was only touched still is. */
static bool take_fingerprint(struct binaries *binaries, const struct binary *binary,
                             uint64_t *fingerprint)
{
    bool is_changed;
    SCOPED(file_part) file = open_file(binaries, binary, &is_changed);
    if (file.fd < 0 || !fingerprint_read(file, fingerprint) || !is_same_build(binary, file)) {
        *fingerprint = 0;
        return false;
    }
    if (file.offset == 0 && file_part_whole(file.fd).size != binary->mapped_bytes) {
        /* Another program with this build-id has taken its place. */
        *fingerprint = made_up_fingerprint(binary);
        return false;
    }
    cache_fingerprint(binaries, binary->key, *fingerprint);
    return true;
}

/* A file that has changed since it was mapped keeps its provisional id, because its hash would
 * describe other code than the code that ran. */
static bool hash_whole_file(struct binaries *binaries, const struct binary *binary,
                            struct binary_id *id)
{
    bool is_changed;
    SCOPED(file_part) file = open_file(binaries, binary, &is_changed);
    bool is_hashed = binary_id_of_elf_in(id, file);
    struct binary_id provisional_id =
        binary_id_from_key(key_of_part(file, held_file_version(file.fd)));
    if (is_hashed && binary_id_equal(&provisional_id, &binary->id))
        return true;
    log_warning("%s has no build-id, and changed or became unreadable before it could be "
                "hashed, so its frames will have no names; link it with --build-id",
                binary->name);
    return false;
}

static void complete_id(struct binaries *binaries, struct binary *binary)
{
    struct binary_id id = {0};
    bool is_hashed = !binaries->is_closing &&
                     (binary->has_build_id ? take_fingerprint(binaries, binary, &id.fingerprint)
                                           : hash_whole_file(binaries, binary, &id));
    HOLD_LOCK(&binaries->mutex);
    if (binary->has_build_id)
        binary->id.fingerprint = id.fingerprint;
    else if (is_hashed)
        binary->id = id;
    binary->id_state = is_hashed ? BINARY_ID_FINAL : BINARY_ID_HASH_FAILED;
    /* The collector may ask before the batch is sealed, for a file that an earlier run offered. */
    if (is_hashed && binaries->may_upload && binary->file.is_wanted)
        binary->was_announced = true;
    if (!binaries->may_upload)
        held_files_close(&binaries->files, &binary->file);
    pthread_cond_broadcast(&binaries->hash_finished);
}

static void run_hash_job(void *context, struct work_item *item)
{
    AUTO_FREE struct hash_job *job = CONTAINER_OF(item, struct hash_job, item);
    complete_id(context, job->binary);
    binary_release(job->binary);
}

static void start_hashing(struct binaries *binaries, struct binary *binary)
{
    binary->hashes_on_first_use = false;
    if (binary->is_imported) {
        complete_id(binaries, binary);
        return;
    }
    struct hash_job *job = NEW(struct hash_job);
    job->binary = binary_hold(binary);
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
    bool needs_hashing; /* The file has no build-id, so found.id is a placeholder for its hash. */
    struct cached_id found;
    struct file_stamp stamp;
    struct map_key version;
    struct file_part part;
};

/* Reads the id of a file that the system takes for the mapped one. Returns false if it contradicts
 * the build-id that a recording gives. */
static bool is_mapped_file(void *context, int fd)
{
    struct search *search = context;
    const struct record_mapping *mapping = search->mapping;
    search->version = held_file_version(fd);
    search->part = archive_find_mapped(fd, mapping);
    search->stamp = stamp_of(search->part);
    search->needs_hashing =
        !read_id(search->binaries, search->part, search->stamp, !search->is_live, &search->found);
    if (search->needs_hashing)
        search->found.id = binary_id_from_key(key_of_part(search->part, search->version));
    return !mapping->build_id.size || binary_id_equal(&search->found.id, &mapping->build_id);
}

static int find_file(struct search *search, struct system *system, uint32_t tid)
{
    if (!system->open_mapped)
        return -1;
    return system->open_mapped(system, tid, search->mapping, is_mapped_file, search);
}

/* Makes the whole of fd the file to upload for the binary. Takes ownership of fd. */
static void attach_file(struct binaries *binaries, struct binary *binary, int fd)
{
    HOLD_LOCK(&binaries->mutex);
    held_files_add(&binaries->files, &binary->file, file_part_whole(fd), held_file_version(fd));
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
    attach_file(binaries, binary, fd);
}

/* An id from the spool of release 1 has no fingerprint, so then the build-id must do. */
static bool has_id(struct binaries *binaries, struct file_part file, const struct binary_id *id)
{
    struct file_stamp stamp = stamp_of(file);
    struct cached_id found;
    read_id(binaries, file, stamp, true, &found);
    if (id->fingerprint && found.is_build_id) {
        struct map_key key = key_with_id(stamp.shared, &found.id);
        found.id.fingerprint = cached_fingerprint(binaries, key);
        if (!found.id.fingerprint && fingerprint_read(file, &found.id.fingerprint))
            cache_fingerprint(binaries, key, found.id.fingerprint);
    }
    return binary_id_equal(&found.id, id);
}

struct binary *binaries_for_earlier_run(struct binaries *binaries, enum code_kind kind,
                                        const struct binary_id *id, const char *name)
{
    struct binary *binary = intern(binaries, kind, id, name);
    binary->was_announced = binaries->may_upload;
    if (!binaries->may_upload || !code_kind_has(kind, CODE_NEEDS_FILE_TO_UNWIND) ||
        name[0] != '/' || binaries_announce(binaries, binary))
        return binary;
    AUTO_CLOSE fd = file_open_regular(name);
    if (!has_id(binaries, file_part_whole(fd), id))
        return binary;
    attach_file(binaries, binary, file_take(&fd));
    HOLD_LOCK(&binaries->mutex);
    binary->file.is_wanted = true;
    held_file_set_mapping(&binary->file, 0, &(struct record_mapping){.path = name});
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

static bool has_intact_file(struct binaries *binaries, const struct binary *binary)
{
    HOLD_LOCK(&binaries->mutex);
    return held_file_is_intact(&binary->file);
}

/* Makes the file that the search found the binary's. Takes ownership of its descriptor. A file that
 * is not kept open can still be opened again, for example to look for a runtime in it. */
static void attach_mapped_file(struct binary *binary, const struct search *search, uint32_t tid,
                               bool keeps_open)
{
    HOLD_LOCK(&search->binaries->mutex);
    held_files_add(&search->binaries->files, &binary->file, search->part, search->version);
    held_file_set_mapping(&binary->file, tid, search->mapping);
    if (!keeps_open)
        held_files_close(&search->binaries->files, &binary->file);
}

/* The vDSO is patched for each processor, and a debug file with its build-id fits every copy. */
static bool takes_fingerprint(const struct search *search)
{
    return search->found.is_build_id && search->mapping->path[0] == '/';
}

/* Holds the file that the search found, and has its id completed unless that is done or under way.
 * Takes ownership of the file's descriptor. */
static void use_file(struct binary *binary, struct search *search, uint32_t tid)
{
    struct binaries *binaries = search->binaries;
    bool must_hash = (search->needs_hashing || takes_fingerprint(search)) &&
                     (!binary->has_had_file || binary->id_state == BINARY_ID_HASH_FAILED);
    if (must_hash && !binary->has_had_file && takes_fingerprint(search)) {
        uint64_t fingerprint = cached_fingerprint(binaries, binary->key);
        HOLD_LOCK(&binaries->mutex);
        binary->id.fingerprint = fingerprint;
        must_hash = !fingerprint;
    }
    binary->has_had_file = true;
    if (has_intact_file(binaries, binary))
        file_close(&search->part.fd);
    else
        attach_mapped_file(binary, search, tid, binaries->may_upload || must_hash);
    if (!must_hash)
        return;
    binary->has_build_id = search->found.is_build_id;
    binary->is_imported = !search->is_live;
    binary->mapped_bytes = search->part.size;
    bool is_retry = binary->id_state == BINARY_ID_HASH_FAILED;
    binary->id_state = BINARY_ID_HASHING;
    /* An agent that uploads nothing keeps no file open, so it cannot put this off. Nor can a retry
     * be put off, because a batch may already refer to the binary, and would wait for the hash. */
    binary->hashes_on_first_use = binary->has_build_id && binaries->may_upload && !is_retry &&
                                  (binary->is_imported || binary->mapped_bytes > SMALL_FILE_BYTES);
    if (!binary->hashes_on_first_use)
        start_hashing(binaries, binary);
}

/* A recording gives a build-id for each path, so the file is looked for only until it is found. */
static struct binary *for_recorded_id(struct search *search, struct system *system, uint32_t tid)
{
    const struct record_mapping *mapping = search->mapping;
    struct binaries *binaries = search->binaries;
    struct map_key key = key_with_id(map_key_of_string(mapping->path), &mapping->build_id);
    struct binary *binary =
        intern_by_key(binaries, key, CODE_ELF, &mapping->build_id, mapping->path);
    if (binaries->may_upload ? has_intact_file(binaries, binary) : binary->has_had_file)
        return binary;
    int fd = find_file(search, system, tid);
    search->part.fd = fd;
    if (fd >= 0)
        use_file(binary, search, tid);
    return binary;
}

struct binary *binaries_for_mapping(struct binaries *binaries, struct system *system, uint32_t tid,
                                    const struct record_mapping *mapping, uint64_t *elf_offset)
{
    *elf_offset = mapping->file_offset;
    if (is_anonymous(mapping->path))
        return NULL;
    struct search search = {
        .binaries = binaries, .mapping = mapping, .is_live = system_is_live(system)};
    if (mapping->build_id.size)
        return for_recorded_id(&search, system, tid);
    AUTO_CLOSE fd = find_file(&search, system, tid);
    /* Runtimes also map generated code from memfds, and from files that are not ELF. */
    if (fd >= 0 ? !search.found.id.size : text_starts_with(mapping->path, "/memfd:"))
        return NULL;
    if (fd < 0) {
        /* A file that cannot be opened gets an id that is made up from its path and inode. */
        struct map_key key = map_key_of_string(mapping->path);
        key = MAP_KEY(key.high ^ mapping->device,
                      key.low ^ mapping->inode ^ (uint64_t)mapping->inode_generation << 32);
        struct binary_id made_up = binary_id_from_key(key);
        return intern(binaries, CODE_ELF, &made_up, mapping->path);
    }

    AUTO_FREE char *member =
        search.part.offset > 0 ? archive_name_member(search.part, mapping->path) : NULL;
    *elf_offset -= search.part.offset;
    const struct binary_id *id = &search.found.id;
    struct map_key key =
        takes_fingerprint(&search) ? key_with_id(search.stamp.shared, id) : binary_id_key(id);
    struct binary *binary = intern_by_key(binaries, key, CODE_ELF, id, member ?: mapping->path);
    search.part.fd = file_take(&fd);
    use_file(binary, &search, tid);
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
    enum binary_id_state state = binary->id_state;
    if (state != BINARY_ID_FINAL && !binary->has_build_id)
        return binary_id_from_key(binary->key);
    if (state != BINARY_ID_HASHING)
        return binary->id;
    struct binary_id id;
    binary_id_set(&id, binary->id.bytes, binary->id.size);
    id.fingerprint = made_up_fingerprint(binary);
    return id;
}

bool binaries_announce(struct binaries *binaries, struct binary *binary)
{
    if (binary->hashes_on_first_use)
        start_hashing(binaries, binary);
    HOLD_LOCK(&binaries->mutex);
    binary->file.is_wanted = true;
    bool is_available = binaries->may_upload && binary->id_state == BINARY_ID_FINAL &&
                        (binary->is_running_kernel || held_file_is_known(&binary->file));
    if (is_available)
        binary->was_announced = true;
    return is_available;
}

/* Ranks the binaries that could answer a request. 0 means that this one cannot. */
static unsigned rank_for_request(const struct binary *binary, const struct binary_id *id)
{
    if (!binary->was_announced)
        return 0;
    struct binary_id bare = binary_id_without_fingerprint(&binary->id);
    bool is_exact = binary_id_equal(&binary->id, id);
    if (!is_exact && !binary_id_equal(&bare, id))
        return 0;
    unsigned reach = held_file_is_known(&binary->file) + held_file_is_intact(&binary->file);
    return 1 + reach * 8 + is_exact * 4 + fingerprint_level(binary->id.fingerprint);
}

struct binary *binaries_find_announced(struct binaries *binaries, const struct binary_id *id)
{
    HOLD_LOCK(&binaries->mutex);
    struct binary *found = NULL;
    unsigned best_rank = 0;
    /* Copies of one file have the same id but different keys, so all binaries are searched. */
    MAP_EACH (entry, &binaries->by_key) {
        unsigned rank = rank_for_request(map_pointer(entry->value), id);
        if (rank > best_rank) {
            found = map_pointer(entry->value);
            best_rank = rank;
        }
    }
    return binary_hold(found);
}

static bool is_same_program(const struct binary *binary, struct file_part file)
{
    uint64_t fingerprint = 0;
    return is_same_build(binary, file) &&
           (!binary->id.fingerprint || fingerprint_read(file, &fingerprint)) &&
           fingerprint == binary->id.fingerprint;
}

struct file_part binaries_open(struct binaries *binaries, const struct binary *binary,
                               struct error *err)
{
    bool is_changed;
    struct file_part file = open_file(binaries, binary, &is_changed);
    if (is_changed && file.offset == 0)
        file = file_part_whole(file.fd);
    if (file.fd < 0) {
        error_set(err, ERROR_INPUT, "%s was removed or replaced after it ran", binary->name);
    } else if (is_changed && !is_same_program(binary, file)) {
        error_set(err, ERROR_INPUT, "%s was overwritten after it ran", binary->name);
        file_part_deinit(&file);
    }
    return file;
}

void binaries_expire(struct binaries *binaries, int64_t now_ms)
{
    HOLD_LOCK(&binaries->mutex);
    AUTO_FREE ARRAY(struct binary *) expired = {0};
    MAP_EACH (entry, &binaries->by_key) {
        struct binary *binary = map_pointer(entry->value);
        if (binary->references > 0)
            binary->idle_since_ms = 0;
        else if (!binary->idle_since_ms)
            binary->idle_since_ms = now_ms;
        else if (now_ms - binary->idle_since_ms >= IDLE_TIMEOUT_MS)
            ARRAY_PUSH(expired, binary);
    }
    ARRAY_EACH (binary, expired) {
        map_remove(&binaries->by_key, (*binary)->key);
        binary_free(binaries, *binary);
    }
    held_files_limit_deleted(&binaries->files, now_ms);
}
