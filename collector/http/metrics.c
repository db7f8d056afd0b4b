/* Serves the collector's counters in Prometheus's text format. No metric has a series for each host
 * and none queries the database, so a scrape costs the same for a fleet of any size. */
#include <event2/buffer.h>
#include <inttypes.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "collector/http/admission.h"
#include "collector/store/directory.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/text.h"

/* Writes a metric's HELP and TYPE lines. By convention, a name ending in _total is a counter. */
static void add_heading(struct evbuffer *out, const char *name, const char *help)
{
    evbuffer_add_printf(out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name,
                        text_ends_with(name, "_total") ? "counter" : "gauge");
}

static void add_metric(struct evbuffer *out, const char *name, uint64_t value, const char *help)
{
    add_heading(out, name, help);
    evbuffer_add_printf(out, "%s %" PRIu64 "\n", name, value);
}

static void add_batches(struct evbuffer *out, const struct ingest_status *status)
{
    static const char *const outcomes[BATCH_OUTCOME_COUNT] = {
        [BATCH_STORED] = "stored",   [BATCH_DUPLICATE] = "duplicate", [BATCH_PARKED] = "parked",
        [BATCH_REFUSED] = "refused", [BATCH_FAILED] = "failed",
    };
    add_heading(out, "farstack_batches_total", "Batches from agents, by what became of them.");
    for (size_t i = 0; i < COUNT_OF(outcomes); i++)
        evbuffer_add_printf(out, "farstack_batches_total{outcome=\"%s\"} %" PRIu64 "\n",
                            outcomes[i], status->batches[i]);
}

static void add_ingest(struct evbuffer *out, const struct ingest_status *status)
{
    add_metric(out, "farstack_agents_connected", status->connections.agents,
               "Agents that are connected and were let in.");
    add_metric(out, "farstack_agent_refusals_total", status->connections.refusals,
               "Times that an agent was turned away for its token, certificate or lack of TLS.");
    add_batches(out, status);
    add_metric(out, "farstack_batch_bytes_total", status->batch_bytes,
               "Compressed size of the batches received.");
    add_metric(out, "farstack_samples_stored_total", status->stored_samples,
               "Samples written to the database.");
    add_metric(out, "farstack_samples_lost_total", status->lost_samples,
               "Samples that agents reported as lost.");
    add_metric(out, "farstack_samples_surplus_total", status->surplus_samples,
               "Samples left out because another agent had sampled the same process and time.");
    add_metric(out, "farstack_queued_bytes", status->connections.reserved_bytes,
               "Frames that are being read or are not yet stored.");
    add_metric(out, "farstack_agents_held_back", status->connections.waiting,
               "Agents that are not being read because the queue is full.");
    add_metric(out, "farstack_parked_batches", status->parked_batches,
               "Batches on disk that wait for a binary.");
    add_metric(out, "farstack_wanted_binaries", status->wanted_binaries,
               "Binaries that agents have yet to upload.");
}

static void add_forwarding(struct evbuffer *out, struct store_progress progress)
{
    add_metric(out, "farstack_forward_backlog", (uint64_t)progress.unsent_parts,
               "Parts that have yet to reach ClickHouse. A part holds up to 64 rows of samples.");
    add_metric(out, "farstack_forward_failing", progress.is_forwarding_failing,
               "1 if the last try to reach ClickHouse failed.");
    add_metric(out, "farstack_forward_dropped_samples_total",
               (uint64_t)progress.dropped_unsent_samples,
               "Samples that were deleted before they reached ClickHouse.");
}

static void add_health(struct evbuffer *out, struct warnings *warnings)
{
    struct warning_list list;
    warnings_list(warnings, &list);
    add_metric(out, "farstack_ready", warning_list_is_ready(&list),
               "1 if samples are being stored, expired and forwarded, as /readyz tells.");
    add_heading(out, "farstack_warning", "1 while that condition holds, with the work it stops.");
    for (enum warning_kind kind = 0; kind < WARNING_KIND_COUNT; kind++) {
        const struct warning_type *type = &warning_types[kind];
        if (type->stops != DUTY_READING)
            evbuffer_add_printf(out, "farstack_warning{cause=\"%s\",stops=\"%s\"} %d\n", type->name,
                                duty_names[type->stops], *list.texts[kind] != '\0');
    }
}

static void add_process(struct evbuffer *out)
{
    add_heading(out, "farstack_build_info", "The collector's version.");
    evbuffer_add_printf(out, "farstack_build_info{version=\"" FARSTACK_VERSION "\"} 1\n");
    add_heading(out, "process_cpu_seconds_total", "CPU time used, without child processes.");
    evbuffer_add_printf(out, "process_cpu_seconds_total %.3f\n",
                        (double)clock_read_ns(CLOCK_PROCESS_CPUTIME_ID) / NS_PER_S);
    AUTO_FREE char *pages = file_read_line("/proc/self/statm");
    const char *resident = pages ? strchr(pages, ' ') : NULL;
    if (resident)
        add_metric(out, "process_resident_memory_bytes",
                   strtoull(resident, NULL, 10) * (uint64_t)getpagesize(),
                   "Resident memory, without child processes.");
}

void metrics_serve(struct exchange *exchange)
{
    struct evbuffer *out = evhttp_request_get_output_buffer(exchange->request);
    struct ingest_status status = ingest_status(exchange->settings->ingest);
    add_health(out, exchange->settings->warnings);
    add_ingest(out, &status);
    add_metric(
        out, "farstack_http_refusals_total", refusals_total(),
        "HTTP requests that were refused, and connections that were closed on their clients.");
    add_metric(out, "farstack_database_bytes", store_size_bytes(exchange->settings->data_dir),
               "Size of the database with its write-ahead log.");
    struct statvfs disk;
    if (statvfs(exchange->settings->data_dir, &disk) == 0)
        add_metric(out, "farstack_disk_free_bytes", (uint64_t)disk.f_bavail * disk.f_frsize,
                   "Room left on the file system of the data directory.");
    if (exchange->settings->forwarded_store)
        add_forwarding(out, store_progress(exchange->settings->forwarded_store));
    add_process(out);
    exchange_reply(exchange->request, HTTP_OK, "text/plain; version=0.0.4; charset=utf-8");
}
