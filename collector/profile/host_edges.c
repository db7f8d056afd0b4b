#include "collector/profile/host_edges.h"

void host_edges_deinit(struct host_edges *edges)
{
    ARRAY_FREE(edges->hosts);
}

bool host_edges_are_needed(const struct profile_request *request)
{
    struct filter any_host = *request->filter;
    any_host.values[FIELD_HOST].count = 0;
    return request->trims_seconds && request->group_by &&
           field_by_name(request->group_by) == FIELD_HOST && filter_narrows_series(&any_host);
}

void host_edges_add(struct host_edges *edges, uint32_t group, const struct selected_bucket *part)
{
    if (part->weight <= 0)
        return;
    while (edges->hosts.count <= group)
        ARRAY_PUSH(edges->hosts, (struct edge_pair){0});
    struct edge_pair *pair = &edges->hosts.items[group];
    if (pair->first.weight == 0 || part->time < pair->first.time)
        pair->first = *part;
    if (pair->last.weight == 0 || part->time > pair->last.time)
        pair->last = *part;
}

static double sampled_ms(struct intervals *sampled, const struct selected_bucket *first,
                         const struct selected_bucket *last)
{
    struct interval range = {first->time * 1000, (last->time + last->duration) * 1000};
    return (double)intervals_within(sampled, range);
}

/* A host may have changed sides within an edge that it shares with other samples. Its time there is
 * what the edge's weight would take at the rate of its other buckets. */
static double estimate_ms(struct intervals *sampled, const struct edge_pair *pair, double weight)
{
    double whole_ms = sampled_ms(sampled, &pair->first, &pair->last), inner_ms = whole_ms;
    const struct selected_bucket *edges[] = {&pair->first, &pair->last};
    for (size_t i = 0; i < COUNT_OF(edges); i++) {
        if (edges[i]->is_shared) {
            inner_ms -= sampled_ms(sampled, edges[i], edges[i]);
            weight -= edges[i]->weight;
        }
    }
    if (inner_ms <= 0 || weight <= 0)
        return whole_ms;
    double total_ms = inner_ms;
    for (size_t i = 0; i < COUNT_OF(edges); i++)
        if (edges[i]->is_shared)
            total_ms +=
                MIN(sampled_ms(sampled, edges[i], edges[i]), edges[i]->weight / weight * inner_ms);
    return total_ms;
}

void host_edges_trim(const struct host_edges *edges, const struct builder *builder,
                     const selected_buckets *buckets)
{
    if (edges->hosts.count == 0)
        return;
    SCOPED(intervals) sampled = {0};
    bool spans_tell = builder->request->filter->labels.count > 0;
    ARRAY_EACH (bucket, *buckets) {
        int64_t start_ms = bucket->time * 1000 + bucket->first_ms;
        intervals_add(&sampled, (struct interval){start_ms, start_ms + bucket->watched_ms});
        spans_tell &= bucket->has_spans || bucket->weight == 0;
    }
    for (size_t i = 0; !spans_tell && i < edges->hosts.count; i++) {
        struct profile_group *host = &builder->profile->groups.items[i];
        double ms = estimate_ms(&sampled, &edges->hosts.items[i], (double)host->whole.weight);
        if (ms > 0)
            host->seconds = ms / 1000;
    }
}
