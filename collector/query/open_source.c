#include "collector/query/open_source.h"

#include "collector/clickhouse/source.h"
#include "collector/query/explain.h"
#include "collector/store/source.h"

struct source *source_create(const struct source_address *address, struct error *err)
{
    return address->clickhouse.url ? clickhouse_source_create(&address->clickhouse, err)
                                   : store_source_create(address->data_dir, err);
}

static bool load(struct source *source, const struct profile_request *request, const char *event,
                 struct profile *profile, struct error *err)
{
    profile_reset(profile, event);
    if (!source->methods->load(source, request, profile, err))
        return false;
    ARRAY_EACH (group, profile->groups) {
        cost_add(&profile->total, group->whole);
        cost_add(&profile->kept, group->kept);
    }
    return true;
}

/* Leaves the profile alone if no event has selected samples. */
static bool load_busiest(struct source *source, const struct profile_request *request,
                         struct profile *profile, struct error *err)
{
    SCOPED(names) events = {0};
    if (!source->methods->values(source, VALUES_OF_EVENTS, &events, err))
        return false;
    struct filter any_stack = *request->filter;
    any_stack.focus.count = any_stack.ignore.count = 0;
    const char *busiest = NULL;
    uint64_t most = 0;
    ARRAY_EACH (event, events.list) {
        SCOPED(profile) sums = {0};
        if (!load(source, &(struct profile_request){&any_stack, PROFILE_SUMS}, *event, &sums, err))
            return false;
        busiest = sums.total.count > most ? *event : busiest;
        most = MAX(most, sums.total.count);
    }
    return !busiest || load(source, request, busiest, profile, err);
}

bool source_profile(struct source *source, const struct profile_request *request,
                    struct profile *profile, struct error *err)
{
    const char *event = request->filter->event;
    if (!load(source, request, event ?: DEFAULT_EVENT, profile, err) ||
        (!event && profile->total.count == 0 && !load_busiest(source, request, profile, err)))
        return false;
    return profile->kept.count > 0 ||
           (profile->why_empty = explain_empty(source, request, profile, err));
}
