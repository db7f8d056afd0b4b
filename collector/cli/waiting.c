#include "collector/cli/waiting.h"

#include <inttypes.h>
#include <poll.h>
#include <unistd.h>

#include "shared/base/clock.h"
#include "shared/base/log.h"

enum {
    SOURCE_POLL_MS = 25,
    SERVER_POLL_MS = 200,
    NO_COLLECTOR_TIMEOUT_MS = 1000, /* This allows for a collector that is just starting. */
};

/* Returns a list of the pending work, which is stored in `text`. It is "" if nothing is pending. */
static const char *describe_pending(const struct pending_work *pending, struct buffer *text)
{
    const int64_t counts[] = {pending->parked_batches, pending->pending_binaries,
                              pending->binaries_to_look_up, pending->unnamed_binaries,
                              /* Nobody waits for failing sends: an outage can last for days. */
                              pending->failing_sends ? 0 : pending->unsent_parts};
    static const char *const kinds[] = {"batches to unwind", "binaries to fetch",
                                        "binaries to look up", "binaries to name",
                                        "parts to forward"};
    text->size = 0;
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        if (counts[i] > 0)
            buffer_printf(text, "%s%s: %" PRId64, text->size ? ", " : "", kinds[i], counts[i]);
    return buffer_string(text);
}

void waiting_show_pending(const char *data_dir)
{
    struct error ignored;
    struct source_address address = {data_dir};
    OWNED(source) source = isatty(STDERR_FILENO) ? source_create(&address, &ignored) : NULL;
    SCOPED_BUFFER text = {0};
    struct pending_work pending;
    if (source && source->methods->pending(source, &pending, &ignored))
        log_progress("%s", *describe_pending(&pending, &text) ? buffer_string(&text)
                                                              : "waiting for the collector");
}

bool waiting_until_idle(const struct source_address *address, struct http_client *client,
                        int64_t timeout_ms, struct error *err)
{
    OWNED(source) source = client ? NULL : source_create(address, err);
    if (!client && !source)
        return false;
    SCOPED_BUFFER text = {0};
    int64_t start_ms = clock_monotonic_ms(), seen_ms = start_ms;
    struct pending_work pending;
    while (client ? http_client_pending(client, &pending, err)
                  : source->methods->pending(source, &pending, err)) {
        const char *work = describe_pending(&pending, &text);
        if (!*work) {
            log_progress_end();
            return true;
        }
        int64_t now_ms = clock_monotonic_ms();
        if (pending.has_collector)
            seen_ms = now_ms;
        if (now_ms - seen_ms >= NO_COLLECTOR_TIMEOUT_MS)
            return error_set(err, ERROR_SYSTEM,
                             "work is pending (%s) but no collector is running; finish it with "
                             "'farstack-collector --data %s'",
                             work, client ? "DIR" : address->data_dir);
        if (timeout_ms != WAITING_FOREVER && now_ms - start_ms >= timeout_ms)
            return error_set(err, ERROR_TIMEOUT,
                             "work is still pending (%s); allow a longer --timeout", work);
        log_progress("%s", work);
        poll(NULL, 0, client ? SERVER_POLL_MS : SOURCE_POLL_MS);
    }
    return false;
}
