#include "collector/ingest/parking.h"

#include <uthash.h>

#include "collector/ingest/parked_file.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"

#define MAX_PARKED_BYTES GIB

enum {
    MAX_PARKED_BATCHES = 20000,
    MAX_RELEASED = 32,
    RETRY_MS = 5000,
};

struct spot {
    struct batch_id id;
    uint64_t affinity;
    size_t bytes;
    int64_t deadline_ms, not_before_ms;
    ARRAY(struct binary_id) awaited;
    bool released;
    bool announced;    /* False for a batch from an earlier run, until a worker has seen it. */
    UT_hash_handle hh; /* Also keeps the order of arrival. */
};

struct parking {
    struct catalog *catalog;
    const char *dir;
    int64_t max_wait_ms;
    struct spot *spots;
    size_t bytes, released_count;
};

static struct spot *find(const struct parking *parking, const struct batch_id *id)
{
    struct spot *spot = NULL;
    HASH_FIND(hh, parking->spots, id, sizeof *id, spot);
    return spot;
}

static struct spot *add_spot(struct parking *parking, const struct batch_id *id)
{
    struct spot *spot = NEW(struct spot);
    spot->id = *id;
    spot->deadline_ms = clock_monotonic_ms() + parking->max_wait_ms;
    HASH_ADD(hh, parking->spots, id, sizeof spot->id, spot);
    return spot;
}

static void remove_spot(struct parking *parking, struct spot *spot)
{
    parking->bytes -= spot->bytes;
    HASH_DEL(parking->spots, spot); /* NOLINT(clang-analyzer-*): it misreads uthash's lists. */
    ARRAY_FREE(spot->awaited);
    free(spot);
}

/* It awaits nothing yet, so it goes to a worker at once, which finds out. */
static void adopt(void *context, const struct batch_id *id)
{
    add_spot(context, id);
}

static void remove_stray_files(const struct parking *parking)
{
    SCOPED(map) names = {0};
    for (const struct spot *spot = parking->spots; spot; spot = spot->hh.next)
        map_put(&names, map_key_of_string(parked_file_name(&spot->id).text), 1);
    file_remove_unlisted(parking->dir, &names);
}

struct parking *parking_create(struct store *store, struct catalog *catalog, const char *dir,
                               int64_t max_wait_ms, struct error *err)
{
    struct parking *parking = NEW(struct parking);
    *parking = (struct parking){.catalog = catalog, .dir = dir, .max_wait_ms = max_wait_ms};
    if (!file_make_dirs(dir, 0700, err) || !store_each_parked(store, adopt, parking, err)) {
        parking_destroy(parking);
        return NULL;
    }
    remove_stray_files(parking);
    return parking;
}

void parking_destroy(struct parking *parking)
{
    for (struct spot *spot = parking ? parking->spots : NULL, *next; spot; spot = next) {
        next = spot->hh.next;
        remove_spot(parking, spot);
    }
    free(parking);
}

static void await_binaries(struct parking *parking, struct spot *spot, const struct task *task)
{
    spot->affinity = map_key_of_string(task->batch.unwound.host.name).low;
    parking->bytes += task->body.size - spot->bytes;
    spot->bytes = task->body.size;
    spot->announced = true;
    spot->awaited.count = 0;
    ARRAY_EACH (wanted, task->wanted)
        if (wanted->blocks)
            ARRAY_PUSH(spot->awaited, wanted->id);
}

void parking_note(struct parking *parking, const struct task *task)
{
    struct spot *spot = find(parking, &task->id);
    if (task->is_parked && spot) {
        spot->released = false;
        parking->released_count--;
    }
    if (task->outcome == BATCH_PARKED) {
        await_binaries(parking, spot ? spot : add_spot(parking, &task->id), task);
    } else if (task->is_parked && spot && task->outcome == BATCH_FAILED) {
        spot->not_before_ms = clock_monotonic_ms() + RETRY_MS;
    } else if (task->is_parked && spot) {
        parked_file_remove(parking->dir, &task->id);
        remove_spot(parking, spot);
    } else if (task->outcome == BATCH_DUPLICATE && !spot) {
        /* It may have been written out before the store knew it. After a failure the file stays,
         * since a second copy of the batch may be relying on it; the next start removes strays. */
        parked_file_remove(parking->dir, &task->id);
    }
}

static bool still_awaits(const struct parking *parking, struct spot *spot)
{
    while (spot->awaited.count > 0 &&
           !catalog_is_pending(parking->catalog, &spot->awaited.items[spot->awaited.count - 1]))
        spot->awaited.count--;
    return spot->awaited.count > 0;
}

void parking_release(struct parking *parking, void (*submit)(void *context, struct task *task),
                     void *context)
{
    int64_t now_ms = clock_monotonic_ms();
    size_t bytes = parking->bytes, count = parking_count(parking);
    for (struct spot *spot = parking->spots; spot && parking->released_count < MAX_RELEASED;
         spot = spot->hh.next) {
        bool overdue =
            now_ms >= spot->deadline_ms || bytes > MAX_PARKED_BYTES || count > MAX_PARKED_BATCHES;
        if (!spot->released) {
            if (now_ms < spot->not_before_ms || (!overdue && still_awaits(parking, spot)))
                continue;
            spot->released = true;
            parking->released_count++;
            struct task *task = NEW(struct task);
            *task = (struct task){spot->id, spot->affinity, .is_parked = true, .may_wait = !overdue,
                                  .offers_binaries = !overdue && !spot->announced};
            submit(context, task);
        }
        bytes -= spot->bytes;
        count--;
    }
}

size_t parking_count(const struct parking *parking)
{
    return HASH_COUNT(parking->spots);
}
