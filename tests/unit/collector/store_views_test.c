/* Tests what the SQL views show, and how SQLite plans queries over them. */
#include "tests/unit/collector/store_fixture.h"

static void samples_merge_within_a_bucket(void **state)
{
    struct fixture *f = *state;
    uint32_t stack = ADD_STACK(f, 0, 0x10, 0x20);
    f->batch.start_time = START_TIME + 5;
    add_sample(f, stack, 0, 100);
    add_sample(f, stack, 4, 200);
    add_sample(f, stack, 5, 7);
    store_batch(f);
    store_batch(f);
    assert_rows(f, "SELECT * FROM samples ORDER BY time",
                "1700000000|10|web1|{\"zone\":\"a\"}|/web|web.service|NULL|/bin/app|app|worker|42|"
                "cpu-clock|NULL|1|4|600|0\n"
                "1700000010|10|web1|{\"zone\":\"a\"}|/web|web.service|NULL|/bin/app|app|worker|42|"
                "cpu-clock|NULL|1|2|14|0\n");
    assert_rows(f, "SELECT * FROM stacks",
                "1|2|app+0x10|app+0x20;app+0x10|dwarf|complete|app+0x10\n");
    assert_rows(f, "SELECT * FROM hosts", "web1|x86_64|6.1|Xeon|8|0.1|1700000011|1.5|6|0\n");
    assert_rows(f, "SELECT * FROM binaries", "abcd|app|missing|NULL|NULL\n");
}

static void coverage_shows_idle_buckets_and_losses(void **state)
{
    struct fixture *f = *state;
    f->batch.start_time = START_TIME + 8;
    f->batch.seconds = 15;
    add_sample(f, ADD_STACK(f, 0, 0x10), 14, 1);
    ARRAY_PUSH(f->batch.losses, (struct sample_loss){START_TIME + 21, 0, "ring", 3});
    ARRAY_PUSH(f->batch.losses, (struct sample_loss){START_TIME - 95, 0, "spool", 5});
    store_batch(f);
    assert_rows(f, "SELECT * FROM coverage ORDER BY time",
                "1699999900|10|web1|cpu-clock|19|5|0.0\n"
                "1700000000|10|web1|cpu-clock|19|0|2.0\n"
                "1700000010|10|web1|cpu-clock|19|0|10.0\n"
                "1700000020|10|web1|cpu-clock|19|4|3.0\n");
    assert_rows(f, "SELECT * FROM losses ORDER BY time",
                "1699999900|web1|cpu-clock|spool|5\n1700000020|web1|cpu-clock|ring|3\n");
    assert_rows(f, "SELECT sampled, lost FROM hosts", "9|8\n");
}

static void a_second_that_two_batches_share_is_watched_once(void **state)
{
    struct fixture *f = *state;
    f->batch.seconds = 3;
    f->batch.start_time = START_TIME + 2;
    store_batch(f);
    f->batch.start_time = START_TIME;
    store_batch(f);
    assert_rows(f, "SELECT watched FROM coverage", "5.0\n");
    f->batch.start_time = START_TIME + 7;
    store_batch(f);
    assert_rows(f, "SELECT watched FROM coverage", "8.0\n");
    f->batch.start_time = START_TIME + 19;
    f->batch.head_ms = 750;
    f->batch.tail_ms = 900;
    store_batch(f);
    assert_rows(f, "SELECT watched FROM coverage ORDER BY time", "8.0\n0.25\n1.1\n");
}

static void a_long_idle_batch_writes_bounded_coverage(void **state)
{
    struct fixture *f = *state;
    f->batch.seconds = WIRE_MAX_SECONDS;
    add_sample(f, ADD_STACK(f, 0, 0x10), WIRE_MAX_SECONDS - 1, 1);
    store_batch(f);
    assert_rows(f, "SELECT count(*) < 5000, sum(sampled) FROM coverage", "1|1\n");
}

static void an_import_keeps_the_description_of_a_live_host(void **state)
{
    struct fixture *f = *state;
    store_batch(f);
    f->batch.imported = true;
    f->batch.host.kernel = "4.19";
    f->batch.arrival_time += 100;
    store_batch(f);
    assert_rows(f, "SELECT kernel, last_seen, imported FROM _hosts", "6.1|1700000011|0\n");
    assert_rows(f, "SELECT imported_at FROM _buckets ORDER BY id", "0\n1700002800\n");
}

static void each_kind_of_binary_has_its_module(void **state)
{
    static const struct binary_ref binaries[] = {
        {CODE_ELF, {1, {1}}, "[vdso]"},
        {CODE_KERNEL, {1, {2}}, "vmlinux"},
        {CODE_MODULE, {1, {3}}, "ext4"},
        {CODE_ANONYMOUS, {1, {4}}, ""},
        {CODE_JIT_FUNCTION, {0}, "JS:a;\nb"},
        {CODE_KERNEL_FUNCTION, {0}, "bpf_prog"},
        {CODE_UNKNOWN, {0}, ""},
        {CODE_UNKNOWN_KERNEL, {0}, ""},
    };
    struct fixture *f = *state;
    for (size_t i = 0; i < COUNT_OF(binaries); i++) {
        ARRAY_PUSH(f->batch.binaries, binaries[i]);
        bool is_high = binaries[i].kind == CODE_UNKNOWN_KERNEL;
        add_sample(f, ADD_STACK(f, i + 1, is_high ? UINT64_MAX : 16), 0, 1);
    }
    add_sample(f, ADD_STACK(f, 5, 99), 0, 1); /* This is another offset in the same JIT function. */
    store_batch(f);
    assert_rows(f, "SELECT function, kind, module, build_id, address FROM stack_frames",
                "[vdso]+0x10|user|[vdso]|01|16\n"
                "[kernel]+0x10|kernel|[kernel]|02|16\n"
                "ext4+0x10|kernel|ext4|03|16\n"
                "[anon]|jit|[anon]|NULL|16\n"
                "JS:a;\nb|jit|[jit]|NULL|NULL\n"
                "bpf_prog|kernel|[bpf]|NULL|NULL\n"
                "[unknown]+0x10|user|[unknown]|NULL|16\n"
                "[unknown]+0xffffffffffffffff|kernel|[unknown]|NULL|-1\n");
    wait_for_summary(f);
    assert_rows(f, "SELECT folded, count FROM hot_stacks LIMIT 1", "JS:a: b|2\n");
    assert_rows(f, "SELECT name FROM binaries ORDER BY 1", "[kernel]\n[vdso]\napp\next4\n");
}

static void each_line_of_a_named_function_is_its_own_location(void **state)
{
    struct fixture *f = *state;
    struct binary_ref function = {.kind = CODE_JIT_FUNCTION, .name = "handle", .file = "app.py"};
    for (function.line = 10; function.line <= 11; function.line++) {
        ARRAY_PUSH(f->batch.binaries, function);
        add_sample(f, ADD_STACK(f, f->batch.binaries.count - 1, 0), 0, function.line);
    }
    store_batch(f);
    reopen_store(f);
    store_batch(f);
    assert_rows(f,
                "SELECT function, file, line, kind, address, count, weight"
                " FROM samples JOIN stack_frames USING (stack_id) ORDER BY line",
                "handle|app.py|10|jit|NULL|2|20\nhandle|app.py|11|jit|NULL|2|22\n");
    wait_for_summary(f);
    assert_rows(f, "SELECT folded, count FROM hot_stacks", "handle|4\n");
}

/* Names the stored locations. Offsets 0x10 to 0x1f are in walk, which has step inlined at 0x11.
 * Offset 0x20 is in main, and the other offsets get no name. */
static void name_locations(struct fixture *f)
{
    struct binary_record record = app_with_file("aa", FILE_HAS_DWARF);
    save_binary(f, &record);
    struct naming naming = {0};
    struct error err;
    assert_true(store_next_unnamed(f->store, 100, &naming, &err));
    ARRAY_EACH (location, naming.locations) {
        location->first_frame = naming.frames.count;
        if (location->offset == 0x11)
            ARRAY_PUSH(naming.frames, (struct frame){"step", NULL, "step.h", 3});
        if (location->offset < 0x20)
            ARRAY_PUSH(naming.frames, (struct frame){"walk", "_Z4walkv", "a.c", 7});
        else if (location->offset == 0x20)
            ARRAY_PUSH(naming.frames, (struct frame){"main", "main"});
        else
            ARRAY_PUSH(naming.frames, (struct frame){.start = 0x30});
        location->frame_count = naming.frames.count - location->first_frame;
    }
    save_naming(f, &naming);
    wait_for_summary(f);
    ARRAY_FREE(naming.locations);
    ARRAY_FREE(naming.frames);
}

static void inlined_frames_have_their_own_depth(void **state)
{
    struct fixture *f = *state;
    add_sample(f, ADD_STACK(f, 0, 0x11, 0x12, 0x20, 0x35), 0, 1);
    store_batch(f);
    name_locations(f);
    assert_rows(f, "SELECT * FROM stack_frames",
                "1|0|step|step|step.h|3|1|user|app|abcd|17|NULL\n"
                "1|1|walk|_Z4walkv|a.c|7|0|user|app|abcd|17|NULL\n"
                "1|2|walk|_Z4walkv|a.c|7|0|user|app|abcd|18|NULL\n"
                "1|3|main|main|NULL|NULL|0|user|app|abcd|32|NULL\n"
                "1|4|app+0x30|NULL|NULL|NULL|0|user|app|abcd|53|NULL\n");
    assert_rows(f, "SELECT depth, leaf, folded FROM stacks",
                "5|step|app+0x30;main;walk;walk;step\n");
}

static void hot_views_merge_names_and_count_recursion_once(void **state)
{
    struct fixture *f = *state;
    add_sample(f, ADD_STACK(f, 0, 0x11, 0x12, 0x20), 0, 10);
    add_sample(f, ADD_STACK(f, 0, 0x13, 0x12, 0x20), 0, 20);
    add_sample(f, ADD_STACK(f, 0, 0x14, 0x12, 0x20), 0, 70);
    store_batch(f);
    name_locations(f);
    assert_rows(f, "SELECT * FROM stack_functions WHERE stack_id = 2 ORDER BY function",
                "2|main|app|0|NULL\n2|walk|app|1|NULL\n");
    assert_rows(f, "SELECT * FROM hot_stacks",
                "cpu-clock|main;walk;walk|2|90|90.0\ncpu-clock|main;walk;walk;step|1|10|10.0\n");
    assert_rows(f, "SELECT * FROM hot_functions",
                "cpu-clock|walk|app|2|3|90|100\n"
                "cpu-clock|step|app|1|1|10|10\n"
                "cpu-clock|main|app|0|3|0|100\n");
}

static void sums_saturate(void **state)
{
    struct fixture *f = *state;
    uint32_t stack = ADD_STACK(f, 0, 0x13);
    add_sample(f, stack, 0, INT64_MAX - 1);
    add_sample(f, stack, 0, UINT64_MAX);
    add_sample(f, ADD_STACK(f, 0, 0x14), 0, INT64_MAX - 1);
    ARRAY_PUSH(f->batch.losses, (struct sample_loss){START_TIME, 0, "ring", UINT64_MAX});
    store_batch(f);
    store_batch(f);
    name_locations(f);
    assert_rows(f,
                "SELECT weight FROM samples UNION SELECT weight FROM hot_stacks"
                " UNION SELECT self_weight FROM hot_functions"
                " UNION SELECT total_weight FROM hot_functions UNION SELECT count FROM losses"
                " UNION SELECT sampled FROM coverage UNION SELECT sampled FROM hosts",
                "9223372036854775807\n");
}

/* Counts the steps of a query plan that read or copy a whole large table. In the views, the large
 * tables have the aliases s, f and n. */
static int count_large_scans(const char *plan)
{
    static const char *const marks[] = {"|SCAN s", "|SCAN f", "|SCAN n", "AUTOMATIC",
                                        "MATERIALIZE"};
    int count = 0;
    for (size_t i = 0; i < COUNT_OF(marks); i++)
        for (const char *at = plan; (at = strstr(at, marks[i])); at++)
            count++;
    return count;
}

static void assert_scans(struct fixture *f, int most, const char *from, const char *where)
{
    AUTO_FREE char *sql =
        string_format("EXPLAIN QUERY PLAN SELECT * FROM %s WHERE %s", from, where);
    const char *plan = query(f, sql);
    if (count_large_scans(plan) > most)
        fail_msg("%s\n%s", sql, plan);
}

static void lookups_and_joins_use_keys(void **state)
{
    static const char *const views[] = {"stacks", "stack_frames", "stack_functions"};
    static const char *const conditions[] = {"stack_id = 5", "stack_id IN (5, 6)",
                                             "time BETWEEN 10 AND 20",
                                             "time >= 10 AND event = 'cpu-clock'"};
    struct fixture *f = *state;
    for (size_t c = 0; c < COUNT_OF(conditions); c++)
        assert_scans(f, 0, "samples", conditions[c]);

    for (size_t v = 0; v < COUNT_OF(views); v++) {
        assert_scans(f, 0, views[v], "stack_id = 5");
        assert_scans(f, 0, views[v], "stack_id IN (SELECT stack_id FROM samples WHERE time = 10)");
        for (int reversed = 0; reversed < 2; reversed++) {
            AUTO_FREE char *join = string_format(reversed ? "%s JOIN samples USING (stack_id)"
                                                          : "samples JOIN %s USING (stack_id)",
                                                 views[v]);
            for (size_t c = 0; c < COUNT_OF(conditions); c++)
                assert_scans(f, 0, join, conditions[c]);
            assert_scans(f, 0, join, v == 0 ? "leaf = 'main'" : "function = 'main'");
        }
    }
}

static void the_stacks_view_names_every_method_and_ending(void **state)
{
    struct fixture *f = *state;
    for (int i = 0; i <= ENDING_COUNT; i++) {
        uint32_t stack = ADD_STACK(f, 0, 0x10);
        f->batch.stacks.items[stack].method = MIN(i, WIRE_METHOD_LBR + 1);
        f->batch.stacks.items[stack].ending = i;
    }
    store_batch(f);
    assert_rows(f, "SELECT method, ending FROM stacks ORDER BY stack_id",
                "none|complete\ndwarf|stitched\nfp|truncated\nlbr|other_stack\nNULL|scrubbed\n"
                "NULL|no_binary\nNULL|no_unwind_info\nNULL|bad_data\nNULL|unverified\nNULL|NULL\n");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_TEST(the_stacks_view_names_every_method_and_ending),
        STORE_TEST(samples_merge_within_a_bucket),
        STORE_TEST(coverage_shows_idle_buckets_and_losses),
        STORE_TEST(a_second_that_two_batches_share_is_watched_once),
        STORE_TEST(a_long_idle_batch_writes_bounded_coverage),
        STORE_TEST(an_import_keeps_the_description_of_a_live_host),
        STORE_TEST(each_kind_of_binary_has_its_module),
        STORE_TEST(each_line_of_a_named_function_is_its_own_location),
        STORE_TEST(inlined_frames_have_their_own_depth),
        STORE_TEST(hot_views_merge_names_and_count_recursion_once),
        STORE_TEST(sums_saturate),
        STORE_TEST(lookups_and_joins_use_keys),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
