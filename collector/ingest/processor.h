/* Turns the bytes of one agent batch into samples that the store can write: it decompresses and
 * checks the batch, looks up its binaries, unwinds its stacks and corrects its clock. A processor
 * keeps caches from one batch to the next, so only one thread may use it. */
#pragma once
#include "collector/binaries/catalog.h"
#include "collector/unwind/resolver.h"

struct processor {
    struct catalog *catalog;
    ZSTD_DCtx *zstd;
    struct resolver *resolver;
    ARRAY(struct binary_snapshot) snapshots; /* One for each binary of the current batch. */
};

/* A batch as an agent sent it, and when it arrived. Waiting batches are saved in this form. */
struct raw_batch {
    struct buffer body;   /* Compressed, as on the wire. */
    int64_t skew_ms;      /* How far the agent's clock was ahead of the collector's. */
    int64_t arrival_time; /* In Unix seconds. */
};

struct process_options {
    char *required_host; /* If this is not NULL, a batch that names any other host is invalid. */
    bool may_wait;       /* If this is false, the batch is unwound with the binaries at hand. */
    bool accepts_offers; /* If this is false, the agent is not asked to upload missing binaries. */
};

enum process_status {
    PROCESS_DONE,      /* The output holds the samples. */
    PROCESS_MUST_WAIT, /* The batch is valid, but needs a binary that may still arrive. */
    PROCESS_INVALID,   /* The batch is at fault, so processing it again cannot help. */
    PROCESS_FAILED,    /* The collector is at fault, so the batch must be processed again later. */
};

/* A binary that a batch refers to, and whose file an agent or a search may still supply. */
struct missing_binary {
    struct binary_ref ref;
    bool is_offered;  /* The batch's agent can upload the file. */
    bool is_required; /* The batch cannot be unwound properly without the file. */
};

struct process_output {
    /* Its host is set unless the status is PROCESS_INVALID, and its samples only if
     * PROCESS_DONE. After PROCESS_MUST_WAIT, its losses include all its samples, in case the
     * parked batch is damaged. */
    struct decoded_batch batch;
    /* An unwound batch may have missing binaries too, such as those needed only to name frames. */
    ARRAY(struct missing_binary) missing;
    size_t memory_bytes; /* An estimate of the memory that this output holds. */
};

void process_output_deinit(struct process_output *output);

/* The processor borrows the catalog, and the inspector, which reads the unwind tables. */
void processor_init(struct processor *processor, struct catalog *catalog,
                    struct inspector *inspector, size_t cache_bytes);
void processor_deinit(struct processor *processor);

/* Processes one batch. The output must start as zeroes, and needs process_output_deinit whatever
 * the status is. `err` is filled if the status is PROCESS_INVALID or PROCESS_FAILED. Its kind is
 * ERROR_USAGE if the batch names the wrong host. */
enum process_status processor_run(struct processor *processor, const struct raw_batch *raw,
                                  const struct process_options *options,
                                  struct process_output *output, struct error *err);
