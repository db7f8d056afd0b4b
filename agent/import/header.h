/* What a recording says about itself: its events, its host and its binaries. A file keeps that in
 * sections around the data, and a pipe in records; the contents are laid out alike. Malformed parts
 * are ignored. */
#pragma once
#include "agent/model/record.h"
#include "shared/base/memory.h"

/* The numbers of perf's optional header sections. */
enum header_feature {
    FEATURE_TRACING_DATA = 1,
    FEATURE_BUILD_ID = 2,
    FEATURE_HOSTNAME = 3,
    FEATURE_OSRELEASE = 4,
    FEATURE_ARCH = 6,
    FEATURE_NRCPUS = 7,
    FEATURE_CPUDESC = 8,
    FEATURE_EVENT_DESC = 12,
    FEATURE_SAMPLE_TIME = 21,
    FEATURE_DIR_FORMAT = 24,
    FEATURE_CPU_PMU_CAPS = 28,
    FEATURE_CLOCK_DATA = 29,
    FEATURE_PMU_CAPS = 31,
    FEATURE_LIMIT = 256,
};

struct header_event {
    struct perf_event_attr attr; /* Cut or padded to the size that we know. */
    char *name;                  /* As perf spelled it; may be NULL. */
};

/* All zeroes is an empty one. What the recording does not say stays NULL or 0. */
struct header {
    ARRAY(struct header_event) events;
    char *host, *release, *arch, *cpu_model;
    unsigned cpu_count, lbr_depth;
    bool has_wall_offset;
    int64_t wall_offset_ns;
    uint64_t last_sample_ns;
    bool has_data_elsewhere; /* In other files of its directory. */

    /* Private. */
    struct map event_by_id;      /* Indexes + 1. */
    struct map build_id_by_path; /* Indexes + 1. */
    ARRAY(struct binary_id) build_ids;
};

void header_deinit(struct header *header);

void header_add_event(struct header *header, struct cursor attr, struct cursor ids);
bool header_wants_feature(uint64_t feature);
void header_read_feature(struct header *header, uint64_t feature, struct cursor contents);
/* These take a record's body, or the like of it from a section. */
void header_read_event_update(struct header *header, struct cursor body);
void header_read_event_type(struct header *header, struct cursor body);

/* The index of the event that wrote a kernel record, or -1. */
int header_event_of(const struct header *header, struct cursor record);
/* Empty if the recording has none for the path, or several. */
struct binary_id header_build_id(const struct header *header, const char *path);
