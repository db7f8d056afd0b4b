/* The tree grows from the root, heaviest node first. A node owns a range of the stacks, which it
 * sorts by their next frame to find its children. So the work is that of the nodes that are kept,
 * and the whole tree never exists. */
#include "collector/query/flame.h"

#include <math.h>

/* Frames of one name and kind share a key, also across the two profiles. */
struct key {
    const char *name, *module;
    enum flame_kind kind;
    uint32_t child; /* While a node is split: its child with this key, plus one. */
};

struct side {
    const struct profile *profile;
    uint32_t *site_keys; /* A key times two, plus one if the site is inlined. */
};

struct item {
    const uint32_t *frames;
    const struct cost *cost;
    uint32_t depth;
    uint32_t child; /* While a node is split: the child that it goes to plus one, or 0. */
    uint8_t ending;
    bool is_base;
};

struct node {
    struct flame_node shown;
    uint64_t inlined_weight, seen_weight;
    size_t begin, end; /* Of its items. */
    uint32_t key, first_child, child_count;
    double priority;
    bool is_kept;
};

struct growth {
    struct flame_settings settings;
    struct side sides[2];
    ARRAY(struct key) keys;
    struct map key_numbers;
    uint32_t ending_keys[ENDING_COUNT]; /* 0 for the endings that need no mark. */
    ARRAY(struct item) items, spare_items;
    ARRAY(struct node) nodes;
    ARRAY(uint32_t) heap; /* The nodes that may yet be kept. */
};

static void growth_deinit(struct growth *growth)
{
    free(growth->sides[0].site_keys);
    free(growth->sides[1].site_keys);
    ARRAY_FREE(growth->keys);
    map_deinit(&growth->key_numbers);
    ARRAY_FREE(growth->items);
    ARRAY_FREE(growth->spare_items);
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
    ARRAY_EACH (sample, profile->samples) {
        const struct profile_stack *stack = &profile->stacks.items[sample->stack];
        ARRAY_PUSH(growth->items,
                   (struct item){profile_frames(profile, sample->stack), &sample->cost,
                                 stack->depth, 0, stack->ending, is_base});
    }
}

/* As in site_keys, for the item's frame so many levels below the root's children; 0 past its end.
 */
static uint32_t key_at(const struct growth *growth, const struct item *item, uint32_t level)
{
    uint32_t mark = growth->ending_keys[item->ending];
    uint32_t length = item->depth + (mark != 0);
    if (level >= length)
        return 0;
    uint32_t from_leaf = growth->settings.is_inverted ? level : length - 1 - level;
    return from_leaf == item->depth
               ? mark * 2
               : growth->sides[item->is_base].site_keys[item->frames[from_leaf]];
}

static void add_item(struct node *node, const struct item *item, bool is_inlined)
{
    uint64_t weight = item->cost->weight;
    cost_add(item->is_base ? &node->shown.base : &node->shown.total, *item->cost);
    node->shown.stitched_weight += !item->is_base && item->ending == ENDING_STITCHED ? weight : 0;
    node->inlined_weight += is_inlined ? weight : 0;
    node->seen_weight += weight;
    node->end++;
}

static uint32_t add_node(struct growth *growth, uint32_t key_number, uint32_t depth)
{
    const struct key *key = &growth->keys.items[key_number];
    ARRAY_PUSH(growth->nodes, (struct node){{key->name, key->module, key->kind, .depth = depth},
                                            .key = key_number});
    return (uint32_t)growth->nodes.count;
}

/* Moves each of the parent's items into the range of its child. The children's ends hold their
 * sizes until then. */
static void distribute(struct growth *growth, const struct node *parent)
{
    struct node *nodes = growth->nodes.items;
    size_t next = parent->begin;
    for (struct node *child = nodes + parent->first_child; child < nodes + growth->nodes.count;
         child++) {
        size_t size = child->end;
        child->begin = child->end = next;
        next += size;
        growth->keys.items[child->key].child = 0;
    }
    if (parent->child_count == 1 && next == parent->end) {
        nodes[parent->first_child].end = next;
        return;
    }
    ARRAY_RESERVE(growth->spare_items, next - parent->begin + 1);
    for (const struct item *item = growth->items.items + parent->begin;
         item < growth->items.items + parent->end; item++)
        if (item->child)
            growth->spare_items.items[nodes[item->child - 1].end++ - parent->begin] = *item;
    if (next > parent->begin)
        memcpy(growth->items.items + parent->begin, growth->spare_items.items,
               (next - parent->begin) * sizeof(struct item));
}

static void split(struct growth *growth, uint32_t number)
{
    struct node parent = growth->nodes.items[number];
    parent.first_child = (uint32_t)growth->nodes.count;
    for (size_t i = parent.begin; i < parent.end; i++) {
        struct item *item = &growth->items.items[i];
        uint32_t tagged = key_at(growth, item, parent.shown.depth);
        item->child = 0;
        if (!tagged) {
            parent.shown.self_weight += item->is_base ? 0 : item->cost->weight;
            continue;
        }
        struct key *key = &growth->keys.items[tagged / 2];
        item->child = key->child =
            key->child ?: add_node(growth, tagged / 2, parent.shown.depth + 1);
        add_item(&growth->nodes.items[item->child - 1], item, tagged & 1);
    }
    parent.child_count = (uint32_t)growth->nodes.count - parent.first_child;
    parent.is_kept = true;
    growth->nodes.items[number] = parent;
    distribute(growth, &parent);
}

static bool goes_first(const struct growth *growth, size_t left, size_t right)
{
    const struct node *a = &growth->nodes.items[growth->heap.items[left]];
    const struct node *b = &growth->nodes.items[growth->heap.items[right]];
    if (a->priority != b->priority)
        return a->priority > b->priority;
    return (COMPARE(a->shown.depth, b->shown.depth) ?: strcmp(a->shown.name, b->shown.name)) < 0;
}

static void heap_swap(struct growth *growth, size_t a, size_t b)
{
    uint32_t held = growth->heap.items[a];
    growth->heap.items[a] = growth->heap.items[b];
    growth->heap.items[b] = held;
}

static void heap_push(struct growth *growth, uint32_t node)
{
    ARRAY_PUSH(growth->heap, node);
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
    return growth->heap.items[count];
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
        child->priority = fmax(profile_percent(growth->sides[0].profile, child->shown.total),
                               base ? profile_percent(base, child->shown.base) : 0);
        heap_push(growth, i);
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
        node->shown.is_inlined = node->inlined_weight > node->seen_weight / 2;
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
    ARRAY_EACH (item, growth.items)
        add_item(&growth.nodes.items[0], item, false);

    heap_push(&growth, 0);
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
