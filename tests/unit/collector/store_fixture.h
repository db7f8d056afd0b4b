/* The fixture of the store's tests: a store in a temporary directory, a small batch to write to it,
 * and helpers that check the result with SQL. */
#pragma once
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <ftw.h>
#include <poll.h>
#include <stdio.h>

#include "collector/store/sqlite/database.h"
#include "collector/store/store.h"
#include "shared/base/buffer.h"
#include "shared/base/clock.h"

enum {
    START_TIME = 1700000000, /* A multiple of the resolution. */
    RESOLUTION_S = 10,
};

struct fixture {
    char dir[64];
    struct store *store;
    struct sample_batch batch;
    uint64_t sequence, seed;
    int unnamed_calls;
    struct buffer rows_text;
};

#define STORE_TEST(test) cmocka_unit_test_setup_teardown(test, fixture_setup, fixture_teardown)

static inline void count_unnamed_call(void *fixture)
{
    ((struct fixture *)fixture)->unnamed_calls++;
}

static inline struct store *open_store(struct fixture *f, struct error *err)
{
    struct store_settings settings = {
        .data_dir = f->dir,
        .resolution_s = RESOLUTION_S,
        .on_unnamed = count_unnamed_call,
        .context = f,
        .tracks_naming = true,
    };
    return store_create(&settings, err);
}

static inline void close_store(struct fixture *f)
{
    store_destroy(TAKE(f->store));
}

static inline void reopen_store(struct fixture *f)
{
    struct error err;
    close_store(f);
    f->store = open_store(f, &err);
    if (!f->store)
        fail_msg("%s", err.text);
}

static inline int fixture_setup(void **state)
{
    struct fixture *f = NEW(struct fixture);
    *state = f;
    /* Set this variable to try the random tests on other cases. */
    f->seed = strtoull(getenv("FARSTACK_TEST_SEED") ?: "1", NULL, 10);
    /* The name holds the characters that are special in an SQLite URI. */
    strcpy(f->dir, "/tmp/farstack store?#%41-XXXXXX");
    assert_non_null(mkdtemp(f->dir));
    reopen_store(f);

    f->batch = (struct sample_batch){
        .host = {"web1", "x86_64", "6.1", "Xeon", "0.1", 8, 1500},
        .arrival_time = START_TIME + 11,
        .start_time = START_TIME,
        .seconds = RESOLUTION_S,
    };
    ARRAY_PUSH(f->batch.events, (struct sampled_event){event_type_of("cpu-clock"), 19});
    ARRAY_PUSH(f->batch.processes, (struct sampled_process){42, "{\"zone\":\"a\"}", "/web",
                                                            "web.service", "", "/bin/app", "app"});
    ARRAY_PUSH(f->batch.threads, (struct sampled_thread){0, "worker", ""});
    ARRAY_PUSH(f->batch.binaries,
               (struct binary_ref){CODE_ELF, {2, {0xab, 0xcd}}, "/bin/app (deleted)"});
    return 0;
}

static inline int remove_entry(const char *path, const struct stat *info, int type, struct FTW *at)
{
    (void)info, (void)type, (void)at;
    return remove(path);
}

static inline int fixture_teardown(void **state)
{
    struct fixture *f = *state;
    close_store(f);
    int status = nftw(f->dir, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    ARRAY_FREE(f->batch.events);
    ARRAY_FREE(f->batch.processes);
    ARRAY_FREE(f->batch.threads);
    ARRAY_FREE(f->batch.binaries);
    ARRAY_FREE(f->batch.locations);
    ARRAY_FREE(f->batch.stack_locations);
    ARRAY_FREE(f->batch.stacks);
    ARRAY_FREE(f->batch.samples);
    ARRAY_FREE(f->batch.losses);
    buffer_deinit(&f->rows_text);
    free(f);
    return status;
}

/* Adds a stack to the fixture's batch and returns its index. The arguments after `binary` are
 * offsets in that binary, leaf first. */
#define ADD_STACK(f, binary, ...)                   \
    add_stack(f, binary, (uint64_t[]){__VA_ARGS__}, \
              sizeof((uint64_t[]){__VA_ARGS__}) / sizeof(uint64_t))

static inline uint32_t add_stack(struct fixture *f, uint32_t binary, const uint64_t *offsets,
                                 size_t depth)
{
    struct sample_batch *batch = &f->batch;
    ARRAY_PUSH(batch->stacks, (struct stack){batch->stack_locations.count, depth, WIRE_METHOD_DWARF,
                                             ENDING_COMPLETE});
    for (size_t i = 0; i < depth; i++) {
        ARRAY_PUSH(batch->stack_locations, batch->locations.count);
        ARRAY_PUSH(batch->locations, (struct location){offsets[i], binary, i > 0});
    }
    return batch->stacks.count - 1;
}

static inline void add_sample(struct fixture *f, uint32_t stack, uint32_t second, uint64_t weight)
{
    ARRAY_PUSH(f->batch.samples,
               (struct sample){.weight = weight, .second = second, .stack = stack});
}

static inline enum store_outcome run_job(struct fixture *f, enum store_job_kind kind,
                                         uint64_t sequence)
{
    return store_run(f->store,
                     &(struct store_job){kind, .id = {{{7}}, sequence}, .batch = &f->batch});
}

static inline void store_batch(struct fixture *f)
{
    assert_int_equal(run_job(f, STORE_JOB_SAMPLES, f->sequence++), STORE_DONE);
}

static inline struct pending_work pending_work(struct fixture *f)
{
    struct error err;
    SCOPED(db) db = {.handle = database_open_reader(f->dir, &err)};
    struct pending_work pending = {0};
    database_count_pending(&db, &pending);
    assert_false(db.failed);
    return pending;
}

/* Waits until the hot_ views have caught up with the running store. */
static inline void wait_for_summary(struct fixture *f)
{
    int64_t last_change = pending_work(f).last_change, deadline_ms = clock_monotonic_ms() + 60000;
    while (pending_work(f).summarized_change < last_change) {
        assert_true(clock_monotonic_ms() < deadline_ms);
        poll(NULL, 0, 10);
    }
}

/* Returns the next number below `limit` of a sequence that depends only on f->seed. */
static inline uint64_t random_below(struct fixture *f, uint64_t limit)
{
    return hash_word(f->seed += UINT64_C(0x9e3779b97f4a7c15)) % limit;
}

static inline void save_binary(struct fixture *f, const struct binary_record *record)
{
    assert_int_equal(store_run(f->store, &(struct store_job){STORE_JOB_BINARY, .binary = record}),
                     STORE_DONE);
}

static inline void save_naming(struct fixture *f, const struct naming *naming)
{
    assert_int_equal(store_run(f->store, &(struct store_job){STORE_JOB_NAMES, .naming = naming,
                                                             .naming_count = 1}),
                     STORE_DONE);
}

/* Returns a record of the fixture's binary that has one file. */
static inline struct binary_record app_with_file(const char *sha256, unsigned features)
{
    struct binary_record record = {CODE_ELF, {2, {0xab, 0xcd}}};
    record.files[FILE_ROLE_CODE] = (struct binary_file){.features = features, .origin = "web1"};
    snprintf(record.files[FILE_ROLE_CODE].sha256, sizeof(record.files[0].sha256), "%s", sha256);
    return record;
}

static inline int append_row(void *rows_text, int count, char **values, char **names)
{
    (void)names;
    for (int i = 0; i < count; i++)
        buffer_printf(rows_text, "%s%c", values[i] ? values[i] : "NULL",
                      i + 1 < count ? '|' : '\n');
    return 0;
}

/* Runs the query and returns its rows as lines of text, which are valid until the next query. */
static inline const char *query(struct fixture *f, const char *sql)
{
    struct error err;
    sqlite3 *db = database_open_reader(f->dir, &err);
    if (!db)
        fail_msg("%s", err.text);
    f->rows_text.size = 0;
    if (sqlite3_exec(db, sql, append_row, &f->rows_text, NULL) != SQLITE_OK)
        fail_msg("%s: %s", sql, sqlite3_errmsg(db));
    sqlite3_close(db);
    return buffer_string(&f->rows_text);
}

#define assert_rows(f, sql, expected) assert_string_equal(query(f, sql), expected)

/* Runs SQL on a separate connection, without the store knowing. */
static inline void execute(struct fixture *f, const char *sql)
{
    AUTO_FREE char *path = string_format("%s/farstack.db", f->dir);
    sqlite3 *db = NULL;
    assert_int_equal(sqlite3_open(path, &db), SQLITE_OK);
    assert_int_equal(sqlite3_exec(db, sql, NULL, NULL, NULL), SQLITE_OK);
    sqlite3_close(db);
}
