#include "agent/uplink/spool.h"

#include "shared/frame.h"
#include "shared/log.h"
#include "shared/thread.h"

struct entry {
    struct entry *next;
    struct batch *batch;
    struct batch_id id;
    bool is_pinned, is_in_flight;
    struct wire_uuid store; /* That it is pinned to. */
    int64_t sent_ms;
};

struct spool {
    pthread_mutex_t mutex;
    pthread_cond_t room_made;
    bool has_stopped_waiting;
    struct wire_uuid run;
    uint64_t last_sequence;
    struct entry *oldest, **end;
    size_t bytes, max_bytes;
    struct spool_status status;
    struct losses losses;
    bool is_overflowing;
};

struct spool *spool_create(size_t max_bytes)
{
    struct spool *spool = NEW(struct spool);
    pthread_mutex_init(&spool->mutex, NULL);
    pthread_cond_init(&spool->room_made, NULL);
    spool->run = wire_uuid_random();
    spool->end = &spool->oldest;
    spool->max_bytes = max_bytes;
    return spool;
}

static void remove_entry(struct spool *spool, struct entry **link)
{
    struct entry *entry = *link;
    *link = entry->next;
    if (!entry->next)
        spool->end = link;
    spool->bytes -= entry->batch->body.size;
    spool->status.batches--;
    spool->status.in_flight -= entry->is_in_flight;
    spool->status.samples -= entry->batch->sample_count;
    batch_destroy(entry->batch);
    free(entry);
    pthread_cond_signal(&spool->room_made);
}

static void drop_entry(struct spool *spool, struct entry **link, enum loss_reason reason)
{
    batch_count_as_lost((*link)->batch, reason, &spool->losses);
    spool->status.dropped_samples += (*link)->batch->sample_count;
    remove_entry(spool, link);
}

void spool_destroy(struct spool *spool)
{
    if (!spool)
        return;
    while (spool->oldest)
        remove_entry(spool, &spool->oldest);
    losses_deinit(&spool->losses);
    pthread_cond_destroy(&spool->room_made);
    pthread_mutex_destroy(&spool->mutex);
    free(spool);
}

/* A batch that was sent may be stored already, and dropping it could count its samples twice. */
static void make_room(struct spool *spool, size_t bytes)
{
    for (struct entry **link = &spool->oldest; *link && spool->bytes + bytes > spool->max_bytes;) {
        if ((*link)->is_pinned) {
            link = &(*link)->next;
            continue;
        }
        if (!spool->is_overflowing)
            log_warning("the spool is full, so the oldest samples are dropped; mend the connection "
                        "to the collector or raise --spool-size");
        spool->is_overflowing = true;
        drop_entry(spool, link, LOSS_SPOOL_FULL);
    }
}

static void append(struct spool *spool, struct batch *batch)
{
    struct entry *entry = NEW(struct entry);
    *entry = (struct entry){
        .batch = batch,
        .id = {batch->has_own_run ? batch->run : spool->run, ++spool->last_sequence}};
    *spool->end = entry;
    spool->end = &entry->next;
    spool->bytes += batch->body.size;
    spool->status.batches++;
    spool->status.samples += batch->sample_count;
}

void spool_add(struct spool *spool, struct batch *batch)
{
    HOLD_LOCK(&spool->mutex);
    if (!spool->oldest)
        spool->is_overflowing = false;
    make_room(spool, batch->body.size);
    append(spool, batch);
}

void spool_add_when_room(struct spool *spool, struct batch *batch)
{
    HOLD_LOCK(&spool->mutex);
    while (!spool->has_stopped_waiting && spool->oldest &&
           spool->bytes + batch->body.size > spool->max_bytes)
        pthread_cond_wait(&spool->room_made, &spool->mutex);
    if (!spool->has_stopped_waiting) {
        append(spool, batch);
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
    return entry->is_pinned && !wire_uuid_equal(&entry->store, store);
}

const struct batch *spool_next(struct spool *spool, const struct wire_uuid *store, int64_t now_ms,
                               struct batch_id *id)
{
    HOLD_LOCK(&spool->mutex);
    for (struct entry *entry = spool->oldest; entry; entry = entry->next) {
        if (entry->is_in_flight || belongs_elsewhere(entry, store))
            continue;
        entry->is_pinned = entry->is_in_flight = true;
        entry->store = *store;
        entry->sent_ms = now_ms;
        spool->status.in_flight++;
        *id = entry->id;
        return entry->batch;
    }
    return NULL;
}

bool spool_answer(struct spool *spool, const struct batch_id *id, bool was_refused)
{
    HOLD_LOCK(&spool->mutex);
    struct entry **link = &spool->oldest;
    while (*link && (*link)->id.sequence != id->sequence)
        link = &(*link)->next;
    if (!*link || !(*link)->is_in_flight || !wire_uuid_equal(&id->run, &(*link)->id.run))
        return false;
    if (was_refused)
        drop_entry(spool, link, LOSS_REFUSED);
    else
        remove_entry(spool, link);
    return true;
}

void spool_rewind(struct spool *spool)
{
    HOLD_LOCK(&spool->mutex);
    for (struct entry *entry = spool->oldest; entry; entry = entry->next)
        entry->is_in_flight = false;
    spool->status.in_flight = 0;
}

void spool_abandon(struct spool *spool, const struct wire_uuid *store, int64_t sent_before_ms)
{
    HOLD_LOCK(&spool->mutex);
    for (struct entry **link = &spool->oldest; *link;) {
        if (belongs_elsewhere(*link, store) && (*link)->sent_ms < sent_before_ms)
            drop_entry(spool, link, LOSS_STORE_GONE);
        else
            link = &(*link)->next;
    }
}

bool spool_take_losses(struct spool *spool, struct losses *losses)
{
    HOLD_LOCK(&spool->mutex);
    ARRAY_EACH (loss, spool->losses.list)
        losses_add(losses, *loss);
    bool had_any = spool->losses.list.count > 0;
    spool->losses.list.count = 0;
    return had_any;
}

struct spool_status spool_status(struct spool *spool)
{
    HOLD_LOCK(&spool->mutex);
    return spool->status;
}
