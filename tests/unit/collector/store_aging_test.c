/* Tests rollups, expiry and sweeping. The tests run one step at a time and choose the time
 * themselves. */
#include "store_fixture.h"

#include "collector/query/export/folded.h"
#include "collector/query/open_source.h"
#include "collector/store/sqlite/stack_pages.h"
#include "collector/store/tables/forwarding_table.h"
#include "collector/store/tables/frame_table.h"
#include "collector/store/tables/receipts.h"
#include "collector/store/tables/sample_rows.h"
#include "collector/store/upkeep/aging.h"
#include "collector/store/upkeep/sweeper.h"

#define MINUTE_START (START_TIME - START_TIME % 60)
#define AGING_TEST(test) cmocka_unit_test_setup_teardown(test, harness_setup, harness_teardown)

/* The parts of the store's writer, which the tests call directly, without the writer thread. */
struct harness {
    struct fixture *f;
    struct db db;
    struct sample_writer writer;
    struct aging aging;
    struct aging_dropped dropped;
};

static int harness_setup(void **state)
{
    struct error err;
    struct harness *b = NEW(struct harness);
    fixture_setup((void **)&b->f);
    close_store(b->f);
    b->db.handle = database_open_writer(b->f->dir, &err);
    DB_RUN(&b->db, "PRAGMA synchronous = OFF");
    sample_writer_init(&b->writer, &b->db, RESOLUTION_S);
    b->aging = (struct aging){&b->db, &b->writer};
    *state = b;
    return 0;
}

static int harness_teardown(void **state)
{
    AUTO_FREE struct harness *b = *state;
    aging_deinit(&b->aging);
    sample_writer_deinit(&b->writer);
    db_deinit(&b->db);
    return fixture_teardown((void **)&b->f);
}

static void commit(struct harness *b)
{
    struct error err;
    sample_writer_flush(&b->writer);
    if (!db_end(&b->db, &err))
        fail_msg("%s", err.text);
}

#define STEP(b, call)              \
    ({                             \
        DB_RUN(&(b)->db, "BEGIN"); \
        bool has_worked_ = (call); \
        commit(b);                 \
        has_worked_;               \
    })

static void store_at(struct harness *b, int64_t time)
{
    b->f->batch.start_time = time;
    if (!b->f->batch.imported)
        b->f->batch.arrival_time = time + RESOLUTION_S;
    DB_RUN(&b->db, "BEGIN");
    sample_writer_add(&b->writer, &b->f->batch);
    commit(b);
}

static void clear_samples(struct fixture *f)
{
    f->batch.samples.count = f->batch.stacks.count = 0;
    f->batch.stack_locations.count = f->batch.locations.count = 0;
}

static bool roll_up(struct harness *b, int64_t width_s, int64_t cutoff)
{
    return STEP(b, aging_roll_up(&b->aging, &(struct store_rollup){width_s, 0}, cutoff));
}

static bool expire(struct harness *b, int64_t cutoff)
{
    return STEP(b, aging_expire(&b->aging, cutoff, &b->dropped));
}

static void sweep(struct harness *b)
{
    struct sweeper sweeper = {&b->db, &b->writer};
    while (STEP(b, sweeper_step(&sweeper)))
        continue;
    sweeper_reset(&sweeper);
}

/* Asserts that the blocks, _samples and _totals agree, and that they refer only to rows that
 * exist. */
static void assert_consistent(struct harness *b)
{
    SCOPED(sample_rows) rows = {0};
    sqlite3_stmt *blocks = DB_QUERY(&b->db, "SELECT entries, bucket_id, event_id FROM _blocks");
    while (db_step(&b->db, blocks))
        sample_rows_unpack(&rows, db_blob(blocks, 0), sqlite3_column_int64(blocks, 1),
                           sqlite3_column_int64(blocks, 2));
    sample_rows_merge(&rows);
    assert_int_equal(DB_RUN(&b->db, "SELECT count(*) FROM samples"), rows.list.count);
    ARRAY_EACH (row, rows.list)
        assert_true(
            DB_RUN(&b->db,
                   "SELECT 1 FROM _samples WHERE (bucket_id, stack_id, series_id, count, weight) = "
                   "(?, ?, ?, ?, ?)",
                   DB_INT(row->keys[SAMPLE_KEY_BUCKET]), DB_INT(row->keys[SAMPLE_KEY_STACK]),
                   DB_INT(row->keys[SAMPLE_KEY_SERIES]), DB_INT(row->count), DB_INT(row->weight)));
    assert_rows(b->f,
                "WITH sums AS (SELECT stack_id, event_id, sum(count), sum(weight) FROM _samples"
                " JOIN _series ON id = series_id GROUP BY 1, 2)"
                " SELECT * FROM (SELECT * FROM sums EXCEPT SELECT * FROM _totals) UNION ALL"
                " SELECT * FROM (SELECT * FROM _totals EXCEPT SELECT * FROM sums)",
                "");
    assert_rows(b->f, "SELECT stack_id FROM _totals EXCEPT SELECT id FROM _stacks", "");
    assert_rows(
        b->f, "SELECT value FROM _stacks, json_each(locations) EXCEPT SELECT id >> 8 FROM _frames",
        "");
    assert_rows(b->f, "SELECT workload_id FROM _series EXCEPT SELECT id FROM _workloads", "");
}

static void rollup_merges_old_buckets_and_late_samples(void **state)
{
    struct harness *b = *state;
    struct fixture *f = b->f;
    add_sample(f, ADD_STACK(f, 0, 1, 2), 0, 100);
    for (int64_t time = MINUTE_START; time < MINUTE_START + 30; time += RESOLUTION_S) {
        f->batch.processes.items[0].pid++;
        f->batch.losses.count = 0;
        ARRAY_PUSH(f->batch.losses, (struct sample_loss){time, 0, "ring_full", 2});
        store_at(b, time);
    }
    f->batch.losses.count = 0;
    const char *samples =
        "SELECT time % 60, duration, pid, thread, comm, count, weight FROM samples ORDER BY 1";

    assert_false(roll_up(b, 60, MINUTE_START + 9));
    assert_true(roll_up(b, 60, MINUTE_START + 20));
    assert_false(roll_up(b, 60, MINUTE_START + 20));
    assert_rows(f, samples, "0|60|NULL|NULL|app|2|200\n20|10|45|worker|app|1|100\n");
    assert_rows(f, "SELECT time % 60, count FROM losses ORDER BY 1", "0|4\n20|2\n");

    store_at(b, MINUTE_START + 10);
    assert_true(roll_up(b, 60, MINUTE_START + 30));
    assert_rows(f, samples, "0|60|NULL|NULL|app|4|400\n");
    assert_rows(f, "SELECT watched_ms, sampled, (SELECT count(*) FROM _blocks) FROM _coverage",
                "30000|10|1\n");
    assert_consistent(b);
}

static void rollup_as_wide_as_the_resolution_drops_threads(void **state)
{
    struct harness *b = *state;
    add_sample(b->f, ADD_STACK(b->f, 0, 1), 0, 100);
    store_at(b, START_TIME);
    assert_false(roll_up(b, RESOLUTION_S / 2, INT32_MAX));
    assert_true(roll_up(b, RESOLUTION_S, INT32_MAX));
    assert_false(roll_up(b, RESOLUTION_S, INT32_MAX));
    assert_rows(b->f, "SELECT duration, pid, count FROM samples", "10|NULL|1\n");
}

static void a_large_bucket_is_consistent_after_each_step(void **state)
{
    struct harness *b = *state;
    struct fixture *f = b->f;
    for (uint64_t i = 0; i < 12000; i++)
        add_sample(f, ADD_STACK(f, 0, i % 100, 1000 + i / 100), 0, i);
    for (int i = 0; i < 4; i++)
        store_at(b, START_TIME);

    assert_true(roll_up(b, 60, INT32_MAX));
    assert_rows(f, "SELECT duration, sum(count) FROM samples GROUP BY 1", "10|12000\n60|36000\n");
    assert_consistent(b);
    assert_true(roll_up(b, 60, INT32_MAX));
    assert_true(expire(b, INT32_MAX));
    assert_rows(f, "SELECT duration, sum(count) FROM samples", "60|12000\n");
    assert_consistent(b);
    assert_true(expire(b, INT32_MAX));
    assert_int_equal(b->dropped.samples, 48000);
    assert_int_equal(b->dropped.buckets, 1);
}

static void recordings_age_from_their_import(void **state)
{
    struct harness *b = *state;
    add_sample(b->f, ADD_STACK(b->f, 0, 1), 0, 100);
    b->f->batch.imported = true;
    store_at(b, 1000);
    int64_t incoming_file = b->f->batch.arrival_time;
    assert_false(expire(b, incoming_file));
    assert_true(roll_up(b, 60, incoming_file + 1));
    assert_false(expire(b, incoming_file));
    assert_true(expire(b, incoming_file + 1));
}

static void eviction_takes_the_oldest_and_spares_the_last(void **state)
{
    struct harness *b = *state;
    add_sample(b->f, ADD_STACK(b->f, 0, 1), 0, 100);
    for (int64_t i = 3; i >= 0; i--)
        store_at(b, START_TIME + i * RESOLUTION_S);
    assert_true(STEP(b, aging_evict(&b->aging, 1, &b->dropped)));
    assert_rows(b->f, "SELECT min(time) % 100 FROM samples", "10\n");
    assert_true(STEP(b, aging_evict(&b->aging, GIB, &b->dropped)));
    assert_false(STEP(b, aging_evict(&b->aging, GIB, &b->dropped)));
    assert_rows(b->f, "SELECT time % 100 FROM samples", "30\n");
}

static void eviction_keeps_the_unsent_coverage_of_remaining_buckets(void **state)
{
    struct harness *b = *state;
    forwarding_apply(&b->db, &(struct forwarding_update){FORWARDING_ON});
    add_sample(b->f, ADD_STACK(b->f, 0, 1), 0, 100);
    b->f->batch.imported = true;
    for (int64_t i = 0; i < 3; i++)
        store_at(b, START_TIME + i * RESOLUTION_S);
    assert_true(STEP(b, aging_evict(&b->aging, 1, &b->dropped)));
    assert_int_equal(b->dropped.unsent_samples, 1);
    assert_rows(b->f, "SELECT time % 100 FROM _outbox ORDER BY 1", "10\n20\n");
}

/* Returns all stored samples as folded stacks. The caller frees the text. */
static char *read_folded(const struct fixture *f)
{
    struct error err;
    OWNED(source) source = source_create(&(struct source_address){f->dir}, &err);
    SCOPED(profile) profile = {0};
    if (!source_profile(source, &(struct profile_request){&(struct filter){0}}, &profile, &err))
        fail_msg("%s", err.text);
    char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);
    folded_write(&profile, (struct folded_settings){.weights = true}, out);
    fclose(out);
    return text;
}

static void assert_pages_agree(struct fixture *f)
{
    AUTO_FREE char *with_pages = read_folded(f);
    execute(f, "UPDATE _stack_pages SET page = page + 100");
    AUTO_FREE char *from_rows = read_folded(f);
    execute(f, "UPDATE _stack_pages SET page = page - 100");
    assert_true(strlen(from_rows) > STACK_PAGE_IDS && strcmp(with_pages, from_rows) == 0);
}

static void stack_pages_match_their_rows_and_are_deleted_with_them(void **state)
{
    struct harness *b = *state;
    for (uint64_t number = 1, bucket = 0; bucket < 3; bucket++) {
        clear_samples(b->f);
        for (; number < (bucket + 1) * STACK_PAGE_IDS * 2 / 5; number++) {
            /* The offsets are the number's digits in base 7, so that some stacks are the outer part
             * of others. */
            uint64_t offsets[8];
            size_t depth = 0;
            for (uint64_t rest = number; rest > 0; rest /= 7)
                offsets[depth++] = rest % 7;
            add_sample(b->f, add_stack(b->f, 0, offsets, depth), 0, number);
            b->f->batch.stacks.items[b->f->batch.stacks.count - 1].ending = number % 5 / 2;
        }
        store_at(b, START_TIME + (int64_t)bucket * RESOLUTION_S);
    }
    assert_rows(b->f, "SELECT page, stacks FROM _stack_pages", "0|32767\n");
    assert_pages_agree(b->f);

    while (expire(b, START_TIME + RESOLUTION_S))
        continue;
    assert_pages_agree(b->f);
    sweep(b);
    assert_rows(b->f,
                "SELECT stacks = (SELECT count(*) FROM _stacks WHERE id < 32768) FROM _stack_pages",
                "1\n");
    assert_pages_agree(b->f);

    while (expire(b, INT32_MAX))
        continue;
    sweep(b);
    assert_rows(b->f, "SELECT page FROM _stack_pages", "");
}

static void name_location(struct harness *b, const char *function)
{
    struct naming naming = {.binary_row = 1};
    ARRAY_PUSH(naming.locations, (struct named_location){.id = 1, .frame_count = 1});
    ARRAY_PUSH(naming.frames, (struct frame){.function = function, .file = function});
    frame_table_rename(&b->db, &naming);
    ARRAY_FREE(naming.locations);
    ARRAY_FREE(naming.frames);
}

static void a_name_that_is_reused_during_a_sweep_is_kept(void **state)
{
    struct harness *b = *state;
    add_sample(b->f, ADD_STACK(b->f, 0, 1), 0, 100);
    store_at(b, START_TIME);
    for (int moment = 0; moment < 4; moment++) {
        name_location(b, "old");
        name_location(b, "new");
        struct sweeper sweeper = {&b->db, &b->writer};
        for (int step = 0; STEP(b, sweeper_step(&sweeper)); step++)
            if (step == moment)
                name_location(b, "old");
        sweeper_reset(&sweeper);
        assert_rows(b->f, "SELECT function, file FROM stack_frames", "old|old\n");
        sweep(b);
        assert_rows(b->f, "SELECT name FROM _functions UNION ALL SELECT path FROM _source_files",
                    "old\nold\n");
    }
}

static void swept_rows_are_stored_again_when_they_reappear(void **state)
{
    struct harness *b = *state;
    struct fixture *f = b->f;
    ARRAY_PUSH(f->batch.binaries, (struct binary_ref){CODE_JIT_FUNCTION, .name = "f"});
    add_sample(f, ADD_STACK(f, 0, 1, 2), 0, 100);
    add_sample(f, ADD_STACK(f, 1, 1), 0, 50);
    store_at(b, START_TIME);
    assert_true(expire(b, INT32_MAX));
    sweep(b);
    assert_rows(f,
                "SELECT 1 FROM _stacks UNION SELECT 2 FROM _locations UNION SELECT 3 FROM _frames"
                " UNION SELECT 4 FROM _functions UNION SELECT 5 FROM _series"
                " UNION SELECT 6 FROM _workloads UNION SELECT 7 FROM _binaries WHERE last_location",
                "");

    /* The namer delivers a name for a location that was swept while it was working. */
    name_location(b, "late");
    assert_rows(f, "SELECT * FROM _frames", "");

    store_at(b, START_TIME);
    assert_rows(f, "SELECT comm, folded FROM samples JOIN stacks USING (stack_id) ORDER BY 2",
                "app|app+0x2;app+0x1\napp|f\n");
}

static void any_order_of_steps_keeps_the_totals_right(void **state)
{
    struct harness *b = *state;
    struct fixture *f = b->f;
    static const char *const names[] = {"a", "b", "c", "d", "e"};
    unsigned seed = 5;
    uint64_t stored = 0;
    struct sweeper sweeper = {&b->db, &b->writer};
    for (int64_t now = START_TIME; now < START_TIME + 1000; now += 5) {
        clear_samples(f);
        f->batch.host.name = names[rand_r(&seed) % 2];
        f->batch.processes.items[0].comm = names[rand_r(&seed) % 5];
        f->batch.processes.items[0].pid = (uint32_t)rand_r(&seed) % 3;
        uint32_t stack = ADD_STACK(f, 0, rand_r(&seed) % 10, rand_r(&seed) % 10);
        for (int i = rand_r(&seed) % 3; i >= 0; i--, stored++)
            add_sample(f, stack, (uint32_t)rand_r(&seed) % RESOLUTION_S, (uint64_t)rand_r(&seed));
        store_at(b, now - rand_r(&seed) % 50);

        if (rand_r(&seed) % 3 == 0)
            roll_up(b, rand_r(&seed) % 2 ? 20 : 40, now - 20);
        if (rand_r(&seed) % 5 == 0)
            expire(b, now - 40);
        if (!STEP(b, sweeper_step(&sweeper))) {
            sweeper_reset(&sweeper);
        }
        assert_consistent(b);
        assert_int_equal(DB_RUN(&b->db, "SELECT sum(count) FROM samples"),
                         stored - b->dropped.samples);
        assert_int_equal(DB_RUN(&b->db, "SELECT sum(sampled) FROM coverage"),
                         stored - b->dropped.samples);
    }
    sweeper_reset(&sweeper);
    assert_true(b->dropped.samples > stored / 2);
}

static void old_receipts_are_forgotten_unless_parked(void **state)
{
    struct db *db = &((struct harness *)*state)->db;
    struct batch_id stored = {{{1}}, 1}, parked = {{{2}}, 1};
    assert_true(receipts_add(db, &stored) && receipts_park(db, &parked, NULL));
    assert_false(receipts_expire(db, START_TIME));
    assert_true(receipts_expire(db, INT64_MAX));
    assert_true(receipts_add(db, &stored));
    assert_false(receipts_add(db, &parked));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        AGING_TEST(rollup_merges_old_buckets_and_late_samples),
        AGING_TEST(rollup_as_wide_as_the_resolution_drops_threads),
        AGING_TEST(a_large_bucket_is_consistent_after_each_step),
        AGING_TEST(recordings_age_from_their_import),
        AGING_TEST(eviction_takes_the_oldest_and_spares_the_last),
        AGING_TEST(eviction_keeps_the_unsent_coverage_of_remaining_buckets),
        AGING_TEST(swept_rows_are_stored_again_when_they_reappear),
        AGING_TEST(stack_pages_match_their_rows_and_are_deleted_with_them),
        AGING_TEST(a_name_that_is_reused_during_a_sweep_is_kept),
        AGING_TEST(any_order_of_steps_keeps_the_totals_right),
        AGING_TEST(old_receipts_are_forgotten_unless_parked),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
