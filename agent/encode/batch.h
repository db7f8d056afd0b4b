/* A sealed batch, with what is needed to account for it if it never arrives. */
#pragma once
#include "agent/process/binaries.h"

enum loss_reason {
    LOSS_RING_FULL,
    LOSS_HARDWARE,
    LOSS_MALFORMED,
    LOSS_SPOOL_FULL,
    LOSS_REFUSED,
    LOSS_STORE_GONE,
    LOSS_SPOOL_DAMAGED,
    LOSS_TOO_MANY_THREADS,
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

/* Merges it into an earlier loss of the same event and reason, so the list stays short. */
void losses_add(struct losses *losses, struct loss loss);
/* The key "losses" and its table, inside a map. */
void losses_pack(const struct losses *losses, struct buffer *out);
enum loss_reason loss_reason_by_name(const char *name); /* LOSS_MALFORMED if it is unknown. */

struct batch {
    struct buffer body; /* One zstd frame. */
    struct batch_id id; /* The spool fills in the sequence, and the run unless has_own_run. */
    bool has_own_run;
    bool is_tombstone;        /* It stands in for samples that were given up. */
    struct batch_id absorbed; /* The last batch that was merged into this tombstone. */
    struct buffer plan;       /* The body's keys and values that describe host and events. */
    size_t plan_keys;
    int64_t start_s;
    uint64_t sample_count;
    ARRAY(uint64_t) samples_by_event;
    struct losses losses;            /* Those that the body reports. */
    ARRAY(struct binary *) binaries; /* Held, so that they can still be uploaded. */
};

void batch_destroy(struct batch *batch); /* Accepts NULL. */
DEFINE_OWNED(batch)

bool batch_has_same_plan(const struct batch *a, const struct batch *b);

/* A batch with the same id and only losses: its samples under the reason, and those that it
 * reported. Unless absorbed is NULL, it counts that batch too, which must have the same plan. */
struct batch *batch_tombstone(const struct batch *batch, enum loss_reason reason,
                              const struct batch *absorbed);
