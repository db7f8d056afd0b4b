/* Buffered reading from a file or a pipe. Unlike stdio, it lets the caller parse records in place,
 * skip parts of a file without reading them, and interrupt a pipe from another thread. */
#pragma once
#include <stdatomic.h>

#include "shared/base/buffer.h"
#include "shared/base/cursor.h"

/* Borrows fd and is_interrupted. */
struct input {
    int fd;
    bool is_file; /* A file is read with pread, so several inputs can share one fd. */
    /* Once this flag is set, a pipe ends after a short grace period. May be NULL. */
    const atomic_bool *is_interrupted;
    uint64_t position, end; /* The offset of the next byte, and the offset at which to stop. */
    int errno_value;        /* The error that ended the input early, or 0. */

    /* Private. */
    struct buffer bytes, spare;
    size_t taken;
    int64_t deadline_ms;
};

void input_deinit(struct input *input);

/* Returns the next size bytes without consuming them, or fewer at the end of the input. They stay
 * valid until the next peek or skip. */
struct cursor input_peek(struct input *input, size_t size);
/* Consumes size bytes, and returns false if the input had fewer. Peeked bytes stay valid if the
 * skip goes no further than the peek did. */
bool input_skip(struct input *input, uint64_t size);
/* Returns the bytes that have been read into the buffer but not yet consumed. */
struct cursor input_buffered(const struct input *input);
/* Skips distance bytes of a file without reading them, and buffers up to size bytes at the new
 * position. If those bytes are not in the page cache, it does nothing and returns false, because a
 * disk is fastest when it is read sequentially. */
bool input_skip_unread(struct input *input, uint64_t distance, size_t size);
/* Moves a file's input to position, and makes it stop at end. */
void input_seek(struct input *input, uint64_t position, uint64_t end);

/* Copies the rest of the input into an unnamed temporary file. Returns its descriptor, or -1. */
int input_spill(struct input *input, struct error *err);
