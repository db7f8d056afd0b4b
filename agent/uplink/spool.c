/* The spool makes sure that every sample in it is either stored once or counted once as lost, no
 * matter when the agent is killed. Three rules achieve that:
 *
 * - Before a batch is sent to a store, it is pinned to that store on disk. It is never sent to
 *   another store, since the first one may have stored it without our hearing back.
 * - A batch that is dropped is replaced by a tombstone: a batch with the same id that holds only
 *   the number of lost samples. A store accepts each id once, so it ends up with either the samples
 *   or their count.
 * - Tombstones are merged to save space, but only if they were never sent. A merged tombstone
 *   records the id of the last batch merged into it. If the agent is killed before it deletes that
 *   batch's file, the next run recognises the file and deletes it.
 *
 * The sampler thread adds batches to an inbox, which has a lock of its own. The main thread moves
 * them to the queue and does the disk I/O while it holds the main lock. */
#include "agent/uplink/spool.h"

#include <errno.h>
#include <inttypes.h>
#include <sys/queue.h>

#include "agent/uplink/dating.h"
#include "agent/uplink/spool_dir.h"
#include "shared/base/log.h"
#include "shared/base/thread.h"
#include "shared/wire/framing.h"

/* When this many bytes of new batches await spool_flush, spool_add calls that function itself. */
#define INBOX_BYTES (4 * MIB)

struct entry {
    TAILQ_ENTRY(entry) link;
    struct batch *batch; /* The body is freed once the batch is on disk. */
    struct spool_slot slot;
    bool is_saved; /* If false, the batch has no file, or its file is out of date. */
    bool is_in_flight;
    /* A disk error prevented sending. spool_rewind and spool_expire_stranded allow a retry. */
    bool is_postponed;
    /* The database that the batch was sent to never came back. The batch is now only a count of
     * lost samples, which may go to any database. */
    bool may_go_to_any_store;
    int64_t stranded_since_ms; /* Since when its database has been out of reach, or 0. */
    /* The samples that we counted as dropped after the batch had been sent. If the collector calls
     * the report of that loss a duplicate, it had stored them, and we take the count back. */
    uint64_t maybe_stored_samples;
};

/* Use as for (EACH_ENTRY(entry, spool)), oldest first. The body may remove the current entry. */
#define EACH_ENTRY(current, spool)                                       \
    struct entry *current = TAILQ_FIRST(&(spool)->queue), *next_ = NULL; \
    (current) && (next_ = TAILQ_NEXT(current, link), true);              \
    (current) = next_

struct inbox {
    ARRAY(struct batch *) batches;
    size_t bytes;
};

struct spool {
    pthread_mutex_t inbox_mutex; /* This lock is never held during disk I/O. */
    struct inbox inbox;

    pthread_mutex_t mutex; /* Guards all the fields below. */
    pthread_cond_t room_made;
    bool has_stopped_waiting;
    struct spool_dir dir; /* Its path is NULL for a spool in memory. */
    struct wire_uuid run;
    struct dating dating;
    uint64_t last_sequence, last_position;
    TAILQ_HEAD(, entry) queue; /* Oldest first. */
    size_t bytes, unsaved_bytes, max_bytes;
    struct spool_status status;
    bool is_overflowing, is_disk_failing; /* These keep a warning from being repeated. */
};

struct spool *spool_create(size_t max_bytes)
{
    struct spool *spool = NEW(struct spool);
    pthread_mutex_init(&spool->inbox_mutex, NULL);
    pthread_mutex_init(&spool->mutex, NULL);
    pthread_cond_init(&spool->room_made, NULL);
    spool->run = wire_uuid_random();
    dating_init(&spool->dating);
    TAILQ_INIT(&spool->queue);
    spool->max_bytes = max_bytes;
    return spool;
}

void spool_destroy(struct spool *spool)
{
    if (!spool)
        return;
    ARRAY_EACH (batch, spool->inbox.batches)
        batch_destroy(*batch);
    ARRAY_FREE(spool->inbox.batches);
    for (EACH_ENTRY(entry, spool)) {
        batch_destroy(entry->batch);
        free(entry);
    }
    spool_dir_deinit(&spool->dir);
    dating_deinit(&spool->dating);
    pthread_cond_destroy(&spool->room_made);
    pthread_mutex_destroy(&spool->mutex);
    pthread_mutex_destroy(&spool->inbox_mutex);
    free(spool);
}

static size_t bytes_of(const struct spool *spool, const struct batch *batch)
{
    size_t bytes = batch->body.size + batch->plan.size;
    return spool->dir.path ? spool_dir_footprint(bytes) : bytes;
}

/* Adds an entry to the spool's totals if sign is 1, or subtracts it if sign is -1. Subtract the
 * entry before changing its batch or is_saved, and add it again afterwards. */
static void update_totals(struct spool *spool, const struct entry *entry, int64_t sign)
{
    size_t bytes = entry->is_saved ? entry->slot.file_bytes : bytes_of(spool, entry->batch);
    spool->bytes += sign * bytes;
    spool->status.batches += sign;
    spool->status.samples += sign * entry->batch->sample_count;
    if (entry->is_saved)
        return;
    spool->unsaved_bytes += sign * bytes;
    spool->status.unsaved_batches += sign;
    spool->status.unsaved_samples += sign * entry->batch->sample_count;
}

static void append(struct spool *spool, struct batch *batch, struct spool_slot slot)
{
    struct entry *entry = NEW(struct entry);
    *entry = (struct entry){.batch = batch, .slot = slot, .is_saved = slot.file_bytes > 0};
    TAILQ_INSERT_TAIL(&spool->queue, entry, link);
    update_totals(spool, entry, 1);
}

static void append_new(struct spool *spool, struct batch *batch)
{
    if (!batch->has_own_run)
        batch->id.run = spool->run;
    batch->id.sequence = ++spool->last_sequence;
    dating_stamp(&spool->dating, batch);
    append(spool, batch, (struct spool_slot){.position = ++spool->last_position});
}

static void remove_entry(struct spool *spool, struct entry *entry)
{
    TAILQ_REMOVE(&spool->queue, entry, link);
    update_totals(spool, entry, -1);
    spool_dir_remove(&spool->dir, &entry->slot);
    batch_destroy(entry->batch);
    free(entry);
    pthread_cond_signal(&spool->room_made);
}

/* Frees the entry's batch, and takes ownership of the new one. */
static void replace_batch(struct spool *spool, struct entry *entry, struct batch *batch)
{
    update_totals(spool, entry, -1);
    batch_destroy(entry->batch);
    entry->batch = batch;
    entry->is_saved = false;
    update_totals(spool, entry, 1);
}

static void mark_saved(struct spool *spool, struct entry *entry)
{
    update_totals(spool, entry, -1);
    entry->is_saved = true;
    buffer_deinit(&entry->batch->body);
    update_totals(spool, entry, 1);
}

static void warn_of_disk_error(struct spool *spool, const struct error *err)
{
    if (!spool->is_disk_failing)
        log_warning("%s; new batches wait in memory until the spool's disk is mended", err->text);
    spool->is_disk_failing = true;
}

/* Writes the entry to disk if necessary, and returns whether it is on disk. */
static bool save(struct spool *spool, struct entry *entry)
{
    if (!spool->dir.path || entry->is_saved)
        return entry->is_saved;
    struct error err;
    if (!spool_dir_write(&spool->dir, &entry->slot, entry->batch, &err)) {
        warn_of_disk_error(spool, &err);
        return false;
    }
    mark_saved(spool, entry);
    if (spool->is_disk_failing && !entry->batch->is_tombstone && !spool->status.unsaved_batches) {
        log_info("the spool's disk takes batches again");
        spool->is_disk_failing = false;
    }
    return true;
}

/* Adds the batch's samples to this run's dropped total, and returns how many it added. */
static uint64_t count_as_dropped(struct spool *spool, const struct batch *batch)
{
    bool is_ours = batch->has_own_run || wire_uuid_equal(&batch->id.run, &spool->run);
    uint64_t count = is_ours ? batch->sample_count : 0;
    spool->status.dropped_samples += count;
    return count;
}

/* Replaces the entry's batch with a tombstone, which holds only the count of its lost samples. On a
 * full disk, the old file is deleted to make room for the tombstone's. */
static void drop_batch(struct spool *spool, struct entry *entry, enum loss_reason reason)
{
    uint64_t count = count_as_dropped(spool, entry->batch);
    entry->maybe_stored_samples = entry->slot.is_pinned ? count : 0;
    replace_batch(spool, entry, batch_tombstone(entry->batch, reason, NULL));
    if (!save(spool, entry) && spool_dir_remove(&spool->dir, &entry->slot))
        save(spool, entry);
}

/* Adds an entry's samples to the losses that an earlier entry, a tombstone, reports. Then removes
 * the entry. Returns false and changes nothing if the merged tombstone cannot be written and the
 * entry's file cannot be deleted. */
static bool merge_into_tombstone(struct spool *spool, struct entry *tombstone, struct entry *entry)
{
    OWNED(batch) merged = batch_tombstone(tombstone->batch, LOSS_SPOOL_FULL, entry->batch);
    struct spool_slot slot = tombstone->slot;
    struct error err;
    bool is_saved = spool->dir.path && spool_dir_write(&spool->dir, &slot, merged, &err);
    struct spool_slot old_file = entry->slot;
    if (!is_saved && !spool_dir_remove(&spool->dir, &old_file))
        return false;
    count_as_dropped(spool, entry->batch);
    remove_entry(spool, entry);
    replace_batch(spool, tombstone, TAKE(merged));
    tombstone->slot = slot;
    if (is_saved)
        mark_saved(spool, tombstone);
    save(spool, tombstone);
    return true;
}

/* Drops a batch for lack of space. The entry is freed if an earlier entry that only counts lost
 * samples can count these too. */
static void evict(struct spool *spool, struct entry *entry)
{
    struct entry *earlier = entry->slot.is_pinned ? entry : TAILQ_FIRST(&spool->queue);
    while (earlier != entry && !(earlier->batch->is_tombstone && !earlier->slot.is_pinned &&
                                 batch_has_same_plan(earlier->batch, entry->batch)))
        earlier = TAILQ_NEXT(earlier, link);
    if (earlier == entry || !merge_into_tombstone(spool, earlier, entry))
        drop_batch(spool, entry, LOSS_SPOOL_FULL);
}

/* Drops the oldest batches until there is room for this many bytes. It drops only batches that were
 * sent before if pinned is set, and only unsent ones otherwise. If only the memory limit is
 * exceeded, batches that are on disk are spared. */
static void make_room(struct spool *spool, bool pinned, size_t bytes)
{
    for (EACH_ENTRY(entry, spool)) {
        bool is_full = spool->bytes + bytes > spool->max_bytes;
        if (!is_full && !(spool->dir.path && spool->unsaved_bytes + bytes > SPOOL_MEMORY_BYTES))
            return;
        if (entry->slot.is_pinned != pinned || entry->is_in_flight || entry->batch->is_tombstone ||
            (!is_full && entry->is_saved))
            continue;
        if (!spool->is_overflowing)
            log_warning("the spool is full, so the oldest samples are dropped; mend the connection "
                        "to the collector or raise --spool-size");
        spool->is_overflowing = true;
        evict(spool, entry);
    }
}

void spool_flush(struct spool *spool)
{
    HOLD_LOCK(&spool->mutex);
    pthread_mutex_lock(&spool->inbox_mutex);
    struct inbox inbox = spool->inbox;
    spool->inbox = (struct inbox){0};
    pthread_mutex_unlock(&spool->inbox_mutex);
    ARRAY_EACH (batch, inbox.batches) {
        if (TAILQ_EMPTY(&spool->queue))
            spool->is_overflowing = false;
        /* Batches that were sent before are dropped last, because each needs its own entry to
         * report the loss, while unsent batches can share one. */
        make_room(spool, false, bytes_of(spool, *batch));
        make_room(spool, true, bytes_of(spool, *batch));
        append_new(spool, *batch);
        for (EACH_ENTRY(entry, spool))
            if (spool->status.unsaved_batches == 0 || !save(spool, entry))
                break;
    }
    ARRAY_FREE(inbox.batches);
}

void spool_add(struct spool *spool, struct batch *batch)
{
    pthread_mutex_lock(&spool->inbox_mutex);
    ARRAY_PUSH(spool->inbox.batches, batch);
    spool->inbox.bytes += bytes_of(spool, batch);
    bool is_full = spool->inbox.bytes > INBOX_BYTES;
    pthread_mutex_unlock(&spool->inbox_mutex);
    if (is_full || !spool->dir.path)
        spool_flush(spool);
}

void spool_save_before_exit(struct spool *spool)
{
    spool_rewind(spool);
    HOLD_LOCK(&spool->mutex);
    for (EACH_ENTRY(entry, spool))
        if (spool->dir.path && !save(spool, entry) && !entry->batch->is_tombstone)
            evict(spool, entry);
}

bool spool_use_directory(struct spool *spool, const char *path, struct binaries *binaries,
                         struct error *err)
{
    if (!spool_dir_init(&spool->dir, path, err)) {
        spool_dir_deinit(&spool->dir);
        if (err->errno_value != ENOSPC && err->errno_value != EDQUOT)
            return false;
        log_warning("%s; batches wait in memory until the agent is restarted", err->text);
        spool->max_bytes = MIN(spool->max_bytes, SPOOL_MEMORY_BYTES);
        return true;
    }
    spool->last_position = spool_dir_load(&spool->dir, binaries, append, spool);
    for (EACH_ENTRY(entry, spool))
        dating_add_earlier(&spool->dating, entry->batch);
    if (!TAILQ_EMPTY(&spool->queue))
        log_info("resuming %" PRIu64 " samples in %zu batches from %s", spool->status.samples,
                 spool->status.batches, path);
    return true;
}

void spool_add_when_room(struct spool *spool, struct batch *batch)
{
    HOLD_LOCK(&spool->mutex);
    while (!spool->has_stopped_waiting && !TAILQ_EMPTY(&spool->queue) &&
           spool->bytes + bytes_of(spool, batch) > spool->max_bytes)
        pthread_cond_wait(&spool->room_made, &spool->mutex);
    if (!spool->has_stopped_waiting) {
        append_new(spool, batch);
        return;
    }
    spool->status.dropped_samples += batch->sample_count;
    batch_destroy(batch);
}

void spool_stop_waiting(struct spool *spool)
{
    HOLD_LOCK(&spool->mutex);
    spool->has_stopped_waiting = true;
    pthread_cond_broadcast(&spool->room_made);
}

static bool is_stranded(const struct entry *entry, const struct wire_uuid *store)
{
    return entry->slot.is_pinned && !entry->may_go_to_any_store &&
           !wire_uuid_equal(&entry->slot.store, store);
}

/* Copies the batch's body from memory or from its file. If the file is damaged, the batch becomes a
 * count of lost samples. Returns false if the file cannot be read now but may be readable later. */
static bool fetch_body(struct spool *spool, struct entry *entry, struct buffer *body)
{
    if (!entry->batch->body.size) {
        struct error err;
        if (spool_dir_read_body(&spool->dir, &entry->slot, body, &err))
            return true;
        if (err.errno_value == EMFILE || err.errno_value == ENFILE || err.errno_value == ENOMEM)
            return false;
        log_warning("%s; its %" PRIu64 " samples count as lost", err.text,
                    entry->batch->sample_count);
        drop_batch(spool, entry, LOSS_SPOOL_DAMAGED);
    }
    /* If drop_batch has just saved a tombstone, that freed its body, so build the body again. */
    OWNED(batch) tombstone = NULL;
    if (entry->batch->is_tombstone)
        tombstone = batch_tombstone(entry->batch, LOSS_SPOOL_DAMAGED, NULL);
    const struct buffer *source = tombstone ? &tombstone->body : &entry->batch->body;
    body->size = 0;
    buffer_append(body, source->data, source->size);
    return true;
}

/* Records that the batch may go only to this collector's database, by renaming its file. If that
 * fails, the file is deleted and the batch is kept in memory, because a later run could otherwise
 * send the file to another database. */
static bool pin(struct spool *spool, struct entry *entry, const struct wire_uuid *store,
                const struct buffer *body)
{
    struct error err;
    if ((entry->slot.is_pinned && wire_uuid_equal(&entry->slot.store, store)) ||
        spool_dir_pin(&spool->dir, &entry->slot, store, &err))
        return true;
    warn_of_disk_error(spool, &err);
    update_totals(spool, entry, -1);
    bool is_removed = spool_dir_remove(&spool->dir, &entry->slot);
    if (is_removed) {
        entry->is_saved = false;
        entry->batch->body.size = 0;
        buffer_append(&entry->batch->body, body->data, body->size);
    }
    update_totals(spool, entry, 1);
    return is_removed && spool_dir_pin(&spool->dir, &entry->slot, store, &err);
}

void spool_set_collector_boot(struct spool *spool, int64_t boot_ms)
{
    HOLD_LOCK(&spool->mutex);
    dating_set_collector_boot(&spool->dating, boot_ms);
}

bool spool_next(struct spool *spool, const struct wire_uuid *store, struct batch_id *id,
                int64_t *skew_ms, struct buffer *body)
{
    HOLD_LOCK(&spool->mutex);
    for (EACH_ENTRY(entry, spool)) {
        if (entry->is_in_flight || entry->is_postponed || is_stranded(entry, store))
            continue;
        entry->is_postponed = !fetch_body(spool, entry, body) || !pin(spool, entry, store, body);
        if (entry->is_postponed)
            continue;
        entry->is_in_flight = true;
        entry->may_go_to_any_store = false;
        entry->stranded_since_ms = 0;
        spool->status.in_flight++;
        *id = entry->batch->id;
        *skew_ms = entry->batch->has_own_run ? 0 : dating_skew_ms(&spool->dating, entry->batch);
        return true;
    }
    return false;
}

bool spool_acknowledge(struct spool *spool, const struct batch_id *id, enum wire_ack_status status)
{
    HOLD_LOCK(&spool->mutex);
    struct entry *entry = TAILQ_FIRST(&spool->queue);
    while (entry && memcmp(&entry->batch->id, id, sizeof *id) != 0)
        entry = TAILQ_NEXT(entry, link);
    if (!entry || !entry->is_in_flight)
        return false;
    entry->is_in_flight = false;
    spool->status.in_flight--;

    if (status == WIRE_ACK_DUPLICATE) {
        spool->status.dropped_samples -= entry->maybe_stored_samples;
    } else if (status == WIRE_ACK_REFUSED && entry->batch->is_tombstone) {
        spool->status.refused_tombstones++;
    } else if (status == WIRE_ACK_REFUSED && entry->batch->has_own_run) {
        /* No loss is reported for an imported batch. The report would have the batch's id, and so
         * make the next import of this recording look like a duplicate. */
        count_as_dropped(spool, entry->batch);
    } else if (status == WIRE_ACK_REFUSED) {
        drop_batch(spool, entry, LOSS_REFUSED);
        return true;
    }
    remove_entry(spool, entry);
    return true;
}

uint64_t spool_oldest_in_flight(struct spool *spool)
{
    HOLD_LOCK(&spool->mutex);
    for (EACH_ENTRY(entry, spool))
        if (entry->is_in_flight)
            return entry->slot.position;
    return 0;
}

void spool_rewind(struct spool *spool)
{
    HOLD_LOCK(&spool->mutex);
    for (EACH_ENTRY(entry, spool)) {
        /* If this entry reports dropped samples, the report itself may have been stored now. So a
         * later "duplicate" no longer proves that the collector has the original samples. */
        if (entry->is_in_flight)
            entry->maybe_stored_samples = 0;
        entry->is_in_flight = entry->is_postponed = false;
    }
    spool->status.in_flight = 0;
}

bool spool_awaits_store(struct spool *spool, const struct wire_uuid *store)
{
    HOLD_LOCK(&spool->mutex);
    for (EACH_ENTRY(entry, spool))
        if (entry->slot.is_pinned && wire_uuid_equal(&entry->slot.store, store))
            return true;
    return false;
}

size_t spool_expire_stranded(struct spool *spool, const struct wire_uuid *store, int64_t now_ms,
                             int64_t timeout_ms)
{
    HOLD_LOCK(&spool->mutex);
    size_t count = 0;
    for (EACH_ENTRY(entry, spool)) {
        entry->is_postponed = false;
        if (!is_stranded(entry, store))
            continue;
        if (!entry->stranded_since_ms)
            entry->stranded_since_ms = now_ms;
        if (now_ms - entry->stranded_since_ms < timeout_ms || entry->batch->has_own_run) {
            count++;
            continue;
        }
        drop_batch(spool, entry, LOSS_STORE_GONE);
        entry->may_go_to_any_store = true;
    }
    return count;
}

struct spool_status spool_status(struct spool *spool)
{
    HOLD_LOCK(&spool->mutex);
    return spool->status;
}

bool spool_is_half_full(struct spool *spool)
{
    HOLD_LOCK(&spool->mutex);
    return spool->bytes > spool->max_bytes / 2;
}
