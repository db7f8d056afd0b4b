/* A sealed batch, with what is needed to account for it if it never arrives. */
#pragma once
#include "agent/pipeline/binaries.h"

enum loss_reason {
    LOSS_RING_FULL,
    LOSS_HARDWARE,
    LOSS_MALFORMED,
    LOSS_SPOOL_FULL,
    LOSS_REFUSED,
    LOSS_STORE_GONE,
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
void losses_deinit(struct losses *losses);
const char *loss_reason_name(enum loss_reason reason);

struct batch {
    struct buffer body; /* One zstd frame. */
    bool has_own_run;   /* Otherwise it goes under the spool's. */
    struct wire_uuid run;
    int64_t start_s;
    uint64_t sample_count;
    ARRAY(uint64_t) samples_by_event;
    struct losses losses;            /* Those that the body reports. */
    ARRAY(struct binary *) binaries; /* Held, so that they can still be uploaded. */
};

void batch_destroy(struct batch *batch); /* Accepts NULL. */
DEFINE_OWNED(batch)

/* Adds the batch's samples to losses under the reason, and the losses that it reported. */
void batch_count_as_lost(const struct batch *batch, enum loss_reason reason, struct losses *losses);
