/* Appends scrubbed samples to the columns of a batch, in the format of schema/wire.md. The encoder
 * drops nothing: scrub.h has already decided what may be sent. */
#pragma once
#include "agent/encode/batch_writer.h"
#include "agent/encode/scrub.h"

/* event is an index into the plan's events, and second counts from the start of the batch. */
void sample_encode(struct batch_writer *writer, const struct scrubbed_sample *sample,
                   uint32_t event, uint64_t second, const struct thread *thread,
                   enum thread_state state);
