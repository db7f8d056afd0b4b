/* Scrubs samples and appends them to a batch's columns. One thread at a time. */
#pragma once
#include "agent/encode/batch_writer.h"
#include "agent/encode/scrub.h"

struct sample_encoder {
    struct batch_writer *writer;
    struct system *system;
    const struct arch *host_arch; /* NULL if its registers are unknown to us. */

    /* Private. */
    ARRAY(uint64_t) kernel_chain, user_chain;
    bool has_user_marker;
    ARRAY(struct scrub_word) words;
};

void sample_encoder_deinit(struct sample_encoder *encoder);

/* second counts from the start of the batch. */
void sample_encoder_add(struct sample_encoder *encoder, uint32_t event, uint64_t second,
                        const struct record *record, const struct thread *thread,
                        enum thread_state state);
