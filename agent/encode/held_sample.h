/* Packs a scrubbed sample into a small buffer, so that it can be held and encoded later. The buffer
 * borrows nothing, so it stays valid when the process's mappings change. */
#pragma once
#include "agent/encode/scrub.h"

/* Packs the sample into held, replacing what that buffer contained. */
void held_sample_pack(const struct scrubbed_sample *sample, struct buffer *held);

/* Replaces the contents of out, which then borrows from held and from mappings. Code addresses are
 * looked up again, and a register or stack word whose code is no longer mapped is dropped. */
void held_sample_unpack(const struct buffer *held, const struct mappings *mappings,
                        struct scrubbed_sample *out);
