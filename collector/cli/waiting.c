#include "collector/cli/waiting.h"

#include <inttypes.h>
#include <poll.h>
#include <unistd.h>

#include "collector/http/queries.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"

enum {
    SOURCE_POLL_MS = 25,
    SERVER_POLL_MS = 200,
    ABSENCE_PATIENCE_MS = 1000, /* For a collector that is just starting. */
};

/* Has a source or a client. */
struct watched {
    struct source *source;
    struct http_client *client;
    const char *data_dir; /* For messages. */
};

static bool read_pending(const struct watched *watched, struct pending_work *pending,
                         struct error *err)
{
    if (watched->source)
        return watched->source->methods->pending(watched->source, pending, err);
    SCOPED(http_answer) answer = {0};
    return http_client_query(watched->client, ANSWERS_PATH "pending", NULL, &answer, err) &&
           (pending_from_json(answer.json, pending) ||
            http_client_blame(watched->client, &answer, err));
}

/* Empty if nothing is pending. */
static const char *describe(const struct pending_work *pending, struct buffer *text)
{
    const int64_t counts[] = {pending->parked_batches, pending->pending_binaries,
                              pending->sought_binaries, pending->unnamed_binaries,
                              /* An outage may last for days. */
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
        log_progress("%s", *describe(&pending, &text) ? buffer_string(&text)
                                                      : "waiting for the collector");
}

static bool wait_for(const struct watched *watched, int64_t timeout_ms, struct error *err)
{
    SCOPED_BUFFER text = {0};
    int64_t start_ms = clock_monotonic_ms(), seen_ms = start_ms;
    for (struct pending_work pending; read_pending(watched, &pending, err);) {
        const char *work = describe(&pending, &text);
        if (!*work) {
            log_progress_end();
            return true;
        }
        int64_t now_ms = clock_monotonic_ms();
        if (pending.has_collector)
            seen_ms = now_ms;
        if (now_ms - seen_ms >= ABSENCE_PATIENCE_MS)
            return error_set(err, ERROR_SYSTEM,
                             "work is pending (%s) but no collector is running; finish it with "
                             "'farstack-collector --data %s'",
                             work, watched->data_dir ?: "DIR");
        if (timeout_ms != WAITING_FOREVER && now_ms - start_ms >= timeout_ms)
            return error_set(err, ERROR_TIMEOUT,
                             "work is still pending (%s); allow a longer --timeout", work);
        log_progress("%s", work);
        poll(NULL, 0, watched->data_dir ? SOURCE_POLL_MS : SERVER_POLL_MS);
    }
    return false;
}

bool waiting_for_source(const struct source_address *address, int64_t timeout_ms, struct error *err)
{
    OWNED(source) source = source_create(address, err);
    return source && wait_for(&(struct watched){source, NULL, address->data_dir}, timeout_ms, err);
}

bool waiting_for_server(struct http_client *client, int64_t timeout_ms, struct error *err)
{
    return wait_for(&(struct watched){.client = client}, timeout_ms, err);
}
