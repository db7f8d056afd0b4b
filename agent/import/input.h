/* Buffered reading of a file or a pipe, which another thread can interrupt. */
#pragma once
#include <stdatomic.h>

#include "shared/base/buffer.h"
#include "shared/base/cursor.h"

/* Borrows fd and is_interrupted. */
struct input {
    int fd;
    bool is_file;                      /* Read by position, so several inputs can share the fd. */
    const atomic_bool *is_interrupted; /* Ends a pipe a moment later; may be NULL. */
    uint64_t position, end;            /* Of the next byte, and where to stop. */
    int errno_value;                   /* Why it ended early, or 0. */

    /* Private. */
    struct buffer bytes, spare;
    size_t taken;
    int64_t deadline_ms;
};

void input_deinit(struct input *input);

/* The next size bytes, or fewer at the end. They stay valid until the next peek or skip. */
struct cursor input_peek(struct input *input, size_t size);
/* False if there were fewer. Skipping no more than was peeked leaves those bytes valid. */
bool input_skip(struct input *input, uint64_t size);
/* The bytes that a peek would give without reading. */
struct cursor input_buffered(const struct input *input);
/* Skips distance bytes of a file without reading them, and buffers up to size bytes there. It
 * refuses unless those are in the page cache, since disks are quickest when read in order. */
bool input_leap(struct input *input, uint64_t distance, size_t size);
/* Confines a file's input to a range. */
void input_seek(struct input *input, uint64_t position, uint64_t end);

/* Copies the rest into a temporary file without a name, and returns that, or -1. */
int input_spill(struct input *input, struct error *err);
