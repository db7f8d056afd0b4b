/* Stores the batch of a live agent, with regard to the other agents of its host. Only the writer
 * thread uses it, inside transactions. */
#pragma once
#include "collector/store/tables/sample_writer.h"

/* Stores the samples that no other agent has accounted for, and counts the rest as lost. Returns
 * how many those are. */
uint64_t live_batch_add(struct sample_writer *writer, const struct wire_uuid *run,
                        const struct sample_batch *batch);
