/* A parked file is named RUN-SEQUENCE after the batch's id, with the run in hex. It holds one
 * MessagePack map with the keys wire_version, skew_ms, arrival_time, crc and body. The crc is the
 * CRC-32 of the two times and the body. Files of release 1 do not have it. */
#include "collector/ingest/parking.h"

#include <inttypes.h>
#include <libdeflate.h>
#include <sys/stat.h>
#include <unistd.h>

#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/text.h"
#include "shared/base/thread.h"
#include "shared/wire/pack.h"

#define MAX_PARKED_BYTES GIB

enum {
    MAX_HEADER_BYTES = 128, /* What a file has besides the body. */
    MAX_PARKED_BATCHES = 20000,
    MAX_RELEASED_BATCHES = 32,
    MIN_RETRY_DELAY_MS = 5000,
    RETRY_DELAY_PER_BATCH_MS = 10,
};

struct parked_batch {
    TAILQ_ENTRY(parked_batch) link;
    struct batch_id id;
    uint64_t host_hash;
    size_t bytes;
    int64_t deadline_ms, retry_at_ms; /* On the monotonic clock. */
    ARRAY(struct binary_id) required_binaries;
    bool is_released; /* A worker thread is processing the batch now. */
    /* False for a batch from before the collector's restart, until a worker has read its file.
     * Until then we know neither its host, size and binaries, nor which of those its agent can
     * upload. */
    bool is_inspected;
};

static char *file_name(const struct batch_id *id)
{
    char run[2 * WIRE_UUID_BYTES + 1];
    text_to_hex(id->run.bytes, WIRE_UUID_BYTES, run);
    return string_format("%.*s-%" PRIu64, 2 * WIRE_UUID_BYTES, run, id->sequence);
}

bool parked_file_id(const char *name, struct batch_id *id)
{
    AUTO_FREE char *run = string_copy_n(name, strcspn(name, "-"));
    if (!name[strlen(run)] || text_from_hex(run, id->run.bytes, WIRE_UUID_BYTES) != WIRE_UUID_BYTES)
        return false;
    id->sequence = strtoull(name + strlen(run) + 1, NULL, 10);
    AUTO_FREE char *expected = file_name(id);
    return strcmp(name, expected) == 0;
}

static char *file_path(const char *dir, const struct batch_id *id)
{
    AUTO_FREE char *name = file_name(id);
    return string_format("%s/%s", dir, name);
}

static uint32_t checksum(const struct raw_batch *raw)
{
    const int64_t times[] = {raw->skew_ms, raw->arrival_time};
    return libdeflate_crc32(libdeflate_crc32(0, times, sizeof times), raw->body.data,
                            raw->body.size);
}

bool parked_file_write(const char *dir, const struct batch_id *id, const struct raw_batch *raw,
                       struct error *err)
{
    SCOPED_BUFFER bytes = {0};
    pack_map(&bytes, 5);
    pack_uint_field(&bytes, "wire_version", WIRE_VERSION);
    pack_int_field(&bytes, "skew_ms", raw->skew_ms);
    pack_int_field(&bytes, "arrival_time", raw->arrival_time);
    pack_uint_field(&bytes, "crc", checksum(raw));
    pack_bytes_field(&bytes, "body", raw->body.data, raw->body.size);
    AUTO_FREE char *path = file_path(dir, id);
    return file_write_durably(path, bytes.data, bytes.size, err);
}

bool parked_file_read(const char *dir, const struct batch_id *id, struct raw_batch *raw,
                      struct error *err)
{
    AUTO_FREE char *path = file_path(dir, id);
    SCOPED_BUFFER bytes = {0};
    SCOPED(document) doc = {0};
    if (!file_read(path, WIRE_MAX_FRAME_BYTES + KIB, &bytes, err))
        return false;
    if (!document_parse(&doc, bytes.data, bytes.size, err))
        return error_wrap(err, "%s is damaged", path);
    /* A file from a newer release must be kept. ERROR_INPUT would make the worker drop it. */
    uint64_t version = DOCUMENT_GET(uint, &doc, "wire_version");
    if (version > WIRE_VERSION)
        return error_set(err, ERROR_SYSTEM,
                         "%s has wire format %" PRIu64
                         ", and waits for a newer release of farstack",
                         path, version);
    raw->skew_ms = DOCUMENT_GET(int, &doc, "skew_ms");
    raw->arrival_time = DOCUMENT_GET(int, &doc, "arrival_time");
    struct cursor body = DOCUMENT_GET(bytes, &doc, "body");
    buffer_append(&raw->body, body.at, body.left);
    uint64_t crc = DOCUMENT_GET(uint, &doc, "crc");
    return (!doc.mistyped && (crc == 0 || crc == checksum(raw))) ||
           error_set(err, ERROR_INPUT, "%s is damaged: its checksum is wrong", path);
}

static struct map_key batch_key(const struct batch_id *id)
{
    return map_key_of_bytes(id, sizeof *id);
}

static struct parked_batch *find_or_add(struct parking *parking, const struct batch_id *id)
{
    struct parked_batch *batch = map_get_pointer(&parking->by_id, batch_key(id));
    if (batch)
        return batch;
    batch = NEW(struct parked_batch);
    batch->id = *id;
    batch->deadline_ms = clock_monotonic_ms() + parking->max_wait_ms;
    map_put_pointer(&parking->by_id, batch_key(id), batch);
    TAILQ_INSERT_TAIL(&parking->batches, batch, link);
    return batch;
}

/* Marks a batch as no longer being with a worker, and returns its entry, which may be new. */
static struct parked_batch *take_back(struct parking *parking, const struct batch_id *id)
{
    struct parked_batch *batch = find_or_add(parking, id);
    parking->released_count -= batch->is_released;
    batch->is_released = false;
    return batch;
}

static uint64_t room_for(uint64_t file_bytes)
{
    return (file_bytes / FILE_BLOCK_BYTES + 1) * FILE_BLOCK_BYTES;
}

/* Sets the room that the batch's file takes, which is 0 if it has none. Hold disk_lock. */
static void set_room(struct parking *parking, const struct batch_id *id, uint64_t bytes)
{
    parking->disk_bytes += bytes - map_get(&parking->file_sizes, batch_key(id));
    if (bytes)
        map_put(&parking->file_sizes, batch_key(id), bytes);
    else
        map_remove(&parking->file_sizes, batch_key(id));
}

bool parking_reserve(struct parking *parking, const struct batch_id *id,
                     const struct raw_batch *raw)
{
    HOLD_LOCK(&parking->disk_lock);
    uint64_t bytes = room_for(MAX_HEADER_BYTES + raw->body.size);
    uint64_t others = parking->disk_bytes - map_get(&parking->file_sizes, batch_key(id));
    if (parking->max_disk_bytes && others + bytes > parking->max_disk_bytes)
        return false;
    set_room(parking, id, bytes);
    return true;
}

/* Lists a batch that was parked before the restart. Its entry names no binaries, so it goes to a
 * worker at once. The worker reads the file and reports what the batch really waits for. */
static void add_from_earlier_run(void *context, const struct batch_id *id)
{
    struct parking *parking = context;
    find_or_add(parking, id);
    AUTO_FREE char *path = file_path(parking->dir, id);
    struct stat status;
    if (stat(path, &status) == 0)
        set_room(parking, id, room_for((uint64_t)status.st_size));
}

bool parking_init(struct parking *parking, struct store *store, struct catalog *catalog,
                  const char *dir, uint64_t max_disk_bytes, int64_t max_wait_ms, struct error *err)
{
    *parking = (struct parking){.catalog = catalog,
                                .dir = dir,
                                .max_disk_bytes = max_disk_bytes,
                                .max_wait_ms = max_wait_ms,
                                .disk_lock = PTHREAD_MUTEX_INITIALIZER};
    TAILQ_INIT(&parking->batches);
    if (!file_make_dirs(dir, 0700, err) ||
        !store_each_parked(store, add_from_earlier_run, parking, err))
        return false;
    SCOPED(map) names = {0};
    MAP_EACH (entry, &parking->by_id) {
        const struct parked_batch *batch = map_pointer(entry->value);
        AUTO_FREE char *name = file_name(&batch->id);
        map_put(&names, map_key_of_string(name), 1);
    }
    file_remove_unlisted(dir, &names);
    return true;
}

static void remove_entry(struct parking *parking, struct parked_batch *batch)
{
    parking->bytes -= batch->bytes;
    map_remove(&parking->by_id, batch_key(&batch->id));
    TAILQ_REMOVE(&parking->batches, batch, link);
    ARRAY_FREE(batch->required_binaries);
    free(batch);
}

void parking_deinit(struct parking *parking)
{
    while (parking->by_id.count > 0)
        remove_entry(parking, TAILQ_FIRST(&parking->batches));
    map_deinit(&parking->by_id);
    map_deinit(&parking->file_sizes);
}

void parking_add(struct parking *parking, const struct batch_id *id, size_t body_bytes,
                 const struct process_output *output)
{
    struct parked_batch *batch = take_back(parking, id);
    batch->host_hash = map_key_of_string(output->batch.model.host.name).low;
    parking->bytes += body_bytes - batch->bytes;
    batch->bytes = body_bytes;
    batch->is_inspected = true;
    batch->required_binaries.count = 0;
    ARRAY_EACH (binary, output->missing)
        if (binary->is_required)
            ARRAY_PUSH(batch->required_binaries, binary->ref.id);
}

/* The delay grows with the number of parked batches, so that the retries cannot keep the workers
 * busy while every batch fails. */
void parking_retry_later(struct parking *parking, const struct batch_id *id)
{
    size_t delay_ms = MAX(MIN_RETRY_DELAY_MS, RETRY_DELAY_PER_BATCH_MS * parking->by_id.count);
    take_back(parking, id)->retry_at_ms = clock_monotonic_ms() + (int64_t)delay_ms;
}

void parking_delete(struct parking *parking, const struct batch_id *id)
{
    remove_entry(parking, take_back(parking, id));
    parking_delete_stray_file(parking, id);
}

void parking_delete_stray_file(struct parking *parking, const struct batch_id *id)
{
    if (map_get(&parking->by_id, batch_key(id)))
        return;
    AUTO_FREE char *path = file_path(parking->dir, id);
    unlink(path);
    HOLD_LOCK(&parking->disk_lock);
    set_room(parking, id, 0);
}

/* Returns whether the batch requires a binary that may still arrive. Binaries that have arrived or
 * been given up are removed from the end of the list, so that they are not looked up again. */
static bool is_waiting(const struct parking *parking, struct parked_batch *batch)
{
    size_t *count = &batch->required_binaries.count;
    while (*count > 0 &&
           !catalog_is_pending(parking->catalog, &batch->required_binaries.items[*count - 1]))
        --*count;
    return *count > 0;
}

void parking_release_due(struct parking *parking, parking_release_fn *release, void *context)
{
    int64_t now_ms = clock_monotonic_ms();
    /* These totals count what will still wait on disk once the workers' batches are stored. */
    size_t bytes = parking->bytes, count = parking->by_id.count;
    for (struct parked_batch *batch = TAILQ_FIRST(&parking->batches);
         batch && parking->released_count < MAX_RELEASED_BATCHES; batch = TAILQ_NEXT(batch, link)) {
        bool is_overdue =
            now_ms >= batch->deadline_ms || bytes > MAX_PARKED_BYTES || count > MAX_PARKED_BATCHES;
        if (!batch->is_released) {
            if (now_ms < batch->retry_at_ms || (!is_overdue && is_waiting(parking, batch)))
                continue;
            batch->is_released = true;
            parking->released_count++;
            bool accepts_offers = !is_overdue && !batch->is_inspected;
            struct process_options options = {.may_wait = !is_overdue,
                                              .accepts_offers = accepts_offers};
            release(context, &batch->id, batch->host_hash, &options);
        }
        bytes -= batch->bytes;
        count--;
    }
}
