/* A finished batch of samples: its compressed body, and the counts that are needed to report its
 * samples as lost if it is dropped. */
#pragma once
#include "agent/process/binaries.h"

/* The numbers are part of the ids of imported losses, so only append. */
enum loss_reason {
    LOSS_RING_FULL,
    LOSS_HARDWARE,
    LOSS_MALFORMED,
    LOSS_SPOOL_FULL,
    LOSS_REFUSED,
    LOSS_STORE_GONE,
    LOSS_SPOOL_DAMAGED,
    LOSS_TOO_MANY_THREADS,
    LOSS_THROTTLED,
    LOSS_REASON_COUNT,
};

struct loss {
    uint32_t event;
    enum loss_reason reason;
    int64_t second;
    uint64_t count;
};

/* All zeroes is an empty list. */
struct losses {
    ARRAY(struct loss) list;
};

/* Adds a loss, or merges it into an earlier loss with the same event and reason. */
void losses_add(struct losses *losses, struct loss loss);
/* Packs the key "losses" and its table, as one entry of a MessagePack map. */
void losses_pack(const struct losses *losses, struct buffer *out);
enum loss_reason loss_reason_by_name(const char *name); /* LOSS_MALFORMED if it is unknown. */

/* Describes the wall clock that dated a batch; see uplink/dating.h. Times are Unix milliseconds. */
struct batch_clock {
    struct wire_uuid boot;     /* Identifies the host's boot. */
    int64_t boot_ms;           /* When the host booted, by this clock. */
    int64_t collector_boot_ms; /* The same by the collector's clock, or 0 if that was not known. */
};

struct batch {
    struct buffer body; /* Compressed as a single zstd frame. */
    struct batch_id id; /* The spool sets id.sequence, and also id.run unless has_own_run is set. */
    bool has_own_run;
    bool is_tombstone;        /* It has no samples, only the counts of dropped batches. */
    struct batch_id absorbed; /* In a tombstone, the last dropped batch whose counts it added. */
    struct buffer plan;       /* The body's MessagePack entries for the host and the events. */
    size_t plan_keys;         /* The number of entries in plan. */
    int64_t start_s;
    struct batch_clock clock;
    uint64_t sample_count;
    ARRAY(uint64_t) samples_by_event;
    struct losses losses;            /* The losses that the body reports. */
    ARRAY(struct binary *) binaries; /* References that keep the files open for upload. */
};

void batch_destroy(struct batch *batch); /* Accepts NULL. */
DEFINE_OWNED(batch)

bool batch_has_same_plan(const struct batch *a, const struct batch *b);

/* Returns a tombstone: a batch with the same id as a dropped batch, but with only counts of lost
 * samples. It reports the dropped batch's own losses, and its samples as lost for the given reason.
 * If absorbed is not NULL, it counts that batch too, which must have the same plan. */
struct batch *batch_tombstone(const struct batch *batch, enum loss_reason reason,
                              const struct batch *absorbed);
