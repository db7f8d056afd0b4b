/* What costs most: functions, groups, stacks and unnamed binaries. */
#include "collector/query/questions/answering.h"
#include "collector/query/reports/binaries.h"
#include "collector/query/reports/outliers.h"
#include "shared/base/text.h"

enum {
    LEAST_PEERS = 3
};

static const struct option_spec top_options[] = {
    {"by", "KEY", "rank by module, host, service, container, comm, thread, pid, state or a label"},
    {"sort", "COST", "self (default) or total, which includes callees"},
    {0},
};

static const struct option_spec outliers_options[] = {
    {"by", "KEY", "compare these: host (default), service, container, comm, pid or a label"},
    {0},
};

static const struct option_spec binaries_options[] = {
    {"sort", "COST", "self (default), or total: stacks with an unnamed frame anywhere"},
    {0},
};

static void note_if_ungrouped(struct inquiry *inquiry, const struct profile *profile,
                              const char *key)
{
    for (uint32_t i = 0; i < profile->groups.count; i++)
        if (profile->groups.items[i].kept.count > 0 && *names_text(&profile->group_names, i))
            return;
    if (!profile->why_empty)
        inquiry_note(inquiry, "none of these samples has a %s '%s'",
                     field_by_name(key) == FIELD_COUNT ? "label" : "value for", key);
}

static bool answer_top(struct inquiry *inquiry, struct error *err)
{
    const char *key = options_text(inquiry->options, "by", "function");
    bool by_function = strcmp(key, "function") == 0, by_module = strcmp(key, "module") == 0;
    struct profile_request request = {0};
    if (!by_function && !by_module)
        request = (struct profile_request){.detail = PROFILE_SUMS, .group_by = key};

    SCOPED(listing) listing = {0};
    SCOPED(profile) profile = {0};
    enum report_order order;
    if (!listing_init(&listing, inquiry, err) || !inquiry_order(inquiry, &order, err) ||
        !inquiry_load(inquiry, request, &profile, err))
        return false;
    if (event_type_of(profile.event).is_wait && !options_text(inquiry->options, "sort", NULL))
        order = REPORT_BY_TOTAL; /* Every wait ends in the scheduler. */
    if (by_function) {
        report_functions(&profile, order, listing.limit, &listing.table);
    } else if (by_module) {
        report_modules(&profile, order, listing.limit, &listing.table);
    } else {
        note_if_ungrouped(inquiry, &profile, key);
        report_groups(&profile, key, listing.limit, &listing.table);
    }
    return listing_write(&listing, inquiry);
}

static bool answer_stacks(struct inquiry *inquiry, struct error *err)
{
    SCOPED(listing) listing = {0};
    SCOPED(profile) profile = {0};
    if (!listing_init(&listing, inquiry, err) ||
        !inquiry_load(inquiry, (struct profile_request){0}, &profile, err))
        return false;
    report_stacks(&profile, listing.limit, &listing.table);
    return listing_write(&listing, inquiry);
}

static bool answer_outliers(struct inquiry *inquiry, struct error *err)
{
    const char *key = options_text(inquiry->options, "by", "host");
    struct profile_request request = {.detail = PROFILE_LEAVES, .group_by = key};
    SCOPED(listing) listing = {0};
    SCOPED(profile) profile = {0};
    if (!listing_init(&listing, inquiry, err) || !inquiry_load(inquiry, request, &profile, err))
        return false;
    note_if_ungrouped(inquiry, &profile, key);
    report_outliers(&profile, key, listing.limit, &listing.table);
    size_t peers = table_row_count(&listing.table) + listing.table.omitted_rows;
    if (peers > 0 && peers < LEAST_PEERS)
        inquiry_note(
            inquiry,
            "it takes %d values of '%s' to tell what is usual; 'farstack diff' compares two",
            LEAST_PEERS, key);
    return listing_write(&listing, inquiry);
}

static bool list_binaries(struct inquiry *inquiry, bool only_lacking, struct error *err)
{
    SCOPED(listing) listing = {0};
    SCOPED(profile) profile = {0};
    SCOPED(table) binaries = {0};
    struct binaries_report report = {&binaries, &profile, only_lacking};
    struct profile_request request = {.modules_by_build_id = true};
    if (!listing_init(&listing, inquiry, err) || !inquiry_order(inquiry, &report.order, err) ||
        !inquiry_load(inquiry, request, &profile, err) ||
        !inquiry->source->methods->binaries(inquiry->source, &binaries, err))
        return false;
    if (!only_lacking)
        listing_prefer_all(&listing, inquiry);
    report.limit = listing.limit;
    binaries_report(&report, &listing.table);
    if (only_lacking && table_row_count(&listing.table) > 0)
        inquiry_note(
            inquiry,
            "'farstack debuginfo add PATH' gives these their files, and names past samples");
    else if (only_lacking && !profile.why_empty)
        inquiry_note(inquiry, "no binary in these samples lacks a file");
    return listing_write(&listing, inquiry);
}

static bool answer_binaries(struct inquiry *inquiry, struct error *err)
{
    return list_binaries(inquiry, false, err);
}

static bool answer_missing(struct inquiry *inquiry, struct error *err)
{
    return list_binaries(inquiry, true, err);
}

const struct question top_question = {
    "top", {top_options, listing_options, filter_options}, answer_top, "json"};
const struct question stacks_question = {
    "stacks", {listing_options, filter_options}, answer_stacks, "json"};
const struct question outliers_question = {
    "outliers", {outliers_options, listing_options, filter_options}, answer_outliers, "json"};
const struct question binaries_question = {
    "binaries", {binaries_options, listing_options, filter_options}, answer_binaries, "json"};
const struct question missing_question = {
    "missing", {binaries_options, listing_options, filter_options}, answer_missing, "json"};
