/* Every sample is stored or counted once, wherever the agent is killed, because of three rules:
 *
 * - A batch is pinned to a store, on disk, before it is sent there, and goes to no other.
 * - A batch that is given up becomes a tombstone with the same id. A store takes each id once, so
 *   it has either the samples or their count.
 * - Only what was never sent is merged. The merged tombstone names the batch that it absorbed, in
 *   case that one's file outlives the agent. */
#include "agent/uplink/spool.h"

#include <errno.h>
#include <inttypes.h>

#include "agent/uplink/spool_dir.h"
#include "shared/base/log.h"
#include "shared/base/thread.h"
#include "shared/wire/framing.h"

#define INBOX_BYTES (4 * MIB) /* Beyond this, whoever adds waits for the disk. */

struct entry {
    struct entry *next;
    struct batch *batch; /* Without its body once that is saved. */
    struct spool_slot slot;
    bool is_saved; /* Otherwise a file, if there is one, holds an earlier form of the batch. */
    bool is_in_flight;
    bool is_held_back;         /* By the disk, until the next connection or review. */
    bool may_go_anywhere;      /* Its store was given up. */
    int64_t stranded_since_ms; /* Or 0. */
    uint64_t doubtful_samples; /* Counted as dropped, though the store may have them. */
};

struct inbox {
    ARRAY(struct batch *) batches;
    size_t bytes;
};

struct spool {
    pthread_mutex_t inbox_mutex; /* Never held while waiting for the disk. */
    struct inbox inbox;

    pthread_mutex_t mutex;
    pthread_cond_t room_made;
    bool has_stopped_waiting;
    struct spool_dir *dir; /* NULL for a spool in memory. */
    struct wire_uuid run;
    uint64_t last_sequence, last_position;
    struct entry *oldest, **end;
    size_t bytes, unsaved_bytes, max_bytes;
    struct spool_status status;
    bool is_overflowing, is_disk_failing;
};

struct spool *spool_create(size_t max_bytes)
{
    struct spool *spool = NEW(struct spool);
    pthread_mutex_init(&spool->inbox_mutex, NULL);
    pthread_mutex_init(&spool->mutex, NULL);
    pthread_cond_init(&spool->room_made, NULL);
    spool->run = wire_uuid_random();
    spool->end = &spool->oldest;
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
    for (struct entry *entry; (entry = spool->oldest); free(entry)) {
        spool->oldest = entry->next;
        batch_destroy(entry->batch);
    }
    spool_dir_destroy(spool->dir);
    pthread_cond_destroy(&spool->room_made);
    pthread_mutex_destroy(&spool->mutex);
    pthread_mutex_destroy(&spool->inbox_mutex);
    free(spool);
}

static size_t bytes_of(const struct spool *spool, const struct batch *batch)
{
    size_t bytes = batch->body.size + batch->plan.size;
    return spool->dir ? spool_dir_footprint(bytes) : bytes;
}

enum direction {
    OUT = -1,
    IN = 1,
};

/* An entry is taken out of the totals while its batch or is_saved changes. */
static void tally(struct spool *spool, const struct entry *entry, enum direction direction)
{
    uint64_t sign = (uint64_t)(int64_t)direction;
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
    *spool->end = entry;
    spool->end = &entry->next;
    tally(spool, entry, IN);
}

static void append_new(struct spool *spool, struct batch *batch)
{
    if (!batch->has_own_run)
        batch->id.run = spool->run;
    batch->id.sequence = ++spool->last_sequence;
    append(spool, batch, (struct spool_slot){.position = ++spool->last_position});
}

static void remove_entry(struct spool *spool, struct entry **link)
{
    struct entry *entry = *link;
    *link = entry->next;
    if (!entry->next)
        spool->end = link;
    tally(spool, entry, OUT);
    spool_dir_remove(spool->dir, &entry->slot);
    batch_destroy(entry->batch);
    free(entry);
    pthread_cond_signal(&spool->room_made);
}

/* Takes the batch over. */
static void replace_batch(struct spool *spool, struct entry *entry, struct batch *batch)
{
    tally(spool, entry, OUT);
    batch_destroy(entry->batch);
    entry->batch = batch;
    entry->is_saved = false;
    tally(spool, entry, IN);
}

static void mark_saved(struct spool *spool, struct entry *entry)
{
    tally(spool, entry, OUT);
    entry->is_saved = true;
    buffer_deinit(&entry->batch->body);
    tally(spool, entry, IN);
}

static void report_disk(struct spool *spool, const struct error *err)
{
    if (!spool->is_disk_failing)
        log_warning("%s; new batches wait in memory until the spool's disk is mended", err->text);
    spool->is_disk_failing = true;
}

static bool save(struct spool *spool, struct entry *entry)
{
    if (!spool->dir || entry->is_saved)
        return entry->is_saved;
    struct error err;
    if (!spool_dir_write(spool->dir, &entry->slot, entry->batch, &err)) {
        report_disk(spool, &err);
        return false;
    }
    mark_saved(spool, entry);
    if (spool->is_disk_failing && !entry->batch->is_tombstone && !spool->status.unsaved_batches) {
        log_info("the spool's disk takes batches again");
        spool->is_disk_failing = false;
    }
    return true;
}

static void save_all(struct spool *spool)
{
    for (struct entry *entry = spool->oldest; entry && spool->status.unsaved_batches;
         entry = entry->next)
        if (!save(spool, entry))
            return;
}

/* Returns how many samples of this run that was. */
static uint64_t count_as_dropped(struct spool *spool, const struct batch *batch)
{
    bool is_ours = batch->has_own_run || wire_uuid_equal(&batch->id.run, &spool->run);
    uint64_t count = is_ours ? batch->sample_count : 0;
    spool->status.dropped_samples += count;
    return count;
}

static void bury(struct spool *spool, struct entry *entry, enum loss_reason reason)
{
    uint64_t count = count_as_dropped(spool, entry->batch);
    entry->doubtful_samples = entry->slot.is_pinned ? count : 0;
    replace_batch(spool, entry, batch_tombstone(entry->batch, reason, NULL));
    if (!save(spool, entry) && spool_dir_remove(spool->dir, &entry->slot))
        save(spool, entry);
}

/* Adds an entry's counts to an earlier tombstone, unless the entry's file has to stay. */
static bool absorb(struct spool *spool, struct entry *grave, struct entry **link)
{
    struct entry *entry = *link;
    OWNED(batch) merged = batch_tombstone(grave->batch, LOSS_SPOOL_FULL, entry->batch);
    struct spool_slot slot = grave->slot;
    struct error err;
    bool is_saved = spool->dir && spool_dir_write(spool->dir, &slot, merged, &err);
    struct spool_slot doomed = entry->slot;
    if (!is_saved && !spool_dir_remove(spool->dir, &doomed))
        return false;
    count_as_dropped(spool, entry->batch);
    remove_entry(spool, link);
    replace_batch(spool, grave, TAKE(merged));
    grave->slot = slot;
    if (is_saved)
        mark_saved(spool, grave);
    save(spool, grave);
    return true;
}

/* A tombstone before the entry that may absorb it, or NULL. */
static struct entry *find_grave(const struct spool *spool, const struct entry *entry)
{
    if (entry->slot.is_pinned)
        return NULL;
    for (struct entry *grave = spool->oldest; grave != entry; grave = grave->next)
        if (grave->batch->is_tombstone && !grave->slot.is_pinned &&
            batch_has_same_plan(grave->batch, entry->batch))
            return grave;
    return NULL;
}

/* Returns the link to the entry that followed. */
static struct entry **drop(struct spool *spool, struct entry **link)
{
    struct entry *grave = find_grave(spool, *link);
    if (grave && absorb(spool, grave, link))
        return link;
    bury(spool, *link, LOSS_SPOOL_FULL);
    return &(*link)->next;
}

static void make_room_among(struct spool *spool, bool pinned, size_t bytes)
{
    for (struct entry **link = &spool->oldest; *link;) {
        const struct entry *entry = *link;
        bool is_full = spool->bytes + bytes > spool->max_bytes;
        if (!is_full && !(spool->dir && spool->unsaved_bytes + bytes > SPOOL_MEMORY_BYTES))
            return;
        if (entry->slot.is_pinned != pinned || entry->is_in_flight || entry->batch->is_tombstone ||
            (!is_full && entry->is_saved)) {
            link = &(*link)->next;
            continue;
        }
        if (!spool->is_overflowing)
            log_warning("the spool is full, so the oldest samples are dropped; mend the connection "
                        "to the collector or raise --spool-size");
        spool->is_overflowing = true;
        link = drop(spool, link);
    }
}

/* Batches that were sent go last, since their tombstones cannot be merged. */
static void make_room(struct spool *spool, size_t bytes)
{
    make_room_among(spool, false, bytes);
    make_room_among(spool, true, bytes);
}

static struct inbox take_inbox(struct spool *spool)
{
    HOLD_LOCK(&spool->inbox_mutex);
    struct inbox inbox = spool->inbox;
    spool->inbox = (struct inbox){0};
    return inbox;
}

void spool_settle(struct spool *spool)
{
    HOLD_LOCK(&spool->mutex);
    struct inbox inbox = take_inbox(spool);
    ARRAY_EACH (batch, inbox.batches) {
        if (!spool->oldest)
            spool->is_overflowing = false;
        make_room(spool, bytes_of(spool, *batch));
        append_new(spool, *batch);
        save_all(spool);
    }
    ARRAY_FREE(inbox.batches);
}

static size_t put_in_inbox(struct spool *spool, struct batch *batch)
{
    HOLD_LOCK(&spool->inbox_mutex);
    ARRAY_PUSH(spool->inbox.batches, batch);
    return spool->inbox.bytes += bytes_of(spool, batch);
}

void spool_add(struct spool *spool, struct batch *batch)
{
    if (put_in_inbox(spool, batch) > INBOX_BYTES || !spool->dir)
        spool_settle(spool);
}

void spool_save_accounts(struct spool *spool)
{
    spool_rewind(spool);
    HOLD_LOCK(&spool->mutex);
    for (struct entry **link = &spool->oldest; spool->dir && *link;) {
        if (save(spool, *link) || (*link)->batch->is_tombstone)
            link = &(*link)->next;
        else
            link = drop(spool, link);
    }
}

struct resumption {
    struct spool *spool;
    struct map absorbed; /* Ids. */
};

static struct map_key key_of(const struct batch_id *id)
{
    return map_key_of_bytes(id, sizeof *id);
}

static void resume(void *context, struct batch *batch, struct spool_slot slot)
{
    struct resumption *resumption = context;
    if (map_get(&resumption->absorbed, key_of(&batch->id))) {
        spool_dir_remove(resumption->spool->dir, &slot);
        batch_destroy(batch);
        return;
    }
    if (batch->absorbed.sequence)
        map_put(&resumption->absorbed, key_of(&batch->absorbed), true);
    append(resumption->spool, batch, slot);
}

bool spool_use_directory(struct spool *spool, const char *path, struct binaries *binaries,
                         struct error *err)
{
    spool->dir = spool_dir_create(path, err);
    if (!spool->dir && (err->errno_value == ENOSPC || err->errno_value == EDQUOT)) {
        log_warning("%s; batches wait in memory until the agent is restarted", err->text);
        spool->max_bytes = MIN(spool->max_bytes, SPOOL_MEMORY_BYTES);
        return true;
    }
    if (!spool->dir)
        return false;
    struct resumption resumption = {spool};
    spool->last_position = spool_dir_load(spool->dir, binaries, resume, &resumption);
    map_deinit(&resumption.absorbed);
    if (spool->oldest)
        log_info("resuming %" PRIu64 " samples in %zu batches from %s", spool->status.samples,
                 spool->status.batches, path);
    return true;
}

void spool_add_when_room(struct spool *spool, struct batch *batch)
{
    HOLD_LOCK(&spool->mutex);
    while (!spool->has_stopped_waiting && spool->oldest &&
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

static bool belongs_elsewhere(const struct entry *entry, const struct wire_uuid *store)
{
    return entry->slot.is_pinned && !entry->may_go_anywhere &&
           !wire_uuid_equal(&entry->slot.store, store);
}

static bool fetch_body(struct spool *spool, struct entry *entry, struct buffer *body)
{
    if (!entry->batch->body.size) {
        struct error err;
        if (spool_dir_read_body(spool->dir, &entry->slot, body, &err))
            return true;
        if (err.errno_value == EMFILE || err.errno_value == ENFILE || err.errno_value == ENOMEM)
            return false;
        log_warning("%s; its %" PRIu64 " samples count as lost", err.text,
                    entry->batch->sample_count);
        bury(spool, entry, LOSS_SPOOL_DAMAGED);
    }
    /* A tombstone that was saved just now has given up its body, which is cheap to make again. */
    OWNED(batch)
    tombstone =
        entry->batch->is_tombstone ? batch_tombstone(entry->batch, LOSS_SPOOL_DAMAGED, NULL) : NULL;
    const struct buffer *source = tombstone ? &tombstone->body : &entry->batch->body;
    body->size = 0;
    buffer_append(body, source->data, source->size);
    return true;
}

/* A file that cannot be pinned has to go, or a later run could send it to another store. */
static bool pin(struct spool *spool, struct entry *entry, const struct wire_uuid *store,
                const struct buffer *body)
{
    struct error err;
    if ((entry->slot.is_pinned && wire_uuid_equal(&entry->slot.store, store)) ||
        spool_dir_pin(spool->dir, &entry->slot, store, &err))
        return true;
    report_disk(spool, &err);
    tally(spool, entry, OUT);
    bool is_removed = spool_dir_remove(spool->dir, &entry->slot);
    if (is_removed) {
        entry->is_saved = false;
        entry->batch->body.size = 0;
        buffer_append(&entry->batch->body, body->data, body->size);
    }
    tally(spool, entry, IN);
    return is_removed && spool_dir_pin(spool->dir, &entry->slot, store, &err);
}

bool spool_next(struct spool *spool, const struct wire_uuid *store, struct batch_id *id,
                struct buffer *body)
{
    HOLD_LOCK(&spool->mutex);
    for (struct entry *entry = spool->oldest; entry; entry = entry->next) {
        if (entry->is_in_flight || entry->is_held_back || belongs_elsewhere(entry, store))
            continue;
        entry->is_held_back = !fetch_body(spool, entry, body) || !pin(spool, entry, store, body);
        if (entry->is_held_back)
            continue;
        entry->is_in_flight = true;
        entry->may_go_anywhere = false;
        entry->stranded_since_ms = 0;
        spool->status.in_flight++;
        *id = entry->batch->id;
        return true;
    }
    return false;
}

bool spool_answer(struct spool *spool, const struct batch_id *id, enum wire_ack_status status)
{
    HOLD_LOCK(&spool->mutex);
    struct entry **link = &spool->oldest;
    while (*link && memcmp(&(*link)->batch->id, id, sizeof *id) != 0)
        link = &(*link)->next;
    struct entry *entry = *link;
    if (!entry || !entry->is_in_flight)
        return false;
    entry->is_in_flight = false;
    spool->status.in_flight--;

    if (status == WIRE_ACK_DUPLICATE) {
        spool->status.dropped_samples -= entry->doubtful_samples;
    } else if (status == WIRE_ACK_REFUSED && entry->batch->is_tombstone) {
        spool->status.refused_tombstones++;
    } else if (status == WIRE_ACK_REFUSED && entry->batch->has_own_run) {
        count_as_dropped(spool, entry->batch); /* A tombstone would defeat the next import. */
    } else if (status == WIRE_ACK_REFUSED) {
        bury(spool, entry, LOSS_REFUSED);
        return true;
    }
    remove_entry(spool, link);
    return true;
}

uint64_t spool_oldest_in_flight(struct spool *spool)
{
    HOLD_LOCK(&spool->mutex);
    for (const struct entry *entry = spool->oldest; entry; entry = entry->next)
        if (entry->is_in_flight)
            return entry->slot.position;
    return 0;
}

void spool_rewind(struct spool *spool)
{
    HOLD_LOCK(&spool->mutex);
    for (struct entry *entry = spool->oldest; entry; entry = entry->next) {
        if (entry->is_in_flight) /* "Duplicate" may now mean the tombstone itself. */
            entry->doubtful_samples = 0;
        entry->is_in_flight = entry->is_held_back = false;
    }
    spool->status.in_flight = 0;
}

bool spool_awaits_store(struct spool *spool, const struct wire_uuid *store)
{
    HOLD_LOCK(&spool->mutex);
    for (const struct entry *entry = spool->oldest; entry; entry = entry->next)
        if (entry->slot.is_pinned && wire_uuid_equal(&entry->slot.store, store))
            return true;
    return false;
}

size_t spool_review_stranded(struct spool *spool, const struct wire_uuid *store, int64_t now_ms,
                             int64_t patience_ms)
{
    HOLD_LOCK(&spool->mutex);
    size_t count = 0;
    for (struct entry *entry = spool->oldest; entry; entry = entry->next) {
        entry->is_held_back = false;
        if (!belongs_elsewhere(entry, store))
            continue;
        if (!entry->stranded_since_ms)
            entry->stranded_since_ms = now_ms;
        if (now_ms - entry->stranded_since_ms < patience_ms || entry->batch->has_own_run) {
            count++;
            continue;
        }
        bury(spool, entry, LOSS_STORE_GONE);
        entry->may_go_anywhere = true;
    }
    return count;
}

struct spool_status spool_status(struct spool *spool)
{
    HOLD_LOCK(&spool->mutex);
    return spool->status;
}
