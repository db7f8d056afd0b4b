/* Keeps a sample for later in scrubbed form, which is small and free of the program's data.
 * One thread at a time. */
#pragma once
#include "agent/encode/scrub.h"
#include "agent/model/plan.h"
#include "agent/model/record.h"

/* What all held samples of an event share. */
struct sample_holder {
    const struct arch *host_arch; /* NULL if its registers are unknown to us. */
    uint64_t register_mask;       /* The event's sample_regs_user. */
    bool keeps_raw_stacks;

    /* Private. */
    ARRAY(struct scrub_word) words;
    struct buffer stack;
};

void sample_holder_deinit(struct sample_holder *holder);

/* Replaces the contents of held. */
void held_sample_pack(struct sample_holder *holder, const struct record_sample *sample,
                      const struct mappings *mappings, struct buffer *held);

/* Dropped stack words read as zero, and dropped registers as unknown. The result borrows from held,
 * and from the holder until the next call. An empty buffer gives a sample without frames. */
struct record_sample held_sample_unpack(struct sample_holder *holder, const struct buffer *held);
