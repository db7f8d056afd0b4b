#include "collector/cli/data_dir.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <sys/file.h>
#include <unistd.h>

#include "collector/query/source.h"
#include "shared/clock.h"
#include "shared/files.h"
#include "shared/log.h"

enum {
    POLL_MS = 25,
    ABSENCE_PATIENCE_MS = 1000, /* For a collector that is just starting. */
};

/* The shared lock lasts an instant, and a starting collector retries for longer than that. */
bool data_dir_has_collector(const char *data_dir)
{
    AUTO_FREE char *path = string_format("%s/lock", data_dir);
    AUTO_CLOSE fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return errno == EACCES;
    return flock(fd, LOCK_SH | LOCK_NB) != 0;
}

/* Empty if nothing is pending. */
static bool describe_pending(struct source *source, struct buffer *text, struct error *err)
{
    struct database_pending pending;
    if (!source_pending(source, &pending, err))
        return false;
    const int64_t counts[] = {pending.parked_batches, pending.pending_binaries,
                              pending.sought_binaries, pending.unnamed_binaries};
    static const char *const kinds[] = {"batches to unwind", "binaries to fetch",
                                        "binaries to look up", "binaries to name"};
    text->size = 0;
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        if (counts[i] > 0)
            buffer_printf(text, "%s%s: %" PRId64, text->size ? ", " : "", kinds[i], counts[i]);
    return true;
}

void data_dir_show_pending(const char *data_dir)
{
    struct error ignored;
    OWNED(source) source = isatty(STDERR_FILENO) ? source_create(data_dir, &ignored) : NULL;
    SCOPED_BUFFER text = {0};
    if (source && describe_pending(source, &text, &ignored))
        log_progress("%s", text.size ? buffer_string(&text) : "waiting for the collector");
}

bool data_dir_wait_until_settled(const char *data_dir, int64_t timeout_ms, struct error *err)
{
    OWNED(source) source = source_create(data_dir, err);
    SCOPED_BUFFER text = {0};
    int64_t start_ms = clock_monotonic_ms(), seen_ms = start_ms;
    while (source && describe_pending(source, &text, err)) {
        if (text.size == 0) {
            log_progress_end();
            return true;
        }
        int64_t now_ms = clock_monotonic_ms();
        if (data_dir_has_collector(data_dir))
            seen_ms = now_ms;
        if (now_ms - seen_ms >= ABSENCE_PATIENCE_MS)
            return error_set(err, ERROR_SYSTEM,
                             "work is pending (%s) but no collector is running; finish it with "
                             "'farstack-collector --data %s'",
                             buffer_string(&text), data_dir);
        if (timeout_ms != DATA_DIR_NO_TIMEOUT && now_ms - start_ms >= timeout_ms)
            return error_set(err, ERROR_TIMEOUT,
                             "work is still pending (%s); allow a longer --timeout",
                             buffer_string(&text));
        log_progress("%s", buffer_string(&text));
        poll(NULL, 0, POLL_MS);
    }
    return false;
}
