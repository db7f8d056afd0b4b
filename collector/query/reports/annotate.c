/* The report `annotate`. query/annotation.h describes its steps. */
#include "collector/query/reports/annotate.h"

#include "collector/query/annotate/listing.h"

enum {
    MAX_READ_BUILDS = 8, /* Reading a large binary's DWARF takes seconds. */
    MIN_BUILD_ID_DIGITS = 8,
};

/* A profile chooses a native function only by its module. Returns whether --in names something that
 * is not a module with the function, and could be a source file or a build-id. */
static bool is_finer_place(struct report_context *context, bool *is_finer, struct error *err)
{
    const char *place = context->place;
    if (!place)
        return true;
    size_t digits = strspn(place, "0123456789abcdef");
    if (!strchr(place, '.') && (digits < MIN_BUILD_ID_DIGITS || place[digits]))
        return true;
    struct profile_request shape = {&context->request->filter, PROFILE_SUMS, context->function,
                                    place};
    SCOPED(profile) sums = {0};
    if (!source_profile(context->source, &shape, &sums, err))
        return false;
    *is_finer = sums.why_empty != NULL;
    return true;
}

static bool load_builds(struct report_context *context, struct sampled_builds *builds,
                        struct error *err)
{
    bool is_finer = false;
    if (!is_finer_place(context, &is_finer, err))
        return false;
    AUTO_FREE char *place = is_finer ? TAKE(context->place) : NULL;
    const struct profile *profile =
        report_load(context, (struct profile_request){.detail = PROFILE_LINES}, err);
    if (!profile)
        return false;
    sampled_builds_find(builds, profile, place);
    if (place && builds->list.count == 0 && !profile->why_empty) {
        report_note(context, "no module, source file or build-id '%s' has samples of that function",
                    place);
        json_t *summary = context->output->summary, *notes = json_object_get(summary, "notes");
        json_object_set(summary, "why_empty", json_array_get(notes, json_array_size(notes) - 1));
    }
    return true;
}

static const char *data_dir_of(const struct report_context *context)
{
    return context->address->clickhouse.url ? NULL : context->address->data_dir;
}

static bool read_code(struct report_context *context, struct sampled_build *build,
                      struct error *err)
{
    if (!*build->build_id)
        return error_set(err, ERROR_INPUT, "its code is interpreted or generated, and is not kept");
    if (!data_dir_of(context))
        return error_set(
            err, ERROR_INPUT,
            "ClickHouse holds no binaries; ask a collector that has it, with --server");
    AUTO_FREE ARRAY(struct location) locations = {0};
    ARRAY_EACH (site, build->sites)
        ARRAY_PUSH(locations, sampled_site_location(&context->profile, site));
    struct code_request request = {data_dir_of(context), build->build_id, build->module,
                                   context->function,    locations.items, locations.count};
    if (!function_listing_read(&build->code, &request, err))
        return false;
    size_t unexplained = 0;
    ARRAY_EACH (location, locations)
        unexplained += !function_listing_find(&build->code, *location);
    if (unexplained > 0 && context->request->shows_instructions)
        report_note(context,
                    "%zu sampled addresses in %s show no instruction, because at most 1 MiB of "
                    "code is decoded, and only from the stored file",
                    unexplained, build->module);
    return true;
}

/* `gaps` receives the notes that matter only if instructions are shown. */
static void read_all_code(struct report_context *context, struct sampled_builds *builds,
                          struct names *gaps)
{
    for (size_t i = 0; i < MIN(builds->list.count, MAX_READ_BUILDS); i++) {
        struct sampled_build *build = &builds->list.items[i];
        struct error err;
        if (read_code(context, build, &err))
            continue;
        AUTO_FREE char *gap = string_format("no instructions for %s: %s", build->module, err.text);
        names_intern(gaps, gap);
    }
    if (builds->list.count > MAX_READ_BUILDS)
        report_note(context,
                    "%zu builds have this function, and only the %d costliest show code without "
                    "samples; --in chooses a module or a build-id",
                    builds->list.count, MAX_READ_BUILDS);
    else if (builds->list.count > 1)
        report_note(context,
                    "%zu builds have this function, and each has its own listing; --in chooses a "
                    "module or a build-id",
                    builds->list.count);
}

static void note_absent_lines(struct report_context *context, const struct annotation *lines)
{
    ARRAY_EACH (row, lines->rows)
        if (row->line.number)
            return;
    if (lines->rows.count > 0 && lines->rows.items[0].build_id)
        report_note(context, "no line is known, for lack of DWARF; build with -g, or give the "
                             "debug file to 'farstack debuginfo add'");
    else if (lines->rows.count > 0)
        report_note(context, "the runtime gave no line, as for a function that is written in C");
}

bool handle_annotate(struct report_context *context, struct error *err)
{
    const struct report_request *request = context->request;
    SCOPED(sampled_builds) builds = {0};
    if (!load_builds(context, &builds, err))
        return false;
    SCOPED(names) gaps = {0};
    read_all_code(context, &builds, &gaps);
    SCOPED(annotation) annotation = {.shows_instructions = request->shows_instructions};
    listing_fill(&annotation, &context->profile, &builds);
    note_absent_lines(context, &annotation);

    OWNED(source_search) search = source_search_create(data_dir_of(context), true);
    SCOPED(names) notes = {0};
    annotation_add_source(&annotation, search, &notes);
    for (size_t i = 0; i < notes.list.count && !request->has_own_source; i++)
        report_note(context, "%s", notes.list.items[i]);

    SCOPED(annotation) instructions = {.shows_instructions = true};
    if (request->format == RENDER_TABLE && annotation_needs_instructions(&annotation))
        listing_fill(&instructions, &context->profile, &builds);
    if (request->shows_instructions || instructions.rows.count > 0)
        ARRAY_EACH (gap, gaps.list)
            report_note(context, "%s", *gap);
    size_t omitted = annotation_write(&annotation, &instructions, context->function, request->limit,
                                      &context->renderer);
    json_object_set_new(context->output->summary, "omitted_rows",
                        json_integer((json_int_t)omitted));
    return true;
}
