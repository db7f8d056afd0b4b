/* Reads a perf.data file or stream record by record, in bounded memory. It is not thread-safe. */
#pragma once
#include <stdatomic.h>
#include <zstd.h>

#include "agent/import/header.h"
#include "shared/base/buffer.h"

/* perf writes this record after each pass over its rings. Every record that follows it is at
 * least as new as all the records before the previous FINISHED_ROUND. */
#define RECORDING_FINISHED_ROUND 68

/* A buffered file or pipe. Unlike stdio, it lets us parse records in place, skip parts of a file
 * without reading them, and interrupt a pipe from another thread. */
struct input {
    int fd;
    bool is_file; /* A file is read with pread, so several inputs can share one fd. */
    /* Once this flag is set, reading from a pipe stops after a short grace period. May be NULL. */
    const atomic_bool *is_interrupted;
    uint64_t position, end; /* The offset of the next byte, and the offset at which to stop. */
    int errno_value;        /* The error that ended the input early, or 0. */

    /* Private. */
    struct buffer bytes, spare;
    size_t taken;
    int64_t deadline_ms;
};

struct recording {
    struct header header; /* In a piped recording, it can grow while records are read. */
    struct input input;
    int64_t written_ns; /* A file's modification time in Unix time, or 0 for a pipe. */
    /* Why part of the recording could not be read, or NULL. It is final after the last record. */
    const char *damage;

    /* Private. */
    bool is_open, may_decompress_more;
    ZSTD_DCtx *decompressor;
    ZSTD_inBuffer compressed;
    struct buffer decompressed, sample;
    size_t decompressed_taken;
};

/* Takes ownership of fd and reads the header. recording must start zeroed, and needs
 * recording_deinit even after a failure. */
bool recording_open(struct recording *recording, int fd, struct error *err);
void recording_deinit(struct recording *recording);

/* Reads the next kernel record or RECORDING_FINISHED_ROUND, and returns false at the end. The
 * record is at least as long as a perf_event_header, and is valid until the next call. The unused
 * part of a stack copy may contain garbage. */
bool recording_next(struct recording *recording, struct cursor *record);
