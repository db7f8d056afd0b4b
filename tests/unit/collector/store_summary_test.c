/* Tests that the summary, the sweeper and the indexes stay exact under a random mix of batches,
 * names, aging, restarts and failed transactions. */
#include "collector/query/export/folded.h"
#include "collector/query/open_source.h"
#include "collector/store/source.h"
#include "collector/store/tables/binary_table.h"
#include "tests/unit/collector/store_harness.h"

static const char *const events[] = {"cpu-clock", "page-faults", "cycles"};

enum {
    BINARIES = 2,
};

static void add_events_and_binaries(struct fixture *f)
{
    for (size_t i = 1; i < COUNT_OF(events); i++)
        ARRAY_PUSH(f->batch.events, (struct sampled_event){event_type_of(events[i]), 0});
    ARRAY_PUSH(f->batch.binaries, (struct binary_ref){CODE_ELF, {1, {9}}, "/lib/z.so"});
}

/* Gives the binary a new file, so that all its locations need names again. */
static bool replace_file(struct harness *b, size_t binary)
{
    struct binary_record record = app_with_file("aa", FILE_HAS_DWARF);
    record.id = b->f->batch.binaries.items[binary].id;
    snprintf(record.path, sizeof(record.path), "%s", b->f->batch.binaries.items[binary].name);
    return binary_table_save(&b->db, &record, true);
}

/* Names at most `limit` locations, and returns whether there were any. The function at an offset is
 * f;N, where N is (offset + the binary's generation) / 2, and some have inlined calls. */
static bool name_some(struct harness *b, size_t limit)
{
    struct naming naming = {0};
    SCOPED(names) texts = {0};
    frame_table_next_unnamed(&b->db, (int64_t)random_below(b->f, BINARIES), limit, &naming);
    ARRAY_EACH (location, naming.locations) {
        uint64_t number = location->offset + (uint64_t)naming.generation;
        AUTO_FREE char *text = string_format("f;%ju", (uintmax_t)number / 2);
        const char *name = names_copy(&texts, text);
        location->first_frame = naming.frames.count;
        if (number % 5 == 0)
            ARRAY_PUSH(naming.frames, (struct frame){"inlined", NULL, "a.h", 1});
        ARRAY_PUSH(naming.frames, (struct frame){name, NULL, name, 2});
        location->frame_count = naming.frames.count - location->first_frame;
    }
    frame_table_rename(&b->writer.functions, &b->writer.blocks.log, &naming, 1);
    bool has_named = naming.locations.count > 0;
    ARRAY_FREE(naming.locations);
    ARRAY_FREE(naming.frames);
    return has_named;
}

static void name_all(struct harness *b)
{
    while (STEP(b, name_some(b, 10000)))
        continue;
    assert_rows(b->f,
                "SELECT function, address FROM stack_frames JOIN _binaries USING (build_id)"
                " WHERE origin NOT NULL AND NOT inlined"
                " AND function != 'f;' || ((address + generation) / 2) LIMIT 5",
                "");
}

/* Adds up each line's last word times a hash of the rest, so order and grouping do not matter. */
static uint64_t hash_folded(const char *text)
{
    uint64_t sum = 0;
    for (const char *end; (end = strchr(text, '\n')); text = end + 1) {
        const char *space = memrchr(text, ' ', (size_t)(end - text));
        sum += map_key_of_bytes(text, (size_t)(space - text)).low * strtoull(space, NULL, 10);
    }
    return sum;
}

/* The profile has no threads, so each of its lines starts with [unknown]. */
static void assert_profile_agrees(struct fixture *f, struct source *source, struct filter filter)
{
    AUTO_FREE char *sql =
        string_format("SELECT '[unknown];' || folded || ' ' || count FROM " STACK_SUMS
                      " CROSS JOIN stacks USING (stack_id) WHERE event = '%s'",
                      filter.event);
    const char *rows = query(f, sql);
    if (!*rows)
        return;
    struct error err;
    SCOPED(profile) profile = {0};
    if (!source_profile(source, &(struct profile_request){&filter}, &profile, &err))
        fail_msg("%s", err.text);
    AUTO_FREE char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);
    folded_write(&profile, (struct folded_settings){0}, out);
    fclose(out);
    assert_int_equal(hash_folded(text), hash_folded(rows));
}

static void assert_status_agrees(struct harness *b, struct source *source)
{
    struct error err;
    SCOPED(status) status = {0};
    if (!source_status(source, &(struct status_request){0}, &status, &err))
        fail_msg("%s", err.text);
    const struct table *table = &status.sections[STATUS_STACKS];
    size_t count = 0;
    sqlite3_stmt *row = DB_QUERY(&b->db, "SELECT event, method, ending, sum(count) FROM samples"
                                         " JOIN stacks USING (stack_id) GROUP BY 1, 2, 3");
    for (; db_step(&b->db, row); count++) {
        int64_t samples = 0;
        for (size_t i = 0; i < table_row_count(table); i++) {
            bool is_same = true;
            for (int column = 0; column < 3; column++)
                is_same &= !strcmp(table_text(table, table_cell(table, i, (size_t)column)),
                                   db_text(row, column));
            samples += is_same ? table_cell(table, i, 3)->integer : 0;
        }
        assert_int_equal(samples, db_int(row, 3));
    }
    assert_int_equal(table_row_count(table), count);
}

/* Checks that each event's rows are together and heaviest first. */
static void assert_ordered(struct harness *b, const char *sql)
{
    SCOPED(map) seen = {0};
    int64_t weight = 0, tie_breaker = 0;
    struct map_key event = {0};
    for (sqlite3_stmt *row = DB_QUERY(&b->db, sql); db_step(&b->db, row);) {
        struct map_key key = map_key_of_string(db_text(row, 0));
        if (key.low == event.low)
            assert_true(db_int(row, 1) < weight ||
                        (db_int(row, 1) == weight && db_int(row, 2) <= tie_breaker));
        else
            assert_int_equal((*map_slot(&seen, key))++, 0);
        event = key;
        weight = db_int(row, 1);
        tie_breaker = db_int(row, 2);
    }
}

static void assert_reports_agree(struct harness *b)
{
    assert_consistent(b);
    assert_ordered(b, "SELECT event, weight, count FROM hot_stacks");
    assert_ordered(b, "SELECT event, self_weight, total_weight FROM hot_functions");
    assert_rows(b->f,
                "SELECT event FROM hot_stacks GROUP BY 1"
                " HAVING sum(weight) > 0 AND abs(sum(percent) - 100) > 1e-6",
                "");
    /* The first fifty rows must not need a scan of the samples. */
    assert_rows(b->f,
                "SELECT name FROM _events e WHERE is_refilling OR floor_count"
                " AND (SELECT count(*) FROM _hot_stacks WHERE event_id = e.id) < 50",
                "");
    struct error err;
    OWNED(source) source = store_source_create(b->f->dir, &err);
    assert_status_agrees(b, source);
    for (size_t i = 0; i < COUNT_OF(events) * 2; i++)
        assert_profile_agrees(b->f, source,
                              (struct filter){.event = (char *)events[i / 2], .has_since = i % 2});
}

static void assert_expiry_leaves_nothing(struct harness *b)
{
    static const char *const tables[] = {
        "_buckets",       "_blocks",        "_chunks",
        "_stacks",        "_frames",        "_functions",
        "_source_files",  "_location_runs", "_maps",
        "_changes",       "_old_names",     "_hot_stacks",
        "_hot_functions", "_series",        "_workloads",
        "_events",        "_hosts",         "_binaries WHERE last_location"};
    while (expire(b, INT64_MAX))
        continue;
    sweep(b);
    while (STEP(b, aging_forget_hosts(&b->aging, INT64_MAX)))
        continue;
    for (size_t i = 0; i < COUNT_OF(tables); i++) {
        AUTO_FREE char *sql = string_format("SELECT '%s' FROM %s LIMIT 1", tables[i], tables[i]);
        assert_rows(b->f, sql, "");
    }
}

/* Fills the batch. The set of addresses drifts with time, so old stacks and locations die out. The
 * weight of a sample of the first event is the sum of its stack's addresses. */
static void fill_random_batch(struct fixture *f, int64_t now)
{
    static const char *const names[] = {"a", "b", "c"};
    clear_samples(f);
    f->batch.host.name = names[random_below(f, 2)];
    f->batch.processes.items[0].comm = names[random_below(f, 3)];
    f->batch.processes.items[0].pid = (uint32_t)random_below(f, 5);
    f->batch.imported = random_below(f, 10) == 0;
    f->batch.arrival_time = now;
    f->batch.start_time = now - (int64_t)random_below(f, random_below(f, 4) ? 10 : 100);
    uint64_t drift = (uint64_t)(now - START_TIME) / 8 % 60;
    for (uint64_t left = random_below(f, 120); left > 0; left--) {
        uint64_t offsets[5], sum = 0;
        size_t depth = 1 + random_below(f, COUNT_OF(offsets));
        for (size_t i = 0; i < depth; i++)
            sum += offsets[i] = drift + random_below(f, i ? 4 : 24);
        uint32_t stack = add_stack(f, (uint32_t)random_below(f, BINARIES), offsets, depth);
        f->batch.stacks.items[stack].ending =
            random_below(f, 5) ? ENDING_COMPLETE : ENDING_TRUNCATED;
        /* The last event has many ties, and comes and goes. */
        uint64_t weights[] = {sum, random_below(f, 3) * random_below(f, UINT32_MAX), 1};
        for (uint64_t samples = 1 + random_below(f, 3); samples > 0; samples--) {
            uint32_t event = (uint32_t)random_below(f, f->batch.events.count);
            ARRAY_PUSH(f->batch.samples,
                       (struct sample){weights[event], (uint32_t)random_below(f, RESOLUTION_S),
                                       .event = event, .stack = stack});
        }
    }
}

static int refuse_commit(void *unused)
{
    (void)unused;
    return 1;
}

static int interrupt_once(void *countdown)
{
    return --*(int64_t *)countdown == 0;
}

struct mix {
    struct harness *b;
    int64_t now, countdown;
    uint64_t stored, names_in_recount;
};

/* Makes the next transaction fail, either at a random point or when it commits. */
static void arm_failure(struct mix *mix)
{
    sqlite3 *handle = mix->b->db.handle;
    mix->countdown = 1 + (int64_t)random_below(mix->b->f, 2 << random_below(mix->b->f, 12));
    sqlite3_progress_handler(handle, 20, interrupt_once, &mix->countdown);
    sqlite3_commit_hook(handle, refuse_commit, NULL);
}

static void disarm_failure(struct mix *mix)
{
    sqlite3_progress_handler(mix->b->db.handle, 0, NULL, NULL);
    sqlite3_commit_hook(mix->b->db.handle, NULL, NULL);
}

/* Failures make the summary's steps small, so that a recount takes many of them. */
static void step_summary(struct mix *mix)
{
    struct harness *b = mix->b;
    struct error err;
    summary_look_for_work(b->summary);
    for (uint64_t failures = random_below(b->f, 8) ? 0 : 4; failures > 0; failures--) {
        arm_failure(mix);
        summary_step(b->summary, &err);
        disarm_failure(mix);
    }
    b->writer.awaits_summary = random_below(b->f, 3); /* It then does not wait for names. */
    if (!summary_step(b->summary, &err))
        fail_msg("%s", err.text);
}

/* Runs one random transaction, which may fail, as the writer thread and the upkeep would. */
static void run_random_transaction(struct mix *mix)
{
    static const struct store_policy policy = {.thinnings = {{3, 60}}, .thinning_count = 1};
    struct harness *b = mix->b;
    struct fixture *f = b->f;
    struct aging_dropped dropped = b->dropped;
    uint64_t stored = 0, choice = random_below(f, 20);
    bool fails = random_below(f, 8) == 0, is_sweep = choice >= 15, goes_on = true;
    bool is_recounting = DB_RUN(&b->db, "SELECT recount_stack FROM _store");
    DB_RUN(&b->db, "BEGIN");
    if (fails)
        arm_failure(mix);
    if (choice < 5) {
        for (uint64_t left = 1 + random_below(f, 2); left > 0; left--) {
            fill_random_batch(f, mix->now += 3);
            sample_writer_add(&b->writer, &(struct wire_uuid){0}, &f->batch);
            stored += f->batch.samples.count;
        }
    } else if (choice < 11) {
        if (random_below(f, 8) == 0)
            replace_file(b, random_below(f, BINARIES));
        mix->names_in_recount += name_some(b, 1 + random_below(f, 80)) && is_recounting;
    } else if (choice == 11) {
        aging_roll_up(&b->aging, random_below(f, 2) ? 20 : 60, mix->now - 30);
    } else if (choice == 12) {
        aging_thin(&b->aging, &policy, mix->now);
    } else if (choice == 13) {
        aging_expire(&b->aging, mix->now - (random_below(f, 8) ? 120 : 0), &dropped);
    } else if (choice == 14) {
        aging_forget_hosts(&b->aging, mix->now - 30);
    } else {
        goes_on = sweeper_step(&b->sweeper);
    }
    sample_writer_flush(&b->writer);
    /* An interrupt in a COMMIT that wrote nothing would only be an artefact of this test. */
    sqlite3_progress_handler(b->db.handle, 0, NULL, NULL);
    struct error err;
    bool ok = db_end(&b->db, &err);
    disarm_failure(mix);
    if (!ok && !fails)
        fail_msg("%s", err.text);
    if (ok) {
        mix->stored += stored;
        b->dropped = dropped;
    } else {
        sample_writer_forget(&b->writer);
    }
    if (!goes_on || (!ok && is_sweep))
        sweeper_reset(&b->sweeper);
}

static void assert_samples_are_intact(struct mix *mix)
{
    struct harness *b = mix->b;
    uint64_t expected = mix->stored - b->dropped.samples;
    assert_int_equal(DB_RUN(&b->db, "SELECT sum(count) FROM samples"), expected);
    assert_int_equal(DB_RUN(&b->db, "SELECT sum(sampled) FROM coverage"), expected);
    assert_rows(b->f,
                "SELECT stack_id FROM samples s WHERE event = 'cpu-clock' AND NOT thinned"
                " AND weight IS NOT count * (SELECT sum(address) FROM stack_frames"
                "  WHERE stack_id = s.stack_id AND NOT inlined) LIMIT 5",
                "");
    assert_nothing_dangles(b->f);
}

static void a_random_mix_of_work_keeps_all_reports_exact(void **state)
{
    struct harness *b = *state;
    struct mix mix = {b, START_TIME};
    add_events_and_binaries(b->f);
    for (int round = 0; round < 8; round++) {
        b->f->batch.events.count = COUNT_OF(events) - (round % 4 == 2);
        for (int step = 0; step < 200; step++) {
            run_random_transaction(&mix);
            if (random_below(b->f, 3) == 0)
                step_summary(&mix);
            if (random_below(b->f, 150) == 0)
                restart_writer(b);
        }
        assert_samples_are_intact(&mix);
        if (round % 2)
            name_all(b);
        assert_reports_agree(b);
    }
    assert_true(mix.names_in_recount > 0);
    assert_expiry_leaves_nothing(b);
}

/* Stores one sample of each of the stacks with a single address from `first` up to `end`. */
static void store_addresses(struct harness *b, int64_t time, uint64_t first, uint64_t end,
                            uint64_t weight)
{
    clear_samples(b->f);
    for (uint64_t offset = first; offset < end; offset++)
        add_sample(b->f, ADD_STACK(b->f, 0, offset), 0, weight);
    store_at(b, time);
}

static void hot_stacks_is_refilled_after_its_heavy_rows_expire(void **state)
{
    const char *summary = "SELECT floor_weight, count(*), min(h.weight), max(h.weight)"
                          " FROM _hot_stacks h, _events";
    struct harness *b = *state;
    store_addresses(b, START_TIME + 20, 0, 500, 3);
    store_addresses(b, START_TIME + 10, 1000, 1050, 5);
    assert_reports_agree(b);
    assert_rows(b->f, summary, "3|128|3|5\n");
    store_addresses(b, START_TIME, 400, 700, 100);
    assert_reports_agree(b);
    assert_rows(b->f, summary, "100|128|100|103\n");

    assert_true(expire(b, START_TIME + 10));
    assert_reports_agree(b);
    assert_rows(b->f, summary, "3|128|3|5\n");
    assert_expiry_leaves_nothing(b);
}

enum {
    MANY_LOCATIONS = 70000 /* Enough for both indexes to be written to disk. */
};

static void assert_no_duplicates(struct harness *b, int64_t locations)
{
    assert_int_equal(DB_RUN(&b->db, "SELECT count(*) FROM _frames WHERE id & 255 = 0"), locations);
    assert_rows(b->f,
                "SELECT name FROM _functions WHERE same_as IS NULL AND name NOT NULL"
                " GROUP BY name, module HAVING count(*) > 1 LIMIT 5",
                "");
}

static void indexes_on_disk_find_old_rows_after_a_restart_and_a_sweep(void **state)
{
    struct harness *b = *state;
    store_addresses(b, START_TIME, 0, MANY_LOCATIONS, 1);
    store_addresses(b, START_TIME, MANY_LOCATIONS, MANY_LOCATIONS + 100, 1);
    STEP(b, replace_file(b, 0));
    while (STEP(b, name_some(b, 10000)))
        continue;
    assert_rows(b->f,
                "SELECT indexed_location BETWEEN 1 AND last_location - 1, indexed_function > 0"
                " FROM _store",
                "1|1\n");
    restart_writer(b);
    store_addresses(b, START_TIME + 10, MANY_LOCATIONS - 500, MANY_LOCATIONS + 100, 1);
    assert_no_duplicates(b, MANY_LOCATIONS + 100);

    /* The sweep has many steps. Between them, old addresses and old names come back. */
    while (expire(b, START_TIME + 10))
        continue;
    summarize(b);
    uint64_t steps = 0;
    for (; sweep_step(b); steps++) {
        uint64_t first = steps * 7919 % (MANY_LOCATIONS - 1000);
        store_addresses(b, START_TIME + 10, first, first + 10, 1);
        STEP(b, replace_file(b, 0));
        STEP(b, name_some(b, 10000));
        if (steps % 2)
            summarize(b);
    }
    assert_true(steps > 10);
    name_all(b);
    assert_reports_agree(b);
    sweep(b);
    restart_writer(b);
    store_addresses(b, START_TIME + 10, MANY_LOCATIONS - 500, MANY_LOCATIONS + 100, 1);
    assert_no_duplicates(b, 600 + (int64_t)steps * 10);
    assert_expiry_leaves_nothing(b);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        HARNESS_TEST(a_random_mix_of_work_keeps_all_reports_exact),
        HARNESS_TEST(hot_stacks_is_refilled_after_its_heavy_rows_expire),
        HARNESS_TEST(indexes_on_disk_find_old_rows_after_a_restart_and_a_sweep),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
