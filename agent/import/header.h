/* Parses what a recording says about itself: its events, its host and its binaries. The file form
 * keeps this information in sections before and after the data, and the pipe form keeps it in
 * records, but the contents have the same layout. Malformed parts are ignored. */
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
    struct perf_event_attr attr; /* Truncated or zero-padded to the size of our struct. */
    char *name;                  /* The name that perf gave the event, or NULL. */
};

/* A zeroed struct is an empty header. Anything that the recording omits stays NULL or 0. */
struct header {
    ARRAY(struct header_event) events;
    char *host, *release, *arch, *cpu_model;
    unsigned cpu_count, lbr_depth;
    bool has_wall_offset;
    int64_t wall_offset_ns;
    uint64_t last_sample_ns;
    bool has_data_elsewhere; /* The samples are in other files of the recording's directory. */

    /* Private. */
    struct map event_by_id;      /* The values are indexes into events, plus 1. */
    struct map build_id_by_path; /* The values are indexes into build_ids, plus 1. */
    ARRAY(struct binary_id) build_ids;
};

void header_deinit(struct header *header);

/* Adds an event. ids holds the 64-bit ids by which records refer to the event. */
void header_add_event(struct header *header, struct cursor attr, struct cursor ids);
bool header_wants_feature(uint64_t feature);
void header_read_feature(struct header *header, uint64_t feature, struct cursor contents);
/* These two set an event's name from the body of a record, or the same bytes in a file section. */
void header_read_event_update(struct header *header, struct cursor body);
void header_read_event_type(struct header *header, struct cursor body);

/* Returns the index of the event that wrote a kernel record, or -1 if it is unknown. */
int header_event_of(const struct header *header, struct cursor record);
/* Parses a kernel record with the attributes of the event that wrote it. Fails if that is
 * unknown. */
bool header_parse_record(const struct header *header, struct cursor bytes, struct record *out);
/* Returns the build-id recorded for a path. It is empty if there is none, or more than one. */
struct binary_id header_build_id(const struct header *header, const char *path);
