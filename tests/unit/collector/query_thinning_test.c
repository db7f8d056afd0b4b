/* Reports on thinned samples: the errors that they state are real, and their verdicts allow for
 * them. The seeds are fixed, so the results do not vary. */
#include "tests/unit/collector/thinned_fleet.h"

#include "collector/query/report_options.h"
#include "collector/query/reports/context.h"
#include "tests/unit/shared/check.h"

#define THINNED(seed_, factor) \
    fleet_make((struct fleet_plan){seed_, {factor, factor, factor, factor}})

struct answer {
    char *text;
    json_t *body, *summary; /* The body is NULL unless the text is JSON. */
};

static void answer_deinit(struct answer *answer)
{
    free(answer->text);
    json_decref(answer->body);
    json_decref(answer->summary);
}

/* Runs a report. `words` has each option's name and value in turn. Tables default to JSON. */
static struct answer ask(struct fleet *fleet, const char *name, const char *const *words)
{
    SCOPED(report_request) request = {.report = report_find(name)};
    SCOPED(options) options = {0};
    struct error err;
    for (; *words; words += 2)
        options_add(&options, report_find_option(request.report, words[0]), words[1], "", &err);
    if (report_writes_tables(request.report) && !options_text(&options, "format", NULL))
        options_add(&options, report_find_option(request.report, "format"), "json", "", &err);
    assert_true(report_request_parse(&request, &options, &err));

    struct answer answer = {.summary = json_pack("{s[]}", "notes")};
    size_t size;
    struct report_output output = {open_memstream(&answer.text, &size), .summary = answer.summary};
    struct report_context context = {&request,
                                     NULL,
                                     &output,
                                     &fleet->source,
                                     (char *)request.function,
                                     .renderer = {output.out, request.format}};
    assert_true(request.report->handler(&context, &err));
    if (context.table.columns.count > 0)
        render_table(&context.renderer, &context.table);
    fclose(output.out);
    profile_deinit(&context.profile);
    profile_deinit(&context.base);
    table_deinit(&context.table);
    renderer_deinit(&context.renderer);
    answer.body = json_loads(answer.text, 0, NULL);
    return answer;
}

#define ASK(fleet, name, ...) \
    ask(fleet, name, (const char *const[]){__VA_ARGS__ __VA_OPT__(, ) NULL})

static double number(const json_t *row, const char *key)
{
    assert_true(json_is_number(json_object_get(row, key)));
    return json_number_value(json_object_get(row, key));
}

static json_t *find_row(const json_t *rows, const char *key, const json_t *value)
{
    for (size_t i = 0; i < json_array_size(rows); i++)
        if (json_equal(json_object_get(json_array_get(rows, i), key), value))
            return json_array_get(rows, i);
    fail_msg("no row has that %s", key);
    return NULL;
}

static size_t count_rows(const json_t *rows, const char *key, const char *text)
{
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(rows); i++) {
        const char *value = json_string_value(json_object_get(json_array_get(rows, i), key));
        count += value && strcmp(value, text) == 0;
    }
    return count;
}

/* Returns how many of a thousand estimates lie within their error of the unthinned value. Rows
 * without an error are not counted. */
static size_t coverage(const char *report, const char *key, const char *column,
                       const char *const *words)
{
    AUTO_FREE char *error_column = string_format("%s_error", column);
    size_t covered = 0, estimates = 0;
    for (unsigned short seed = 0; seed < 100 && estimates < 2000; seed++) {
        SCOPED(fleet) whole = THINNED(seed, 1);
        SCOPED(fleet) thinned = THINNED(seed, 10);
        SCOPED(answer) truth = ask(&whole, report, words);
        SCOPED(answer) answer = ask(&thinned, report, words);
        for (size_t i = 0; i < json_array_size(answer.body); i++) {
            json_t *row = json_array_get(answer.body, i);
            json_t *true_row = find_row(truth.body, key, json_object_get(row, key));
            double error = number(row, error_column);
            covered += error > 0 && fabs(number(row, column) - number(true_row, column)) <= error;
            estimates += error > 0;
        }
    }
    return 1000 * covered / estimates;
}

#define COVERAGE(report, key, column, ...) \
    coverage(report, key, column, (const char *const[]){__VA_ARGS__ __VA_OPT__(, ) NULL})

TEST(about_95_percent_of_true_values_are_within_the_stated_error)
{
    assert_in_range(COVERAGE("top", "function", "self_weight"), 920, 975);
    assert_in_range(COVERAGE("top", "function", "total_weight"), 920, 975);
    assert_in_range(COVERAGE("top", "host", "weight", "by", "host", "focus", "leaf[1-3]"), 920,
                    975);
    assert_in_range(COVERAGE("callees", "function", "weight", "function", "main0"), 920, 975);
    assert_in_range(COVERAGE("lines", "function", "total_weight"), 920, 975);
    assert_in_range(COVERAGE("timeline", "time", "total_weight", "function", "caller3"), 920, 975);
    assert_in_range(COVERAGE("stacks", "folded", "weight", "focus", "leaf[1-4]$"), 920, 975);
}

TEST(errors_within_a_stratum_are_not_understated)
{
    assert_in_range(COVERAGE("top", "thread", "weight", "by", "thread"), 920, 1000);
    assert_in_range(COVERAGE("top", "function", "total_weight", "thread", "reader"), 920, 1000);
}

static void assert_exact(struct answer answer, const char *column)
{
    assert_true(json_array_size(answer.body) > 1);
    for (size_t i = 0; i < json_array_size(answer.body); i++)
        assert_true(number(json_array_get(answer.body, i), column) == 0);
    assert_true(json_is_true(json_object_get(answer.summary, "is_thinned")));
    assert_true(number(answer.summary, "percent_error") == 0);
    answer_deinit(&answer);
}

TEST(totals_that_thinning_keeps_have_no_error)
{
    SCOPED(fleet) fleet = THINNED(1, 10);
    assert_exact(ASK(&fleet, "top", "by", "host"), "weight_error");
    assert_exact(ASK(&fleet, "timeline"), "total_weight_error");
    SCOPED(answer) top = ASK(&fleet, "top", "sort", "total", "host", "b");
    assert_true(number(json_array_get(top.body, 0), "total_percent") == 100);
    assert_true(number(json_array_get(top.body, 0), "total_weight_error") == 0);
    for (size_t i = 0; i < json_array_size(top.body); i++)
        assert_true(number(json_array_get(top.body, i), "total_percent_error") <=
                    number(top.summary, "percent_error"));
}

TEST(only_thinned_reports_speak_of_thinning)
{
    static const char *const reports[] = {"top",      "stacks", "lines", "timeline",
                                          "outliers", "flame",  "export"};
    SCOPED(fleet) fleet = fleet_make((struct fleet_plan){1, {10}});
    for (size_t i = 0; i < COUNT_OF(reports); i++) {
        SCOPED(answer) thinned = ASK(&fleet, reports[i]);
        json_t *notes = json_object_get(thinned.summary, "notes");
        assert_contains(json_string_value(json_array_get(notes, 1)), "thinned");
        SCOPED(answer) whole = ASK(&fleet, reports[i], "host", "b");
        AUTO_FREE char *summary = json_dumps(whole.summary, 0);
        assert_true(!strstr(summary, "thinned") && !strstr(whole.text, "error"));
    }
}

TEST(errors_are_the_last_columns_but_a_text_table_shows_them_beside_the_share)
{
    SCOPED(fleet) fleet = THINNED(1, 10);
    SCOPED(answer) csv = ASK(&fleet, "stacks", "format", "csv");
    assert_contains(csv.text, "percent,cores,count,weight,folded,percent_error,weight_error\n");
    SCOPED(answer) text = ASK(&fleet, "stacks", "format", "table");
    assert_contains(text.text, "percent    +/-  cores  samples  stack");
}

/* The root's children in an inverted graph are the leaves, and the callers are at depth 2. */
TEST(a_flame_graph_has_the_same_errors_as_top)
{
    SCOPED(fleet) fleet = THINNED(1, 10);
    SCOPED(answer) top = ASK(&fleet, "top");
    for (json_int_t depth = 1; depth <= 2; depth++) {
        SCOPED(answer) flame = ASK(&fleet, "flame", "invert", depth == 1 ? "yes" : "no");
        json_t *errors = json_object_get(flame.body, "weight_error");
        size_t compared = 0;
        for (size_t i = 0; i < json_array_size(errors); i++) {
            if (json_integer_value(json_array_get(json_object_get(flame.body, "depth"), i)) !=
                depth)
                continue;
            json_t *index = json_array_get(json_object_get(flame.body, "frame"), i);
            json_t *frame = json_array_get(json_object_get(flame.body, "frames"),
                                           (size_t)json_integer_value(index));
            json_t *row = find_row(top.body, "function", json_object_get(frame, "name"));
            assert_true(fabs(json_number_value(json_array_get(errors, i)) -
                             number(row, "total_weight_error")) <= 1);
            compared++;
        }
        assert_true(compared >= CALLERS);
    }
}

/* The hard case is a thinned side against a whole one, where many functions have no row left. */
TEST(diff_marks_hardly_any_unchanged_function)
{
    static const double factors[][2] = {{10, 10}, {100, 100}, {10, 1}, {100, 1}, {10, 100}};
    for (size_t i = 0; i < COUNT_OF(factors); i++) {
        size_t rows = 0, marked = 0;
        for (unsigned short seed = 0; seed < 30; seed++) {
            SCOPED(fleet)
            fleet = fleet_make((struct fleet_plan){seed, {factors[i][0], factors[i][1]}});
            SCOPED(answer)
            diff = ASK(&fleet, "diff", "base", "--host a", "to", "--host b", "sort", "total");
            rows += 2 * json_array_size(diff.body);
            marked += 2 * json_array_size(diff.body) - count_rows(diff.body, "verdict", "noise") -
                      count_rows(diff.body, "share_verdict", "noise");
        }
        assert_in_range(marked, 0, rows / 500);
    }
}

TEST(a_real_change_is_still_found)
{
    json_auto_t *leaf = json_string("leaf50");
    for (unsigned short seed = 0; seed < 10; seed++) {
        SCOPED(fleet)
        fleet = fleet_make((struct fleet_plan){seed, {10, 10}, .has_regression = true});
        SCOPED(answer) diff = ASK(&fleet, "diff", "base", "--host a", "to", "--host b");
        json_t *verdict = json_object_get(find_row(diff.body, "function", leaf), "verdict");
        assert_string_equal(json_string_value(verdict), "grew");
    }
}

TEST(thinning_makes_no_outliers_and_no_changes_of_level)
{
    size_t outliers = 0, changes = 0;
    for (unsigned short seed = 0; seed < 40; seed++) {
        SCOPED(fleet) uneven = fleet_make((struct fleet_plan){seed, {100}});
        SCOPED(answer) hosts = ASK(&uneven, "outliers", "focus", "leaf[1-3]0");
        outliers += count_rows(hosts.body, "verdict", "outlier");
        SCOPED(fleet) aged = fleet_make((struct fleet_plan){seed, .old_factor = 100});
        SCOPED(answer) steps = ASK(&aged, "timeline", "function", "leaf20");
        changes +=
            count_rows(steps.body, "change", "rose") + count_rows(steps.body, "change", "fell");
    }
    assert_int_equal(outliers, 0);
    assert_int_equal(changes, 0);
}

int main(void)
{
    return RUN_TESTS(
        cmocka_unit_test(about_95_percent_of_true_values_are_within_the_stated_error),
        cmocka_unit_test(errors_within_a_stratum_are_not_understated),
        cmocka_unit_test(totals_that_thinning_keeps_have_no_error),
        cmocka_unit_test(only_thinned_reports_speak_of_thinning),
        cmocka_unit_test(errors_are_the_last_columns_but_a_text_table_shows_them_beside_the_share),
        cmocka_unit_test(a_flame_graph_has_the_same_errors_as_top),
        cmocka_unit_test(diff_marks_hardly_any_unchanged_function),
        cmocka_unit_test(a_real_change_is_still_found),
        cmocka_unit_test(thinning_makes_no_outliers_and_no_changes_of_level));
}
