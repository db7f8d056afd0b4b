/* The state of the fleet and of the collector's work. */
#include "collector/query/questions/answering.h"
#include "collector/table/moment.h"
#include "shared/base/clock.h"

enum {
    DEFAULT_SILENT_AFTER_MS = 2 * 60 * 1000
};

static const struct option_spec status_options[] = {
    {"silent-after", "TIME", "a host is silent after this long (default: 2m)"},
    {"since", "TIME", "only count losses from this age or time on"},
    {"format", "FORMAT", "table (default), json, or csv for the hosts alone"},
    {0},
};

static void write_sections(struct renderer *renderer, const struct status *status)
{
    for (size_t i = 0; i < STATUS_SECTION_COUNT; i++) {
        const struct table *table = &status->sections[i];
        if (renderer->format == RENDER_JSON)
            fprintf(renderer->out, "%s\"%s\": ", i ? ", " : "{", status_section_names[i]);
        else
            fprintf(renderer->out, "%s%s:%s\n", i ? "\n" : "", status_section_names[i],
                    table_row_count(table) ? "" : " none");
        render_table(renderer, table);
    }
    if (renderer->format == RENDER_JSON)
        fputs("}\n", renderer->out);
}

static bool read_request(const struct options *options, struct status_request *request,
                         struct error *err)
{
    int64_t silent_after_ms = DEFAULT_SILENT_AFTER_MS;
    const char *since = options_text(options, "since", NULL);
    if (!options_duration(options, "silent-after", &silent_after_ms, err))
        return false;
    *request = (struct status_request){INT64_MIN, clock_wall_s() - silent_after_ms / 1000};
    return !since || moment_parse(since, clock_wall_s(), &request->losses_since, err) ||
           options_blame(options, "since", err);
}

static bool answer_status(struct inquiry *inquiry, struct error *err)
{
    SCOPED(listing) listing = {0};
    SCOPED(status) status = {0};
    struct status_request request;
    if (!listing_init(&listing, inquiry, err) || !read_request(inquiry->options, &request, err) ||
        !inquiry_source(inquiry, err) ||
        !inquiry->source->methods->status(inquiry->source, &request, &status, err))
        return false;
    json_object_update_new(inquiry->summary,
                           json_pack("{sI sI}", "silent_hosts",
                                     (json_int_t)status_silent_hosts(&status), "lost_samples",
                                     (json_int_t)status_lost_samples(&status)));
    json_object_set_new(inquiry->summary, "is_forwarding_failing",
                        json_boolean(status.forwarding_error));
    if (status.forwarding_error)
        inquiry_note(inquiry, "forwarding is failing: %s", status.forwarding_error);
    if (listing.renderer.format == RENDER_CSV)
        render_table(&listing.renderer, &status.sections[STATUS_HOSTS]);
    else
        write_sections(&listing.renderer, &status);
    return true;
}

static bool answer_pending(struct inquiry *inquiry, struct error *err)
{
    struct pending_work pending;
    if (!inquiry_source(inquiry, err) ||
        !inquiry->source->methods->pending(inquiry->source, &pending, err))
        return false;
    json_auto_t *body = pending_to_json(&pending);
    json_dumpf(body, inquiry->out, 0);
    fputc('\n', inquiry->out);
    return true;
}

const struct question status_question = {"status", {status_options}, answer_status, "json"};
const struct question pending_question = {"pending", {NULL}, answer_pending};
