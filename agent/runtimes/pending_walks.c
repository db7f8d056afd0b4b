#include "agent/runtimes/pending_walks.h"

/* The longest time between a walk and its sample. It is usually a few microseconds. */
#define MAX_DISTANCE_NS 250000
/* No later sample of the thread can follow a walk this closely. */
#define SAME_INSTANT_NS 1000
#define MAX_BYTES (32 * MIB)
#define AVERAGED_WALKS 16
#define SHORT_WALK_NS 20000

/* A walk's number is its index plus one. */
struct pending_walk {
    uint32_t offset, size; /* In `records`. */
    uint32_t next;         /* The number of the same thread's next walk, or 0. */
    bool is_taken;
};

void pending_walks_deinit(struct pending_walks *pending)
{
    buffer_deinit(&pending->records);
    ARRAY_FREE(pending->walks);
    map_deinit(&pending->threads);
}

static struct walk_record *record_of(const struct pending_walks *pending,
                                     const struct pending_walk *walk)
{
    return (struct walk_record *)(pending->records.data + walk->offset);
}

/* Adds the record at the end of `records` to the lists. */
static void link_walk(struct pending_walks *pending, size_t size, bool is_taken)
{
    struct pending_walk walk = {.offset = (uint32_t)(pending->records.size - size),
                                .size = (uint32_t)size,
                                .is_taken = is_taken};
    ARRAY_PUSH(pending->walks, walk);
    uint64_t *ends = map_slot(&pending->threads, MAP_KEY(0, record_of(pending, &walk)->tid));
    uint64_t number = pending->walks.count, first = *ends >> 32;
    if (first)
        pending->walks.items[(uint32_t)*ends - 1].next = (uint32_t)number;
    *ends = (first ? first : number) << 32 | number;
}

/* A hypervisor can stop the CPU during a walk, so no single walk counts for much. */
static void note_duration(struct pending_walks *pending, const struct walk_record *record)
{
    uint64_t duration_ns =
        MIN(record->end_ns - record->start_ns, 3 * pending->typical_ns + SHORT_WALK_NS);
    pending->typical_ns =
        ((AVERAGED_WALKS - 1) * pending->typical_ns + duration_ns) / AVERAGED_WALKS;
}

void pending_walks_add(struct pending_walks *pending, struct cursor record)
{
    if (pending->records.size > MAX_BYTES)
        return;
    buffer_append(&pending->records, record.at, record.left);
    link_walk(pending, record.left, false);
    note_duration(pending, record_of(pending, &pending->walks.items[pending->walks.count - 1]));
}

static uint64_t distance_ns(const struct walk_record *record, uint64_t time_ns)
{
    if (time_ns < record->start_ns)
        return record->start_ns - time_ns;
    return time_ns - MIN(time_ns, record->end_ns);
}

/* Returns whether no sample from this time on can take the walk.
 *
 * A sample whose own walk is missing may take the next sample's. That one must still be able to
 * take it too, or else every later sample of a fast series would take its successor's. */
static bool is_past(const struct pending_walks *pending, const struct pending_walk *walk,
                    uint64_t time_ns)
{
    uint64_t reach_ns = walk->is_taken ? SAME_INSTANT_NS : MAX_DISTANCE_NS;
    return record_of(pending, walk)->end_ns + reach_ns < time_ns;
}

struct walk_record *pending_walks_take(struct pending_walks *pending, uint32_t tid,
                                       uint64_t time_ns)
{
    uint64_t ends = map_get(&pending->threads, MAP_KEY(0, tid));
    if (ends >> 32 == 0)
        return NULL;
    struct pending_walk *walk = &pending->walks.items[(ends >> 32) - 1];
    while (walk->next) {
        struct pending_walk *next = &pending->walks.items[walk->next - 1];
        if (!is_past(pending, walk, time_ns) && distance_ns(record_of(pending, next), time_ns) >
                                                    distance_ns(record_of(pending, walk), time_ns))
            break;
        walk = next;
    }
    uint64_t first = (uint64_t)(walk - pending->walks.items) + 1;
    map_put(&pending->threads, MAP_KEY(0, tid), first << 32 | (uint32_t)ends);
    if (is_past(pending, walk, time_ns) ||
        distance_ns(record_of(pending, walk), time_ns) > MAX_DISTANCE_NS)
        return NULL;
    walk->is_taken = true;
    return record_of(pending, walk);
}

void pending_walks_expire(struct pending_walks *pending, uint64_t time_ns)
{
    size_t count = pending->walks.count;
    if (count == 0)
        return;
    pending->walks.count = pending->records.size = 0;
    map_clear(&pending->threads);
    for (size_t i = 0; i < count; i++) {
        struct pending_walk walk = pending->walks.items[i];
        const struct walk_record *record = record_of(pending, &walk);
        if (is_past(pending, &walk, time_ns))
            continue;
        memmove(pending->records.data + pending->records.size, record, walk.size);
        pending->records.size += walk.size;
        link_walk(pending, walk.size, walk.is_taken);
    }
}
