#include "collector/cli/common.h"

#include <inttypes.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "shared/log.h"
#include "shared/units.h"

enum {
    DEFAULT_TERMINAL_WIDTH = 80
};

const struct option_spec cli_source_options[] = {
    {"data", "DIR", "the data directory (default: " CLI_DEFAULT_DATA_DIR ")"},
    {0},
};

bool cli_data_dir(const struct options *options, const char **data_dir, struct error *err)
{
    *data_dir = options_text(options, "data", CLI_DEFAULT_DATA_DIR);
    return **data_dir || error_set(err, ERROR_USAGE, "--data is empty; name a directory");
}

struct source *cli_open_source(const struct options *options, struct error *err)
{
    const char *data_dir;
    return cli_data_dir(options, &data_dir, err) ? source_create(data_dir, err) : NULL;
}

static void describe(const struct profile *profile, const struct filter *filter)
{
    if (profile->why_empty) {
        log_info("%s", profile->why_empty);
        return;
    }
    SCOPED_BUFFER text = {0};
    buffer_printf(&text, "%s: %" PRIu64 " samples in %.1f s", profile->event, profile->total.count,
                  profile->seconds);
    if (profile_is_clock(profile))
        buffer_printf(&text, ", %.3f cores", profile_cores(profile, profile->total));
    if (filter_narrows_stacks(filter)) {
        struct cost kept = {0};
        ARRAY_EACH (sample, profile->samples)
            cost_add(&kept, sample->cost);
        buffer_printf(&text, "; the chosen stacks are %.2f%% of that",
                      profile_percent(profile, kept));
    }
    log_info("%s", buffer_string(&text));
}

bool cli_load_profile(const struct options *options, struct profile_request request,
                      struct profile *profile, struct error *err)
{
    SCOPED(filter) filter = {0};
    if (!filter_add_options(&filter, options, err))
        return false;
    request.filter = &filter;
    OWNED(source) source = cli_open_source(options, err);
    if (!source)
        return false;
    log_progress("reading samples");
    if (!source_profile(source, &request, profile, err))
        return false;
    describe(profile, &filter);
    return true;
}

static size_t terminal_width(void)
{
    if (!isatty(STDOUT_FILENO))
        return 0;
    struct winsize size;
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0)
        return size.ws_col;
    const char *variable = getenv("COLUMNS");
    uint64_t columns;
    struct error ignored;
    bool is_set = variable && units_parse_count(variable, 1, UINT16_MAX, &columns, &ignored);
    return is_set ? columns : DEFAULT_TERMINAL_WIDTH;
}

bool cli_init_renderer(struct renderer *renderer, const struct options *options, struct error *err)
{
    renderer->out = stdout;
    renderer->terminal_width = terminal_width();
    return render_parse_format(options_text(options, "format", "table"), &renderer->format, err) ||
           options_blame(options, "format", err);
}

bool cli_flush(FILE *out, const char *name, struct error *err)
{
    return (fflush(out) == 0 && !ferror(out)) || error_errno(err, "writing %s", name);
}
