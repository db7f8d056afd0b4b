/* The parts of the store's writer, which tests call one step at a time, without its thread. */
#pragma once
#include "collector/store/summary/summary.h"
#include "collector/store/tables/forwarding_table.h"
#include "collector/store/upkeep/aging.h"
#include "collector/store/upkeep/sweeper.h"
#include "tests/unit/collector/store_fixture.h"

#define MINUTE_START (START_TIME - START_TIME % 60)
#define HARNESS_TEST(test) cmocka_unit_test_setup_teardown(test, harness_setup, harness_teardown)

struct harness {
    struct fixture *f;
    struct db db;
    struct sample_writer writer;
    struct summary *summary;
    struct sweeper sweeper;
    struct aging aging;
    struct aging_dropped dropped;
};

static inline void start_writer(struct harness *b)
{
    struct error err;
    b->db = (struct db){.handle = database_open_writer(b->f->dir, &err)};
    DB_RUN(&b->db, "PRAGMA synchronous = OFF");
    DB_RUN(&b->db, "BEGIN");
    sample_writer_init(&b->writer, &b->db, RESOLUTION_S);
    stack_table_warm(b->writer.stacks);
    if (!db_end(&b->db, &err))
        fail_msg("%s", err.text);
    b->summary = summary_create(&b->writer);
    b->sweeper = (struct sweeper){&b->db, &b->writer};
    b->aging = (struct aging){&b->db, &b->writer};
}

/* Stops as a crash would, without finishing the summary. */
static inline void stop_writer(struct harness *b)
{
    aging_deinit(&b->aging);
    sweeper_reset(&b->sweeper);
    summary_destroy(b->summary);
    sample_writer_deinit(&b->writer);
    db_deinit(&b->db);
}

static inline void restart_writer(struct harness *b)
{
    stop_writer(b);
    start_writer(b);
}

static inline int harness_setup(void **state)
{
    struct harness *b = NEW(struct harness);
    fixture_setup((void **)&b->f);
    close_store(b->f);
    start_writer(b);
    *state = b;
    return 0;
}

static inline int harness_teardown(void **state)
{
    AUTO_FREE struct harness *b = *state;
    stop_writer(b);
    return fixture_teardown((void **)&b->f);
}

static inline void commit(struct harness *b)
{
    struct error err;
    sample_writer_flush(&b->writer);
    if (!db_end(&b->db, &err))
        fail_msg("%s", err.text);
}

/* Makes a call in a transaction of its own, and returns its result. */
#define STEP(b, call)              \
    ({                             \
        DB_RUN(&(b)->db, "BEGIN"); \
        bool has_worked_ = (call); \
        commit(b);                 \
        has_worked_;               \
    })

static inline void store_at(struct harness *b, int64_t time)
{
    b->f->batch.start_time = time;
    if (!b->f->batch.imported)
        b->f->batch.arrival_time = time + RESOLUTION_S;
    DB_RUN(&b->db, "BEGIN");
    sample_writer_add(&b->writer, &(struct wire_uuid){0}, &b->f->batch);
    commit(b);
}

static inline void clear_samples(struct fixture *f)
{
    f->batch.samples.count = f->batch.stacks.count = 0;
    f->batch.stack_locations.count = f->batch.locations.count = 0;
}

static inline bool roll_up(struct harness *b, int64_t width_s, int64_t cutoff)
{
    return STEP(b, aging_roll_up(&b->aging, width_s, cutoff));
}

static inline bool expire(struct harness *b, int64_t cutoff)
{
    return STEP(b, aging_expire(&b->aging, cutoff, &b->dropped));
}

static inline void summarize(struct harness *b)
{
    struct error err;
    if (!summary_finish(b->summary, &err))
        fail_msg("%s", err.text);
}

/* Takes one step of the sweeper, and returns false if that has ended its pass. */
static inline bool sweep_step(struct harness *b)
{
    bool goes_on = STEP(b, sweeper_step(&b->sweeper));
    if (!goes_on)
        sweeper_reset(&b->sweeper);
    return goes_on;
}

/* Updates the summary, which deletes the unused stacks, and then sweeps in one whole pass. */
static inline void sweep(struct harness *b)
{
    summarize(b);
    sweeper_reset(&b->sweeper);
    while (sweep_step(b))
        continue;
}

#define assert_same_rows(f, left, right)                                                           \
    assert_rows(f,                                                                                 \
                "WITH l AS MATERIALIZED (" left "), r AS MATERIALIZED (" right ")"                 \
                " SELECT * FROM (SELECT 'extra', * FROM l EXCEPT SELECT 'extra', * FROM r)"        \
                " UNION ALL SELECT * FROM (SELECT 'missing', * FROM r EXCEPT SELECT 'missing', * " \
                "FROM l) LIMIT 5",                                                                 \
                "")

/* Asserts that all rows refer only to rows that exist. This holds after every commit. */
static inline void assert_nothing_dangles(struct fixture *f)
{
    assert_rows(f, "SELECT stack_id FROM samples EXCEPT SELECT stack_id FROM stacks", "");
    assert_rows(f,
                "SELECT value FROM stacks JOIN _stack_locations l ON l.id = stack_id,"
                " json_each(locations) EXCEPT SELECT id >> 8 FROM _frames",
                "");
    assert_rows(f,
                "SELECT function_id FROM _frames UNION SELECT name_id FROM _hot_functions"
                " UNION SELECT same_as FROM _functions WHERE same_as"
                " UNION SELECT value FROM _hot_stacks, json_each(names)"
                " UNION SELECT value FROM _old_names, json_each(names)"
                " EXCEPT SELECT id FROM _functions",
                "");
    assert_rows(
        f, "SELECT file_id FROM _functions WHERE file_id EXCEPT SELECT id FROM _source_files", "");
    assert_rows(f, "SELECT series_id FROM _chunks EXCEPT SELECT id FROM _series", "");
    assert_rows(f, "SELECT workload_id FROM _series EXCEPT SELECT id FROM _workloads", "");
    assert_rows(f,
                "SELECT bucket_id FROM _blocks UNION SELECT bucket_id FROM _outbox"
                " EXCEPT SELECT id FROM _buckets",
                "");
    assert_rows(f,
                "SELECT count(*) - (SELECT total(chunks) FROM _blocks)"
                " - (SELECT total(chunks) FROM _outbox) FROM _chunks",
                "0.0\n");
}

#define STACK_SUMS                                                                               \
    "(SELECT event, stack_id, sum(count) AS count, sum(weight) AS weight FROM samples GROUP BY " \
    "1, 2)"

/* Updates the summary, and asserts that it agrees with the samples. */
static inline void assert_consistent(struct harness *b)
{
    summarize(b);
    struct fixture *f = b->f;
    assert_nothing_dangles(f);
    assert_rows(f, "SELECT stack_id FROM stacks EXCEPT SELECT stack_id FROM samples", "");
    assert_same_rows(
        f, "SELECT event, folded, sum(count), sum(weight), count(*) FROM hot_stacks GROUP BY 1, 2",
        "SELECT event, folded, sum(count), sum(weight), 1 FROM " STACK_SUMS
        " CROSS JOIN stacks USING (stack_id) GROUP BY 1, 2");
    assert_same_rows(f,
                     "SELECT event, function, module, self_count, total_count, self_weight, "
                     "total_weight FROM hot_functions",
                     "SELECT event, function, module, sum(count * is_leaf), sum(count),"
                     " sum(weight * is_leaf), sum(weight) FROM " STACK_SUMS
                     " CROSS JOIN stack_functions USING (stack_id) GROUP BY 1, 2, 3");
}
