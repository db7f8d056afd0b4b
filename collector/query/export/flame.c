/* The tree grows from the root, heaviest node first. A node owns the profile's nodes that read like
 * it, and sorts those that follow them by name to find its children. So the work is that of the
 * nodes that are kept, and the whole tree never exists. */
#include "collector/query/export/flame.h"

#include <math.h>

#include "collector/profile/subtrees.h"

enum {
    PREFETCH_DISTANCE = 8
};

/* Frames of one name and kind share a key, also across the two profiles. */
struct key {
    const char *name, *module;
    enum flame_kind kind;
    uint32_t child; /* While a node is split: its child with this key, plus one. */
};

struct side {
    const struct profile *profile;
    uint32_t *site_keys;      /* A key times two, plus one if the site is inlined. */
    struct subtrees subtrees; /* Only if the tree is not inverted. */
};

enum stance {
    STANCE_AT,
    STANCE_BEFORE, /* At the root or a mark, with the node to follow. */
    STANCE_AFTER,  /* At a mark that ends an inverted stack. */
};

/* A place in one of the profiles. */
struct item {
    uint32_t node;
    uint32_t sample; /* If the tree is inverted. */
    uint32_t child;  /* While a node is split: the child that it goes to. */
    uint8_t stance;
    bool is_base;
};

struct node {
    struct flame_node shown;
    uint64_t inlined_weight;
    size_t begin, end; /* Of its items. */
    uint32_t key, first_child, child_count;
    bool is_kept;
};

struct growth {
    struct flame_settings settings;
    struct side sides[2];
    ARRAY(struct key) keys;
    struct map key_numbers;
    uint32_t ending_keys[ENDING_COUNT]; /* 0 for the endings that need no mark. */
    ARRAY(struct item) items, next_items;
    ARRAY(struct node) nodes;
    ARRAY(struct offer {
        double priority;
        uint32_t node, depth;
    })
    heap; /* The nodes that may yet be kept. */
};

static void growth_deinit(struct growth *growth)
{
    for (struct side *side = growth->sides; side < growth->sides + COUNT_OF(growth->sides);
         side++) {
        free(side->site_keys);
        subtrees_deinit(&side->subtrees);
    }
    ARRAY_FREE(growth->keys);
    map_deinit(&growth->key_numbers);
    ARRAY_FREE(growth->items);
    ARRAY_FREE(growth->next_items);
    ARRAY_FREE(growth->nodes);
    ARRAY_FREE(growth->heap);
}

static uint32_t intern_key(struct growth *growth, struct key key)
{
    struct map_key hash = map_key_of_string(key.name);
    hash.high += key.kind;
    uint64_t *number = map_slot(&growth->key_numbers, hash);
    if (*number == 0) {
        ARRAY_PUSH(growth->keys, key);
        *number = growth->keys.count;
    }
    struct key *known = &growth->keys.items[*number - 1];
    if (strcmp(key.module, known->module) < 0) /* So that the order of storing does not show. */
        known->module = key.module;
    return (uint32_t)(*number - 1);
}

static void add_ending_keys(struct growth *growth)
{
    for (size_t i = 0; i < ENDING_COUNT; i++)
        if (profile_cut_marks[i])
            growth->ending_keys[i] =
                intern_key(growth, (struct key){profile_cut_marks[i], "", FLAME_INCOMPLETE});
}

static void add_side(struct growth *growth, const struct profile *profile, bool is_base)
{
    struct side *side = &growth->sides[is_base];
    *side = (struct side){profile, NEW_ARRAY(uint32_t, profile->sites.count)};
    for (size_t i = 0; i < profile->sites.count; i++) {
        const struct profile_site *site = &profile->sites.items[i];
        const struct profile_function *function = &profile->functions.items[site->function];
        struct key key = {names_text(&profile->names, function->name),
                          names_text(&profile->modules, function->module),
                          (enum flame_kind)function->kind};
        side->site_keys[i] = intern_key(growth, key) * 2 + site->is_inlined;
    }
    if (growth->settings.is_inverted) {
        for (uint32_t i = 0; i < profile->samples.count; i++)
            ARRAY_PUSH(growth->items, (struct item){profile->samples.items[i].stack, i, 0,
                                                    STANCE_BEFORE, is_base});
    } else {
        subtrees_init(&side->subtrees, profile);
        ARRAY_PUSH(growth->items, (struct item){.is_base = is_base});
    }
}

static uint32_t add_node(struct growth *growth, uint32_t key_number, uint32_t depth)
{
    const struct key *key = &growth->keys.items[key_number];
    ARRAY_PUSH(growth->nodes, (struct node){{key->name, key->module, key->kind, .depth = depth},
                                            .key = key_number});
    return (uint32_t)growth->nodes.count;
}

/* Gives the item to the child of the node being split that has its name. */
static inline void follow(struct growth *growth, struct item item, uint32_t depth)
{
    const struct side *side = &growth->sides[item.is_base];
    const struct profile_node *at = &side->profile->nodes.items[item.node];
    uint32_t tagged =
        item.stance == STANCE_AT ? side->site_keys[at->site] : growth->ending_keys[at->ending] * 2;
    struct key *key = &growth->keys.items[tagged / 2];
    key->child = key->child ?: add_node(growth, tagged / 2, depth);
    item.child = key->child - 1;
    ARRAY_PUSH(growth->next_items, item);

    struct node *child = &growth->nodes.items[item.child];
    struct cost cost = growth->settings.is_inverted ? side->profile->samples.items[item.sample].cost
                                                    : subtrees_cost(&side->subtrees, item.node);
    cost_add(item.is_base ? &child->shown.base : &child->shown.total, cost);
    child->shown.stitched_weight +=
        !item.is_base && at->ending == ENDING_STITCHED ? cost.weight : 0;
    child->inlined_weight += tagged & 1 ? cost.weight : 0;
    child->end++;
}

static void follow_callees(struct growth *growth, struct item item, uint32_t depth)
{
    const struct side *side = &growth->sides[item.is_base];
    for (uint32_t next = item.node + 1; next < side->subtrees.nodes[item.node].end;
         next = side->subtrees.nodes[next].end) {
        bool is_marked =
            item.node == 0 && growth->ending_keys[side->profile->nodes.items[next].ending];
        follow(growth,
               (struct item){next, 0, 0, is_marked ? STANCE_BEFORE : STANCE_AT, item.is_base},
               depth);
    }
}

static void follow_caller(struct growth *growth, struct item item, uint32_t depth)
{
    const struct profile_node *at = &growth->sides[item.is_base].profile->nodes.items[item.node];
    item.node = at->parent ?: item.node;
    item.stance = at->parent ? STANCE_AT : STANCE_AFTER;
    if (at->parent || growth->ending_keys[at->ending])
        follow(growth, item, depth);
}

/* Moves the items that follow into the ranges of the children, whose ends hold their sizes until
 * then. They take the place of the parent's if they fit. */
static void distribute(struct growth *growth, struct node *parent)
{
    struct node *nodes = growth->nodes.items;
    size_t next = parent->begin;
    if (growth->next_items.count > parent->end - parent->begin) {
        next = growth->items.count;
        ARRAY_RESERVE(growth->items, next + growth->next_items.count);
        growth->items.count += growth->next_items.count;
    }
    parent->shown.self_weight = parent->shown.total.weight;
    for (struct node *child = nodes + parent->first_child; child < nodes + growth->nodes.count;
         child++) {
        size_t size = child->end;
        child->begin = child->end = next;
        next += size;
        growth->keys.items[child->key].child = 0;
        parent->shown.self_weight -= MIN(parent->shown.self_weight, child->shown.total.weight);
    }
    ARRAY_EACH (item, growth->next_items)
        growth->items.items[nodes[item->child].end++] = *item;
}

static void prefetch(const struct growth *growth, const struct item *item)
{
    const struct side *side = &growth->sides[item->is_base];
    __builtin_prefetch(&side->profile->nodes.items[item->node + 1]);
    if (side->subtrees.nodes)
        __builtin_prefetch(&side->subtrees.nodes[item->node + 1]);
}

static void split(struct growth *growth, uint32_t number)
{
    struct node parent = growth->nodes.items[number];
    uint32_t depth = parent.shown.depth + 1;
    parent.first_child = (uint32_t)growth->nodes.count;
    growth->next_items.count = 0;
    for (size_t i = parent.begin; i < parent.end; i++) {
        struct item item = growth->items.items[i];
        prefetch(growth, &growth->items.items[MIN(i + PREFETCH_DISTANCE, parent.end - 1)]);
        if (item.stance == STANCE_BEFORE) {
            item.stance = STANCE_AT;
            follow(growth, item, depth);
        } else if (item.stance == STANCE_AT) {
            (growth->settings.is_inverted ? follow_caller : follow_callees)(growth, item, depth);
        }
    }
    parent.child_count = (uint32_t)growth->nodes.count - parent.first_child;
    parent.is_kept = true;
    distribute(growth, &parent);
    growth->nodes.items[number] = parent;
}

static bool goes_first(const struct growth *growth, size_t left, size_t right)
{
    const struct offer *a = &growth->heap.items[left], *b = &growth->heap.items[right];
    const struct node *nodes = growth->nodes.items;
    return (COMPARE(b->priority, a->priority) ?: COMPARE(a->depth, b->depth) ?: strcmp(nodes[a->node].shown.name, nodes[b->node].shown.name)) < 0;
}

static void heap_swap(struct growth *growth, size_t a, size_t b)
{
    struct offer held = growth->heap.items[a];
    growth->heap.items[a] = growth->heap.items[b];
    growth->heap.items[b] = held;
}

static void heap_push(struct growth *growth, struct offer offer)
{
    ARRAY_PUSH(growth->heap, offer);
    for (size_t at = growth->heap.count - 1; at && goes_first(growth, at, (at - 1) / 2);
         at = (at - 1) / 2)
        heap_swap(growth, at, (at - 1) / 2);
}

static uint32_t heap_pop(struct growth *growth)
{
    size_t count = --growth->heap.count;
    heap_swap(growth, 0, count);
    for (size_t at = 0, child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && goes_first(growth, child + 1, child);
        if (!goes_first(growth, child, at))
            break;
        heap_swap(growth, at, child);
    }
    return growth->heap.items[count].node;
}

static void offer_children(struct growth *growth, uint32_t number)
{
    const struct node *parent = &growth->nodes.items[number];
    const struct profile *base = growth->sides[1].profile;
    uint32_t depth = parent->shown.depth;
    for (uint32_t i = parent->first_child; i < parent->first_child + parent->child_count; i++) {
        struct node *child = &growth->nodes.items[i];
        if (depth < growth->settings.zoom_depth &&
            strcmp(child->shown.name, growth->settings.zoom[depth]) != 0)
            continue;
        double priority = fmax(profile_percent(growth->sides[0].profile, child->shown.total),
                               base ? profile_percent(base, child->shown.base) : 0);
        heap_push(growth, (struct offer){priority, i, depth});
    }
}

static int compare_backwards(const void *left, const void *right, void *context)
{
    const struct node *nodes = context;
    const struct flame_node *a = &nodes[*(const uint32_t *)left].shown;
    const struct flame_node *b = &nodes[*(const uint32_t *)right].shown;
    return strcmp(b->name, a->name) ?: COMPARE(b->kind, a->kind);
}

static void list_kept(const struct growth *growth, struct flame *flame)
{
    AUTO_FREE ARRAY(uint32_t) waiting = {0};
    for (ARRAY_PUSH(waiting, 0); waiting.count > 0;) {
        struct node *node = &growth->nodes.items[waiting.items[--waiting.count]];
        node->shown.is_inlined =
            node->inlined_weight > (node->shown.total.weight + node->shown.base.weight) / 2;
        ARRAY_PUSH(flame->nodes, node->shown);
        size_t first = waiting.count;
        for (uint32_t i = node->first_child; i < node->first_child + node->child_count; i++)
            if (growth->nodes.items[i].is_kept)
                ARRAY_PUSH(waiting, i);
        qsort_r(waiting.items + first, waiting.count - first, sizeof(uint32_t), compare_backwards,
                growth->nodes.items);
    }
}

void flame_build(struct flame *flame, const struct profile *profile, const struct profile *base,
                 struct flame_settings settings)
{
    SCOPED(growth) growth = {settings};
    add_node(&growth, intern_key(&growth, (struct key){"all", "", FLAME_ALL}), 0);
    add_ending_keys(&growth);
    add_side(&growth, profile, false);
    if (base)
        add_side(&growth, base, true);
    struct node *root = &growth.nodes.items[0];
    root->end = growth.items.count;
    root->shown.total = profile->kept;
    root->shown.base = base ? base->kept : (struct cost){0};
    ARRAY_EACH (sample, profile->samples)
        if (profile->nodes.items[sample->stack].ending == ENDING_STITCHED)
            root->shown.stitched_weight += sample->cost.weight;

    heap_push(&growth, (struct offer){0});
    for (size_t kept = 0; growth.heap.count > 0 && kept < MAX(settings.max_nodes, 1); kept++) {
        uint32_t node = heap_pop(&growth);
        split(&growth, node);
        offer_children(&growth, node);
    }
    list_kept(&growth, flame);
}

void flame_deinit(struct flame *flame)
{
    ARRAY_FREE(flame->nodes);
}
