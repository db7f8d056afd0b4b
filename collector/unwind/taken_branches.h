/* Turns the taken branches of a decoded sample into those of the batch's model. */
#pragma once
#include "collector/unwind/decoded_batch.h"

/* Appends the branches that start or end in an ELF file to batch->model.branches, and notes their
 * place in sample->model. A sample of another kind of event gets none. */
void taken_branches_add(struct decoded_batch *batch, struct decoded_sample *sample);
