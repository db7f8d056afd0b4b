#include "collector/query/reports/side_hosts.h"

#include <math.h>

#include "collector/query/reports/lists.h"
#include "shared/base/text.h"

#define NAMED_HOSTS 3
#define MAX_NAMES_BYTES 300 /* The summary travels in an HTTP header. */
/* Agents never start at quite the same moment, so a mean this near the count is not mentioned. */
#define FULL_TIME_SHARE 0.98

static void note_hosts(struct report_context *context, const char *side,
                       const struct profile *profile, struct side_hosts hosts, const char *names)
{
    SCOPED_BUFFER text = {0};
    buffer_printf(&text, "%s: %zu host%s (%s)", side, hosts.count, hosts.count == 1 ? "" : "s",
                  names);
    if (hosts.mean < FULL_TIME_SHARE * (double)hosts.count)
        buffer_printf(&text, ", on average %.2f at a time", hosts.mean);
    if (hosts.count > 1 && profile_is_clock(profile))
        buffer_printf(&text, ", %.3f %s for each",
                      profile_cores(profile, profile->total) / hosts.mean,
                      event_rate_unit(profile->event));
    report_note(context, "%s", buffer_string(&text));
}

bool side_hosts_load(struct report_context *context, const char *side, const struct filter *filter,
                     const struct profile *profile, struct side_hosts *hosts, struct error *err)
{
    /* A host belongs to the side even if none of its stacks passes --focus or --ignore. */
    struct filter any_stack = *filter;
    any_stack.event = profile->event;
    any_stack.focus.count = any_stack.ignore.count = 0;
    struct profile_request shape = {&any_stack, PROFILE_SUMS, .group_by = field_names[FIELD_HOST],
                                    .trims_seconds = true};
    SCOPED(profile) by_host = {0};
    if (!source_profile(context->source, &shape, &by_host, err))
        return false;

    SCOPED(names) names = {0};
    int64_t host_ms = 0; /* An integer sum does not depend on the order of the hosts. */
    for (uint32_t i = 0; i < by_host.groups.count; i++) {
        const struct profile_group *host = &by_host.groups.items[i];
        if (host->whole.count == 0)
            continue;
        names_intern(&names, names_text(&by_host.group_names, i));
        host_ms += llround(host->seconds * 1000);
    }
    /* The side's time is that in which at least one of its hosts ran it. */
    double mean = by_host.seconds > 0 ? (double)host_ms / 1000 / by_host.seconds : 1;
    *hosts = (struct side_hosts){names.list.count, fmax(fmin(mean, (double)names.list.count), 1)};

    SCOPED_BUFFER list = {0};
    lists_append_text(&list, &names, NAMED_HOSTS);
    AUTO_FREE char *text = text_copy_utf8(buffer_string(&list), MIN(list.size, MAX_NAMES_BYTES));
    note_hosts(context, side, profile, *hosts, text);
    AUTO_FREE char *member = string_format("%s_hosts", side);
    json_object_set_new(context->output->summary, member,
                        json_pack("{sI sf sf ss}", "count", (json_int_t)hosts->count, "mean",
                                  hosts->mean, "seconds", hosts->mean * profile->seconds, "names",
                                  text));
    return true;
}
