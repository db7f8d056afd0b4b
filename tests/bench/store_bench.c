/* Feeds the real writer a synthetic fleet's batches, then times queries over the result.
 *
 * Usage: store_bench NEW_DIRECTORY [ROWS [PERCENT_OF_NEW_STACKS]] */
#include <inttypes.h>
#include <math.h>
#include <semaphore.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

#include "collector/store/block.h"
#include "collector/store/database.h"
#include "collector/store/store.h"
#include "shared/clock.h"
#include "shared/log.h"
#include "shared/units.h"

enum {
    HOSTS = 1000,
    THREADS = 16,
    THREADS_PER_PROCESS = 4,
    BINARIES = 50,
    LOCATIONS = 200000,
    DEPTH = 25,
    DEPTH_PER_CALLER_GROUP = 5,
    BATCH_SAMPLES = 500,
    BATCH_SECONDS = 10,
    BATCHES_IN_FLIGHT = 256,
    START_TIME = 1700000000,
    PERIOD_NS = 52631579,
};

struct slot {
    struct store_job job;
    struct unwound_batch batch;
    char host[16];
};

static struct slot slots[BATCHES_IN_FLIGHT];
static sem_t free_slots;
static uint64_t stacks_made, draws;
static uint64_t new_percent = 60;

/* The finalizer of splitmix64. */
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

/* Below limit, and as likely in each decade as in the next: a few hot values and a long tail. */
static uint64_t skewed(uint64_t random, uint64_t limit)
{
    return (uint64_t)pow((double)limit, (double)(random >> 11) * 0x1p-53) - 1;
}

/* A stack is a function of its number. Stacks share runs of callers, and differ in the leaves. */
static void add_stack(struct unwound_batch *batch, struct map *location_indexes, uint64_t number)
{
    ARRAY_PUSH(batch->stacks, (struct unwound_stack){batch->frames.count, DEPTH, WIRE_METHOD_DWARF,
                                                     ENDING_COMPLETE});
    for (uint64_t depth = 0; depth < DEPTH; depth++) {
        uint64_t group = depth / DEPTH_PER_CALLER_GROUP;
        uint64_t variant = skewed(mix(number * DEPTH + group + 1), (LOCATIONS / 5) >> (2 * group));
        uint64_t location = mix(variant * DEPTH + depth + 1) % LOCATIONS;
        if (depth == 0)
            location = mix(number + 1) % LOCATIONS;
        uint64_t *index = map_slot(location_indexes, MAP_KEY(location, 0));
        if (!*index) {
            ARRAY_PUSH(batch->locations,
                       (struct unwound_location){location * 16, location % BINARIES, true});
            *index = batch->locations.count;
        }
        ARRAY_PUSH(batch->frames, *index - 1);
    }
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
    struct unwound_batch *batch = &slot->batch;
    batch->host = (struct unwound_host){slot->host, "x86_64", "6.1.0", "Xeon", "0.1.0", 16};
    batch->seconds = BATCH_SECONDS;
    ARRAY_PUSH(batch->events, (struct unwound_event){"cpu-clock", 19});
    for (uint32_t i = 0; i < COUNT_OF(names); i++)
        ARRAY_PUSH(batch->processes, (struct unwound_process){
                                         100 + i, "{\"zone\":\"a\"}", "/system.slice/app.service",
                                         "app.service", "", "/usr/bin/app", names[i]});
    for (uint32_t i = 0; i < THREADS; i++)
        ARRAY_PUSH(batch->threads, (struct unwound_thread){i / THREADS_PER_PROCESS,
                                                           names[i % THREADS_PER_PROCESS], ""});
    for (uint32_t i = 0; i < BINARIES; i++)
        ARRAY_PUSH(batch->binaries,
                   (struct unwound_binary){WIRE_BINARY_ELF, {20, {i}}, "/usr/lib/libapp.so"});
    slot->job = (struct store_job){STORE_JOB_SAMPLES, .batch = batch, .done = finish};
}

static void fill_slot(struct slot *slot, uint64_t number)
{
    static struct map stack_indexes, location_indexes;
    map_clear(&stack_indexes);
    map_clear(&location_indexes);

    struct unwound_batch *batch = &slot->batch;
    uint32_t host = number % HOSTS;
    snprintf(slot->host, sizeof(slot->host), "host%" PRIu32, host);
    memcpy(slot->job.id.run.bytes, &host, sizeof(host));
    slot->job.id.sequence = number / HOSTS;
    batch->arrival_time = batch->start_time =
        START_TIME + (int64_t)(number / HOSTS) * BATCH_SECONDS;
    batch->locations.count = batch->frames.count = batch->stacks.count = batch->samples.count = 0;

    for (int i = 0; i < BATCH_SAMPLES; i++) {
        bool is_new = stacks_made < 2 || draw() % 100 < new_percent;
        uint64_t stack = is_new ? stacks_made++ : skewed(draw(), stacks_made);
        uint64_t *index = map_slot(&stack_indexes, MAP_KEY(stack, 0));
        if (!*index) {
            add_stack(batch, &location_indexes, stack);
            *index = batch->stacks.count;
        }
        ARRAY_PUSH(batch->samples, (struct unwound_sample){PERIOD_NS, draw() % BATCH_SECONDS,
                                                           draw() % THREADS, 0, *index - 1});
    }
}

/* The process has two threads, so what this one did not use was the writer's. */
static int64_t writer_cpu_ns(void)
{
    return clock_read_ns(CLOCK_PROCESS_CPUTIME_ID) - clock_read_ns(CLOCK_THREAD_CPUTIME_ID);
}

/* Stores the batches first to end, and returns the writer's CPU microseconds a sample. */
static double feed(struct store *store, uint64_t first, uint64_t end)
{
    int64_t start_ns = writer_cpu_ns();
    /* Bursts keep the writer's queue full, as it is when the writer is the bottleneck. */
    for (uint64_t number = first; number < end;) {
        size_t count = MIN(end - number, BATCHES_IN_FLIGHT);
        for (size_t i = 0; i < count; i++)
            fill_slot(&slots[i], number++);
        for (size_t i = 0; i < count; i++)
            store_submit(store, &slots[i].job);
        for (size_t i = 0; i < count; i++)
            sem_wait(&free_slots);
    }
    return (double)(writer_cpu_ns() - start_ns) / 1e3 / (double)((end - first) * BATCH_SAMPLES);
}

static sqlite3_stmt *prepare(sqlite3 *db, const char *sql)
{
    sqlite3_stmt *query = NULL;
    if (sqlite3_prepare_v2(db, sql, -1, &query, NULL) != SQLITE_OK) {
        log_error("%s: %s", sql, sqlite3_errmsg(db));
        exit(1);
    }
    return query;
}

/* Adds up the first column. */
static uint64_t sum_rows(sqlite3 *db, const char *sql)
{
    sqlite3_stmt *query = prepare(db, sql);
    uint64_t sum = 0;
    while (sqlite3_step(query) == SQLITE_ROW)
        sum += (uint64_t)sqlite3_column_int64(query, 0);
    sqlite3_finalize(query);
    return sum;
}

/* Counts by stack, as a report does, and adds up the counts. */
static uint64_t sum_blocks(sqlite3 *db, const char *sql)
{
    uint64_t stack_count = sum_rows(db, "SELECT max(id) FROM _stacks") + 1, sum = 0;
    AUTO_FREE uint64_t *counts = NEW_ARRAY(uint64_t, stack_count);
    sqlite3_stmt *query = prepare(db, sql);
    while (sqlite3_step(query) == SQLITE_ROW) {
        const void *bytes = sqlite3_column_blob(query, 0);
        struct cursor block = cursor_over(bytes, (size_t)sqlite3_column_bytes(query, 0));
        for (struct block_group group; block_next_group(&block, &group);)
            while (block_next_entry(&group))
                counts[group.stack_id] += group.count;
    }
    sqlite3_finalize(query);
    for (uint64_t i = 0; i < stack_count; i++)
        sum += counts[i];
    return sum;
}

static double time_query(sqlite3 *db, const char *title, uint64_t (*run)(sqlite3 *, const char *),
                         const char *sql)
{
    int64_t start_ns = clock_read_ns(CLOCK_THREAD_CPUTIME_ID);
    uint64_t sum = run(db, sql);
    double ms = (double)(clock_read_ns(CLOCK_THREAD_CPUTIME_ID) - start_ns) / 1e6;
    printf("%-34s %9.2f ms CPU   (sum %" PRIu64 ")\n", title, ms, sum);
    return ms;
}

static void report_queries(sqlite3 *db, uint64_t samples)
{
    uint64_t bytes = sum_rows(db, "SELECT page_count * page_size"
                                  " FROM pragma_page_count, pragma_page_size");
    printf("%" PRIu64 " samples, %" PRIu64 " rows, %" PRIu64 " stacks, %.1f bytes a sample\n",
           samples, sum_rows(db, "SELECT count(*) FROM _samples"),
           sum_rows(db, "SELECT max(id) FROM _stacks"), (double)bytes / (double)samples);
    time_query(db, "one bucket of time", sum_rows,
               "SELECT sum(count) FROM samples WHERE time BETWEEN 1700000000 AND 1700000009");
    time_query(db, "one stack_id in samples", sum_rows,
               "SELECT count FROM samples WHERE stack_id = 1000");
    time_query(db, "one stack_id in stack_frames", sum_rows,
               "SELECT depth, * FROM stack_frames WHERE stack_id = 1000");
    double plain = time_query(db, "GROUP BY stack_id", sum_rows,
                              "SELECT sum(count) FROM _samples GROUP BY stack_id");
    double packed =
        time_query(db, "the same from blocks", sum_blocks, "SELECT entries FROM _blocks");
    printf("blocks are %.1f times faster\n", plain / packed);
}

int main(int argc, char **argv)
{
    log_init("store_bench");
    struct error err;
    uint64_t rows = 10000000;
    if (argc < 2 || argc > 4 || argv[1][0] == '-' || access(argv[1], F_OK) == 0) {
        log_error("usage: store_bench NEW_DIRECTORY [ROWS [PERCENT_OF_NEW_STACKS]]");
        return 2;
    }
    if ((argc > 2 && !units_parse_count(argv[2], 100000, UINT32_MAX, &rows, &err)) ||
        (argc > 3 && !units_parse_count(argv[3], 0, 100, &new_percent, &err)))
        return error_report(&err);
    struct store *store = store_create(&(struct store_settings){argv[1], BATCH_SECONDS}, &err);
    if (!store)
        return error_report(&err);

    sem_init(&free_slots, 0, 0);
    for (size_t i = 0; i < COUNT_OF(slots); i++)
        prepare_slot(&slots[i]);
    uint64_t tenth = rows / BATCH_SAMPLES / 10;
    for (uint64_t i = 0; i < 10; i++)
        printf("writer CPU up to %3" PRIu64 "%% of the size %9.2f us a sample\n", (i + 1) * 10,
               feed(store, i * tenth, (i + 1) * tenth));
    store_destroy(store);
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    printf("peak memory, batches included: %ld MiB\n", usage.ru_maxrss / 1024);

    sqlite3 *db = database_open_reader(argv[1], &err);
    if (!db)
        return error_report(&err);
    report_queries(db, tenth * 10 * BATCH_SAMPLES);
    sqlite3_close(db);
    return 0;
}
