/* Works out how far the clock that dated a batch was ahead of the collector's. The wall clock may
 * have been set any number of times since, so the present difference does not tell.
 *
 * CLOCK_BOOTTIME is never set, so every wall clock implies a time at which the host booted. A batch
 * records that time by the clock that dated it, and the agent measures it by the collector's clock.
 * The difference is the batch's skew. docs/spool.md says what is known after a reboot. */
#pragma once
#include "agent/encode/batch.h"

/* One thread at a time. */
struct dating {
    struct batch_clock now; /* Its boot_ms is unused. */
    int64_t uptime_at_start_ms;
    struct map earlier_boots; /* Maps a boot's id to a struct earlier_boot. */
};

void dating_init(struct dating *dating);
void dating_deinit(struct dating *dating);

/* Notes a batch that an earlier run left. Call it for all of them, oldest first. */
void dating_add_earlier(struct dating *dating, const struct batch *batch);
/* Completes the clock of a batch of this run, of which the pipeline has set only boot_ms. */
void dating_stamp(const struct dating *dating, struct batch *batch);
/* Sets the time of this boot by the collector's clock, in Unix milliseconds. */
void dating_set_collector_boot(struct dating *dating, int64_t boot_ms);

int64_t dating_skew_ms(const struct dating *dating, const struct batch *batch);
