/* Works out the seconds that a profile and each of its groups cover, which turn weights into cores.
 *
 * They are the time in which at least one selected host was being sampled under labels that pass
 * the filter. A source gives that as *spans*, each with its labels, and they are cut to the
 * selected buckets. Everything is added up as a set of moments, so a time that several hosts,
 * agents or buckets cover counts once.
 *
 * Release 1 recorded no spans. A bucket without them has only its coverage, which says how long it
 * was sampled but not under which labels. The time of a label is then estimated from its samples.
 */
#pragma once
#include "collector/profile/builder.h"

/* A time bucket in which at least one selected host was being sampled. */
struct selected_bucket {
    int64_t id;             /* The database's id for the bucket, if it has one. */
    int64_t time, duration; /* In seconds. */
    int64_t watched_ms;     /* The longest that any selected host was sampled in this bucket. */
    /* The weight of the bucket's selected samples. select_buckets may leave it negative, meaning
     * unknown, unless the filter has a condition on a label or on host, comm and the like. */
    double weight;
    bool is_shared; /* The selected hosts also have samples in this bucket that are not selected. */
    /* All selected hosts were sampled within this range, counted from the bucket's start. Both are
     * 0 if that is unknown. */
    int64_t first_ms, end_ms;
    bool has_spans; /* sampled_time_count sets this. */
};

typedef ARRAY(struct selected_bucket) selected_buckets;

struct span {
    const char *host;
    const char *labels; /* A JSON object. */
    bool is_of_process; /* The labels are a process's, so the ends are known only to the second. */
    struct interval interval;
};

/* A zeroed struct has no spans. */
struct sampled_time {
    struct intervals all;      /* The spans of the selected hosts' agents, whatever their labels. */
    struct intervals selected; /* The spans whose labels pass the filter. */
    struct intervals of_agents; /* Those of them that are not of a process. */
    struct intervals *groups;   /* Those of them for each group, if it is a host or a label. */
    size_t group_count;
    struct map verdicts; /* Caches what the request makes of each host and set of labels. */
};

void sampled_time_deinit(struct sampled_time *time);

/* Returns whether the request selects or groups by a label, and so needs the spans of processes. */
bool sampled_time_needs_labels(const struct profile_request *request);
/* Returns whether spans can tell more than the coverage of these buckets does. */
bool sampled_time_needs_spans(const struct profile_request *request,
                              const selected_buckets *buckets);
/* Adds a span of a selected host. Spans may come in any order, once the profile has its groups. */
void sampled_time_add(struct sampled_time *time, struct builder *builder, const struct span *span);

/* Sets the profile's start, end and seconds, and the seconds of its groups. The buckets are in
 * order of time. */
void sampled_time_count(struct sampled_time *time, const struct builder *builder,
                        selected_buckets *buckets);
