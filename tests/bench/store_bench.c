/* Measures the store's writer. It grows a data directory of real recordings into the database of a
 * large fleet, and prints the writer's CPU time for each sample as JSON.
 *
 * Usage: store_bench DIRECTORY ROWS
 *
 * Each set of labels in the directory is one workload, and the simulated hosts are spread over the
 * workloads. To make a new sample, the program cuts a recorded stack at a random frame, and
 * replaces the inner part with that of another stack that passes through the same location. New
 * stacks therefore keep appearing, and they share frames as real stacks do. */
#include <inttypes.h>
#include <semaphore.h>
#include <stdio.h>

#include "collector/store/sqlite/database.h"
#include "collector/store/sqlite/db.h"
#include "collector/store/sqlite/stack_row.h"
#include "collector/store/store.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"
#include "shared/options/units.h"

enum {
    HOSTS = 1000,
    ZONES = 3,
    THREADS = 16,
    THREADS_PER_PROCESS = 4,
    BATCH_ROWS = 500,
    BATCH_SECONDS = 10,
    BATCHES_IN_FLIGHT = 250,
    START_TIME = 1700000000,
    PERIOD_NS = 52631579,
};

struct slot {
    struct store_job job;
    struct sample_batch batch;
    char host[16], service[32], labels[32];
};

/* A recorded stack, and one frame in it. */
struct place {
    uint32_t first_frame, depth, level; /* The frame's level counts from the leaf. */
    uint8_t method, ending;
};

struct workload {
    ARRAY(struct place) samples;
    ARRAY(struct place) frames; /* The frames of all the samples, sorted by location. */
};

static ARRAY(struct binary_ref) binaries; /* Indexed by row id. */
static ARRAY(struct location) locations;  /* Indexed by row id. */
static ARRAY(uint32_t) recorded_frames;
static ARRAY(struct workload) workloads;

static struct slot slots[BATCHES_IN_FLIGHT];
static sem_t free_slots;
static uint64_t draws, sample_count;

/* Scrambles the bits of x, with the finalizer of splitmix64. */
static uint64_t mix(uint64_t x)
{
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
}

static uint64_t draw(void)
{
    return mix(++draws);
}

static void read_locations(struct db *db)
{
    sqlite3_stmt *rows = DB_QUERY(db, "SELECT id, kind, build_id, path FROM _binaries");
    while (db_step(db, rows)) {
        struct binary_ref binary = {sqlite3_column_int(rows, 1),
                                    .name = string_copy(db_text(rows, 3))};
        binary_id_parse(&binary.id, db_text(rows, 2));
        while (binaries.count <= (size_t)sqlite3_column_int64(rows, 0))
            ARRAY_PUSH(binaries, binary);
    }
    rows = DB_QUERY(db, "SELECT id, address, binary_id, is_return FROM _locations ORDER BY id");
    while (db_step(db, rows))
        while (locations.count <= (size_t)sqlite3_column_int64(rows, 0))
            ARRAY_PUSH(locations,
                       (struct location){sqlite3_column_int64(rows, 1), sqlite3_column_int(rows, 2),
                                         sqlite3_column_int(rows, 3)});
}

static uint32_t location_at(const struct place *place)
{
    return recorded_frames.items[place->first_frame + place->level];
}

static int compare_locations(const void *left, const void *right)
{
    return COMPARE(location_at(left), location_at(right));
}

static void read_workloads(struct db *db)
{
    sqlite3_stmt *rows = DB_QUERY(
        db, "SELECT dense_rank() OVER (ORDER BY labels), locations, method, ending, sum(count)"
            " FROM samples JOIN _stacks ON id = stack_id GROUP BY labels, id ORDER BY labels");
    while (db_step(db, rows)) {
        if (workloads.count < (size_t)sqlite3_column_int(rows, 0))
            ARRAY_PUSH(workloads, (struct workload){0});
        struct workload *workload = &workloads.items[workloads.count - 1];
        struct place place = {recorded_frames.count, 0, 0, sqlite3_column_int(rows, 2),
                              sqlite3_column_int(rows, 3)};
        const char *text = db_text(rows, 1);
        for (uint64_t id; stack_row_next(&text, &id); place.depth++)
            ARRAY_PUSH(recorded_frames, id);
        for (int i = 0; i < sqlite3_column_int(rows, 4); i++) {
            ARRAY_PUSH(workload->samples, place);
            for (struct place frame = place; frame.level < place.depth; frame.level++)
                ARRAY_PUSH(workload->frames, frame);
        }
    }
    ARRAY_EACH (workload, workloads)
        ARRAY_SORT(workload->frames, compare_locations);
}

static size_t count_before(const struct workload *workload, uint32_t location)
{
    size_t low = 0;
    for (size_t high = workload->frames.count; low < high;) {
        size_t middle = (low + high) / 2;
        if (location_at(&workload->frames.items[middle]) < location)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void add_frames(struct sample_batch *batch, struct map *indexes, const uint32_t *ids,
                       size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint64_t *index = map_slot(indexes, MAP_KEY(ids[i], 0));
        if (!*index) {
            ARRAY_PUSH(batch->locations, locations.items[ids[i]]);
            *index = batch->locations.count;
        }
        ARRAY_PUSH(batch->stack_locations, *index - 1);
    }
}

static uint32_t draw_stack(struct sample_batch *batch, const struct workload *workload,
                           struct map *location_indexes, struct map *stack_indexes)
{
    struct place outer = workload->samples.items[draw() % workload->samples.count];
    outer.level = draw() % outer.depth;
    size_t first = count_before(workload, location_at(&outer));
    size_t end = count_before(workload, location_at(&outer) + 1);
    struct place inner = workload->frames.items[first + draw() % MAX(end - first, 1)];

    struct stack stack = {batch->stack_locations.count, inner.level + outer.depth - outer.level,
                          outer.method, outer.ending};
    add_frames(batch, location_indexes, recorded_frames.items + inner.first_frame, inner.level);
    add_frames(batch, location_indexes, recorded_frames.items + outer.first_frame + outer.level,
               outer.depth - outer.level);
    uint64_t *index =
        map_slot(stack_indexes, map_key_of_bytes(batch->stack_locations.items + stack.first,
                                                 stack.depth * sizeof(uint32_t)));
    if (*index) {
        batch->stack_locations.count = stack.first;
    } else {
        ARRAY_PUSH(batch->stacks, stack);
        *index = batch->stacks.count;
    }
    return *index - 1;
}

static void finish(struct store_job *job, enum store_outcome outcome)
{
    (void)job;
    if (outcome != STORE_DONE) {
        log_error("a batch was not stored");
        _Exit(1);
    }
    sem_post(&free_slots);
}

static void prepare_slot(struct slot *slot)
{
    static const char *const names[] = {"server", "worker", "proxy", "cache"};
    struct sample_batch *batch = &slot->batch;
    batch->host = (struct sampled_host){slot->host, "x86_64", "6.1.0", "Xeon", "0.1.0", 16};
    batch->seconds = BATCH_SECONDS;
    ARRAY_PUSH(batch->events, (struct sampled_event){event_type_of("cpu-clock"), 19});
    for (uint32_t i = 0; i < COUNT_OF(names); i++)
        ARRAY_PUSH(batch->processes,
                   (struct sampled_process){100 + i, slot->labels, "/system.slice/app.service",
                                            slot->service, "", "/usr/bin/app", names[i]});
    for (uint32_t i = 0; i < THREADS; i++)
        ARRAY_PUSH(batch->threads, (struct sampled_thread){i / THREADS_PER_PROCESS,
                                                           names[i % THREADS_PER_PROCESS], ""});
    batch->binaries.items = binaries.items;
    batch->binaries.count = binaries.count;
    slot->job = (struct store_job){STORE_JOB_SAMPLES, .batch = batch, .done = finish};
}

static void fill_slot(struct slot *slot, uint64_t number)
{
    static struct map stack_indexes, location_indexes, rows;
    map_clear(&rows);
    map_clear(&stack_indexes);
    map_clear(&location_indexes);

    struct sample_batch *batch = &slot->batch;
    uint32_t host = number % HOSTS;
    snprintf(slot->host, sizeof(slot->host), "host%" PRIu32, host);
    size_t workload = host % workloads.count;
    snprintf(slot->service, sizeof(slot->service), "service%zu", workload);
    snprintf(slot->labels, sizeof(slot->labels), "{\"zone\":\"%c\"}", 'a' + host % ZONES);
    memcpy(slot->job.id.run.bytes, &host, sizeof(host));
    slot->job.id.sequence = number / HOSTS;
    batch->arrival_time = batch->start_time =
        START_TIME + (int64_t)(number / HOSTS) * BATCH_SECONDS;
    batch->locations.count = batch->stack_locations.count = batch->stacks.count =
        batch->samples.count = 0;

    while (rows.count < BATCH_ROWS) {
        uint32_t stack =
            draw_stack(batch, &workloads.items[workload], &location_indexes, &stack_indexes);
        uint32_t thread = draw() % THREADS;
        map_put(&rows, MAP_KEY(stack, thread), 1);
        ARRAY_PUSH(batch->samples,
                   (struct sample){PERIOD_NS, draw() % BATCH_SECONDS, thread, 0, stack});
        sample_count++;
    }
}

/* The process has only two threads, so the CPU time that this thread did not use is the
 * writer's. */
static int64_t writer_cpu_ns(void)
{
    return clock_read_ns(CLOCK_PROCESS_CPUTIME_ID) - clock_read_ns(CLOCK_THREAD_CPUTIME_ID);
}

/* Stores the batches numbered from first up to end. Returns the writer's CPU time in microseconds
 * for each sample. */
static double feed(struct store *store, uint64_t first, uint64_t end)
{
    int64_t start_ns = writer_cpu_ns();
    uint64_t samples_before = sample_count;
    /* Submitting in bursts keeps the writer's queue full, as it is when the writer is the
     * bottleneck. */
    for (uint64_t number = first; number < end;) {
        size_t count = MIN(end - number, BATCHES_IN_FLIGHT);
        for (size_t i = 0; i < count; i++)
            fill_slot(&slots[i], number++);
        for (size_t i = 0; i < count; i++)
            store_submit(store, &slots[i].job);
        for (size_t i = 0; i < count; i++)
            sem_wait(&free_slots);
    }
    return (double)(writer_cpu_ns() - start_ns) / 1e3 / (double)(sample_count - samples_before);
}

static bool read_recordings(const char *data_dir, struct error *err)
{
    SCOPED(db) db = {database_open_reader(data_dir, err)};
    if (!db.handle)
        return false;
    DB_RUN(&db, "BEGIN");
    read_locations(&db);
    read_workloads(&db);
    return db_end(&db, err) &&
           (workloads.count > 0 || error_set(err, ERROR_INPUT, "record something there first"));
}

int main(int argc, char **argv)
{
    log_init("store_bench");
    struct error err;
    uint64_t rows = 0;
    if (argc != 3) {
        log_error("usage: store_bench DIRECTORY ROWS");
        return 2;
    }
    if (!units_parse_count(argv[2], 10000, UINT32_MAX, &rows, &err) ||
        !read_recordings(argv[1], &err))
        return log_failure(&err);
    struct store *store = store_create(&(struct store_settings){argv[1], BATCH_SECONDS}, &err);
    if (!store)
        return log_failure(&err);

    sem_init(&free_slots, 0, 0);
    for (size_t i = 0; i < COUNT_OF(slots); i++)
        prepare_slot(&slots[i]);
    uint64_t tenth = rows / BATCH_ROWS / 10;
    for (uint64_t i = 0; i < 10; i++)
        printf("%s%.2f", i ? ", " : "{\"writer_us_by_tenth\": [",
               feed(store, i * tenth, (i + 1) * tenth));
    store_destroy(store);
    printf("], \"samples\": %" PRIu64 "}\n", sample_count);
    return 0;
}
