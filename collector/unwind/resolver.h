/* Unwinds and stitches all the samples of a decoded batch, and collects their distinct stacks. This
 * is the entry point of the folder. Only one thread may use a resolver. */
#pragma once
#include "collector/inspector/inspector.h"
#include "collector/unwind/decoded_batch.h"

/* The resolver borrows the inspector. `cache_bytes` is the budget for its rule cache and its
 * stitching history together. */
struct resolver *resolver_create(struct inspector *inspector, size_t cache_bytes);
void resolver_destroy(struct resolver *resolver);

/* Returns whether the batch's samples are well formed, without unwinding them. */
bool resolver_validate(struct resolver *resolver, const struct decoded_batch *batch,
                       struct error *err);

/* Adds the locations, stacks and samples to batch->model, given a snapshot of each of its binaries.
 * It fails with ERROR_INPUT if a sample is malformed. Any other kind of error means that the
 * inspector was unavailable, and that the batch should be decoded and run again later. */
bool resolver_run(struct resolver *resolver, struct decoded_batch *batch,
                  const struct binary_snapshot *binaries, struct error *err);
