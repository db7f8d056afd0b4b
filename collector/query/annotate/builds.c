#include "collector/query/annotate/builds.h"

#include "shared/base/text.h"

static void add_stack(const struct profile *profile, const uint32_t *frame_sums,
                      struct frame_sum *sums, uint32_t stack, struct cost cost, double variance,
                      size_t serial)
{
    const struct profile_node *nodes = profile->nodes.items;
    struct frame_sum *leaf = &sums[frame_sums[nodes[stack].frame]];
    cost_add(&leaf->self, cost);
    leaf->self_variance += variance;
    for (uint32_t node = stack; node; node = nodes[node].parent) {
        struct frame_sum *sum = &sums[frame_sums[nodes[node].frame]];
        if (sum->last_stack == serial)
            continue;
        sum->last_stack = serial;
        cost_add(&sum->total, cost);
        sum->total_variance += variance;
    }
}

void frame_sums_add(const struct profile *profile, const uint32_t *frame_sums,
                    struct frame_sum *sums)
{
    size_t serial = 0;
    ARRAY_EACH (sample, profile->samples)
        add_stack(profile, frame_sums, sums, sample->stack, sample->cost, 0, ++serial);
    ARRAY_EACH (entry, profile->variances)
        add_stack(profile, frame_sums, sums, entry->stack, (struct cost){0}, entry->variance,
                  ++serial);
}

static bool is_in_place(const struct profile *profile, const struct profile_frame *frame,
                        const char *place)
{
    const char *file = names_text(&profile->files, frame->file);
    if (!place || strcmp(file, place) == 0 ||
        text_starts_with(names_text(&profile->build_ids, frame->build_id), place))
        return true;
    AUTO_FREE char *ending = string_format("/%s", place);
    return text_ends_with(file, ending);
}

static int compare_sites(const void *left, const void *right)
{
    const struct sampled_site *a = left, *b = right;
    return cost_compare(a->total, b->total) ?: COMPARE(a->own, b->own);
}

static int compare_builds(const void *left, const void *right)
{
    const struct sampled_build *a = left, *b = right;
    return cost_compare(a->total, b->total)
               ?: strcmp(a->module, b->module) ?: strcmp(a->build_id, b->build_id);
}

static void add_site(struct sampled_builds *builds, struct map *numbers,
                     const struct profile *profile, struct sampled_site site)
{
    const struct profile_frame *frame = &profile->frames.items[site.own];
    uint32_t module = profile->functions.items[frame->function].module;
    uint64_t *number = map_slot(numbers, MAP_KEY(module, frame->build_id));
    if (*number == 0) {
        ARRAY_PUSH(builds->list,
                   (struct sampled_build){names_text(&profile->modules, module),
                                          names_text(&profile->build_ids, frame->build_id)});
        *number = builds->list.count;
    }
    struct sampled_build *build = &builds->list.items[*number - 1];
    ARRAY_PUSH(build->sites, site);
    cost_add(&build->total, site.total);
}

void sampled_builds_find(struct sampled_builds *builds, const struct profile *profile,
                         const char *place)
{
    const struct profile_frame *frames = profile->frames.items;
    AUTO_FREE ARRAY(struct sampled_site) sites = {0};
    AUTO_FREE uint32_t *frame_sums = NEW_ARRAY(uint32_t, profile->frames.count);
    /* A function that is inlined into itself has several frames, of which the outermost counts. */
    for (uint32_t i = (uint32_t)profile->frames.count; i-- > 0;) {
        if (!profile->functions.items[frames[i].function].is_requested ||
            !is_in_place(profile, &frames[i], place))
            continue;
        struct sampled_site site = {.own = i};
        while (i > 0 && frames[i - 1].is_inlined)
            i--;
        site.innermost = i;
        ARRAY_PUSH(sites, site);
        frame_sums[site.own] = (uint32_t)sites.count;
    }
    AUTO_FREE struct frame_sum *sums = NEW_ARRAY(struct frame_sum, sites.count + 1);
    frame_sums_add(profile, frame_sums, sums);
    SCOPED(map) numbers = {0};
    ARRAY_EACH (site, sites) {
        site->total = sums[frame_sums[site->own]].total;
        if (site->total.count > 0) /* The others are only in stacks that were filtered out. */
            add_site(builds, &numbers, profile, *site);
    }
    ARRAY_EACH (build, builds->list)
        ARRAY_SORT(build->sites, compare_sites);
    ARRAY_SORT(builds->list, compare_builds);
}

void sampled_builds_deinit(struct sampled_builds *builds)
{
    ARRAY_EACH (build, builds->list) {
        ARRAY_FREE(build->sites);
        function_listing_deinit(&build->code);
    }
    ARRAY_FREE(builds->list);
}
