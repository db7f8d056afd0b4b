/* Tests how languages and the runtimes of hosts change over time. */
#include "collector/store/tables/runtime_table.h"
#include "tests/unit/collector/store_harness.h"

static uint32_t add_binary(struct fixture *f, struct binary_ref binary)
{
    ARRAY_PUSH(f->batch.binaries, binary);
    return (uint32_t)f->batch.binaries.count - 1;
}

static void the_lines_of_a_function_share_its_row_and_expire_with_it(void **state)
{
    struct harness *b = *state;
    struct fixture *f = b->f;
    uint32_t turn = add_binary(f, (struct binary_ref){CODE_PYTHON, .name = "turn", .file = "a.py"});
    uint32_t twin = add_binary(f, (struct binary_ref){CODE_PYTHON, .name = "turn", .file = "b.py"});
    add_sample(f, ADD_STACK(f, turn, 7, 7, 1 << 20), 0, 100);
    store_at(b, START_TIME);
    clear_samples(f);
    add_sample(f, ADD_STACK(f, turn, 8), 0, 100);
    add_sample(f, ADD_STACK(f, twin, 8), 0, 100);
    store_at(b, START_TIME + RESOLUTION_S);
    assert_rows(f, "SELECT count(*), count(DISTINCT function_id) FROM _frames", "4|2\n");
    assert_consistent(b);

    assert_true(expire(b, START_TIME + RESOLUTION_S));
    sweep(b);
    assert_rows(f, "SELECT file, line, language FROM _named_frames ORDER BY 1",
                "a.py|8|python\nb.py|8|python\n");
    assert_true(expire(b, INT32_MAX));
    sweep(b);
    assert_rows(f, "SELECT name FROM _functions UNION ALL SELECT path FROM _source_files", "");
}

static void generated_code_gets_its_language_with_a_late_name(void **state)
{
    struct harness *b = *state;
    struct fixture *f = b->f;
    uint32_t anonymous = add_binary(f, (struct binary_ref){CODE_ANONYMOUS, {1, {9}}, ""});
    add_sample(f, ADD_STACK(f, anonymous, 0x10, 0x20), 0, 100);
    store_at(b, START_TIME);
    summarize(b);
    assert_rows(f, "SELECT user_leaf FROM stacks", "[anon]\n");

    struct named_location locations[] = {
        {.id = 1, .offset = 0x10, .frame_count = 1},
        {.id = 2, .offset = 0x20, .is_return = true, .first_frame = 1, .frame_count = 1}};
    struct frame frames[] = {{"stub"}, {"turn", .language = LANGUAGE_JAVASCRIPT}};
    struct naming naming = {.locations = {locations, 2}, .frames = {frames, 2}};
    naming.binary_row =
        DB_RUN(&b->db, "SELECT id FROM _binaries WHERE kind = ?", DB_INT(CODE_ANONYMOUS));
    DB_RUN(&b->db, "BEGIN");
    frame_table_rename(&b->writer.functions, &b->writer.blocks.log, &naming, 1);
    commit(b);
    assert_rows(f, "SELECT function, kind, language FROM stack_frames",
                "stub|jit|NULL\nturn|jit|javascript\n");
    assert_rows(f, "SELECT leaf, user_leaf FROM stacks", "stub|turn\n");
    assert_consistent(b);
}

static void note_runtimes(struct harness *b, int64_t arrival_time, struct sampled_runtime *runtimes,
                          size_t count)
{
    struct sample_batch batch = {.arrival_time = arrival_time, .runtimes = {runtimes, count}};
    DB_RUN(&b->db, "BEGIN");
    runtime_table_add(&b->db, dimensions_host(&b->writer.dimensions, "web1"), &batch);
    commit(b);
}

static const char health[] = "SELECT problem, sampled, unread, since, last_seen FROM runtimes";

static void a_late_batch_does_not_bring_back_a_problem(void **state)
{
    struct harness *b = *state;
    struct sampled_runtime denied = {"ruby", "3.1", "/ruby", "denied", 5, 5};
    struct sampled_runtime working = {"ruby", "3.1", "/ruby", "", 10, 1};
    note_runtimes(b, 100, &denied, 1);
    note_runtimes(b, 130, &working, 1);
    note_runtimes(b, 110, &denied, 1);
    note_runtimes(b, 120, &working, 1);
    assert_rows(b->f, health, "NULL|20|2|120|130\n");
}

static void a_problem_shows_if_a_batch_lists_its_runtime_twice(void **state)
{
    struct harness *b = *state;
    struct sampled_runtime runtimes[] = {{"php", "8.2", "/php", "", 10, 0},
                                         {"php", "8.2", "/php", "denied", 5, 5},
                                         {"php", "8.2", "/php", "", 10, 1}};
    note_runtimes(b, 100, runtimes, COUNT_OF(runtimes));
    note_runtimes(b, 110, runtimes, COUNT_OF(runtimes));
    assert_rows(b->f, health, "denied|50|12|100|110\n");
}

static void runtimes_expire_and_go_with_their_host(void **state)
{
    struct harness *b = *state;
    note_runtimes(b, 100, &(struct sampled_runtime){"php", "8.1", "/php", "", 1}, 1);
    note_runtimes(b, 200, &(struct sampled_runtime){"php", "8.2", "/php", "", 1}, 1);
    assert_true(STEP(b, runtime_table_expire(&b->db, 200)));
    assert_false(STEP(b, runtime_table_expire(&b->db, 200)));
    assert_rows(b->f, "SELECT version FROM runtimes", "8.2\n");
    assert_true(STEP(b, aging_forget_hosts(&b->aging, 200)));
    assert_rows(b->f, "SELECT * FROM _runtimes", "");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        HARNESS_TEST(the_lines_of_a_function_share_its_row_and_expire_with_it),
        HARNESS_TEST(generated_code_gets_its_language_with_a_late_name),
        HARNESS_TEST(a_late_batch_does_not_bring_back_a_problem),
        HARNESS_TEST(a_problem_shows_if_a_batch_lists_its_runtime_twice),
        HARNESS_TEST(runtimes_expire_and_go_with_their_host),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
