/* What changed between two selections. */
#include "collector/query/reports/diff.h"

#include "collector/query/questions/sides.h"

static const struct option_spec diff_options[] = {
    {"base", "FILTER", "the samples to compare with, such as '--label version=1'"},
    {"to", "FILTER", "the samples to judge, such as '--label version=2'"},
    {"sort", "COST", "compare self (default) or total, which includes callees"},
    {"rank", "CHANGE", "rank by the change in cores (default), or in share"},
    {0},
};

static bool answer_diff(struct inquiry *inquiry, struct error *err)
{
    SCOPED(listing) listing = {0};
    SCOPED(sides) sides = {0};
    struct diff_report report = {&sides.base, &sides.to};
    unsigned rank;
    if (!listing_init(&listing, inquiry, err) || !inquiry_order(inquiry, &report.cost, err) ||
        !inquiry_choose(inquiry, "rank", (const char *[]){"cores", "share", NULL}, &rank, err) ||
        !sides_load(&sides, inquiry, err))
        return false;
    report.ranks_by_share = rank == 1;
    report.limit = listing.limit;
    diff_report(&report, &listing.table);
    return listing_write(&listing, inquiry);
}

const struct question diff_question = {
    "diff", {diff_options, listing_options, filter_options}, answer_diff, "json"};
