/* A sealed batch. Beside its compressed body it keeps enough to count its samples as lost if it
 * never reaches a collector. */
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

/* Adds a loss. To keep the list short, it is merged into an earlier loss with the same event and
 * reason. */
void losses_add(struct losses *losses, struct loss loss);
/* Packs the key "losses" and its table, as one entry of a MessagePack map. */
void losses_pack(const struct losses *losses, struct buffer *out);
/* Returns LOSS_MALFORMED for an unknown name. */
enum loss_reason loss_reason_by_name(const char *name);

struct batch {
    struct buffer body; /* Compressed as a single zstd frame. */
    struct batch_id id; /* The spool sets the sequence, and also the run unless has_own_run. */
    bool has_own_run;
    bool is_tombstone;        /* It only reports that the samples of a batch were dropped. */
    struct batch_id absorbed; /* The last batch that was merged into this tombstone. */
    struct buffer plan;       /* The entries of the body that describe the host and the events. */
    /* The number of those entries. */
    size_t plan_keys;
    int64_t start_s;
    uint64_t sample_count;
    ARRAY(uint64_t) samples_by_event;
    struct losses losses; /* The losses that the body reports. */
    /* References that keep the batch's binaries open for upload. */
    ARRAY(struct binary *) binaries;
};

void batch_destroy(struct batch *batch); /* Accepts NULL. */
DEFINE_OWNED(batch)

bool batch_has_same_plan(const struct batch *a, const struct batch *b);

/* Returns a tombstone to replace a batch that is being dropped. The tombstone has the same id and
 * no samples. It reports the batch's samples as lost for the given reason, together with the losses
 * that the batch itself reported. If absorbed is not NULL, the tombstone accounts for that batch
 * too, which must have the same plan. */
struct batch *batch_tombstone(const struct batch *batch, enum loss_reason reason,
                              const struct batch *absorbed);
