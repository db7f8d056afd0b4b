#include "tests/unit/collector/store_fixture.h"

#include "collector/query/open_source.h"
#include "collector/query/reports/ranking.h"

/* Since 0 selects everything, but from the packed samples instead of the totals. */
static bool load(struct fixture *f, struct profile *profile, struct error *err)
{
    OWNED(source) source = source_create(&(struct source_address){f->dir}, err);
    assert_non_null(source);
    struct filter filter = {.has_since = true};
    return source_profile(source, &(struct profile_request){&filter}, profile, err);
}

static void a_module_counts_once_in_a_stack(void **state)
{
    struct fixture *f = *state;
    ARRAY_PUSH(f->batch.binaries, (struct binary_ref){CODE_ELF, {1, {1}}, "/lib/c.so"});
    add_sample(f, ADD_STACK(f, 0, 0x10, 0x20, 0x30), 0, 30);
    add_sample(f, ADD_STACK(f, 1, 0x10), 0, 10);
    store_batch(f);

    SCOPED(profile) profile = {0};
    SCOPED(table) table = {0};
    struct error err;
    assert_true(load(f, &profile, &err));
    report_modules(&profile, REPORT_BY_TOTAL, 1, &table);
    assert_int_equal(table_row_count(&table), 1);
    assert_int_equal(table.omitted_rows, 1);
    assert_string_equal(table.columns.items[4].name, "total_percent");
    assert_float_equal(table_cell(&table, 0, 4)->real, 75, 0);
    assert_string_equal(table_text(&table, table_cell(&table, 0, 8)), "app");
}

static void only_watched_seconds_count_and_only_once(void **state)
{
    struct fixture *f = *state;
    add_sample(f, ADD_STACK(f, 0, 0x10), 0, 1);
    store_batch(f);
    f->batch.imported = true;
    store_batch(f);
    f->batch.start_time += 3600;
    f->batch.seconds = 4;
    store_batch(f);

    SCOPED(profile) profile = {0};
    struct error err;
    assert_true(load(f, &profile, &err));
    assert_int_equal(profile.total.count, 3);
    assert_int_equal(profile.seconds, RESOLUTION_S + 4);
}

static void damage_is_an_error_and_not_a_smaller_profile(void **state)
{
    /* Each is met before the ones above it. */
    static const char *const damages[] = {
        "DELETE FROM _frames",
        "UPDATE _stacks SET locations = '[99999999999999999999'",
        "DELETE FROM _stacks",
        "UPDATE _blocks SET entries = x'01010180'",
        "UPDATE _blocks SET entries = x'010109'",
    };
    struct fixture *f = *state;
    add_sample(f, ADD_STACK(f, 0, 0x10), 0, 1);
    store_batch(f);
    for (size_t i = 0; i < COUNT_OF(damages); i++) {
        execute(f, damages[i]);
        SCOPED(profile) profile = {0};
        struct error err;
        assert_false(load(f, &profile, &err));
        assert_non_null(strstr(err.text, "is damaged"));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_TEST(a_module_counts_once_in_a_stack),
        STORE_TEST(only_watched_seconds_count_and_only_once),
        STORE_TEST(damage_is_an_error_and_not_a_smaller_profile),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
