#include "agent/import/input.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/uio.h>
#include <unistd.h>

#include "shared/base/clock.h"
#include "shared/base/files.h"

#define READ_BYTES (256 * KIB)

enum {
    POLL_MS = 100,
    /* The Ctrl-C that interrupts the agent also makes perf write its last records, so a pipe is
     * read for this much longer. */
    INTERRUPT_GRACE_MS = 2000,
};

void input_deinit(struct input *input)
{
    buffer_deinit(&input->bytes);
    buffer_deinit(&input->spare);
}

static bool wait_for_pipe(struct input *input)
{
    do {
        if (!input->deadline_ms && input->is_interrupted && *input->is_interrupted)
            input->deadline_ms = clock_monotonic_ms() + INTERRUPT_GRACE_MS;
        if (input->deadline_ms && clock_monotonic_ms() >= input->deadline_ms)
            return false;
    } while (poll(&(struct pollfd){input->fd, POLLIN}, 1, POLL_MS) <= 0);
    return true;
}

static bool read_more(struct input *input)
{
    struct buffer *bytes = &input->bytes;
    if (input->taken > 0) {
        bytes->size -= input->taken;
        memmove(bytes->data, bytes->data + input->taken, bytes->size);
        input->taken = 0;
    }
    if (!input->is_file && !wait_for_pipe(input))
        return false;
    uint8_t *room = buffer_reserve(bytes, READ_BYTES);
    ssize_t count = input->is_file
                        ? pread(input->fd, room, READ_BYTES, (off_t)(input->position + bytes->size))
                        : read(input->fd, room, READ_BYTES);
    if (count < 0 && (errno == EINTR || errno == EAGAIN))
        return true;
    if (count < 0)
        input->errno_value = errno;
    else
        bytes->size += (size_t)count;
    return count > 0;
}

struct cursor input_buffered(const struct input *input)
{
    size_t size = MIN(input->bytes.size - input->taken, input->end - input->position);
    return cursor_over(size ? input->bytes.data + input->taken : NULL, size);
}

struct cursor input_peek(struct input *input, size_t size)
{
    size = MIN(size, input->end - input->position);
    while (input_buffered(input).left < size && read_more(input))
        continue;
    struct cursor bytes = input_buffered(input);
    bytes.left = MIN(bytes.left, size);
    return bytes;
}

bool input_skip(struct input *input, uint64_t size)
{
    while (size > 0) {
        size_t step = input_peek(input, MIN(size, READ_BYTES)).left;
        if (step == 0)
            return false;
        input->taken += step;
        input->position += step;
        size -= step;
    }
    return true;
}

bool input_skip_unread(struct input *input, uint64_t distance, size_t size)
{
    if (!input->is_file || distance >= input->end - input->position)
        return false;
    input->spare.size = 0;
    struct iovec room = {buffer_reserve(&input->spare, size), size};
    ssize_t count = preadv2(input->fd, &room, 1, (off_t)(input->position + distance), RWF_NOWAIT);
    if (count <= 0)
        return false;
    struct buffer there = input->spare;
    there.size = (size_t)count;
    input->spare = input->bytes;
    input->bytes = there;
    input->taken = 0;
    input->position += distance;
    return true;
}

void input_seek(struct input *input, uint64_t position, uint64_t end)
{
    input->bytes.size = input->taken = 0;
    input->position = MIN(position, end);
    input->end = end;
}

int input_spill(struct input *input, struct error *err)
{
    /* Prefer /var/tmp, because /tmp is often in memory. */
    const char *dir = getenv("TMPDIR");
    if (!dir || !*dir)
        dir = access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp";
    AUTO_FREE char *path = string_format("%s/farstack-import-XXXXXX", dir);
    AUTO_CLOSE fd = mkostemp(path, O_CLOEXEC);
    bool is_written = fd >= 0 && unlink(path) == 0;
    while (is_written) {
        struct cursor part = input_peek(input, READ_BYTES);
        if (part.left == 0)
            return file_take(&fd);
        is_written = file_write_all(fd, part.at, part.left) && input_skip(input, part.left);
    }
    error_errno(err, "copying it to %s (set TMPDIR to a place with room, or name the file)", dir);
    return -1;
}
