/* Tests how the store handles duplicate batches, restarts, failed writes and naming. */
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "collector/store/forwarding.h"
#include "collector/store/sqlite/block.h"
#include "shared/base/id_cache.h"
#include "tests/unit/collector/store_fixture.h"

static void a_batch_is_stored_once_in_any_order(void **state)
{
    static const uint64_t sequences[] = {3, 0, 5, 4, 1, 2, INT64_MAX, INT64_MAX + UINT64_C(1)};
    struct fixture *f = *state;
    add_sample(f, ADD_STACK(f, 0, 0x10), 0, 1);
    for (size_t i = 0; i < COUNT_OF(sequences); i++) {
        assert_int_equal(run_job(f, STORE_JOB_SAMPLES, sequences[i]), STORE_DONE);
        for (size_t earlier = 0; earlier <= i; earlier++)
            assert_int_equal(run_job(f, STORE_JOB_SAMPLES, sequences[earlier]), STORE_DUPLICATE);
    }
    assert_rows(f, "SELECT count FROM samples", "8\n");
    assert_rows(f, "SELECT count(*) FROM _received", "3\n");
}

static void note_parked(void *sequence, const struct batch_id *id)
{
    *(uint64_t *)sequence = id->sequence;
}

static void a_parked_batch_survives_a_restart_and_is_stored_once(void **state)
{
    struct fixture *f = *state;
    add_sample(f, ADD_STACK(f, 0, 0x10), 0, 1);
    assert_int_equal(run_job(f, STORE_JOB_PARK, 9), STORE_DONE);
    reopen_store(f);
    assert_int_equal(run_job(f, STORE_JOB_PARK, 9), STORE_DUPLICATE);
    assert_int_equal(run_job(f, STORE_JOB_SAMPLES, 9), STORE_DUPLICATE);
    assert_int_equal(pending_work(f).parked_batches, 1);

    uint64_t sequence = 0;
    struct error err;
    assert_true(store_each_parked(f->store, note_parked, &sequence, &err));
    assert_int_equal(run_job(f, STORE_JOB_UNPARK, sequence), STORE_DONE);
    assert_int_equal(run_job(f, STORE_JOB_UNPARK, sequence), STORE_DUPLICATE);
    assert_int_equal(pending_work(f).parked_batches, 0);
    assert_rows(f, "SELECT count FROM samples", "1\n");
}

static void a_parked_batch_can_be_given_up(void **state)
{
    struct fixture *f = *state;
    struct store_job job = {STORE_JOB_PARK};
    assert_int_equal(store_run(f->store, &job), STORE_DONE);
    job.kind = STORE_JOB_UNPARK;
    assert_int_equal(store_run(f->store, &job), STORE_DONE);
    assert_int_equal(pending_work(f).parked_batches, 0);
}

static void a_restart_keeps_the_identity_of_store_and_stacks(void **state)
{
    struct fixture *f = *state;
    add_sample(f, ADD_STACK(f, 0, 0x10, 0x20), 0, 1);
    store_batch(f);
    struct wire_uuid before = store_uuid(f->store);
    reopen_store(f);
    assert_memory_equal(store_uuid(f->store).bytes, before.bytes, sizeof(before.bytes));

    add_sample(f, ADD_STACK(f, 0, 0x10, 0x20), 0, 1);
    f->batch.stacks.items[1].ending = ENDING_TRUNCATED;
    store_batch(f);
    assert_rows(f, "SELECT stack_id, ending, count FROM samples JOIN stacks USING (stack_id)",
                "1|complete|2\n2|truncated|1\n");
}

static void a_second_store_on_the_directory_is_refused(void **state)
{
    struct error err;
    assert_null(open_store(*state, &err));
    assert_int_equal(err.kind, ERROR_BUSY);
    assert_non_null(strstr(err.text, "another collector"));
}

static void assert_refused(struct fixture *f, const char *reason)
{
    struct error err;
    assert_null(open_store(f, &err));
    assert_non_null(strstr(err.text, reason));
    assert_null(database_open_reader(f->dir, &err));
    assert_non_null(strstr(err.text, reason));
}

static void other_databases_are_refused(void **state)
{
    struct fixture *f = *state;
    close_store(f);
    execute(f, "PRAGMA user_version = 999");
    assert_refused(f, "newer release");
    execute(f, "PRAGMA user_version = 0; PRAGMA application_id = 0");
    assert_refused(f, "not a farstack database");

    AUTO_FREE char *path = string_format("%s/farstack.db", f->dir);
    FILE *file = fopen(path, "w");
    fputs("This is a text file, and longer than SQLite's magic.\n", file);
    fclose(file);
    assert_refused(f, "not a farstack database");

    struct error err;
    unlink(path);
    assert_null(database_open_reader(f->dir, &err));
    assert_non_null(strstr(err.text, "no database"));
}

static void assert_readable_without_write_access(struct fixture *f)
{
    enum {
        NOBODY = 65534
    };
    assert_int_equal(chmod(f->dir, 0555), 0);
    pid_t child = fork();
    if (child == 0) {
        struct error err;
        bool unprivileged = geteuid() != 0 || setuid(NOBODY) == 0;
        sqlite3 *db = unprivileged ? database_open_reader(f->dir, &err) : NULL;
        _exit(db ? sqlite3_exec(db, "SELECT * FROM hot_stacks", NULL, NULL, NULL) : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    chmod(f->dir, 0755);
    assert_int_equal(status, 0);
}

static void a_reader_needs_no_write_access(void **state)
{
    struct fixture *f = *state;
    close_store(f);
    assert_readable_without_write_access(f);
    /* Closing this connection removes the write-ahead log, as the sqlite3 shell would. */
    execute(f, "SELECT * FROM hosts");
    assert_readable_without_write_access(f);
}

static void a_failed_write_loses_nothing_and_works_later(void **state)
{
    struct fixture *f = *state;
    add_sample(f, ADD_STACK(f, 0, 0x10), 0, 1);
    store_batch(f);
    add_sample(f, ADD_STACK(f, 0, 0x20, 0x30), 0, 1);
    f->batch.host.name = "web2";

    struct rlimit normal;
    getrlimit(RLIMIT_FSIZE, &normal);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){4096, normal.rlim_max});
    enum store_outcome outcome = run_job(f, STORE_JOB_SAMPLES, f->sequence);
    setrlimit(RLIMIT_FSIZE, &normal);
    assert_int_equal(outcome, STORE_FAILED);
    assert_rows(f, "SELECT sum(count) FROM samples", "1\n");

    store_batch(f);
    assert_rows(f, "SELECT host, folded FROM samples JOIN stacks USING (stack_id) ORDER BY 1, 2",
                "web1|app+0x10\nweb2|app+0x10\nweb2|app+0x30;app+0x20\n");
    assert_rows(f, "SELECT count(*) FROM stacks", "2\n");
    assert_rows(f, "PRAGMA integrity_check", "ok\n");
}

struct watched_job {
    struct store_job job;
    struct buffer *log;
};

static void log_outcome(struct store_job *job, enum store_outcome outcome)
{
    buffer_printf(((struct watched_job *)job)->log, "%d:%s ", (int)job->id.sequence,
                  outcome == STORE_DONE ? "done" : "not");
}

static void a_bad_job_fails_alone(void **state)
{
    struct fixture *f = *state;
    add_sample(f, ADD_STACK(f, 0, 0x10), 0, 1);
    execute(f, "CREATE TRIGGER refuse BEFORE INSERT ON _hosts WHEN new.name = 'bad'"
               " BEGIN SELECT raise(ABORT, 'a bad host'); END");
    struct sample_batch bad = f->batch;
    bad.host.name = "bad";

    SCOPED_BUFFER log = {0};
    struct watched_job jobs[4];
    for (size_t i = 0; i < COUNT_OF(jobs); i++) {
        jobs[i] = (struct watched_job){{STORE_JOB_SAMPLES, .id = {{{1}}, i},
                                        .batch = i == 2 ? &bad : &f->batch, .done = log_outcome},
                                       &log};
        store_submit(f->store, &jobs[i].job);
    }
    close_store(f);
    assert_string_equal(buffer_string(&log), "0:done 1:done 2:not 3:done ");
    assert_rows(f, "SELECT host, count FROM samples", "web1|3\n");
}

static void the_state_of_a_binary_reflects_its_files(void **state)
{
    static const char *const sql = "SELECT name, state, origin, last_error FROM binaries";
    struct fixture *f = *state;
    struct binary_record record = app_with_file("", 0);
    record.pending = true;
    save_binary(f, &record);
    assert_rows(f, sql, "NULL|pending|NULL|NULL\n");
    assert_int_equal(pending_work(f).pending_binaries, 1);

    store_batch(f);
    record = app_with_file("aa", FILE_HAS_CODE);
    save_binary(f, &record);
    assert_rows(f, sql, "app|stripped|web1|NULL\n");

    record.files[FILE_ROLE_NAMES] =
        (struct binary_file){"bb", 5, FILE_HAS_DWARF, FILE_SOURCE_DEBUG_DIR, "/debug"};
    strcpy(record.last_error, "slow");
    save_binary(f, &record);
    assert_rows(f, sql, "app|debuginfo|/debug|slow\n");

    AUTO_FREE struct stored_binary stored = {0};
    struct error err;
    assert_true(store_load_binary(f->store, &record.id, &stored, &err));
    struct binary_record loaded = stored.record;
    assert_true(binary_id_equal(&loaded.id, &record.id));
    assert_string_equal(loaded.path, "/bin/app (deleted)");
    assert_string_equal(loaded.files[FILE_ROLE_NAMES].sha256, "bb");
    assert_int_equal(loaded.files[FILE_ROLE_NAMES].source, FILE_SOURCE_DEBUG_DIR);
}

/* Reads the next unnamed location and gives it a frame with this name, without saving it. Returns
 * false if all locations are named. */
static bool name_next(struct fixture *f, struct naming *naming, const char *name)
{
    struct error err;
    assert_true(store_next_unnamed(f->store, 1, naming, &err));
    ARRAY_PUSH(naming->frames, (struct frame){name});
    ARRAY_EACH (location, naming->locations)
        location->frame_count = 1;
    return naming->locations.count > 0;
}

static void a_better_file_restarts_naming_and_discards_stale_names(void **state)
{
    struct fixture *f = *state;
    struct naming naming = {0};
    add_sample(f, ADD_STACK(f, 0, 0x10, 0x20), 0, 1);
    store_batch(f);
    assert_false(name_next(f, &naming, "early"));
    assert_int_equal(f->unnamed_calls, 0);

    struct binary_record record = app_with_file("aa", FILE_HAS_SYMBOLS);
    save_binary(f, &record);
    assert_int_equal(f->unnamed_calls, 1);
    assert_true(name_next(f, &naming, "old"));
    save_naming(f, &naming);
    assert_true(name_next(f, &naming, "stale"));
    record = app_with_file("bb", FILE_HAS_DWARF);
    save_binary(f, &record);
    save_naming(f, &naming);
    assert_rows(f, "SELECT folded FROM stacks", "app+0x20;old\n");
    assert_int_equal(pending_work(f).unnamed_binaries, 1);

    while (name_next(f, &naming, "new"))
        save_naming(f, &naming);
    save_binary(f, &record);
    assert_rows(f, "SELECT folded FROM stacks", "new;new\n");
    assert_int_equal(pending_work(f).unnamed_binaries, 0);
    assert_int_equal(f->unnamed_calls, 2);
    ARRAY_FREE(naming.locations);
    ARRAY_FREE(naming.frames);
}

static void binaries_take_turns_at_naming(void **state)
{
    struct fixture *f = *state;
    ARRAY_PUSH(f->batch.binaries, (struct binary_ref){CODE_ELF, {1, {9}}, "/lib/z.so"});
    for (uint32_t i = 0; i < 2; i++) {
        struct binary_record record = app_with_file("aa", FILE_HAS_SYMBOLS);
        record.id = f->batch.binaries.items[i].id;
        save_binary(f, &record);
        add_sample(f, ADD_STACK(f, i, 0x10, 0x20), 0, 1);
    }
    store_batch(f);
    assert_int_equal(f->unnamed_calls, 1);

    struct naming naming = {0};
    SCOPED_BUFFER order = {0};
    while (name_next(f, &naming, "f")) {
        buffer_printf(&order, "%s ", BINARY_ID_HEX(&naming.binary.id));
        save_naming(f, &naming);
    }
    assert_string_equal(buffer_string(&order), "abcd 09 abcd 09 ");
    ARRAY_FREE(naming.locations);
    ARRAY_FREE(naming.frames);
}

static void progress_shows_naming_until_it_is_done(void **state)
{
    struct fixture *f = *state;
    add_sample(f, ADD_STACK(f, 0, 0x10), 0, 1);
    store_batch(f);
    assert_false(store_progress(f->store).is_naming);
    struct binary_record record = app_with_file("", 0);
    record.is_searching = true;
    save_binary(f, &record);
    assert_true(store_progress(f->store).is_naming);

    record = app_with_file("aa", FILE_HAS_SYMBOLS);
    save_binary(f, &record);
    reopen_store(f);
    assert_true(store_progress(f->store).is_naming);
    struct naming naming = {0};
    while (name_next(f, &naming, "f"))
        save_naming(f, &naming);
    assert_false(store_progress(f->store).is_naming);
    ARRAY_FREE(naming.locations);
    ARRAY_FREE(naming.frames);
}

static void unsent_rows_are_read_until_the_position_advances(void **state)
{
    struct fixture *f = *state;
    struct error err;
    add_sample(f, ADD_STACK(f, 0, 0x10, 0x20), 0, 7);
    store_batch(f);
    assert_int_equal(store_progress(f->store).unsent_parts, 0);
    assert_true(
        store_update_forwarding(f->store, &(struct forwarding_update){FORWARDING_ON}, &err));
    assert_int_equal(store_progress(f->store).unsent_parts, 1);

    struct unsent_reader *reader = unsent_reader_create(f->dir, &err);
    struct unsent_block block;
    struct stored_stack stack;
    struct stored_location location;
    struct frame frame;
    assert_int_equal(unsent_begin(reader).last_block, 0);
    assert_true(unsent_next_block(reader, &block) && block.content->rows.count == 1);
    struct thinning_row row = block.content->rows.items[0];
    int64_t block_id = block.content->id;
    assert_true(row.weight == 7 && block.content->coverage.sampled == 1);
    assert_string_equal(unsent_find_series(reader, row.series_id).host, "web1");
    assert_string_equal(unsent_find_series(reader, 999).host, "");
    assert_true(unsent_find_stack(reader, row.stack_id, &stack) && stack.depth == 2);
    assert_true(unsent_find_location(reader, stack.location_ids[1], &location));
    assert_true(unsent_next_frame(reader, &frame));
    assert_string_equal(frame.function, "app+0x20");
    assert_false(unsent_next_frame(reader, &frame));
    struct stored_record host, binary;
    assert_true(unsent_next_record(reader, RECORD_HOST, &host));
    assert_true(host.text_count == 6 && host.integer_count == 7);
    assert_string_equal(host.texts[4], "0.1");
    assert_memory_equal(host.integers,
                        ((uint64_t[]){8, 0, START_TIME + 11, 1500, 1, 0, START_TIME + 11}),
                        sizeof host.integers);
    assert_true(unsent_next_record(reader, RECORD_BINARY, &binary));
    assert_true(binary.text_count == 7 && binary.integer_count == 1);
    assert_string_equal(binary.texts[5], "/bin/app (deleted)");
    assert_true(unsent_end(reader, &err));

    struct forwarding_update done = {FORWARDING_DONE, .last_block = block_id};
    assert_true(store_update_forwarding(f->store, &done, &err));
    assert_int_equal(store_progress(f->store).unsent_parts, 0);
    assert_int_equal(unsent_begin(reader).last_block, done.last_block);
    assert_false(unsent_next_block(reader, &block));
    assert_true(unsent_end(reader, &err));
    unsent_reader_destroy(reader);
}

enum {
    RANDOM_STACKS = 300
};

struct sums {
    uint64_t count[RANDOM_STACKS + 1], weight[RANDOM_STACKS + 1]; /* Indexed by stack id. */
};

static void sum_blocks(struct fixture *f, struct sums *sums)
{
    struct error err;
    SCOPED(db) db = {.handle = database_open_reader(f->dir, &err)};
    SCOPED(block) block = {0};
    sqlite3_stmt *blocks = DB_QUERY(&db, "SELECT " BLOCK_COLUMNS " FROM _blocks k");
    while (db_step(&db, blocks)) {
        block_read(&db, blocks, &block);
        ARRAY_EACH (row, block.rows) {
            assert_in_range(row->stack_id, 1, RANDOM_STACKS);
            sums->count[row->stack_id] += row->count;
            sums->weight[row->stack_id] += row->weight;
        }
    }
}

static void rows_totals_and_blocks_agree_with_random_input(void **state)
{
    struct fixture *f = *state;
    unsigned seed = 1;
    f->batch.seconds = 35;
    ARRAY_PUSH(f->batch.events, (struct sampled_event){event_type_of("page-faults"), 0});
    ARRAY_PUSH(f->batch.threads, (struct sampled_thread){0, "other", ""});
    for (uint64_t i = 0; i < RANDOM_STACKS; i++)
        ADD_STACK(f, 0, i, i / 10);

    struct sums expected = {0}, packed = {0};
    for (int round = 0; round < 5; round++) {
        f->batch.samples.count = 0;
        for (int i = 0; i < 4000; i++) {
            struct sample sample = {.weight = 1000};
            sample.second = rand_r(&seed) % f->batch.seconds;
            sample.thread = rand_r(&seed) % 2;
            sample.event = rand_r(&seed) % 2;
            sample.stack = rand_r(&seed) % RANDOM_STACKS;
            if (sample.event == 1)
                sample.weight = rand_r(&seed) % 3 ? rand_r(&seed) : 0;
            ARRAY_PUSH(f->batch.samples, sample);
            expected.count[sample.stack + 1]++;
            expected.weight[sample.stack + 1] += sample.weight;
        }
        store_batch(f);
        f->batch.start_time -= 7;
    }

    sum_blocks(f, &packed);
    assert_memory_equal(&packed, &expected, sizeof(expected));
    SCOPED_BUFFER rows = {0};
    for (size_t id = 1; id <= RANDOM_STACKS; id++)
        buffer_printf(&rows, "%ju|%ju\n", (uintmax_t)expected.count[id],
                      (uintmax_t)expected.weight[id]);
    assert_rows(f, "SELECT sum(count), sum(weight) FROM samples GROUP BY stack_id",
                buffer_string(&rows));
    close_store(f);
    assert_rows(f,
                "SELECT sum(h.count), sum(h.weight) FROM hot_stacks h JOIN stacks USING (folded)"
                " GROUP BY stack_id",
                buffer_string(&rows));
    assert_rows(f, "SELECT sum(sampled) FROM coverage UNION SELECT sampled FROM hosts", "20000\n");
}

static void the_deepest_stacks_are_stored_whole(void **state)
{
    struct fixture *f = *state;
    static uint64_t offsets[WIRE_MAX_CHAIN];
    for (uint32_t stack = 0; stack < 3; stack++) {
        offsets[0] = stack + 1;
        add_sample(f, add_stack(f, 0, offsets, stack == 0 ? 2 : WIRE_MAX_CHAIN), 0, 1);
    }
    store_batch(f);
    assert_rows(f, "SELECT depth, leaf FROM stacks", "2|app+0x1\n8192|app+0x2\n8192|app+0x3\n");
    assert_rows(f, "SELECT max(depth) FROM stack_frames WHERE stack_id = 3", "8191\n");
}

static void a_full_id_cache_keeps_recently_used_keys(void **state)
{
    (void)state;
    struct id_cache cache;
    id_cache_init(&cache, 100 * KIB);
    int64_t count = 50000, remembered = 0;
    struct map_key hot = map_key_of_string("hot");
    id_cache_put(&cache, hot, -1);
    for (int64_t id = 1; id <= count; id++) {
        id_cache_put(&cache, map_key_of_bytes(&id, sizeof(id)), id);
        assert_int_equal(id_cache_get(&cache, hot), -1);
    }
    for (int64_t id = 1; id <= count; id++) {
        int64_t found = id_cache_get(&cache, map_key_of_bytes(&id, sizeof(id)));
        assert_true(found == 0 || found == id);
        remembered += found != 0;
    }
    assert_in_range(remembered, 2000, 100 * KIB / sizeof(struct map_entry));
    id_cache_deinit(&cache);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_TEST(a_batch_is_stored_once_in_any_order),
        STORE_TEST(a_parked_batch_survives_a_restart_and_is_stored_once),
        STORE_TEST(a_parked_batch_can_be_given_up),
        STORE_TEST(a_restart_keeps_the_identity_of_store_and_stacks),
        STORE_TEST(a_second_store_on_the_directory_is_refused),
        STORE_TEST(other_databases_are_refused),
        STORE_TEST(a_reader_needs_no_write_access),
        STORE_TEST(a_failed_write_loses_nothing_and_works_later),
        STORE_TEST(a_bad_job_fails_alone),
        STORE_TEST(the_state_of_a_binary_reflects_its_files),
        STORE_TEST(a_better_file_restarts_naming_and_discards_stale_names),
        STORE_TEST(binaries_take_turns_at_naming),
        STORE_TEST(progress_shows_naming_until_it_is_done),
        STORE_TEST(unsent_rows_are_read_until_the_position_advances),
        STORE_TEST(rows_totals_and_blocks_agree_with_random_input),
        STORE_TEST(the_deepest_stacks_are_stored_whole),
        cmocka_unit_test(a_full_id_cache_keeps_recently_used_keys),
    };
    umask(022);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
