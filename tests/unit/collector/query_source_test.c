#include "tests/unit/collector/store_fixture.h"

#include "collector/query/open_source.h"
#include "collector/query/reports/breakdown.h"
#include "collector/store/source.h"

/* The filter "since 0" selects every sample, but makes the source scan the packed samples instead
 * of reading the totals. */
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
    struct error err;
    assert_true(load(f, &profile, &err));
    SCOPED(report_keys) keys = {0};
    ARRAY_PUSH(keys.list, (struct report_key){KEY_MODULE});
    SCOPED(breakdown) breakdown = {&profile, &keys, .order = REPORT_BY_TOTAL, .limit = 1};
    breakdown_run(&breakdown, NULL);
    assert_int_equal(breakdown.rows.count, 1);
    assert_int_equal(breakdown.omitted_rows, 1);
    assert_float_equal(profile_percent(&profile, breakdown.rows.items[0].sums.total), 75, 0);
    assert_string_equal(breakdown.rows.items[0].sums.place, "app");
}

static void seconds_exclude_gaps_and_count_overlaps_once(void **state)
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
    /* Each statement adds to the damage that the earlier ones did. They are in this order so that
     * the source always runs into the newest damage first. */
    static const char *const damages[] = {
        "DELETE FROM _frames",
        "UPDATE _stacks SET callers = ',99999999999999999999'",
        "UPDATE _stacks SET link = 5",
        "DELETE FROM _stacks",
        "UPDATE _chunks SET entries = '[0,'",
        "UPDATE _chunks SET entries = '[0'",
    };
    struct fixture *f = *state;
    add_sample(f, ADD_STACK(f, 0, 0x10), 0, 1);
    store_batch(f);
    close_store(f);
    for (size_t i = 0; i < COUNT_OF(damages); i++) {
        execute(f, damages[i]);
        SCOPED(profile) profile = {0};
        struct error err;
        assert_false(load(f, &profile, &err));
        assert_non_null(strstr(err.text, "is damaged"));
    }
}

/* A source reuses its statements, so one that was left unfinished would keep an old snapshot. */
static void a_source_sees_new_samples_and_recovers_from_a_failure(void **state)
{
    struct fixture *f = *state;
    add_sample(f, ADD_STACK(f, 0, 0x10), 0, 1);
    store_batch(f);
    reopen_store(f); /* The summary is now up to date, so it does not meet the damage below. */
    struct error err;
    OWNED(source) source = store_source_create(f->dir, &err);
    struct profile_request request = {.filter = &(struct filter){.has_since = true}};
    SCOPED(profile) profile = {0};
    assert_true(source_profile(source, &request, &profile, &err));
    assert_int_equal(profile.total.count, 1);

    execute(f, "UPDATE _frames SET id = -id");
    assert_false(source_profile(source, &request, &profile, &err));
    execute(f, "UPDATE _frames SET id = -id");
    store_batch(f);
    assert_true(source_profile(source, &request, &profile, &err));
    assert_int_equal(profile.total.count, 2);
}

static bool unordered_facts(struct source *source, int64_t losses_since, struct status_facts *facts,
                            struct error *err)
{
    (void)source, (void)losses_since, (void)err;
    ARRAY_PUSH(facts->hosts,
               (struct host_facts){"c", "", "", "", "", .last_seen = 100, .running_seen = 100});
    ARRAY_PUSH(facts->hosts,
               (struct host_facts){"b", "", "", "", "", .last_seen = 99, .running_seen = 99});
    ARRAY_PUSH(facts->hosts, (struct host_facts){"a", "", "", "", "", .is_imported = true});
    ARRAY_PUSH(facts->stacks, (struct stack_facts){"offcpu", WIRE_METHOD_FP, ENDING_COUNT, 5});
    ARRAY_PUSH(facts->stacks, (struct stack_facts){"cycles", WIRE_METHOD_FP, ENDING_COMPLETE, 1});
    ARRAY_PUSH(facts->stacks, (struct stack_facts){"cycles", WIRE_METHOD_FP, ENDING_TRUNCATED, 3});
    return true;
}

static const char *text_at(const struct table *table, size_t row, size_t column)
{
    return table_text(table, table_cell(table, row, column));
}

static void status_sorts_and_interprets_the_facts_of_any_source(void **state)
{
    (void)state;
    struct source source = {&(struct source_methods){.status_facts = unordered_facts}};
    SCOPED(status) status = {0};
    struct error err;
    assert_true(
        source_status(&source, &(struct status_request){.silent_before = 100}, &status, &err));

    const struct table *hosts = &status.sections[STATUS_HOSTS];
    assert_string_equal(text_at(hosts, 0, 1), "imported");
    assert_string_equal(text_at(hosts, 1, 1), "silent");
    assert_string_equal(text_at(hosts, 2, 1), "ok");
    const struct table *stacks = &status.sections[STATUS_STACKS];
    assert_string_equal(text_at(stacks, 0, 2), "truncated");
    assert_float_equal(table_cell(stacks, 0, 4)->real, 75, 0);
    assert_int_equal(table_cell(stacks, 2, 2)->type, CELL_NULL);
    assert_float_equal(table_cell(stacks, 2, 4)->real, 100, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_TEST(a_module_counts_once_in_a_stack),
        STORE_TEST(seconds_exclude_gaps_and_count_overlaps_once),
        STORE_TEST(damage_is_an_error_and_not_a_smaller_profile),
        STORE_TEST(a_source_sees_new_samples_and_recovers_from_a_failure),
        cmocka_unit_test(status_sorts_and_interprets_the_facts_of_any_source),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
