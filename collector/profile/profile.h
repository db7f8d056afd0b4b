/* A profile is what a report reads: the samples of one event that passed a filter, added up in
 * memory. A source (source.h) fills it, and the reports and exports in collector/query read it.
 *
 * Its tables refer to each other by index:
 *
 *     sample -> node -> frame -> function -> name and module
 *            -> group
 *
 * Use a profile from one thread at a time. */
#pragma once
#include "collector/model/sample.h"
#include "collector/profile/filter.h"
#include "collector/profile/names.h"

/* A number of samples and the sum of their weights. */
struct cost {
    uint64_t count, weight;
};

/* Sums saturate at the largest integer that SQLite can hold, as the sums in the SQL views do. */
static inline void cost_add(struct cost *sum, struct cost cost)
{
    sum->count = MIN(sum->count + cost.count, (uint64_t)INT64_MAX);
    sum->weight = MIN(sum->weight + cost.weight, (uint64_t)INT64_MAX);
}

/* Compares costs so that the highest weight sorts first, and then the highest count. */
static inline int cost_compare(struct cost a, struct cost b)
{
    return a.weight != b.weight ? COMPARE(b.weight, a.weight) : COMPARE(b.count, a.count);
}

/* Says how much of each stack a report needs. A profile with less detail loads faster. */
enum profile_detail {
    PROFILE_FUNCTIONS, /* Whole stacks of functions. */
    PROFILE_LINES, /* Whole stacks, whose frames also have a file, line, address and build-id. */
    /* Whole stacks, but of those with the same modules only the first, which stands for the rest.
     * The named and the unnamed code of a module count as two, and the leaf's must be the same. */
    PROFILE_MODULES,
    PROFILE_LEAVES, /* Only the leaf function of each stack. */
    PROFILE_SUMS,   /* Only the sums of the groups, without any stacks or samples. */
};

#define PROFILE_MAX_STEPS 10000 /* Roughly the most time steps that a profile can have. */

/* A value for group_by that no label can have. A group's name is then its host, "1" if it is in a
 * container and "0" if not, its comm and its exe, with PROGRAM_SEPARATOR between them. */
#define GROUP_BY_PROGRAM "=program"
#define PROGRAM_SEPARATOR "\x1f"

struct profile_request {
    const struct filter *filter;
    enum profile_detail detail;
    const char *function; /* If not NULL, only stacks that have a function of this name are kept. */
    /* If not NULL, that function must also be in this language ("native" for none), module or
     * source file. The end of a file's path is enough. */
    const char *place;
    /* What to group the samples by: one of field_names, such as "host" or "comm", or else a label's
     * key, such as "region", or several keys as grouping.h describes. If it is NULL, all samples
     * are in one group, whose name is "". */
    const char *group_by;
    /* If not 0, the samples are grouped by time instead, into about this many equal steps. */
    uint32_t time_steps;
    int64_t step_s; /* The length of a time step, or 0 to derive it from time_steps. */
    /* If set, profile->seconds omits the time before the first selected sample and after the
     * last. */
    bool trims_seconds;
    bool modules_by_build_id; /* Names each module by its build-id, or "" if it has none. */
};

/* The summed variances of the thinned rows in a group's costs. uncertainty.h makes errors of them.
 */
struct variance_sums {
    double whole, kept, self;
    /* The sum of variance * variance / weight. Divided by `whole`, it is the typical variance per
     * weight of the rows that are not exact. */
    double squares_per_weight;
};

struct profile {
    char *event;
    char *why_empty; /* A message for the user. It is set exactly when no sample was kept. */
    /* All selected samples, including those whose stacks are then dropped by --focus or --ignore,
     * or for lacking request->function. Percentages are shares of this total. */
    struct cost total;
    struct cost kept; /* The part of `total` whose stacks were not dropped. */
    double seconds;   /* How long the selection was being sampled; see sampled_time.h. */
    /* How many samples of the selected hosts and buckets were counted as LOSS_SAMPLED_TWICE. */
    uint64_t surplus_samples;
    bool has_imported_overlap; /* An import and an agent cover the same time of a selected host. */
    /* The range of the time buckets that hold the selected samples, in Unix seconds. */
    int64_t start_time, end_time;
    /* `seconds` may be too high, because the time buckets also hold samples
     * that the filter rejects, and so do not show when the selected ones began and ended. */
    bool has_unsure_seconds;
    int64_t step_s;  /* If grouped by time, each group's length. The groups are consecutive. */
    bool is_thinned; /* Some selected rows stand for others that thinning has deleted. */
    /* Whether `total`, and the `whole` of each group, are exact even if rows are thinned. */
    bool has_exact_total, has_exact_groups;
    bool has_exact_rows; /* The request reads only such totals, so nothing in it is estimated. */
    struct variance_sums variance; /* The sum over all groups. */

    struct names names, modules, files, symbols, build_ids, group_names;
    /* Has the bit 1 << language for each language in the selected stacks, shown or not. */
    unsigned languages;
    ARRAY(struct profile_function {
        uint32_t name, module;
        /* A function that has a language is also identified by its source file, because many
         * such functions share one module. The file of any other function is "". */
        uint32_t file;
        uint32_t symbol; /* With PROFILE_LINES, a runtime's one raw name for it, or else "". */
        enum frame_category kind;
        enum language language;
        bool is_requested; /* It is the function that the request names. */
        bool is_unnamed;   /* Its real name is unknown, so it is called module+0xOFFSET. */
    })
    functions;
    /* The distinct frames. A function has one entry where it is inlined and one where it is not.
     * With PROFILE_LINES, every frame of every address has an entry of its own instead. */
    ARRAY(struct profile_frame {
        uint32_t function;
        bool is_inlined;
        /* The other members are set only with PROFILE_LINES. Unknown values are "" or 0. */
        uint32_t file, line, build_id;
        uint32_t start_line; /* Where the function is declared. */
        uint64_t address;    /* The offset in the module. */
        bool is_return;      /* The address follows a call. ClickHouse does not record this. */
    })
    frames;
    /* The call tree, in preorder. Node 0 is the root and has no frame. A stack is identified by the
     * node of its leaf. Equal stacks may have different nodes; profile_match_nodes finds them. */
    ARRAY(struct profile_node {
        uint32_t parent;
        /* `ending` says why the stack ends. Stacks with different endings never share a node. */
        uint32_t frame : 28, ending : 4;
    })
    nodes;
    ARRAY(struct profile_sample {
        uint32_t stack, group;
        struct cost cost;
    })
    samples;
    /* The variance that thinning has added to the weight of a stack in a group. Only stacks that
     * have some are listed, and a stack may be listed more than once. */
    ARRAY(struct profile_variance {
        uint32_t stack, group;
        double variance;
    })
    variances;
    /* The groups of samples, such as one for each host or time step. A group may be empty. Unless
     * the groups are time steps, group_names has each one's name at the same index. */
    ARRAY(struct profile_group {
        struct cost whole, kept; /* The group's parts of the profile's `total` and `kept`. */
        struct cost self;        /* The samples whose leaf function is request->function. */
        int64_t time;            /* If the group is a time step, its start in Unix seconds. */
        /* How long this time step, host or value of a label was sampled. Other kinds of group
         * copy profile->seconds. */
        double seconds;
        struct variance_sums variance;
    })
    groups;
};

/* The names of the unwinding methods and stack endings, as reports and the SQL views show them. */
extern const char *const profile_method_names[WIRE_METHOD_LBR + 1];
extern const char *const profile_ending_names[ENDING_COUNT];
/* The placeholder frame that reports show in place of the missing outer frames of a stack, such as
 * "[truncated]". It is NULL for the endings that are not known to miss any frames. */
extern const char *const profile_cut_marks[ENDING_COUNT];

/* The name of the frame that stands for the missing outer frames of a runtime's stack. */
#define RUNTIME_CUT_MARK "[truncated]"

/* The name of the frame that stands for a stack of which --frames native leaves nothing. */
#define NO_NATIVE_FRAMES "[no native frames]"

/* What reports call the code that has no language. */
#define NATIVE_LANGUAGE "native"

void profile_deinit(struct profile *profile);
/* Empties the profile. Afterwards it has only the root node, a copy of the event's name, and the
 * unknown file and symbol "", whose number is 0. */
void profile_reset(struct profile *profile, const char *event);

/* Returns whether the weights are nanoseconds, and so can be shown as a number of cores. */
bool profile_is_clock(const struct profile *profile);
double profile_cores(const struct profile *profile, struct cost cost);
double profile_percent(const struct profile *profile, struct cost cost);

/* Finds the call tree nodes whose stacks are equal. `keys` has a number for each entry of
 * profile->frames, and frames with the same number count as equal. Returns an array that maps each
 * node to the first node that equals it. The caller frees the array. */
uint32_t *profile_match_nodes(const struct profile *profile, const uint32_t *keys);

/* One stack's frames, leaf first, as indexes in profile->frames. Zero it once, and then reuse it.
 */
struct profile_stack {
    ARRAY(uint32_t) frames;
};

void profile_read_stack(const struct profile *profile, uint32_t stack,
                        struct profile_stack *frames);
void profile_stack_deinit(struct profile_stack *frames);

static inline uint32_t profile_frame_function(const struct profile *profile, uint32_t frame)
{
    return profile->frames.items[frame].function;
}

static inline const char *profile_function_name(const struct profile *profile, uint32_t function)
{
    return names_text(&profile->names, profile->functions.items[function].name);
}

static inline const char *profile_function_module(const struct profile *profile, uint32_t function)
{
    return names_text(&profile->modules, profile->functions.items[function].module);
}

static inline const char *profile_function_file(const struct profile *profile, uint32_t function)
{
    return names_text(&profile->files, profile->functions.items[function].file);
}

/* Returns the narrowest place that profile_request can choose a function by. */
static inline const char *profile_function_place(const struct profile *profile, uint32_t function)
{
    const char *file = profile_function_file(profile, function);
    return *file ? file : profile_function_module(profile, function);
}

/* Returns a key that is equal for the same function in two versions of a program. It leaves out the
 * module and the file's directories, because their names often include the version. */
struct map_key profile_function_lasting_key(const struct profile *profile, uint32_t function);

static inline bool profile_is_cut_mark(const struct profile *profile, uint32_t function)
{
    return profile->functions.items[function].language != LANGUAGE_NONE &&
           strcmp(profile_function_name(profile, function), RUNTIME_CUT_MARK) == 0;
}

static inline const char *profile_frame_name(const struct profile *profile, uint32_t frame)
{
    return profile_function_name(profile, profile_frame_function(profile, frame));
}

/* An index that gives the cost of any node's subtree in constant time.
 *
 * The nodes are in preorder, so a subtree is a range of nodes. With the samples sorted by node, its
 * cost is the difference between two running sums. The sums are kept for each sample and not for
 * each node, because there are far fewer samples than nodes. */
struct subtrees {
    struct subtree {
        uint32_t end;            /* The node that follows this node's last descendant. */
        uint32_t samples_before; /* How many samples belong to earlier nodes. */
    } * nodes;                   /* Has an entry for each node, and one more at the end. */
    struct running_sum {
        unsigned __int128 count, weight;
    } * sums;                /* Entry i is the sum of the first i samples, in order of node. */
    double *variance_before; /* The variance of all earlier nodes, or NULL if none has any. */
};

void subtrees_init(struct subtrees *subtrees, const struct profile *profile);
void subtrees_deinit(struct subtrees *subtrees); /* Accepts a zeroed struct. */

static inline struct cost subtrees_cost(const struct subtrees *subtrees, uint32_t node)
{
    const struct subtree *top = &subtrees->nodes[node];
    const struct running_sum *first = &subtrees->sums[top->samples_before];
    const struct running_sum *end = &subtrees->sums[subtrees->nodes[top->end].samples_before];
    return (struct cost){(uint64_t)MIN(end->count - first->count, INT64_MAX),
                         (uint64_t)MIN(end->weight - first->weight, INT64_MAX)};
}

static inline double subtrees_variance(const struct subtrees *subtrees, uint32_t node)
{
    const double *before = subtrees->variance_before;
    return before ? before[subtrees->nodes[node].end] - before[node] : 0;
}
