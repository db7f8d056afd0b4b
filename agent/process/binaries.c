/* A binary's id is its GNU build-id, or a hash of the whole file if it has none. On a live system
 * the sampler must never read a whole file, because its rings would overflow meanwhile. So such a
 * binary is added under a provisional id, made from the file's inode, size and modification time,
 * and the "hash" thread replaces that id later. The binary stays in by_id under its provisional id,
 * which is how the next mapping of the same file finds it. */
#include "agent/process/binaries.h"

#include "agent/process/archive.h"
#include "shared/base/log.h"
#include "shared/base/text.h"
#include "shared/base/thread.h"
#include "shared/wire/elf_headers.h"
#include "shared/wire/framing.h"

#define IDLE_TIMEOUT_MS 20000
#define MAX_CACHED_IDS 4096

struct binaries {
    bool may_upload;
    pthread_mutex_t mutex; /* Guards by_id, files, and each binary's id, file and idle time. */
    struct map by_id;
    struct held_files files;

    struct work_queue *hash_queue; /* NULL until the first file needs hashing. */
    pthread_cond_t hash_finished;
    atomic_bool is_closing;

    /* Caches the ids of files that were read before. Maps key_of_part to 1 + an index in
     * cached_ids. */
    struct map cached_id_by_version;
    ARRAY(struct binary_id) cached_ids;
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
    free(binary);
}

void binaries_destroy(struct binaries *binaries)
{
    if (!binaries)
        return;
    binaries->is_closing = true;
    work_queue_destroy(binaries->hash_queue);
    MAP_EACH (entry, &binaries->by_id)
        binary_free(binaries, map_pointer(entry->value));
    ARRAY_FREE(binaries->files.open);
    map_deinit(&binaries->by_id);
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

/* Returns a reference to the binary with this id, and adds the binary if it is new. */
static struct binary *intern(struct binaries *binaries, enum code_kind kind,
                             const struct binary_id *id, const char *name)
{
    HOLD_LOCK(&binaries->mutex);
    struct binary *binary = map_get_pointer(&binaries->by_id, binary_id_key(id));
    if (!binary) {
        binary = NEW(struct binary);
        *binary = (struct binary){.kind = kind, .id = *id, .name = string_copy(name)};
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
static bool read_id(struct binaries *binaries, struct file_part file, struct map_key version,
                    bool may_hash, struct binary_id *id)
{
    uint64_t position = map_get(&binaries->cached_id_by_version, key_of_part(file, version));
    if (position) {
        *id = binaries->cached_ids.items[position - 1];
        return true;
    }
    if (may_hash)
        binary_id_of_elf_in(id, file);
    else if (!binary_id_from_build_id_in(id, file) && elf_has_magic(file))
        return false;
    if (binaries->cached_ids.count == MAX_CACHED_IDS) {
        map_clear(&binaries->cached_id_by_version);
        binaries->cached_ids.count = 0;
    }
    ARRAY_PUSH(binaries->cached_ids, *id);
    map_put(&binaries->cached_id_by_version, key_of_part(file, version),
            binaries->cached_ids.count);
    return true;
}

static struct file_part open_file(struct binaries *binaries, const struct binary *binary,
                                  bool *is_changed)
{
    HOLD_LOCK(&binaries->mutex);
    return held_file_open(&binary->file, is_changed);
}

static bool hash_file(struct binaries *binaries, const struct binary *binary, struct binary_id *id)
{
    bool is_changed;
    SCOPED(file_part) file = open_file(binaries, binary, &is_changed);
    if (!binary_id_of_elf_in(id, file))
        return false;
    struct map_key key = key_of_part(file, held_file_version(file.fd));
    struct binary_id provisional_id = binary_id_from_key(key);
    return binary_id_equal(&provisional_id, &binary->id);
}

/* Runs on the hash thread. A file that has changed since it was mapped keeps its provisional id,
 * because its hash would describe other code than the code that ran. */
static void run_hash_job(void *context, struct work_item *item)
{
    struct binaries *binaries = context;
    AUTO_FREE struct hash_job *job = CONTAINER_OF(item, struct hash_job, item);
    struct binary_id id;
    bool is_hashed = !binaries->is_closing && hash_file(binaries, job->binary, &id);
    if (!is_hashed && !binaries->is_closing)
        log_warning("%s has no build-id, and changed or became unreadable before it could be "
                    "hashed, so its frames will have no names; link it with --build-id",
                    job->binary->name);
    HOLD_LOCK(&binaries->mutex);
    if (is_hashed)
        job->binary->id = id;
    job->binary->id_state = is_hashed ? BINARY_ID_FINAL : BINARY_ID_HASH_FAILED;
    if (!binaries->may_upload)
        held_files_remove(&binaries->files, &job->binary->file);
    binary_release(job->binary);
    pthread_cond_broadcast(&binaries->hash_finished);
}

static bool awaits_hashing(const struct binary *binary)
{
    return !binary->was_queued_for_hashing || binary->id_state == BINARY_ID_HASH_FAILED;
}

static void start_hashing(struct binaries *binaries, struct binary *binary)
{
    binary->was_queued_for_hashing = true;
    binary->id_state = BINARY_ID_HASHING;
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
    bool needs_hashing; /* The file has no build-id, so id is a placeholder for its hash. */
    struct binary_id id;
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
    search->needs_hashing =
        !read_id(search->binaries, search->part, search->version, !search->is_live, &search->id);
    if (search->needs_hashing)
        search->id = binary_id_from_key(key_of_part(search->part, search->version));
    return !mapping->build_id.size || binary_id_equal(&search->id, &mapping->build_id);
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

struct binary *binaries_for_earlier_run(struct binaries *binaries, enum code_kind kind,
                                        const struct binary_id *id, const char *name)
{
    struct binary *binary = intern(binaries, kind, id, name);
    binary->was_announced = binaries->may_upload;
    if (!binaries->may_upload || !code_kind_has(kind, CODE_NEEDS_FILE_TO_UNWIND) ||
        name[0] != '/' || binaries_announce(binaries, binary))
        return binary;
    AUTO_CLOSE fd = file_open_regular(name);
    struct binary_id found;
    read_id(binaries, file_part_whole(fd), held_file_version(fd), true, &found);
    if (!binary_id_equal(&found, id))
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

/* Makes the file that the search found the one to upload. Takes ownership of its descriptor. */
static void attach_mapped_file(struct binary *binary, const struct search *search, uint32_t tid)
{
    HOLD_LOCK(&search->binaries->mutex);
    held_files_add(&search->binaries->files, &binary->file, search->part, search->version);
    held_file_set_mapping(&binary->file, tid, search->mapping);
}

struct binary *binaries_for_mapping(struct binaries *binaries, struct system *system, uint32_t tid,
                                    const struct record_mapping *mapping, uint64_t *elf_offset)
{
    *elf_offset = mapping->file_offset;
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
        key = MAP_KEY(key.high ^ mapping->device,
                      key.low ^ mapping->inode ^ (uint64_t)mapping->inode_generation << 32);
        id = fd >= 0 ? search.id : binary_id_from_key(key);
    }

    bool is_member = fd >= 0 && search.part.offset > 0;
    AUTO_FREE char *member = is_member ? archive_name_member(search.part, mapping->path) : NULL;
    *elf_offset -= is_member ? search.part.offset : 0;
    struct binary *binary = intern(binaries, CODE_ELF, &id, is_member ? member : mapping->path);
    bool must_hash = fd >= 0 && search.needs_hashing && awaits_hashing(binary);
    if ((binaries->may_upload || must_hash) && !has_intact_file(binaries, binary)) {
        if (mapping->build_id.size)
            fd = find_file(&search, system, tid);
        search.part.fd = file_take(&fd);
        if (search.part.fd >= 0)
            attach_mapped_file(binary, &search, tid);
    }
    if (must_hash)
        start_hashing(binaries, binary);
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
    HOLD_LOCK(&binaries->mutex);
    binary->file.is_wanted = true;
    bool is_available = binaries->may_upload && binary->id_state == BINARY_ID_FINAL &&
                        (binary->is_running_kernel || held_file_is_known(&binary->file));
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
            (!found || !held_file_is_known(&found->file) ||
             (held_file_is_intact(&binary->file) && !held_file_is_intact(&found->file))))
            found = binary;
    }
    return binary_hold(found);
}

struct file_part binaries_open(struct binaries *binaries, const struct binary *binary,
                               struct error *err)
{
    bool is_changed;
    struct file_part file = open_file(binaries, binary, &is_changed);
    if (is_changed && file.offset == 0)
        file = file_part_whole(file.fd);
    struct binary_id id;
    if (file.fd < 0) {
        error_set(err, ERROR_INPUT, "%s was removed or replaced after it ran", binary->name);
    } else if (is_changed &&
               !(binary_id_of_elf_in(&id, file) && binary_id_equal(&id, &binary->id))) {
        error_set(err, ERROR_INPUT, "%s was overwritten after it ran", binary->name);
        file_part_deinit(&file);
    }
    return file;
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
        binary_free(binaries, *binary);
    }
    held_files_limit_deleted(&binaries->files, now_ms);
}
