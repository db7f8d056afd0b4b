#include "collector/query/report_options.h"

#include <strings.h>

#include "collector/query/exports.h"
#include "collector/table/timestamp.h"
#include "shared/base/clock.h"

#define BLANKS " \t\r\n"

enum {
    DEFAULT_TABLE_ROWS = 30,
    DEFAULT_SILENT_AFTER_MS = 2 * 60 * 1000,
    DEFAULT_RETIRED_AFTER_MS = 24 * 3600 * 1000,
    MAX_FLAME_NODES = 1000000,
};

static const struct option_spec table_options[] = {
    {"format", "FORMAT", "table (default), csv or json"},
    SHAPE_OPTION,
    {"limit", "N", "the most rows; 0 for all", 'n'},
    {0},
};

size_t report_option_groups(const struct report *report,
                            const struct option_spec *groups[REPORT_MAX_OPTION_GROUPS])
{
    size_t count = 0;
    if (report->options)
        groups[count++] = report->options;
    if (report->result == RESULT_TABLE)
        groups[count++] = table_options;
    if (report->selection != SELECTS_NOTHING && report->selection != SELECTS_RANGE)
        groups[count++] = filter_options;
    return count;
}

const struct option_spec *report_find_option(const struct report *report, const char *name)
{
    const struct option_spec *groups[REPORT_MAX_OPTION_GROUPS];
    size_t count = report_option_groups(report, groups);
    for (size_t i = 0; i < count; i++)
        for (const struct option_spec *spec = groups[i]; spec->name; spec++)
            if (strcmp(spec->name, name) == 0)
                return spec;
    return NULL;
}

/* Sets *index to the position of the option's value among the choices, which end with NULL. Leaves
 * it alone if the option is absent. */
static bool parse_choice(const struct options *options, const char *name,
                         const char *const *choices, unsigned *index, struct error *err)
{
    const char *text = options_text(options, name, NULL);
    if (!text)
        return true;
    SCOPED_BUFFER list = {0};
    for (unsigned i = 0; choices[i]; i++) {
        if (strcasecmp(text, choices[i]) == 0) {
            *index = i;
            return true;
        }
        if (i > 0)
            buffer_append_string(&list, choices[i + 1] ? ", " : " or ");
        buffer_append_string(&list, choices[i]);
    }
    error_set(err, ERROR_USAGE, "'%s' is not %s", text, buffer_string(&list));
    return options_blame(options, name, err);
}

static bool parse_table_format(struct report_request *request, const struct options *options,
                               struct error *err)
{
    static const char *const names[] = {
        [RENDER_TABLE] = "table", [RENDER_CSV] = "csv", [RENDER_JSON] = "json", NULL};
    static const char *const shapes[] = {
        [SHAPE_OBJECTS] = "objects", [SHAPE_TABLE] = "table", NULL};
    if (options_text(options, "shape", NULL))
        request->format = RENDER_JSON;
    if (!parse_choice(options, "shape", shapes, &request->shape, err) ||
        !parse_choice(options, "format", names, &request->format, err))
        return false;
    bool is_cut = request->format == RENDER_TABLE && !request->report->shows_all_rows;
    uint64_t limit = is_cut ? DEFAULT_TABLE_ROWS : 0;
    if (!options_count(options, "limit", 0, SIZE_MAX, &limit, err))
        return false;
    request->limit = limit;
    return true;
}

static bool parse_export_format(struct report_request *request, const struct options *options,
                                struct error *err)
{
    AUTO_FREE ARRAY(const char *) names = {0};
    for (const struct export_format *format = export_formats; format->name; format++)
        ARRAY_PUSH(names, format->name);
    ARRAY_PUSH(names, NULL);
    unsigned index = 0;
    if (!parse_choice(options, "format", names.items, &index, err))
        return false;
    if (options_text(options, "format", NULL))
        request->export_format = &export_formats[index];
    return true;
}

/* A report is never given an option that it does not take, so these options can be read in the same
 * way for every report. Only "format" and "since" mean different things to different reports. */
static bool parse_settings(struct report_request *request, const struct options *options,
                           struct error *err)
{
    static const char *const orders[] = {
        [REPORT_BY_SELF] = "self", [REPORT_BY_TOTAL] = "total", NULL};
    static const char *const ranks[] = {"host", "share", "cores", NULL};
    static const char *const callers[] = {"all", "folded", "marked", NULL};
    unsigned rank = 0, callers_index = 0;
    uint64_t steps = 0, nodes = 0;
    int64_t step_ms = 0;
    if (!parse_choice(options, "sort", orders, &request->order, err) ||
        !parse_choice(options, "rank", ranks, &rank, err) ||
        !parse_choice(options, "callers", callers, &callers_index, err) ||
        !options_count(options, "nodes", 1, MAX_FLAME_NODES, &nodes, err) ||
        !options_count(options, "steps", 1, PROFILE_MAX_STEPS, &steps, err) ||
        !options_duration(options, "step", &step_ms, err))
        return false;
    if (step_ms <= 0 && options_text(options, "step", NULL)) {
        error_set(err, ERROR_USAGE, "it must be more than 0");
        return options_blame(options, "step", err);
    }
    request->has_order = options_text(options, "sort", NULL) != NULL;
    request->ranks_by_share = rank == 1;
    request->ranks_by_fleet = rank == 2;
    request->group_by = options_text(options, "by", NULL);
    if (options_text(options, "callers", NULL))
        request->callers = CALLERS_ALL + callers_index;
    request->steps = (uint32_t)steps;
    request->step_s = step_ms / 1000 + (step_ms % 1000 > 0);
    request->max_nodes = nodes;
    request->shows_instructions = options_flag(options, "asm");
    request->has_own_source = options_flag(options, "own-source");
    request->is_inverted = options_flag(options, "invert");
    request->splits_modules = options_flag(options, "modules");
    request->search = options_text(options, "search", NULL);
    request->writes_weights = options_flag(options, "weight");
    request->module = options_text(options, "module", NULL);
    for (const struct option_value *name = NULL; (name = options_next(options, "zoom", name));)
        ARRAY_PUSH(request->zoom, name->text);
    return true;
}

static bool parse_status(struct status_request *status, const struct options *options,
                         struct error *err)
{
    int64_t now = clock_wall_s(), silent_after_ms = DEFAULT_SILENT_AFTER_MS;
    int64_t retired_after_ms = DEFAULT_RETIRED_AFTER_MS;
    if (!options_duration(options, "silent-after", &silent_after_ms, err) ||
        !options_duration(options, "retired-after", &retired_after_ms, err))
        return false;
    status->silent_before = now - silent_after_ms / 1000;
    status->retired_before = status->silent_before - retired_after_ms / 1000;
    status->losses_since = INT64_MIN;
    const char *since = options_text(options, "since", NULL);
    return !since || timestamp_parse(since, now, &status->losses_since, err) ||
           options_blame(options, "since", err);
}

/* Splits text into words, and appends each word and a NUL to the buffer. Quotes and backslashes
 * work as in a shell, but nothing is expanded. */
static bool split_words(const char *at, struct buffer *words, struct error *err)
{
    for (at += strspn(at, BLANKS); *at; at += strspn(at, BLANKS)) {
        char quote = 0;
        for (; *at && (quote || !strchr(BLANKS, *at)); at++) {
            bool is_escape =
                *at == '\\' && at[1] && (!quote || (quote == '"' && strchr("\\\"", at[1])));
            if (is_escape)
                buffer_append(words, ++at, 1);
            else if (quote && *at == quote)
                quote = 0;
            else if (!quote && (*at == '\'' || *at == '"'))
                quote = *at;
            else
                buffer_append(words, at, 1);
        }
        if (quote)
            return error_set(err, ERROR_USAGE, "a %c is not closed", quote);
        buffer_append_byte(words, 0);
    }
    return true;
}

/* Parses the value of --base or --to, which holds filter options such as '--label version=1'. */
static bool parse_nested_options(const char *text, struct options *nested, struct error *err)
{
    static const struct options_syntax syntax = {
        .program = "farstack diff", .groups = {filter_options}, .has_no_help = true};
    SCOPED_BUFFER words = {0};
    buffer_append_byte(&words, 0); /* The first word stands for the program's name. */
    if (!split_words(text, &words, err))
        return false;
    AUTO_FREE char **argv = NEW_ARRAY(char *, words.size + 1);
    int argc = 0;
    for (size_t at = 0; at < words.size; at += strlen((char *)words.data + at) + 1)
        argv[argc++] = (char *)words.data + at;
    if (!options_parse(nested, &syntax, argc, argv, err))
        return false;
    return nested->operand_count == 0 ||
           error_set(err, ERROR_USAGE, "'%s' is no filter; write them as in '--label version=1'",
                     nested->operands[0]);
}

/* Returns whether a filter option for both sides of a diff is overridden by one side's own options,
 * which are the first own_count in `nested`. Keeping both would select samples that match either. A
 * label overrides only labels with the same key, and --ignore overrides nothing. */
static bool is_replaced(const struct option_value *shared, const struct options *nested,
                        size_t own_count)
{
    const char *name = shared->spec->name;
    size_t key_length = strcmp(name, "label") == 0 ? strcspn(shared->text, "=") + 1 : 0;
    for (size_t i = 0; i < own_count; i++) {
        const struct option_value *own = &nested->values.items[i];
        if (own->spec == shared->spec && strncmp(own->text, shared->text, key_length) == 0)
            return strcmp(name, "ignore") != 0;
    }
    return false;
}

/* Builds the filter for one side of a diff, from --base or --to (`name`) and the common filters. */
static bool parse_compared_filter(const struct options *options, const char *name,
                                  struct filter *filter, struct error *err)
{
    const char *text = options_text(options, name, NULL);
    if (!text)
        return error_set(
            err, ERROR_USAGE,
            "give both sides, as in: --base '--label version=1' --to '--label version=2'");
    SCOPED(options) nested = {0};
    if (!parse_nested_options(text, &nested, err))
        return options_blame(options, name, err);
    size_t own_count = nested.values.count;
    ARRAY_EACH (shared, options->values)
        if (!is_replaced(shared, &nested, own_count))
            options_add(&nested, shared->spec, shared->text, shared->origin, err);
    return filter_add_options(filter, &nested, err) || options_blame(options, name, err);
}

static bool parse_filters(struct report_request *request, const struct options *options,
                          struct error *err)
{
    request->compares = request->report->selection == SELECTS_TWO_SETS ||
                        options_text(options, "base", NULL) || options_text(options, "to", NULL);
    if (!request->compares)
        return filter_add_options(&request->filter, options, err);
    if (!parse_compared_filter(options, "base", &request->base, err) ||
        !parse_compared_filter(options, "to", &request->filter, err))
        return false;
    if (request->base.frames != request->filter.frames)
        return error_set(err, ERROR_USAGE,
                         "both sides must show the same frames; give --frames outside --base and "
                         "--to");
    /* Both sides of a diff must use one event, so this fails if --base names a different one. */
    const char *event = request->filter.event;
    return !event || filter_add(&request->base, "event", event, 0, err);
}

bool report_request_parse(struct report_request *request, const struct options *options,
                          struct error *err)
{
    const struct report *report = request->report;
    if (!request->function)
        request->function = options_text(options, "function", NULL);
    if (!request->function && report->operand == OPERAND_FUNCTION)
        return error_set(err, ERROR_USAGE, "name a function, as 'farstack top' shows it");
    request->place = options_text(options, "in", NULL);
    if (request->place && !request->function)
        return error_set(err, ERROR_USAGE, "--in chooses among functions of one name; name one");
    if (report_writes_tables(report) && !parse_table_format(request, options, err))
        return false;
    if (report->result == RESULT_EXPORT && !parse_export_format(request, options, err))
        return false;
    if (!parse_settings(request, options, err))
        return false;
    if (report->operand == OPERAND_SQL)
        return sql_choices_parse(&request->sql_choices, options, err);
    if (report->selection == SELECTS_NOTHING)
        return parse_status(&request->status, options, err);
    return parse_filters(request, options, err);
}
