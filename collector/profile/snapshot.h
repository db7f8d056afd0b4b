/* A snapshot lets many reports, run minutes apart, read the same samples. The web page uses one.
 *
 * No transaction can stay open that long: it would pin SQLite's write-ahead log, and ClickHouse has
 * none. A snapshot is therefore a few numbers that the client sends back with each request, and the
 * server keeps nothing. They do three things:
 *
 *   - They fix the time that ages such as "15m" count back from.
 *   - They leave out what is stored later. Samples are merged into the buckets that agents are
 *     still filling, and cannot be taken out again, so a snapshot ends before those buckets.
 *   - They let the source tell afterwards whether what it read is still what the snapshot saw. Late
 *     samples, late debuginfo, rollups, thinning and expiry change that. The report then fails with
 *     ESTALE, and the client starts again from a new snapshot.
 *
 * store/read/snapshot.c and clickhouse/read/snapshot.c explain what each source counts. */
#pragma once
#include <jansson.h>
#include <stdint.h>

#include "shared/base/error.h"

/* An agent is taken to be still filling a bucket if its latest samples are at most this old. */
#define SNAPSHOT_MAX_LAG_S 120

struct snapshot {
    int64_t time; /* When it was taken, in Unix seconds. */
    /* If this is false, the snapshot only fixes the time, and reports read all that is stored. */
    bool fixes_samples;
    bool is_checked; /* If this is false, reports read whatever lies before `until` by then. */
    int64_t until;   /* The buckets that start at this time or later are left out. */
    /* The highest ids that SQLite had given out. ClickHouse's ids have no order, so it uses 0. */
    int64_t last_block, last_location;
    int64_t samples_check, names_check; /* These change when the samples or their names do. */

    /* The checks of ClickHouse do not see every change. A load from it therefore leaves a hash of
     * its conditions here, and one of the stacks and names that it read, for clients to compare. */
    uint64_t selection, digest;
};

/* Returns the text that stands for the snapshot in a request. The caller frees it. */
char *snapshot_format(const struct snapshot *snapshot);
/* Accepts that text, "TIME-UNTIL" for a snapshot that is not checked, or a time alone. */
bool snapshot_parse(const char *text, struct snapshot *snapshot, struct error *err);

/* Fills err to say that the snapshot can no longer be read, and returns false. */
bool snapshot_fail_changed(struct error *err);
/* Adds the snapshot's digest, if it has one, to a report's summary. Accepts NULL. */
void snapshot_summarize(const struct snapshot *snapshot, json_t *summary);
