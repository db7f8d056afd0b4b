/* A batch body, decompressed and checked; schema/wire.md is the format. */
#pragma once
#include "collector/unwind/merge.h"
#include "shared/wire/framing.h"

struct batch_thread {
    uint32_t tid;
    uint64_t instance;
};

struct batch {
    /* The decoder fills the tables; locations, stacks and samples are the resolver's to add. */
    struct sample_batch unwound;
    ARRAY(struct batch_thread) threads; /* By thread. */
    ARRAY(bool) available;              /* By binary: the agent can upload it. */
    ARRAY(struct location) addresses;
    const struct arch *arch; /* The host's; NULL if unknown. */
    size_t sample_count;
    struct cursor columns[WIRE_COLUMN_COUNT];

    struct buffer body;
    struct document document;
};

/* The batch starts as zeroes. Samples are checked only as they are read. */
bool batch_decode(struct batch *batch, ZSTD_DCtx *context, struct cursor compressed,
                  struct error *err);
/* The same for a body that is already decompressed, which it borrows. */
bool batch_parse(struct batch *batch, struct cursor body, struct error *err);
/* Frees what only unwinding needs; the unwound batch stays valid. */
void batch_release_columns(struct batch *batch);
void batch_deinit(struct batch *batch);
