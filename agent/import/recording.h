/* Reads a perf.data file or stream one record at a time, in bounded memory. Use it from one thread
 * at a time. */
#pragma once
#include <zstd.h>

#include "agent/import/header.h"
#include "agent/import/input.h"

enum {
    /* perf writes this record after each pass over its rings. Every record that follows it is at
     * least as new as all the records before the previous FINISHED_ROUND. */
    RECORDING_FINISHED_ROUND = 68
};

struct recording {
    struct header header; /* In the pipe form, the header can grow while records are read. */
    struct input input;
    int64_t written_ns; /* A file's modification time in Unix time, or 0 for a pipe. */
    /* Why part of the recording could not be read, or NULL. It is final after the last record. */
    const char *damage;

    /* Private. */
    bool is_open, is_pipe_form;
    ZSTD_DCtx *decompressor;
    ZSTD_inBuffer compressed;
    bool may_decompress_more;
    struct buffer decompressed;
    size_t decompressed_taken;
    struct buffer sample;
};

/* Takes ownership of fd and reads the header. recording must start zeroed, and needs
 * recording_deinit even after a failure. */
bool recording_open(struct recording *recording, int fd, struct error *err);
void recording_deinit(struct recording *recording);

/* Reads the next kernel record or RECORDING_FINISHED_ROUND, and returns false at the end. The
 * record is at least as long as a perf_event_header, and is valid until the next call. The unused
 * part of a stack copy may contain garbage. */
bool recording_next(struct recording *recording, struct cursor *record);
