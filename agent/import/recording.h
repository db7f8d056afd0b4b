/* Reads a perf.data file or stream record by record, in bounded memory. One thread at a time. */
#pragma once
#include <zstd.h>

#include "agent/import/header.h"
#include "agent/import/input.h"

enum {
    /* No later record is older than those that came before the previous one of these. */
    RECORDING_FINISHED_ROUND = 68
};

struct recording {
    struct header header; /* In the pipe form it may grow while records are read. */
    struct input input;
    int64_t written_ns; /* When a file was last changed, in Unix time; 0 for a pipe. */
    const char *flaw;   /* Why some of it is missing, or NULL. Final after the last record. */

    /* Private. */
    bool is_open, is_pipe_form;
    ZSTD_DCtx *decompressor;
    ZSTD_inBuffer compressed;
    bool may_inflate_more;
    struct buffer inflated;
    size_t inflated_taken;
    struct buffer sample;
};

/* Takes fd over and reads the header. recording starts as all zeroes, and needs recording_deinit
 * even after a failure. */
bool recording_open(struct recording *recording, int fd, struct error *err);
void recording_deinit(struct recording *recording);

/* The next record from the kernel, or the end of a round, valid until the next call. It has at
 * least its perf_event_header. The unused part of a stack copy may hold anything. False at the end.
 */
bool recording_next(struct recording *recording, struct cursor *record);
