#include "tests/unit/collector/store_fixture.h"

#include "collector/query/exports.h"
#include "collector/query/report_options.h"

/* Stores one sample for each of two hosts. web1 has a weight of 30 at app+0x10, and web2 has a
 * weight of 10 at app+0x20. */
static void store_two_hosts(struct fixture *f)
{
    add_sample(f, ADD_STACK(f, 0, 0x10), 0, 30);
    store_batch(f);
    f->batch.host.name = "web2";
    f->batch.samples.count = 0;
    add_sample(f, ADD_STACK(f, 0, 0x20), 0, 10);
    store_batch(f);
}

/* Returns what the report writes, which the caller frees. */
static char *run(const struct fixture *f, const struct report_request *request,
                 struct report_output *output)
{
    char *text = NULL;
    size_t size;
    struct error err;
    output->out = open_memstream(&text, &size);
    if (!report_run(request, &(struct source_address){f->dir}, output, &err))
        fail_msg("%s", err.text);
    fclose(output->out);
    return text;
}

static json_int_t summary_integer(const struct report_output *output, const char *key)
{
    return json_integer_value(json_object_get(output->summary, key));
}

static void a_request_built_in_c_runs_without_options(void **state)
{
    struct fixture *f = *state;
    f->batch.events.items[0].type = event_type_of("page-faults");
    store_two_hosts(f);
    struct report_request request = {
        .report = report_find("top"), .group_by = "host", .limit = 1, .format = RENDER_CSV};
    SCOPED(report_output) output = {0};
    AUTO_FREE char *text = run(f, &request, &output);
    assert_string_equal(text, "percent,cores,count,weight,host\n75.0,,1,30,web1\n");
    assert_string_equal(output.content_type, "text/csv; charset=utf-8");
    assert_int_equal(summary_integer(&output, "weight"), 40);
    assert_int_equal(summary_integer(&output, "omitted_rows"), 1);
}

static void a_comparison_built_in_c_reads_both_filters(void **state)
{
    store_two_hosts(*state);
    SCOPED(report_request) request = {.report = report_find("flame"), .compares = true};
    ARRAY_PUSH(request.base.values[FIELD_HOST], string_copy("web1"));
    ARRAY_PUSH(request.filter.values[FIELD_HOST], string_copy("web2"));
    SCOPED(report_output) output = {0};
    AUTO_FREE char *text = run(*state, &request, &output);
    assert_non_null(strstr(text, "\"weight\":[10,0,10]"));
    assert_non_null(strstr(text, "\"base_weight\":[30,30,0]"));
}

static void an_empty_comparison_is_explained_by_its_empty_side(void **state)
{
    struct fixture *f = *state;
    /* The base shares its only bucket with another thread, so it gets a second note. */
    ARRAY_PUSH(f->batch.threads, (struct sampled_thread){0, "other", ""});
    add_sample(f, ADD_STACK(f, 0, 0x30), 0, 5);
    f->batch.samples.items[0].thread = 1;
    store_two_hosts(f);
    SCOPED(report_request) request = {.report = report_find("diff"), .compares = true};
    ARRAY_PUSH(request.base.values[FIELD_THREAD], string_copy("worker"));
    ARRAY_PUSH(request.filter.values[FIELD_HOST], string_copy("web3"));
    SCOPED(report_output) output = {0};
    free(run(f, &request, &output));
    assert_int_equal(json_array_size(json_object_get(output.summary, "notes")), 3);
    assert_string_equal(json_string_value(json_object_get(output.summary, "why_empty")),
                        "to: no such host: 'web3'; the data has web1, web2");
}

static void every_report_runs_with_a_zeroed_request(void **state)
{
    store_two_hosts(*state);
    for (const struct report *report = all_reports; report->name; report++) {
        struct report_request request = {.report = report, .sql = "SELECT 1"};
        /* A text table without rows is empty, and only commands show text by default. */
        if (!report->command)
            request.format = RENDER_JSON;
        SCOPED(report_output) output = {0};
        AUTO_FREE char *text = run(*state, &request, &output);
        assert_true(strlen(text) > 0);
    }
}

static void every_export_format_is_written_and_is_in_the_help(void **state)
{
    store_two_hosts(*state);
    for (const struct export_format *format = export_formats; format->name; format++) {
        assert_non_null(strstr(export_formats_help, format->name));
        if (format->is_for_one_binary) /* These need a binary's file; see test_pgo.py. */
            continue;
        struct report_request request = {.report = report_find("export"), .export_format = format};
        SCOPED(report_output) output = {0};
        AUTO_FREE char *text = run(*state, &request, &output);
        assert_true(strlen(text) > 0);
        assert_string_equal(output.content_type, format->content_type);
    }
}

static void nested_filters_replace_shared_filters_of_the_same_name(void **state)
{
    (void)state;
    static const char *const given[][2] = {
        {"base", "--host 'old one'"}, {"to", "--label v=2"}, {"host", "new"}, {"label", "v=1"}};
    SCOPED(options) options = {0};
    SCOPED(report_request) request = {.report = report_find("diff")};
    struct error err;
    for (size_t i = 0; i < COUNT_OF(given); i++)
        options_add(&options, report_find_option(request.report, given[i][0]), given[i][1], "test",
                    &err);
    assert_true(report_request_parse(&request, &options, &err));

    assert_true(request.compares);
    assert_true(filter_accepts(&request.base, FIELD_HOST, "old one"));
    assert_false(filter_accepts(&request.base, FIELD_HOST, "new"));
    assert_true(filter_accepts_labels(&request.base, "{\"v\":\"1\"}"));
    assert_true(filter_accepts(&request.filter, FIELD_HOST, "new"));
    assert_true(filter_accepts_labels(&request.filter, "{\"v\":\"2\"}"));
    assert_false(filter_accepts_labels(&request.filter, "{\"v\":\"1\"}"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_TEST(a_request_built_in_c_runs_without_options),
        STORE_TEST(a_comparison_built_in_c_reads_both_filters),
        STORE_TEST(an_empty_comparison_is_explained_by_its_empty_side),
        STORE_TEST(every_report_runs_with_a_zeroed_request),
        STORE_TEST(every_export_format_is_written_and_is_in_the_help),
        cmocka_unit_test(nested_filters_replace_shared_filters_of_the_same_name),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
