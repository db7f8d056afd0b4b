/* The flame graph is built from the root down, and a heap always yields the heaviest node that has
 * not been expanded. Building stops after max_nodes nodes, so the work depends on the nodes that
 * are kept, and the whole tree never exists in memory.
 *
 * A profile has a tree of its own, but many of its nodes can show the same path of names. Each
 * flame node therefore holds a range of walkers, one for each place in the profiles that it stands
 * for. Expanding a flame node moves all its walkers on by one frame and groups them by that frame's
 * name, and each group becomes a child. Walkers normally move to callees. In an inverted graph each
 * sample has one walker, which starts at the leaf and moves to callers. */
#include "collector/query/export/flame.h"

#include <math.h>

#include "collector/profile/uncertainty.h"
#include "shared/base/text.h"

#define PREFETCH_DISTANCE 8

/* All frames with the same name, kind, language and file share one key, also across the two
 * profiles of a comparison. With splits_modules, they must have the same module too. */
struct key {
    const char *name, *module;
    enum flame_kind kind;
    enum language language;
    const char *file;
    /* While a node's children are being created, the index of its child with this name, plus
     * one. */
    uint32_t child;
    bool has_other_modules; /* `module` is that of the first such frame, and another's differs. */
    bool matches;           /* The name matches the search. */
};

/* The profile to show, or the base profile that it is compared with. */
struct input {
    const struct profile *profile;
    /* For each distinct frame of the profile: 2 * its index in `keys`, plus one if it is
     * inlined. */
    uint32_t *frame_keys;
    struct subtrees subtrees; /* Each node's total cost. Unused if the graph is inverted. */
    double *sample_variances; /* Set only if the graph is inverted and a sample has a variance. */
    /* With a search, whether a walker at each node is at a match or will come to one. */
    bool *leads_to_match;
    uint64_t matched_weight;
};

/* Says whether a walker is at a real frame, or at a marker node such as "[truncated]". */
enum phase {
    PHASE_AT_NODE,
    PHASE_BEFORE_NODE, /* It is at the root or at a marker, and moves to walker.node next. */
    PHASE_FINISHED,    /* It is at the marker that ends an inverted stack. */
};

/* A position in one profile's call tree. It moves on by one frame for each level of the graph. */
struct walker {
    uint32_t node;
    uint32_t sample; /* Used only if the tree is inverted. */
    uint32_t child;  /* The flame node that this walker is moving to. */
    uint8_t phase;
    bool is_base;
};

struct node {
    struct flame_node shown;
    uint64_t inlined_weight;
    size_t begin, end; /* Its range in builder.walkers, which are its positions in the profiles. */
    uint32_t first_child, child_count;
    bool is_kept, leads_to_match;
};

struct candidate {
    double priority;
    uint32_t node, depth;
};

struct builder {
    struct flame_settings settings;
    bool compares;
    struct input inputs[2];
    ARRAY(struct key) keys;
    struct map key_numbers;
    /* For each way that a stack can end, the key of its marker such as "[truncated]", or 0. */
    uint32_t ending_keys[ENDING_COUNT];
    ARRAY(struct walker) walkers, next_walkers;
    ARRAY(struct node) nodes;
    ARRAY(struct candidate) heap; /* The nodes that may join the graph next, heaviest first. */
    uint32_t kept_count;
};

static void builder_deinit(struct builder *builder)
{
    for (size_t i = 0; i < COUNT_OF(builder->inputs); i++) {
        free(builder->inputs[i].frame_keys);
        free(builder->inputs[i].sample_variances);
        free(builder->inputs[i].leads_to_match);
        subtrees_deinit(&builder->inputs[i].subtrees);
    }
    ARRAY_FREE(builder->keys);
    map_deinit(&builder->key_numbers);
    ARRAY_FREE(builder->walkers);
    ARRAY_FREE(builder->next_walkers);
    ARRAY_FREE(builder->nodes);
    ARRAY_FREE(builder->heap);
}

static uint32_t intern_key(struct builder *builder, struct key key)
{
    struct map_key hash = map_key_of_string(key.name);
    hash.high += key.kind * LANGUAGE_COUNT + key.language;
    if (*key.file)
        hash.low += map_key_of_string(key.file).high;
    if (builder->settings.splits_modules && !builder->compares)
        hash.low += map_key_of_string(key.module).low;
    uint64_t *number = map_slot(&builder->key_numbers, hash);
    if (*number == 0) {
        struct pattern *search = builder->settings.search;
        bool is_function = key.kind != FLAME_ALL && key.kind != FLAME_INCOMPLETE;
        key.matches = search && is_function && pattern_matches(search, key.name);
        ARRAY_PUSH(builder->keys, key);
        *number = builder->keys.count;
    }
    struct key *known = &builder->keys.items[*number - 1];
    known->has_other_modules |= strcmp(key.module, known->module) != 0;
    return (uint32_t)(*number - 1);
}

static uint32_t intern_marker(struct builder *builder, const char *name, enum flame_kind kind)
{
    return intern_key(builder, (struct key){name, "", kind, .file = ""});
}

static uint32_t intern_function(struct builder *builder, const struct profile *profile,
                                uint32_t index)
{
    if (profile_is_cut_mark(profile, index))
        return intern_marker(builder, RUNTIME_CUT_MARK, FLAME_INCOMPLETE);
    const struct profile_function *function = &profile->functions.items[index];
    const char *file = profile_function_file(profile, index);
    return intern_key(builder, (struct key){profile_function_name(profile, index),
                                            profile_function_module(profile, index),
                                            (enum flame_kind)function->kind, function->language,
                                            builder->compares ? text_basename(file) : file});
}

/* Returns a new array that gives each stack's variance to its first sample, or NULL. */
static double *variances_by_sample(const struct profile *profile)
{
    AUTO_FREE double *by_node = uncertainty_by_node(profile);
    if (!by_node)
        return NULL;
    double *variances = NEW_ARRAY(double, profile->samples.count);
    for (size_t i = 0; i < profile->samples.count; i++) {
        variances[i] = by_node[profile->samples.items[i].stack];
        by_node[profile->samples.items[i].stack] = 0;
    }
    return variances;
}

/* Fills input->leads_to_match and input->matched_weight. */
static void find_matches(const struct builder *builder, struct input *input)
{
    const struct profile *profile = input->profile;
    const struct profile_node *nodes = profile->nodes.items;
    AUTO_FREE bool *at_or_above = NEW_ARRAY(bool, profile->nodes.count);
    AUTO_FREE bool *at_or_beneath = NEW_ARRAY(bool, profile->nodes.count);
    for (size_t i = 1; i < profile->nodes.count; i++) {
        at_or_beneath[i] = builder->keys.items[input->frame_keys[nodes[i].frame] / 2].matches;
        at_or_above[i] = at_or_beneath[i] || at_or_above[nodes[i].parent];
    }
    for (size_t i = profile->nodes.count; i-- > 1;)
        at_or_beneath[nodes[i].parent] |= at_or_beneath[i];
    struct cost matched = {0};
    ARRAY_EACH (sample, profile->samples)
        if (at_or_above[sample->stack])
            cost_add(&matched, sample->cost);
    input->matched_weight = matched.weight;
    input->leads_to_match = builder->settings.is_inverted ? TAKE(at_or_above) : TAKE(at_or_beneath);
}

static void add_input(struct builder *builder, const struct profile *profile, bool is_base)
{
    struct input *input = &builder->inputs[is_base];
    *input = (struct input){profile, NEW_ARRAY(uint32_t, profile->frames.count)};
    for (size_t i = 0; i < profile->frames.count; i++) {
        const struct profile_frame *frame = &profile->frames.items[i];
        input->frame_keys[i] =
            intern_function(builder, profile, frame->function) * 2 + frame->is_inlined;
    }
    if (builder->settings.search)
        find_matches(builder, input);
    if (builder->settings.is_inverted) {
        input->sample_variances = variances_by_sample(profile);
        for (uint32_t i = 0; i < profile->samples.count; i++)
            ARRAY_PUSH(builder->walkers,
                       (struct walker){profile->samples.items[i].stack, i,
                                       .phase = PHASE_BEFORE_NODE, .is_base = is_base});
    } else {
        subtrees_init(&input->subtrees, profile);
        ARRAY_PUSH(builder->walkers, (struct walker){.is_base = is_base});
    }
}

/* Returns the index of the new node plus one. */
static uint32_t add_node(struct builder *builder, uint32_t key_number, uint32_t depth)
{
    const struct key *key = &builder->keys.items[key_number];
    ARRAY_PUSH(builder->nodes, (struct node){{key->name, key->module, .kind = key->kind,
                                              key->language, key->file, key_number, .depth = depth,
                                              .match = key->matches ? FLAME_MATCHES_ITSELF : 0}});
    return (uint32_t)builder->nodes.count;
}

static inline struct cost walker_cost(const struct builder *builder, struct walker walker)
{
    const struct input *input = &builder->inputs[walker.is_base];
    return builder->settings.is_inverted ? input->profile->samples.items[walker.sample].cost
                                         : subtrees_cost(&input->subtrees, walker.node);
}

/* Adds the walker and its cost to the child that has the name of the walker's frame, and creates
 * that child if needed. Until distribute runs, a child's `end` counts its walkers. */
static inline void assign_to_child(struct builder *builder, struct walker walker, uint32_t depth)
{
    const struct input *input = &builder->inputs[walker.is_base];
    const struct profile_node *at = &input->profile->nodes.items[walker.node];
    uint32_t tagged = walker.phase == PHASE_AT_NODE ? input->frame_keys[at->frame]
                                                    : builder->ending_keys[at->ending] * 2;
    struct key *key = &builder->keys.items[tagged / 2];
    if (!key->child)
        key->child = add_node(builder, tagged / 2, depth);
    walker.child = key->child - 1;
    ARRAY_PUSH(builder->next_walkers, walker);

    struct node *child = &builder->nodes.items[walker.child];
    struct cost cost = walker_cost(builder, walker);
    cost_add(walker.is_base ? &child->shown.base : &child->shown.total, cost);
    if (input->profile->variances.count > 0)
        *(walker.is_base ? &child->shown.base_variance : &child->shown.variance) +=
            builder->settings.is_inverted ? input->sample_variances[walker.sample]
                                          : subtrees_variance(&input->subtrees, walker.node);
    child->shown.stitched_weight +=
        !walker.is_base && at->ending == ENDING_STITCHED ? cost.weight : 0;
    child->inlined_weight += tagged & 1 ? cost.weight : 0;
    if (input->leads_to_match && walker.phase != PHASE_FINISHED)
        child->leads_to_match |= input->leads_to_match[walker.node];
    child->end++;
}

/* Returns whether a marker belongs above a stack's outermost node. A runtime's stack that is cut
 * has a frame that is this marker already. */
static bool needs_marker(const struct builder *builder, const struct input *input, uint32_t node)
{
    const struct profile_node *at = &input->profile->nodes.items[node];
    uint32_t marker = builder->ending_keys[at->ending];
    return marker && marker != input->frame_keys[at->frame] / 2;
}

static void advance_to_callees(struct builder *builder, struct walker walker, uint32_t depth)
{
    const struct input *input = &builder->inputs[walker.is_base];
    for (uint32_t next = walker.node + 1; next < input->subtrees.nodes[walker.node].end;
         next = input->subtrees.nodes[next].end) {
        bool is_marked = walker.node == 0 && needs_marker(builder, input, next);
        enum phase phase = is_marked ? PHASE_BEFORE_NODE : PHASE_AT_NODE;
        struct walker callee = {.node = next, .phase = phase, .is_base = walker.is_base};
        assign_to_child(builder, callee, depth);
    }
}

static void advance_to_caller(struct builder *builder, struct walker walker, uint32_t depth)
{
    const struct input *input = &builder->inputs[walker.is_base];
    const struct profile_node *at = &input->profile->nodes.items[walker.node];
    walker.node = at->parent ?: walker.node;
    walker.phase = at->parent ? PHASE_AT_NODE : PHASE_FINISHED;
    if (at->parent || needs_marker(builder, input, walker.node))
        assign_to_child(builder, walker, depth);
}

/* Gives each new child a range of builder->walkers, and moves next_walkers into those ranges. The
 * children reuse the parent's range if they fit in it. This also sets the parent's self weight. */
static void distribute(struct builder *builder, struct node *parent)
{
    struct node *nodes = builder->nodes.items;
    size_t next = parent->begin;
    if (builder->next_walkers.count > parent->end - parent->begin) {
        next = builder->walkers.count;
        ARRAY_RESERVE(builder->walkers, next + builder->next_walkers.count);
        builder->walkers.count += builder->next_walkers.count;
    }
    parent->shown.self_weight = parent->shown.total.weight;
    parent->shown.base_self_weight = parent->shown.base.weight;
    for (struct node *child = nodes + parent->first_child; child < nodes + builder->nodes.count;
         child++) {
        size_t size = child->end;
        child->begin = child->end = next;
        next += size;
        builder->keys.items[child->shown.key].child = 0;
        parent->shown.self_weight -= MIN(parent->shown.self_weight, child->shown.total.weight);
        parent->shown.base_self_weight -=
            MIN(parent->shown.base_self_weight, child->shown.base.weight);
    }
    ARRAY_EACH (walker, builder->next_walkers)
        builder->walkers.items[nodes[walker->child].end++] = *walker;
}

static void prefetch(const struct builder *builder, const struct walker *walker)
{
    const struct input *input = &builder->inputs[walker->is_base];
    __builtin_prefetch(&input->profile->nodes.items[walker->node + 1]);
    if (input->subtrees.nodes)
        __builtin_prefetch(&input->subtrees.nodes[walker->node + 1]);
}

/* Gives a node the module that most of its own weight is in. Of equally heavy modules it takes the
 * first by name, so that the result does not depend on the order of the frames. */
static void choose_module(const struct builder *builder, struct node *node)
{
    SCOPED(map) weights = {0}; /* Each value is one more than the weight, because 0 means absent. */
    uint64_t most = 0;
    for (size_t i = node->begin; i < node->end; i++) {
        struct walker walker = builder->walkers.items[i];
        const struct profile *profile = builder->inputs[walker.is_base].profile;
        uint32_t function =
            profile_frame_function(profile, profile->nodes.items[walker.node].frame);
        const char *module = profile_function_module(profile, function);
        uint64_t *weight = map_slot(&weights, map_key_of_string(module));
        *weight = MIN(MAX(*weight, 1) + walker_cost(builder, walker).weight, (uint64_t)INT64_MAX);
        if (*weight > most || (*weight == most && strcmp(module, node->shown.module) < 0)) {
            most = *weight;
            node->shown.module = module;
        }
    }
    node->shown.has_other_modules = weights.count > 1;
}

/* Marks the node as part of the final graph, and creates all its children. */
static void expand(struct builder *builder, uint32_t number)
{
    struct node parent = builder->nodes.items[number];
    uint32_t depth = parent.shown.depth + 1;
    if (builder->keys.items[parent.shown.key].has_other_modules)
        choose_module(builder, &parent);
    parent.shown.rank = builder->kept_count++;
    parent.first_child = (uint32_t)builder->nodes.count;
    builder->next_walkers.count = 0;
    for (size_t i = parent.begin; i < parent.end; i++) {
        struct walker walker = builder->walkers.items[i];
        prefetch(builder, &builder->walkers.items[MIN(i + PREFETCH_DISTANCE, parent.end - 1)]);
        if (walker.phase == PHASE_BEFORE_NODE) {
            walker.phase = PHASE_AT_NODE;
            assign_to_child(builder, walker, depth);
        } else if (walker.phase == PHASE_AT_NODE && builder->settings.is_inverted) {
            advance_to_caller(builder, walker, depth);
        } else if (walker.phase == PHASE_AT_NODE) {
            advance_to_callees(builder, walker, depth);
        }
    }
    parent.child_count = (uint32_t)builder->nodes.count - parent.first_child;
    parent.is_kept = true;
    distribute(builder, &parent);
    builder->nodes.items[number] = parent;
}

static int compare_nodes(const struct flame_node *a, const struct flame_node *b)
{
    int order = strcmp(a->name, b->name) ?: COMPARE(a->kind, b->kind);
    return order ?: COMPARE(a->language, b->language) ?: strcmp(a->file, b->file) ?: strcmp(a->module, b->module);
}

static bool goes_before(const struct builder *builder, const struct candidate *a,
                        const struct candidate *b)
{
    const struct node *nodes = builder->nodes.items;
    if (a->priority != b->priority)
        return a->priority > b->priority;
    if (a->depth != b->depth)
        return a->depth < b->depth;
    return compare_nodes(&nodes[a->node].shown, &nodes[b->node].shown) < 0;
}

static bool goes_first(const struct builder *builder, size_t left, size_t right)
{
    return goes_before(builder, &builder->heap.items[left], &builder->heap.items[right]);
}

static void heap_swap(struct builder *builder, size_t a, size_t b)
{
    struct candidate held = builder->heap.items[a];
    builder->heap.items[a] = builder->heap.items[b];
    builder->heap.items[b] = held;
}

static void heap_push(struct builder *builder, struct candidate candidate)
{
    ARRAY_PUSH(builder->heap, candidate);
    for (size_t at = builder->heap.count - 1; at && goes_first(builder, at, (at - 1) / 2);
         at = (at - 1) / 2)
        heap_swap(builder, at, (at - 1) / 2);
}

static uint32_t heap_pop(struct builder *builder)
{
    size_t count = --builder->heap.count;
    heap_swap(builder, 0, count);
    for (size_t at = 0, child = 1; child < count; at = child, child = 2 * at + 1) {
        child += child + 1 < count && goes_first(builder, child + 1, child);
        if (!goes_first(builder, child, at))
            break;
        heap_swap(builder, at, child);
    }
    return builder->heap.items[count].node;
}

/* Returns whether a node is outside the part that the user zoomed to. Its parent is not. */
static bool is_off_zoom_path(const struct builder *builder, const struct node *node)
{
    uint32_t depth = node->shown.depth;
    return depth <= builder->settings.zoom_depth &&
           strcmp(node->shown.name, builder->settings.zoom[depth - 1]) != 0;
}

/* Adds the node's children to the heap. A child's priority is its share of the profile, or of the
 * base profile if that share is larger. Returns the child with the highest priority of those that
 * lead to a match, or 0. */
static uint32_t queue_children(struct builder *builder, uint32_t number)
{
    const struct node *parent = &builder->nodes.items[number];
    const struct profile *base = builder->inputs[1].profile;
    struct candidate best = {.priority = -1};
    for (uint32_t i = parent->first_child; i < parent->first_child + parent->child_count; i++) {
        struct node *child = &builder->nodes.items[i];
        if (is_off_zoom_path(builder, child))
            continue;
        double priority = fmax(profile_percent(builder->inputs[0].profile, child->shown.total),
                               base ? profile_percent(base, child->shown.base) : 0);
        struct candidate candidate = {priority, i, parent->shown.depth};
        heap_push(builder, candidate);
        if (child->leads_to_match && goes_before(builder, &candidate, &best))
            best = candidate;
    }
    return best.node;
}

/* Keeps about max_nodes more nodes, which lead to matches. Each way is followed down to its match
 * at once. Going by weight alone could spend all nodes on callers, and reach no match. */
static void keep_matches(struct builder *builder)
{
    size_t limit = builder->kept_count + builder->settings.max_nodes;
    while (builder->heap.count > 0 && builder->kept_count < limit) {
        uint32_t node = heap_pop(builder);
        if (builder->nodes.items[node].is_kept || !builder->nodes.items[node].leads_to_match)
            continue;
        while (node) {
            expand(builder, node);
            uint32_t next = queue_children(builder, node);
            node = builder->nodes.items[node].shown.match & FLAME_MATCHES_ITSELF ? 0 : next;
        }
    }
}

static void keep_extra_subtrees(struct builder *builder)
{
    size_t limit = builder->kept_count + builder->settings.extra_nodes;
    AUTO_FREE ARRAY(uint32_t) stack = {0};
    while (builder->kept_count < limit && stack.count + builder->heap.count > 0) {
        uint32_t number = stack.count > 0 ? stack.items[--stack.count] : heap_pop(builder);
        expand(builder, number);
        const struct node *node = &builder->nodes.items[number];
        for (uint32_t i = 0; i < node->child_count; i++)
            ARRAY_PUSH(stack, node->first_child + i);
    }
}

static int compare_backwards(const void *left, const void *right, void *context)
{
    const struct node *nodes = context;
    const struct flame_node *a = &nodes[*(const uint32_t *)left].shown;
    const struct flame_node *b = &nodes[*(const uint32_t *)right].shown;
    return compare_nodes(b, a);
}

/* Returns the nodes that were chosen for the graph, in preorder. Siblings are pushed on the stack
 * in reverse, so that they come off it in order of name. */
static struct flame list_kept(const struct builder *builder)
{
    struct flame flame = {.is_inverted = builder->settings.is_inverted,
                          .is_searched = builder->settings.search != NULL,
                          .matched_weight = builder->inputs[0].matched_weight,
                          .base_matched_weight = builder->inputs[1].matched_weight};
    ARRAY_RESERVE(flame.nodes, builder->kept_count);
    AUTO_FREE ARRAY(uint32_t) stack = {0};
    for (ARRAY_PUSH(stack, 0); stack.count > 0;) {
        struct node *node = &builder->nodes.items[stack.items[--stack.count]];
        node->shown.is_inlined =
            node->inlined_weight > (node->shown.total.weight + node->shown.base.weight) / 2;
        size_t first = stack.count;
        for (uint32_t i = node->first_child; i < node->first_child + node->child_count; i++) {
            const struct node *child = &builder->nodes.items[i];
            if (child->is_kept)
                ARRAY_PUSH(stack, i);
            flame.is_cut |= !child->is_kept;
            if (child->leads_to_match)
                node->shown.match |=
                    FLAME_MATCHES_BENEATH | (child->is_kept ? 0 : FLAME_MATCHES_IN_CUT);
        }
        ARRAY_PUSH(flame.nodes, node->shown);
        qsort_r(stack.items + first, stack.count - first, sizeof(uint32_t), compare_backwards,
                builder->nodes.items);
    }
    return flame;
}

struct flame flame_build(const struct profile *profile, const struct profile *base,
                         struct flame_settings settings)
{
    SCOPED(builder) builder = {settings, base != NULL};
    add_node(&builder, intern_marker(&builder, "all", FLAME_ALL), 0);
    for (size_t i = 0; i < ENDING_COUNT; i++)
        if (profile_cut_marks[i])
            builder.ending_keys[i] =
                intern_marker(&builder, profile_cut_marks[i], FLAME_INCOMPLETE);
    add_input(&builder, profile, false);
    if (base)
        add_input(&builder, base, true);
    struct node *root = &builder.nodes.items[0];
    root->end = builder.walkers.count;
    root->shown.total = profile->kept;
    root->shown.base = base ? base->kept : (struct cost){0};
    root->shown.variance = profile->variance.kept;
    root->shown.base_variance = base ? base->variance.kept : 0;
    ARRAY_EACH (sample, profile->samples)
        if (profile->nodes.items[sample->stack].ending == ENDING_STITCHED)
            root->shown.stitched_weight += sample->cost.weight;

    heap_push(&builder, (struct candidate){0});
    while (builder.heap.count > 0 && builder.kept_count < MAX(settings.max_nodes, 1)) {
        uint32_t node = heap_pop(&builder);
        expand(&builder, node);
        queue_children(&builder, node);
    }
    if (settings.search)
        keep_matches(&builder);
    keep_extra_subtrees(&builder);
    return list_kept(&builder);
}
