#include "collector/query/questions/offline_page.h"

#include "collector/query/export/flame_json.h"
#include "collector/query/questions/answering.h"
#include "collector/query/reports/function.h"
#include "collector/query/reports/timeline.h"
#include "collector/web/page.h"

/* These keep the file to some megabytes. */
enum {
    MAX_NODES = 150000,
    MAX_ROWS = 5000,
    STEPS = 120,
};

struct capture {
    char *text;
    size_t size;
    FILE *out;
};

static FILE *capture_begin(struct capture *capture)
{
    capture->out = open_memstream(&capture->text, &capture->size);
    assert(capture->out);
    return capture->out;
}

static json_t *capture_end(struct capture *capture, const struct profile *profile, size_t omitted)
{
    fclose(capture->out);
    AUTO_FREE char *text = capture->text;
    json_t *summary = profile_summary(profile);
    json_object_update_new(summary,
                           json_pack("{s[] sI}", "notes", "omitted_rows", (json_int_t)omitted));
    return json_pack("{so so}", "summary", summary, "body", json_loads(text, 0, NULL));
}

static json_t *flame_answer(const struct profile *profile, bool is_inverted)
{
    struct capture capture;
    flame_json_write(profile, NULL, (struct flame_settings){is_inverted, MAX_NODES},
                     capture_begin(&capture));
    return capture_end(&capture, profile, 0);
}

static json_t *table_answer(const struct profile *profile, const struct table *table)
{
    struct capture capture;
    SCOPED(renderer) renderer = {capture_begin(&capture), RENDER_JSON};
    render_table(&renderer, table);
    return capture_end(&capture, profile, table->omitted_rows);
}

bool offline_page_write(struct inquiry *inquiry, struct error *err)
{
    SCOPED(profile) profile = {0};
    SCOPED(profile) steps = {0};
    SCOPED(filter) filter = {0};
    struct profile_request over_time = {&filter, PROFILE_SUMS, .time_steps = STEPS};
    if (!inquiry_load(inquiry, (struct profile_request){.detail = PROFILE_LINES}, &profile, err) ||
        !filter_add_options(&filter, inquiry->options, err) ||
        !source_profile(inquiry->source, &over_time, &steps, err))
        return false;
    SCOPED(table) top = {0};
    SCOPED(table) lines = {0};
    SCOPED(table) timeline = {0};
    report_functions(&profile, REPORT_BY_TOTAL, MAX_ROWS, &top);
    report_lines(&profile, NULL, REPORT_BY_TOTAL, MAX_ROWS, &lines);
    timeline_report(&(struct timeline_report){&steps}, &timeline);
    json_auto_t *answers =
        json_pack("{so so so so so}", "flame", flame_answer(&profile, false), "flame_inverted",
                  flame_answer(&profile, true), "top", table_answer(&profile, &top), "lines",
                  table_answer(&profile, &lines), "timeline", table_answer(&steps, &timeline));
    if (!answers)
        return error_set(err, ERROR_INPUT, "a stored name is not valid text");
    page_write(answers, inquiry->out);
    return true;
}
