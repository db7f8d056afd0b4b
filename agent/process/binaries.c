#include "agent/process/binaries.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "agent/process/file_hash.h"
#include "shared/base/files.h"
#include "shared/base/text.h"
#include "shared/base/thread.h"
#include "shared/wire/framing.h"

enum {
    LINGER_MS = 20000,
    MAX_IDENTITIES = 4096,
    LARGEST_HASHED_AT_ONCE_BYTES = 4 << 20,
};

struct binaries {
    bool may_upload;
    pthread_mutex_t mutex; /* Guards by_id, and each binary's fd, file_version and idle time. */
    struct map by_id;

    /* Spares reading a file again: its version leads to an index + 1 into identities. */
    struct map identity_by_version;
    ARRAY(struct binary_id) identities;
};

struct binaries *binaries_create(bool may_upload)
{
    struct binaries *binaries = NEW(struct binaries);
    binaries->may_upload = may_upload;
    pthread_mutex_init(&binaries->mutex, NULL);
    return binaries;
}

static void binary_free(struct binary *binary)
{
    if (binary->hashing)
        file_hash_finish(binary->hashing);
    file_close(&binary->fd);
    free(binary->name);
    free(binary);
}

void binaries_destroy(struct binaries *binaries)
{
    if (!binaries)
        return;
    MAP_EACH (entry, &binaries->by_id)
        binary_free(map_pointer(entry->value));
    map_deinit(&binaries->by_id);
    map_deinit(&binaries->identity_by_version);
    ARRAY_FREE(binaries->identities);
    pthread_mutex_destroy(&binaries->mutex);
    free(binaries);
}

struct binary *binary_hold(struct binary *binary)
{
    if (binary)
        binary->references++;
    return binary;
}

void binary_release(struct binary *binary)
{
    if (binary)
        binary->references--;
}

static struct map_key version_of(const struct stat *file)
{
    uint64_t facts[] = {file->st_dev, file->st_ino, (uint64_t)file->st_size,
                        (uint64_t)file->st_mtim.tv_sec, (uint64_t)file->st_mtim.tv_nsec};
    return map_key_of_bytes(facts, sizeof facts);
}

/* A descriptor does not keep a file from being overwritten in place. */
static bool has_intact_file(const struct binary *binary)
{
    struct stat file;
    if (binary->fd < 0 || fstat(binary->fd, &file) != 0)
        return false;
    struct map_key version = version_of(&file);
    return memcmp(&version, &binary->file_version, sizeof version) == 0;
}

static struct binary *intern(struct binaries *binaries, enum code_kind kind,
                             const struct binary_id *id, const char *name)
{
    HOLD_LOCK(&binaries->mutex);
    struct binary *binary = map_get_pointer(&binaries->by_id, binary_id_key(id));
    if (!binary) {
        binary = NEW(struct binary);
        binary->kind = kind;
        binary->id = *id;
        binary->name = string_copy(name);
        binary->fd = -1;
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

/* Empty for a file that is not ELF. */
static struct binary_id identify(struct binaries *binaries, int fd, struct map_key version)
{
    uint64_t position = map_get(&binaries->identity_by_version, version);
    if (position)
        return binaries->identities.items[position - 1];
    if (binaries->identities.count == MAX_IDENTITIES) {
        map_clear(&binaries->identity_by_version);
        binaries->identities.count = 0;
    }
    struct binary_id id;
    binary_id_of_elf(&id, fd);
    ARRAY_PUSH(binaries->identities, id);
    map_put(&binaries->identity_by_version, version, binaries->identities.count);
    return id;
}

struct search {
    struct binaries *binaries;
    const struct record_mapping *mapping;
    bool is_live;
    /* Of the last file checked. */
    bool needs_hashing;
    struct binary_id id;
    struct map_key version;
};

/* Devices are not compared: on overlayfs and btrfs, stat and the mapping report different ones. */
static bool is_mapped_file(void *context, int fd)
{
    struct search *search = context;
    const struct record_mapping *mapping = search->mapping;
    struct stat file;
    if (fstat(fd, &file) != 0 || (mapping->inode && file.st_ino != mapping->inode))
        return false;
    search->version = version_of(&file);
    search->needs_hashing = search->is_live && file.st_size > LARGEST_HASHED_AT_ONCE_BYTES &&
                            binary_id_is_elf(fd) && !binary_id_from_build_id(&search->id, fd);
    search->id = search->needs_hashing ? binary_id_from_key(search->version)
                                       : identify(search->binaries, fd, search->version);
    return !mapping->build_id.size || binary_id_equal(&search->id, &mapping->build_id);
}

static int find_file(struct search *search, struct system *system, uint32_t tid)
{
    if (!system->open_mapped)
        return -1;
    return system->open_mapped(system, tid, search->mapping, is_mapped_file, search);
}

/* Takes over fd. */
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

void binaries_attach_symbols(struct binaries *binaries, struct binary *memory, int fd)
{
    struct stat file = {0};
    fstat(fd, &file);
    attach_file(binaries, memory, fd, version_of(&file));
}

struct binary *binaries_for_earlier_run(struct binaries *binaries, enum code_kind kind,
                                        const struct binary_id *id, const char *name)
{
    struct binary *binary = intern(binaries, kind, id, name);
    binary->was_announced = binaries->may_upload;
    if (!binaries->may_upload || kind != CODE_ELF || binary->fd >= 0 || name[0] != '/')
        return binary;
    AUTO_CLOSE fd = file_open_regular(name);
    struct stat file;
    if (fd < 0 || fstat(fd, &file) != 0)
        return binary;
    struct binary_id found = identify(binaries, fd, version_of(&file));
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

static struct binary_id make_up_id(const struct record_mapping *mapping)
{
    struct map_key key = map_key_of_string(mapping->path);
    return binary_id_from_key(MAP_KEY(key.high ^ mapping->device, key.low ^ mapping->inode));
}

struct binary *binaries_for_mapping(struct binaries *binaries, struct system *system, uint32_t tid,
                                    const struct record_mapping *mapping)
{
    if (is_anonymous(mapping->path))
        return NULL;
    struct search search = {binaries, mapping, .is_live = system->is_running != NULL};
    struct binary_id id = mapping->build_id;
    AUTO_CLOSE fd = -1;
    if (!id.size) {
        fd = find_file(&search, system, tid);
        /* Runtimes map generated code from plain files and memfds too. */
        if (fd >= 0 ? !search.id.size : text_starts_with(mapping->path, "/memfd:"))
            return NULL;
        id = fd >= 0 ? search.id : make_up_id(mapping);
    }

    struct binary *binary = intern(binaries, CODE_ELF, &id, mapping->path);
    if (fd >= 0 && search.needs_hashing && !binary->hashing && binary_id_equal(&binary->id, &id))
        binary->hashing = file_hash_start(fd);
    if (!binaries->may_upload || has_intact_file(binary))
        return binary;
    if (mapping->build_id.size)
        fd = find_file(&search, system, tid);
    attach_file(binaries, binary, file_take(&fd), search.version);
    return binary;
}

bool binary_is_hashing(const struct binary *binary)
{
    return binary->hashing && !file_hash_is_done(binary->hashing);
}

void binaries_settle_id(struct binaries *binaries, struct binary *binary)
{
    if (!binary->hashing)
        return;
    struct binary_id id = file_hash_finish(TAKE(binary->hashing));
    HOLD_LOCK(&binaries->mutex);
    if (id.size == binary->id.size)
        binary->id = id;
}

bool binaries_announce(struct binaries *binaries, struct binary *binary)
{
    bool is_available = binaries->may_upload && (binary->is_running_kernel || binary->fd >= 0);
    if (is_available)
        binary->was_announced = true;
    return is_available;
}

bool binary_was_announced(const struct binary *binary)
{
    return binary->was_announced;
}

struct binary *binaries_find_announced(struct binaries *binaries, const struct binary_id *id)
{
    HOLD_LOCK(&binaries->mutex);
    struct binary *binary = map_get_pointer(&binaries->by_id, binary_id_key(id));
    if (binary && binary->was_announced)
        return binary_hold(binary);
    MAP_EACH (entry, &binaries->by_id) { /* One that was hashed late is filed under its stand-in. */
        binary = map_pointer(entry->value);
        if (binary->was_announced && binary_id_equal(&binary->id, id))
            return binary_hold(binary);
    }
    return NULL;
}

static int duplicate_file(struct binaries *binaries, const struct binary *binary, bool *is_intact)
{
    HOLD_LOCK(&binaries->mutex);
    *is_intact = has_intact_file(binary);
    return fcntl(binary->fd, F_DUPFD_CLOEXEC, 0);
}

int binaries_open(struct binaries *binaries, const struct binary *binary, struct error *err)
{
    bool is_intact;
    AUTO_CLOSE fd = duplicate_file(binaries, binary, &is_intact);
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
        if (binary->references > 0 || binary_is_hashing(binary))
            binary->idle_since_ms = 0;
        else if (!binary->idle_since_ms)
            binary->idle_since_ms = now_ms;
        else if (now_ms - binary->idle_since_ms >= LINGER_MS)
            ARRAY_PUSH(expired, binary);
    }
    ARRAY_EACH (binary, expired) {
        map_remove(&binaries->by_id, (*binary)->key);
        binary_free(*binary);
    }
}
