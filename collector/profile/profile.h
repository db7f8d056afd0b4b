/* The samples of one event that passed a filter, summed in memory. Sources fill a profile and
 * reports read it. Its tables refer to each other by index. One thread at a time. */
#pragma once
#include "collector/model/sample.h"
#include "collector/profile/filter.h"
#include "collector/profile/names.h"

struct cost {
    uint64_t count, weight;
};

/* Sums stop at the largest integer that SQLite holds, as the views' do. */
static inline void cost_add(struct cost *sum, struct cost cost)
{
    sum->count = MIN(sum->count + cost.count, (uint64_t)INT64_MAX);
    sum->weight = MIN(sum->weight + cost.weight, (uint64_t)INT64_MAX);
}

/* Orders the dearest first. */
static inline int cost_compare(struct cost a, struct cost b)
{
    return a.weight != b.weight ? COMPARE(b.weight, a.weight) : COMPARE(b.count, a.count);
}

/* How much of each stack a report needs. Less is faster. */
enum profile_detail {
    PROFILE_FUNCTIONS,
    PROFILE_LINES,  /* Sites also have a file, a line, an address and a build-id. */
    PROFILE_LEAVES, /* Each stack is cut down to its leaf function. */
    PROFILE_SUMS,   /* No stacks or samples, only the groups' sums. */
};

enum {
    PROFILE_MAX_STEPS = 10000
};

struct profile_request {
    const struct filter *filter;
    enum profile_detail detail;
    const char *function; /* Unless NULL, only stacks with a function of this name are kept. */
    const char *group_by; /* A field's name or a label's key; NULL for one group named "". */
    /* Instead of group_by, makes about this many groups, of equal stretches of time. */
    uint32_t time_steps;
    int64_t step_s;           /* Their length; 0 derives it from time_steps. */
    bool trims_seconds;       /* Time before the first sample and after the last does not count. */
    bool modules_by_build_id; /* Names each module by its build-id, or "" if it has none. */
};

struct profile {
    char *event;
    char *why_empty;   /* For people; set exactly when no sample was kept. */
    struct cost total; /* Before stacks are judged, so that percentages are shares of the whole. */
    struct cost kept;
    double seconds;               /* In which an agent watched one of the selected hosts. */
    int64_t start_time, end_time; /* Of the buckets that hold the total; Unix seconds. */
    bool has_unsure_seconds; /* They were to be trimmed, but each bucket holds other samples too. */
    int64_t step_s;          /* Of groups by time, which are in order and without gaps. */

    struct names names, modules, files, build_ids, group_names;
    ARRAY(struct profile_function {
        uint32_t name, module;
        enum frame_category kind;
        bool is_unnamed; /* It reads module+0xOFFSET. */
    })
    functions;
    struct map function_numbers;
    /* An address yields a run of frames, of which all but the last are inlined. */
    ARRAY(struct profile_site {
        uint32_t function;
        bool is_inlined;
        /* With PROFILE_LINES each site is one level of one address. */
        uint32_t file, line, build_id; /* "" and 0 where unknown. */
        uint64_t address;              /* The offset in the module. */
    })
    sites;
    /* The frames as a tree, in preorder. Node 0 is the root, which is no frame. A stack is the node
     * of its leaf, and several may read the same. */
    ARRAY(struct profile_node {
        uint32_t parent;
        uint32_t site : 28, ending : 4; /* Stacks with different endings share no node. */
    })
    nodes;
    ARRAY(struct profile_sample {
        uint32_t stack, group;
        struct cost cost;
    })
    samples;
    /* Numbered like group_names, unless they are by time. Some may have no samples. */
    ARRAY(struct profile_group {
        struct cost whole, kept;
        struct cost self; /* Of the stacks that end in the request's function. */
        int64_t time;     /* Where a group by time starts. */
        double seconds;   /* For a group by time or by host; else the profile's. */
    })
    groups;
};

/* As the views spell them. */
extern const char *const profile_ending_names[ENDING_COUNT];
/* What stands for the missing outer part of a stack; NULL for the endings that lack none. */
extern const char *const profile_cut_marks[ENDING_COUNT];

void profile_deinit(struct profile *profile);
/* Leaves only the root and a copy of the event. */
void profile_reset(struct profile *profile, const char *event);
uint32_t profile_intern_function(struct profile *profile, const char *name, const char *module);

/* Whether weights are nanoseconds, and so can be shown as cores. */
bool profile_is_clock(const struct profile *profile);
double profile_cores(const struct profile *profile, struct cost cost);
double profile_percent(const struct profile *profile, struct cost cost);

/* For each node, the first whose stack has the same keys, frame by frame. keys has one for each
 * site. The caller frees them. */
uint32_t *profile_match_nodes(const struct profile *profile, const uint32_t *keys);

/* One stack, leaf first. Starts as zeroes, and can be used again. */
struct profile_frames {
    ARRAY(uint32_t) sites;
};

void profile_list_frames(const struct profile *profile, uint32_t stack,
                         struct profile_frames *frames);
void profile_frames_deinit(struct profile_frames *frames);

static inline uint32_t profile_site_function(const struct profile *profile, uint32_t site)
{
    return profile->sites.items[site].function;
}

static inline const char *profile_function_name(const struct profile *profile, uint32_t function)
{
    return names_text(&profile->names, profile->functions.items[function].name);
}

static inline const char *profile_site_name(const struct profile *profile, uint32_t site)
{
    return profile_function_name(profile, profile_site_function(profile, site));
}
