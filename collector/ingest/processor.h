/* Turns the bytes of one agent batch into samples that the store can write: it decompresses and
 * checks the batch, looks up its binaries, unwinds its stacks and corrects its clock.
 *
 * A processor knows nothing of connections, threads or the store. It keeps caches from one batch to
 * the next, so only one thread may use it. */
#pragma once
#include "collector/inspector/inspector.h"
#include "collector/model/sample.h"

struct processor;

/* A batch as an agent sent it, and when it arrived. This is also what a parked file holds. */
struct raw_batch {
    struct buffer body;   /* Compressed, as on the wire. */
    int64_t skew_ms;      /* How far the agent's clock was ahead of the collector's. */
    int64_t arrival_time; /* In Unix seconds. */
};

struct process_options {
    /* If this is not NULL, a batch that names any other host is invalid. */
    const char *required_host;
    /* If this is false, the batch is unwound with the binaries that the collector has now. */
    bool may_wait;
    /* If this is false, the agent's offers to upload binaries are ignored. */
    bool accepts_offers;
};

enum process_status {
    PROCESS_DONE,      /* The output holds the samples. */
    PROCESS_MUST_WAIT, /* The batch is valid, but needs a binary that may still arrive. */
    PROCESS_INVALID,   /* The batch is at fault, so processing it again cannot help. */
    PROCESS_FAILED,    /* The collector is at fault, so the batch must be processed again later. */
};

/* A binary that a batch refers to, and whose file some source may still supply. */
struct missing_binary {
    struct binary_id id;
    enum code_kind kind;
    const char *name;
    bool is_offered;  /* The batch's agent can upload the file. */
    bool is_required; /* The batch cannot be unwound properly without the file. */
};

/* What processing produced. Every pointer stays valid until process_output_deinit. */
struct process_output {
    const struct sample_batch *samples; /* NULL unless the status is PROCESS_DONE. */
    uint64_t sample_count, lost_count;  /* Totals of `samples`, for the metrics. */
    const char *host;                   /* NULL if the batch could not be decoded. */
    /* A batch that is done may have missing binaries too, such as those needed only for names. */
    ARRAY(struct missing_binary) missing;
    size_t memory_bytes;           /* An estimate of the memory that this output holds. */
    struct decoded_batch *storage; /* Private to the processor. */
};

void process_output_deinit(struct process_output *output);

struct processor_settings {
    struct inspector *inspector; /* Borrowed. It reads the unwind tables. */
    size_t cache_bytes;
    /* Fills `snapshot` with the files that the collector has for a binary. `is_offered` says
     * whether the batch's agent can upload the binary. */
    void (*lookup_binary)(void *context, const struct binary_ref *binary, bool is_offered,
                          struct binary_snapshot *snapshot);
    void *context;
};

struct processor *processor_create(const struct processor_settings *settings);
void processor_destroy(struct processor *processor); /* Accepts NULL. */

/* Processes one batch. The output must start as zeroes, and needs process_output_deinit whatever
 * the status is. `err` is filled if the status is PROCESS_INVALID or PROCESS_FAILED. Its kind is
 * ERROR_USAGE if the batch names the wrong host. */
enum process_status processor_run(struct processor *processor, const struct raw_batch *raw,
                                  const struct process_options *options,
                                  struct process_output *output, struct error *err);
