#include "collector/profile/runtime_groups.h"

/* Orders runtimes by where they are installed. */
static int compare_places(const struct runtime_facts *a, const struct runtime_facts *b)
{
    int order = strcmp(a->host, b->host);
    if (order == 0)
        order = strcmp(a->name, b->name);
    return order != 0 ? order : strcmp(a->path, b->path);
}

/* Within a place, the runtime that appeared last comes first. */
static int compare_runtimes(const void *left, const void *right)
{
    const struct runtime_facts *a = left, *b = right;
    int order = compare_places(a, b);
    return order != 0 ? order : COMPARE(b->since, a->since);
}

static int compare_groups(const void *left, const void *right)
{
    const struct runtime_group *a = left, *b = right;
    int order = COMPARE(*a->problem == '\0', *b->problem == '\0');
    if (order == 0)
        order = COMPARE(b->sampled, a->sampled);
    if (order == 0)
        order = strcmp(a->name, b->name);
    return order != 0 ? order : strcmp(a->problem, b->problem);
}

/* `numbers` maps a name and a problem to their group's index plus one. */
static struct runtime_group *group_of(struct runtime_groups *groups, struct map *numbers,
                                      const struct runtime_facts *runtime)
{
    uint64_t *number = map_slot(numbers, MAP_KEY(map_key_of_string(runtime->name).low,
                                                 map_key_of_string(runtime->problem).low));
    if (!*number) {
        ARRAY_PUSH(groups->list, (struct runtime_group){string_copy(runtime->name),
                                                        string_copy(runtime->problem)});
        *number = groups->list.count;
    }
    return &groups->list.items[*number - 1];
}

static void add_count(int64_t *sum, int64_t count)
{
    *sum += MIN(MAX(count, 0), INT64_MAX - *sum);
}

void runtime_groups_fill(struct runtime_groups *groups, runtime_list *runtimes, int64_t since)
{
    SCOPED(map) numbers = {0};
    ARRAY_SORT(*runtimes, compare_runtimes);
    const struct runtime_facts *newest = NULL;
    ARRAY_EACH (runtime, *runtimes) {
        if (!newest || compare_places(newest, runtime) != 0)
            newest = runtime;
        bool is_replaced = runtime->last_seen < newest->since;
        if (runtime->last_seen < since || (*runtime->problem && is_replaced))
            continue;
        struct runtime_group *group = group_of(groups, &numbers, runtime);
        names_intern(&group->hosts, runtime->host);
        if (*runtime->version)
            names_intern(&group->versions, runtime->version);
        if (*runtime->path)
            names_intern(&group->paths, runtime->path);
        add_count(&group->sampled, runtime->sampled);
        add_count(&group->unread, runtime->unread);
    }
    ARRAY_SORT(groups->list, compare_groups);
}

void runtime_groups_deinit(struct runtime_groups *groups)
{
    ARRAY_EACH (group, groups->list) {
        free(group->name);
        free(group->problem);
        names_deinit(&group->versions);
        names_deinit(&group->paths);
        names_deinit(&group->hosts);
    }
    ARRAY_FREE(groups->list);
}
