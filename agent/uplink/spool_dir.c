/* docs/spool.md specifies the names and the layout of the files. A file has a header, a ledger and
 * a body. The ledger holds everything about a batch except its body. It has its own checksum, so
 * that the samples of a file with a damaged body can still be counted as lost.
 *
 * The directory also holds a small reserve file. When the disk is full, the agent deletes that file
 * to make room for tombstones. */
#include "agent/uplink/spool_dir.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "shared/base/files.h"
#include "shared/base/log.h"
#include "shared/base/text.h"
#include "shared/wire/framing.h"

#define MAGIC "FSSPOOL"
#define SUFFIX ".batch"
#define RESERVE_NAME "farstack-reserve"
#define BLOCK_BYTES (4 * KIB)
#define RESERVE_BYTES (4 * BLOCK_BYTES)
#define VERSION 1
#define POSITION_DIGITS 16

/* The fields are little-endian, like every machine that the agent runs on. */
struct header {
    char magic[sizeof MAGIC - 1];
    uint8_t version;
    uint32_t ledger_bytes, body_bytes;
    uint64_t ledger_hash, body_hash;
};

static void pack_announced(struct buffer *out, const struct batch *batch)
{
    AUTO_FREE ARRAY(const struct binary *) announced = {0};
    ARRAY_EACH (binary, batch->binaries)
        if (binary_was_announced(*binary) && code_kind_has((*binary)->kind, CODE_HAS_BUILD_ID))
            ARRAY_PUSH(announced, *binary);
    pack_string(out, "binaries");
    pack_array(out, announced.count);
    ARRAY_EACH (binary, announced) {
        pack_array(out, 4);
        pack_uint(out, (*binary)->kind);
        pack_bytes(out, (*binary)->id.bytes, (*binary)->id.size);
        pack_bytes(out, (*binary)->name, strlen((*binary)->name));
        pack_uint(out, (*binary)->id.fingerprint);
    }
}

/* The keys are part of the file format. "profile" and "profile_keys" hold the batch's plan. */
static void pack_ledger(struct buffer *out, const struct batch *batch)
{
    pack_map(out, 14);
    batch_id_pack(out, &batch->id);
    pack_bool_field(out, "tombstone", batch->is_tombstone);
    pack_bytes_field(out, "absorbed_run", &batch->absorbed.run, sizeof batch->absorbed.run);
    pack_uint_field(out, "absorbed_sequence", batch->absorbed.sequence);
    pack_int_field(out, "start", batch->start_s);
    pack_bytes_field(out, "boot", &batch->clock.boot, sizeof batch->clock.boot);
    pack_int_field(out, "boot_ms", batch->clock.boot_ms);
    pack_int_field(out, "collector_boot_ms", batch->clock.collector_boot_ms);
    pack_uint_field(out, "profile_keys", batch->plan_keys);
    pack_bytes_field(out, "profile", batch->plan.data, batch->plan.size);
    pack_string(out, "samples");
    pack_array(out, batch->samples_by_event.count);
    ARRAY_EACH (count, batch->samples_by_event)
        pack_uint(out, *count);
    losses_pack(&batch->losses, out);
    pack_announced(out, batch);
}

static void encode_file(const struct batch *batch, struct buffer *out)
{
    SCOPED_BUFFER ledger = {0};
    pack_ledger(&ledger, batch);
    struct header header = {.version = VERSION,
                            .ledger_bytes = (uint32_t)ledger.size,
                            .ledger_hash = XXH3_64bits(ledger.data, ledger.size),
                            .body_bytes = (uint32_t)batch->body.size,
                            .body_hash = XXH3_64bits(batch->body.data, batch->body.size)};
    memcpy(header.magic, MAGIC, sizeof header.magic);
    buffer_append(out, &header, sizeof header);
    buffer_append(out, ledger.data, ledger.size);
    buffer_append(out, batch->body.data, batch->body.size);
}

/* Fails with ERROR_INPUT if the file is damaged, or ERROR_USAGE if a later release wrote it. */
static bool read_header(int fd, struct header *header, struct error *err)
{
    if (!file_read_at(fd, header, sizeof *header, 0) ||
        memcmp(header->magic, MAGIC, sizeof header->magic) != 0 || header->version == 0)
        return error_set(err, ERROR_INPUT, "its header is damaged");
    return header->version == VERSION ||
           error_set(err, ERROR_USAGE, "it has format %u, which needs a later farstack-agent",
                     header->version);
}

static bool read_part(int fd, uint64_t offset, uint32_t size, uint64_t hash, struct buffer *out,
                      struct error *err)
{
    out->size = 0;
    if (size > WIRE_MAX_FRAME_BYTES || !file_read_at(fd, buffer_reserve(out, size), size, offset))
        return error_set(err, ERROR_INPUT, "it is cut short or unreadable");
    out->size = size;
    return XXH3_64bits(out->data, size) == hash ||
           error_set(err, ERROR_INPUT, "its checksum is wrong");
}

static void read_counts(struct document *doc, struct batch *batch)
{
    const msgpack_object *samples = document_field(doc, "samples");
    for (size_t i = 0; i < document_length(doc, samples); i++) {
        uint64_t count = DOCUMENT_AT(uint, doc, samples, i);
        ARRAY_PUSH(batch->samples_by_event, count);
        batch->sample_count += count;
    }
    const msgpack_object *losses = document_field(doc, "losses");
    for (size_t i = 0; i < document_length(doc, losses); i++) {
        const msgpack_object *row = document_item(doc, losses, i);
        struct loss loss = {.event = (uint32_t)DOCUMENT_AT(uint, doc, row, 0),
                            .second = DOCUMENT_AT(int, doc, row, 1),
                            .reason = loss_reason_by_name(DOCUMENT_AT(string, doc, row, 2)),
                            .count = DOCUMENT_AT(uint, doc, row, 3)};
        losses_add(&batch->losses, loss);
    }
}

static void read_announced(struct document *doc, struct batch *batch, struct binaries *binaries)
{
    const msgpack_object *table = document_field(doc, "binaries");
    for (size_t i = 0; i < document_length(doc, table); i++) {
        const msgpack_object *row = document_item(doc, table, i);
        uint64_t kind = DOCUMENT_AT(uint, doc, row, 0);
        struct binary_id id = DOCUMENT_AT(id, doc, row, 1);
        struct cursor name = DOCUMENT_AT(bytes, doc, row, 2);
        id.fingerprint = DOCUMENT_AT(uint, doc, row, 3);
        if (kind >= CODE_KIND_COUNT || !code_kind_has(kind, CODE_HAS_BUILD_ID) || name.left == 0)
            continue;
        AUTO_FREE char *path = string_copy_n((const char *)name.at, name.left);
        ARRAY_PUSH(batch->binaries,
                   binaries_for_earlier_run(binaries, (enum code_kind)kind, &id, path));
    }
}

/* Reads everything about a batch from its file, except the body. The batch gets references to the
 * binaries that it offers for upload. */
static bool read_ledger(const char *path, struct spool_slot *slot, struct binaries *binaries,
                        struct batch *batch, struct error *err)
{
    AUTO_CLOSE fd = file_open_regular(path);
    struct stat file;
    if (fd < 0 || fstat(fd, &file) != 0)
        return error_errno(err, "opening it");
    /* A batch's file names binaries that we may upload, so another user's file is not trusted. */
    if (file.st_uid != geteuid())
        return error_set(err, ERROR_USAGE, "it belongs to another user");
    slot->file_bytes = spool_dir_footprint((size_t)file.st_size);

    struct header header;
    SCOPED_BUFFER ledger = {0};
    SCOPED(document) doc = {0};
    if (!read_header(fd, &header, err) ||
        !read_part(fd, sizeof header, header.ledger_bytes, header.ledger_hash, &ledger, err) ||
        !document_parse(&doc, ledger.data, ledger.size, err))
        return false;
    batch->is_tombstone = DOCUMENT_GET(bool, &doc, "tombstone");
    wire_uuid_read(&doc, "absorbed_run", &batch->absorbed.run);
    batch->absorbed.sequence = DOCUMENT_GET(uint, &doc, "absorbed_sequence");
    batch->start_s = DOCUMENT_GET(int, &doc, "start");
    /* Release 1 did not describe its clock, so each of its runs counts as a boot of its own. */
    if (!wire_uuid_read(&doc, "boot", &batch->clock.boot))
        wire_uuid_read(&doc, "run", &batch->clock.boot);
    batch->clock.boot_ms = DOCUMENT_GET(int, &doc, "boot_ms");
    batch->clock.collector_boot_ms = DOCUMENT_GET(int, &doc, "collector_boot_ms");
    batch->plan_keys = DOCUMENT_GET(uint, &doc, "profile_keys");
    struct cursor plan = DOCUMENT_GET(bytes, &doc, "profile");
    buffer_append(&batch->plan, plan.at, plan.left);
    read_counts(&doc, batch);
    read_announced(&doc, batch, binaries);
    return (batch_id_read(&doc, &batch->id) && !doc.mistyped) ||
           error_set(err, ERROR_INPUT, "its ledger is malformed");
}

bool spool_dir_init(struct spool_dir *dir, const char *path, struct error *err)
{
    *dir = (struct spool_dir){.path = string_copy(path), .fd = -1};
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

static void release_reserve(struct spool_dir *dir)
{
    unlinkat(dir->fd, RESERVE_NAME, 0);
    dir->has_reserve = false;
}

static bool claim_reserve(struct spool_dir *dir, struct error *err)
{
    if (dir->has_reserve)
        return true;
    release_reserve(dir); /* An agent that was killed leaves its reserve file behind. */
    AUTO_CLOSE fd = openat(dir->fd, RESERVE_NAME, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd >= 0)
        errno = posix_fallocate(fd, 0, RESERVE_BYTES);
    dir->has_reserve = fd >= 0 && errno == 0;
    return dir->has_reserve || error_errno(err, "writing to %s", dir->path);
}

void spool_dir_deinit(struct spool_dir *dir)
{
    if (!dir->path)
        return;
    if (dir->has_reserve)
        release_reserve(dir);
    file_close(&dir->fd);
    free(TAKE(dir->path));
}

size_t spool_dir_footprint(size_t bytes)
{
    return (MAX(bytes, 1) + BLOCK_BYTES - 1) / BLOCK_BYTES * BLOCK_BYTES;
}

static char *path_of(const struct spool_dir *dir, const struct spool_slot *slot)
{
    char store[2 * sizeof slot->store + 1] = "";
    if (slot->is_pinned)
        text_to_hex(slot->store.bytes, sizeof slot->store, store);
    return string_format("%s/%0*" PRIx64 "%s%s" SUFFIX, dir->path, POSITION_DIGITS, slot->position,
                         slot->is_pinned ? "-" : "", store);
}

/* Parses a file name into a slot. Returns what follows ".batch", or NULL if it is not a batch. */
static const char *parse_name(const char *name, struct spool_slot *slot)
{
    static const char digits[] = "0123456789abcdef";
    if (strspn(name, digits) != POSITION_DIGITS)
        return NULL;
    *slot = (struct spool_slot){.position = strtoull(name, NULL, 16)};
    name += POSITION_DIGITS;
    if (*name == '-' && strspn(name + 1, digits) == 2 * sizeof slot->store) {
        AUTO_FREE char *hex = string_copy_n(name + 1, 2 * sizeof slot->store);
        slot->is_pinned = text_from_hex(hex, slot->store.bytes, sizeof slot->store) > 0;
        name += 1 + strlen(hex);
    }
    return text_after(name, SUFFIX);
}

/* Returns the slot's batch, or logs why the file cannot be used and returns NULL. */
static struct batch *load_slot(const struct spool_dir *dir, struct spool_slot *slot,
                               struct binaries *binaries)
{
    AUTO_FREE char *path = path_of(dir, slot);
    struct error err;
    OWNED(batch) batch = NEW(struct batch);
    if (read_ledger(path, slot, binaries, batch, &err))
        return TAKE(batch);
    if (err.kind == ERROR_INPUT) {
        log_warning("deleting %s, whose samples can be neither sent nor counted: %s", path,
                    err.text);
        unlink(path);
    } else {
        log_warning("leaving %s alone: %s", path, err.text);
    }
    return NULL;
}

uint64_t spool_dir_load(struct spool_dir *dir, struct binaries *binaries,
                        void (*take)(struct spool *, struct batch *, struct spool_slot),
                        struct spool *spool)
{
    AUTO_FREE ARRAY(struct spool_slot) slots = {0};
    AUTO_CLOSEDIR listing = opendir(dir->path);
    for (const struct dirent *file; listing && (file = readdir(listing));) {
        struct spool_slot slot;
        const char *rest = parse_name(file->d_name, &slot);
        if (rest && !*rest)
            ARRAY_PUSH(slots, slot);
        else if (rest && text_ends_with(rest, ".tmp")) /* A write was interrupted. */
            unlinkat(dir->fd, file->d_name, 0);
    }
    ARRAY_SORT(slots, sorted_compare);
    /* An earlier agent may have been killed after it renamed a file, but before it synced. */
    fsync(dir->fd);
    claim_reserve(dir, &(struct error){0});

    SCOPED(map) absorbed = {0}; /* The batches whose loss another file already reports. */
    ARRAY_EACH (slot, slots) {
        OWNED(batch) batch = load_slot(dir, slot, binaries);
        if (batch && map_get(&absorbed, map_key_of_bytes(&batch->id, sizeof batch->id))) {
            spool_dir_remove(dir, slot);
        } else if (batch) {
            if (batch->absorbed.sequence)
                map_put(&absorbed, map_key_of_bytes(&batch->absorbed, sizeof batch->id), true);
            take(spool, TAKE(batch), *slot);
        }
    }
    return slots.count ? slots.items[slots.count - 1].position : 0;
}

bool spool_dir_write(struct spool_dir *dir, struct spool_slot *slot, const struct batch *batch,
                     struct error *err)
{
    if (!batch->is_tombstone && !claim_reserve(dir, err))
        return false;
    AUTO_FREE char *path = path_of(dir, slot);
    SCOPED_BUFFER bytes = {0};
    encode_file(batch, &bytes);
    bool is_written = file_write_durably(path, bytes.data, bytes.size, err);
    if (!is_written && batch->is_tombstone) {
        release_reserve(dir);
        is_written = file_write_durably(path, bytes.data, bytes.size, err);
    }
    /* If only the sync of the directory failed, the file exists even though the write failed. */
    if (is_written || (!slot->file_bytes && access(path, F_OK) == 0))
        slot->file_bytes = spool_dir_footprint(bytes.size);
    return is_written;
}

bool spool_dir_read_body(const struct spool_dir *dir, const struct spool_slot *slot,
                         struct buffer *body, struct error *err)
{
    AUTO_FREE char *path = path_of(dir, slot);
    AUTO_CLOSE fd = file_open_regular(path);
    struct header header;
    if (fd < 0)
        return error_errno(err, "reading %s", path);
    return (read_header(fd, &header, err) &&
            read_part(fd, sizeof header + (uint64_t)header.ledger_bytes, header.body_bytes,
                      header.body_hash, body, err)) ||
           error_wrap(err, "reading %s", path);
}

bool spool_dir_pin(struct spool_dir *dir, struct spool_slot *slot, const struct wire_uuid *store,
                   struct error *err)
{
    struct spool_slot old = *slot;
    slot->is_pinned = true;
    slot->store = *store;
    if (!slot->file_bytes)
        return true;
    AUTO_FREE char *from = path_of(dir, &old);
    AUTO_FREE char *to = path_of(dir, slot);
    if (rename(from, to) == 0)
        return file_sync_parent(to, err);
    *slot = old;
    return error_errno(err, "renaming %s", from);
}

bool spool_dir_remove(struct spool_dir *dir, struct spool_slot *slot)
{
    if (!slot->file_bytes)
        return true;
    AUTO_FREE char *path = path_of(dir, slot);
    if (unlink(path) != 0 && errno != ENOENT)
        return false;
    /* Deleting the file of a batch that was sent needs no sync. If a power cut brings the file
     * back, it goes to the same database, which ignores it as a duplicate. */
    if (!slot->is_pinned)
        fsync(dir->fd);
    slot->file_bytes = 0;
    return true;
}
