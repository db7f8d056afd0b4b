#include "collector/debuginfo/catalog.h"

#include <unistd.h>

#include "shared/clock.h"
#include "shared/files.h"
#include "shared/thread.h"
#include "shared/work_queue.h"

/* Workers and the namer may still be about to open a file that was replaced. */
enum {
    RETIRED_FILE_GRACE_MS = 10 * 60 * 1000
};

struct entry {
    struct cache_binary known;
    unsigned saves_in_flight;
    bool unsaved;
};

struct retired_file {
    char sha256[65];
    int64_t delete_at_ms;
};

struct catalog {
    struct store *store;
    char *files_dir;
    pthread_mutex_t lock;
    pthread_cond_t saved;
    struct map entries; /* id -> struct entry */
    uint64_t last_version;
    bool any_unsaved;
    ARRAY(struct retired_file) retired;
};

struct save_job {
    struct store_job job;
    struct catalog *catalog;
    struct entry *entry;
    struct binary_record record;
};

static void on_saved(struct store_job *job, enum store_outcome outcome)
{
    AUTO_FREE struct save_job *save = CONTAINER_OF(job, struct save_job, job);
    HOLD_LOCK(&save->catalog->lock);
    save->entry->saves_in_flight--;
    save->entry->unsaved = outcome == STORE_FAILED;
    save->catalog->any_unsaved |= save->entry->unsaved;
    pthread_cond_broadcast(&save->catalog->saved);
}

/* Submitting under the lock keeps a binary's saves in order. */
static void save(struct catalog *catalog, struct entry *entry)
{
    struct save_job *job = NEW(struct save_job);
    *job = (struct save_job){
        .job = {.kind = STORE_JOB_BINARY, .binary = &job->record, .done = on_saved},
        .catalog = catalog,
        .entry = entry,
        .record = entry->known.record,
    };
    entry->saves_in_flight++;
    store_submit(catalog->store, &job->job);
}

static bool has_file(const struct binary_record *record, enum file_role role)
{
    return record->files[role].sha256[0] != '\0';
}

static bool holds(const struct binary_record *record, const char *sha256)
{
    return strcmp(record->files[FILE_ROLE_CODE].sha256, sha256) == 0 ||
           strcmp(record->files[FILE_ROLE_NAMES].sha256, sha256) == 0;
}

/* Whether an agent has nothing to add: an ELF file's code, or the kernel's names. */
static bool is_supplied(const struct binary_record *record)
{
    return has_file(record, record->kind == WIRE_BINARY_ELF ? FILE_ROLE_CODE : FILE_ROLE_NAMES);
}

static struct entry *find(const struct catalog *catalog, const struct binary_id *id)
{
    return map_get_pointer(&catalog->entries, binary_id_key(id));
}

static struct entry *find_or_add(struct catalog *catalog, const struct binary_id *id,
                                 enum wire_binary_kind kind)
{
    struct entry *entry = find(catalog, id);
    if (!entry) {
        entry = NEW(struct entry);
        entry->known.record.id = *id;
        entry->known.record.kind = kind;
        map_put_pointer(&catalog->entries, binary_id_key(id), entry);
    }
    return entry;
}

static void load_record(void *context, const struct binary_record *record)
{
    struct catalog *catalog = context;
    if (record->kind > WIRE_BINARY_MODULE)
        return;
    struct entry *entry = find_or_add(catalog, &record->id, record->kind);
    entry->known.record = *record;
    /* Parked batches announce their binaries again, and so make pending what still is. */
    entry->known.record.pending = false;
    entry->unsaved = record->pending;
    for (int role = 0; role < FILE_ROLE_COUNT; role++) {
        struct binary_file *file = &entry->known.record.files[role];
        AUTO_FREE char *path = string_format("%s/%s", catalog->files_dir, file->sha256);
        if (file->sha256[0] && access(path, F_OK) != 0) {
            *file = (struct binary_file){0}; /* As after restoring the database alone. */
            entry->unsaved = true;
        }
        if (file->sha256[0])
            entry->known.version = ++catalog->last_version;
    }
    catalog->any_unsaved |= entry->unsaved;
}

static void remove_stray_files(const struct catalog *catalog)
{
    SCOPED(map) in_use = {0};
    MAP_EACH (item, &catalog->entries) {
        const struct entry *entry = map_pointer(item->value);
        for (int role = 0; role < FILE_ROLE_COUNT; role++)
            map_put(&in_use, map_key_of_string(entry->known.record.files[role].sha256), 1);
    }
    file_remove_unlisted(catalog->files_dir, &in_use);
}

struct catalog *catalog_create(struct store *store, const char *files_dir, struct error *err)
{
    struct catalog *catalog = NEW(struct catalog);
    *catalog = (struct catalog){
        .store = store,
        .files_dir = string_copy(files_dir),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .saved = PTHREAD_COND_INITIALIZER,
    };
    if (!file_make_dirs(files_dir, 0700, err) ||
        !store_each_binary(store, load_record, catalog, err)) {
        catalog_destroy(catalog);
        return NULL;
    }
    remove_stray_files(catalog);
    catalog_maintain(catalog);
    return catalog;
}

void catalog_destroy(struct catalog *catalog)
{
    if (!catalog)
        return;
    MAP_EACH (item, &catalog->entries)
        free(map_pointer(item->value));
    map_deinit(&catalog->entries);
    ARRAY_FREE(catalog->retired);
    free(catalog->files_dir);
    free(catalog);
}

void catalog_announce(struct catalog *catalog, const struct unwound_binary *binary, bool available,
                      struct cache_binary *known)
{
    if (binary->kind > WIRE_BINARY_MODULE) {
        *known = (struct cache_binary){.record.kind = binary->kind};
        return;
    }
    HOLD_LOCK(&catalog->lock);
    struct entry *entry = find_or_add(catalog, &binary->id, binary->kind);
    struct binary_record *record = &entry->known.record;
    bool changed = false;
    if (!record->path[0] && binary->name[0]) {
        /* The end of a long path holds the module's name. Cut at a slash, not in a character. */
        const char *path = binary->name;
        while (strlen(path) >= sizeof record->path && strchr(path + 1, '/'))
            path = strchr(path + 1, '/');
        snprintf(record->path, sizeof record->path, "%s", path);
        changed = true;
    }
    if (!is_supplied(record) && !record->pending && (available || !record->last_error[0])) {
        record->pending = available;
        if (!available)
            snprintf(record->last_error, sizeof record->last_error, "no agent offers to upload it");
        changed = true;
    }
    if (changed)
        save(catalog, entry);
    *known = entry->known;
    known->record.kind = binary->kind;
}

bool catalog_is_pending(struct catalog *catalog, const struct binary_id *id)
{
    HOLD_LOCK(&catalog->lock);
    const struct entry *entry = find(catalog, id);
    return entry && entry->known.record.pending;
}

void catalog_give_up(struct catalog *catalog, const struct binary_id *id, const char *reason)
{
    HOLD_LOCK(&catalog->lock);
    struct entry *entry = find(catalog, id);
    if (!entry || !entry->known.record.pending)
        return;
    struct binary_record *record = &entry->known.record;
    record->pending = false;
    snprintf(record->last_error, sizeof record->last_error, "%s", reason);
    save(catalog, entry);
}

/* A build-id is only a claim, so trust breaks ties, and decides outright for the code. */
static unsigned merit(const struct binary_file *file, enum file_role role)
{
    if (!file->sha256[0] || (role == FILE_ROLE_CODE && !(file->features & FILE_HAS_CODE)))
        return 0;
    unsigned names = file->features & (FILE_HAS_SYMBOLS | FILE_HAS_DWARF);
    return 1 + (role == FILE_ROLE_CODE ? file->source * 8 + names : names * 8 + file->source);
}

static void replace_file(struct catalog *catalog, struct binary_record *record, enum file_role role,
                         const struct binary_file *file)
{
    struct retired_file old = {.delete_at_ms = clock_monotonic_ms() + RETIRED_FILE_GRACE_MS};
    memcpy(old.sha256, record->files[role].sha256, sizeof old.sha256);
    record->files[role] = *file;
    if (old.sha256[0] && !holds(record, old.sha256))
        ARRAY_PUSH(catalog->retired, old);
    ARRAY_EACH (retired, catalog->retired)
        if (strcmp(retired->sha256, file->sha256) == 0)
            retired->sha256[0] = '\0';
}

bool catalog_add_file(struct catalog *catalog, const struct binary_id *id, const char *path,
                      const struct binary_file *file, struct error *err)
{
    AUTO_FREE char *stored_path = string_format("%s/%s", catalog->files_dir, file->sha256);
    if (rename(path, stored_path) != 0)
        return error_errno(err, "moving it to %s", stored_path);
    if (!file_sync_parent(stored_path, err))
        return false;

    HOLD_LOCK(&catalog->lock);
    struct entry *entry = find_or_add(catalog, id, WIRE_BINARY_ELF);
    struct binary_record *record = &entry->known.record;
    for (int role = 0; role < FILE_ROLE_COUNT; role++) {
        if (merit(file, role) > merit(&record->files[role], role)) {
            replace_file(catalog, record, role, file);
            entry->known.version = ++catalog->last_version;
        }
    }
    if (!holds(record, file->sha256)) {
        unlink(stored_path);
        return true;
    }
    if (is_supplied(record)) {
        record->pending = false;
        record->last_error[0] = '\0';
    }
    save(catalog, entry);
    while (entry->saves_in_flight > 0)
        pthread_cond_wait(&catalog->saved, &catalog->lock);
    return !entry->unsaved || error_set(err, ERROR_SYSTEM, "the database cannot be written");
}

static void delete_retired_files(struct catalog *catalog)
{
    size_t kept = 0;
    ARRAY_EACH (retired, catalog->retired) {
        if (retired->delete_at_ms > clock_monotonic_ms()) {
            catalog->retired.items[kept++] = *retired;
        } else if (retired->sha256[0]) {
            AUTO_FREE char *path = string_format("%s/%s", catalog->files_dir, retired->sha256);
            unlink(path);
        }
    }
    catalog->retired.count = kept;
}

void catalog_maintain(struct catalog *catalog)
{
    HOLD_LOCK(&catalog->lock);
    if (!catalog->any_unsaved) {
        delete_retired_files(catalog);
        return;
    }
    catalog->any_unsaved = false;
    MAP_EACH (item, &catalog->entries) {
        struct entry *entry = map_pointer(item->value);
        if (entry->unsaved && entry->saves_in_flight == 0)
            save(catalog, entry);
    }
}
