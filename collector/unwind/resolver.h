/* Turns a decoded batch's samples into distinct stacks of locations. One thread per resolver. */
#pragma once
#include "collector/unwind/decoded_batch.h"

struct resolver;

/* Borrows the inspector. */
struct resolver *resolver_create(struct inspector *inspector, size_t cache_bytes);
void resolver_destroy(struct resolver *resolver); /* Accepts NULL. */

/* Only checks that the samples are well formed. */
bool resolver_check(struct resolver *resolver, const struct batch *batch, struct error *err);

/* Completes batch->unwound. binaries has an entry for each of the batch's. */
bool resolver_run(struct resolver *resolver, struct batch *batch,
                  const struct binary_snapshot *binaries, struct error *err);
