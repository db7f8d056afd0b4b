/* A query waits until query_queue.h gives it a slot, runs in a child, and keeps the slot until its
 * whole result is sent.
 *
 * The queries share half of the memory that the process's cgroup, or else the machine, has. A part
 * of that is set aside for their results, and the rest is divided equally among the slots. A child
 * that runs out waits again, and then runs with several slots. So the children never have more than
 * the whole together, and whether a query fails does not depend on what else is running. */
#include "collector/http/queries.h"

#include <errno.h>
#include <event2/buffer.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "collector/http/admission.h"
#include "collector/http/departures.h"
#include "collector/http/query_child.h"
#include "collector/http/query_queue.h"
#include "collector/query/report.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/resources.h"

#define READ_BYTES (64 * KIB)

enum {
    MAX_SQL_RESULT_MIB = 32,
    MAX_OUTCOME_BYTES = 32768,
    MEMORY_SHARE = 2,  /* The queries get 1/2 of the memory, */
    RESULT_SHARE = 32, /* and each result at most 1/32. */
};

struct query {
    struct query_ticket ticket; /* This comes first, so that query_of can find the query. */
    struct queries *queries;
    struct evhttp_request *request; /* NULL once it has its response. */
    const struct report *report;
    uint64_t memory_bytes; /* What the cgroup or the machine had when the request arrived. */
    uint64_t max_result_bytes;
    struct departure_watch *watch; /* NULL once the request has its response. */
    pid_t pid;                     /* 0 unless the child is running. */
    int result_fd, outcome_fd;
    struct event *readable, *deadline;
    struct buffer result;
};

struct queries {
    const struct http_settings *settings;
    struct query_queue queue;
    struct departures *departures;
    struct event *slot_freed;
};

static struct query *query_of(struct query_ticket *ticket)
{
    return (struct query *)ticket;
}

static uint64_t max_child_bytes(const struct query *query)
{
    uint64_t result_bytes = MIN(QUERY_MAX_RESULT_MIB * MIB, query->memory_bytes / RESULT_SHARE);
    uint64_t all = query->memory_bytes / MEMORY_SHARE - QUERY_SLOTS * result_bytes;
    return all / QUERY_SLOTS * query_ticket_slots(&query->ticket);
}

/* A child that reads ClickHouse needs a moment to stop its query there, and then ends by itself
 * (collector/clickhouse/client/interrupt.h). */
static int stop_signal(const struct queries *queries)
{
    return queries->settings->address.clickhouse.url ? SIGTERM : SIGKILL;
}

/* Signals and reaps the child, and returns its wait status. */
static int stop_child(struct query *query)
{
    int status = 0;
    kill(query->pid, stop_signal(query->queries));
    while (waitpid(query->pid, &status, 0) < 0 && errno == EINTR)
        continue;
    query->pid = 0;
    event_free(query->readable);
    file_close(&query->result_fd);
    event_active(query->queries->slot_freed, EV_TIMEOUT, 0);
    return status;
}

static void release(struct query *query)
{
    if (query->pid)
        stop_child(query);
    departure_watch_destroy(query->watch);
    event_free(query->deadline);
    file_close(&query->outcome_fd);
    buffer_deinit(&query->result);
    query_queue_remove(&query->queries->queue, &query->ticket);
    event_active(query->queries->slot_freed, EV_TIMEOUT, 0);
    free(query);
}

/* The event loop must not wait for a child that ends by itself, so on_readable releases it. */
static void fail(struct query *query, int status, const char *reason)
{
    exchange_reply_error(TAKE(query->request), status, "%s", reason);
    departure_watch_destroy(TAKE(query->watch));
    event_del(query->deadline);
    if (query->pid && stop_signal(query->queries) == SIGTERM)
        kill(query->pid, SIGTERM);
    else
        release(query);
}

static void on_result_sent(const void *bytes, size_t size, void *context)
{
    (void)bytes, (void)size;
    release(context);
}

static void send_result(struct query *query, const json_t *outcome)
{
    struct evhttp_request *request = TAKE(query->request);
    query->ticket.stage = QUERY_SENDING;
    AUTO_FREE char *summary = json_dumps(json_object_get(outcome, "summary"), JSON_ENSURE_ASCII);
    exchange_add_header(request, QUERY_SUMMARY_HEADER, summary ?: "{}");
    exchange_add_header(request, "Cache-Control", "no-store");
    /* The query is released before exchange_reply returns if the response has no body. */
    struct departure_watch *watch = TAKE(query->watch);
    event_del(query->deadline);
    if (query->result.size == 0)
        release(query);
    else
        evbuffer_add_reference(evhttp_request_get_output_buffer(request), query->result.data,
                               query->result.size, on_result_sent, query);
    exchange_reply(request, HTTP_OK, json_string_value(json_object_get(outcome, "type")) ?: "");
    departure_watch_destroy(watch);
}

static void handle_lack_of_memory(struct query *query)
{
    if (!query->ticket.is_large) {
        query->ticket.is_large = true;
        query->ticket.stage = QUERY_WAITING;
        event_del(query->deadline);
        file_close(&query->outcome_fd);
        buffer_deinit(&query->result);
        query->result = (struct buffer){0};
        return;
    }
    AUTO_FREE char *reason = string_format(
        "the query needs more than its limit of %" PRIu64 " MiB of memory, out of the %" PRIu64
        " MiB that the server's cgroup or machine has; narrow it, or give the server more memory",
        max_child_bytes(query) / MIB, query->memory_bytes / MIB);
    fail(query, HTTP_STATUS_UNPROCESSABLE, reason);
}

static int http_status_for(int exit_code)
{
    if (exit_code == ERROR_USAGE)
        return HTTP_BADREQUEST;
    if (exit_code == QUERY_EXIT_SNAPSHOT_CHANGED)
        return HTTP_STATUS_CONFLICT;
    return exit_code == ERROR_INPUT ? HTTP_STATUS_UNPROCESSABLE : HTTP_INTERNAL;
}

/* Sends the response once the result pipe has reached its end. The pipe closes only when the child
 * exits, so signalling the child now cannot change its exit status. */
static void finish(struct query *query)
{
    int status = stop_child(query);
    AUTO_FREE char *text = memory_zeroed(MAX_OUTCOME_BYTES + 1, 1);
    bool has_text = pread(query->outcome_fd, text, MAX_OUTCOME_BYTES, 0) > 0;
    json_auto_t *outcome = status == 0 ? json_loads(text, 0, NULL) : NULL;
    int exit_code = WIFEXITED(status) ? WEXITSTATUS(status) : ERROR_SYSTEM;
    if (exit_code == QUERY_EXIT_DAMAGE && query->queries->settings->warnings)
        warnings_raise(query->queries->settings->warnings, WARNING_DAMAGE);
    if (outcome)
        send_result(query, outcome);
    else if (exit_code == QUERY_EXIT_OUT_OF_MEMORY)
        handle_lack_of_memory(query);
    else
        fail(query, http_status_for(exit_code),
             has_text ? text : "the query's process died, perhaps for lack of memory; narrow it");
}

static void on_readable(int fd, short what, void *context)
{
    (void)what;
    struct query *query = context;
    ssize_t size = read(fd, buffer_reserve(&query->result, READ_BYTES), READ_BYTES);
    if (!query->request) {
        if (size == 0)
            release(query);
        return;
    }
    query->result.size += (size_t)MAX(size, 0);
    if (query->result.size > query->max_result_bytes) {
        AUTO_FREE char *reason =
            string_format("the result is larger than %" PRIu64 " MiB; ask for less",
                          query->max_result_bytes / MIB);
        fail(query, HTTP_STATUS_UNPROCESSABLE, reason);
    } else if (size == 0) {
        finish(query);
    }
}

static void on_deadline(int fd, short what, void *context)
{
    (void)fd, (void)what;
    fail(context, HTTP_STATUS_UNPROCESSABLE,
         "the query ran longer than the collector's --sql-timeout; narrow it");
}

static void on_departure(void *context)
{
    fail(context, HTTP_BADREQUEST, "the query was cancelled, because its client has left");
}

static bool start_child(struct query *query, struct error *err)
{
    const struct http_settings *settings = query->queries->settings;
    struct evbuffer *text = evhttp_request_get_input_buffer(query->request);
    AUTO_CLOSE body_fd = memfd_create("query", MFD_CLOEXEC);
    AUTO_CLOSE outcome_fd = memfd_create("outcome", MFD_CLOEXEC);
    int ends[2];
    if (body_fd < 0 || outcome_fd < 0 ||
        !file_write_all(body_fd, evbuffer_pullup(text, -1), evbuffer_get_length(text)) ||
        pipe2(ends, O_CLOEXEC) != 0)
        return error_errno(err, "preparing the query");
    AUTO_CLOSE read_fd = ends[0];
    AUTO_CLOSE write_fd = ends[1];
    const char *parameters = evhttp_uri_get_query(evhttp_request_get_evhttp_uri(query->request));
    struct query_job job = {&settings->address, query->report->name, parameters ?: "",
                            max_child_bytes(query)};
    pid_t pid;
    if (!query_child_start(&job, (int[]){body_fd, write_fd, outcome_fd}, &pid, err))
        return false;

    query->ticket.stage = QUERY_RUNNING;
    query->pid = pid;
    query->result_fd = file_take(&read_fd);
    query->outcome_fd = file_take(&outcome_fd);
    query->readable =
        event_new(settings->base, query->result_fd, EV_READ | EV_PERSIST, on_readable, query);
    event_add(query->readable, NULL);
    struct timeval timeout = clock_timeval(settings->sql_timeout_ms);
    event_add(query->deadline, &timeout);
    return true;
}

static void start_waiting(struct queries *queries)
{
    struct error err;
    for (struct query_ticket *next; (next = query_queue_next(&queries->queue));)
        if (!start_child(query_of(next), &err))
            fail(query_of(next), HTTP_INTERNAL, err.text);
}

static void on_slot_freed(int fd, short what, void *context)
{
    (void)fd, (void)what;
    start_waiting(context);
}

/* The child checks the values of the parameters, and keeps to their own limits. */
static bool has_parameter(struct evhttp_request *request, const char *name)
{
    const char *all = evhttp_uri_get_query(evhttp_request_get_evhttp_uri(request));
    AUTO_FREE char *copy = string_copy(all ?: "");
    for (char *rest = copy; rest;) {
        char *pair = strsep(&rest, "&");
        if (strcmp(strsep(&pair, "="), name) == 0)
            return true;
    }
    return false;
}

static struct query *add_query(struct queries *queries, struct evhttp_request *request,
                               const struct report *report)
{
    struct event_base *base = queries->settings->base;
    bool is_sql = report->operand == OPERAND_SQL;
    bool is_small =
        is_sql && !has_parameter(request, "all-rows") && !has_parameter(request, "preview");
    uint64_t most_mib = is_small ? MAX_SQL_RESULT_MIB : QUERY_MAX_RESULT_MIB;
    uint64_t memory_bytes = resources_memory_bytes("");
    struct query *query = NEW(struct query);
    *query = (struct query){
        .ticket = {admission_identify_client(request), is_sql},
        .queries = queries,
        .request = request,
        .report = report,
        .memory_bytes = memory_bytes,
        .max_result_bytes = MIN(most_mib, memory_bytes / RESULT_SHARE / MIB) * MIB,
        .outcome_fd = -1,
        .deadline = evtimer_new(base, on_deadline, query),
    };
    query_queue_add(&queries->queue, &query->ticket);
    return query;
}

void queries_serve(struct exchange *exchange)
{
    struct evhttp_request *request = exchange->request;
    const struct report *report = report_find(exchange->path_suffix);
    if (!report) {
        exchange_reply_error(request, HTTP_NOTFOUND, "there is nothing at this path");
        return;
    }
    bool is_sql = report->operand == OPERAND_SQL;
    if (is_sql != (evhttp_request_get_command(request) == EVHTTP_REQ_POST)) {
        exchange_reply_error(request, HTTP_BADMETHOD, "this path does not take that method");
        return;
    }
    struct query *query = add_query(exchange->queries, request, report);
    struct error err;
    query->watch =
        departure_watch_create(exchange->queries->departures, request, on_departure, query, &err);
    if (!query->watch) {
        fail(query, HTTP_INTERNAL, err.text);
        return;
    }
    start_waiting(exchange->queries);
    struct query_ticket *excess = query_queue_excess(&exchange->queries->queue);
    if (excess)
        fail(query_of(excess), HTTP_SERVUNAVAIL, "too many queries are waiting; try again later");
}

struct queries *queries_create(const struct http_settings *settings)
{
    struct queries *queries = NEW(struct queries);
    queries->settings = settings;
    queries->slot_freed = event_new(settings->base, -1, 0, on_slot_freed, queries);
    queries->departures = departures_create(settings->base);
    return queries;
}

void queries_destroy(struct queries *queries)
{
    for (size_t i = queries->queue.tickets.count; i > 0; i--)
        release(query_of(queries->queue.tickets.items[i - 1]));
    ARRAY_FREE(queries->queue.tickets);
    event_free(queries->slot_freed);
    departures_destroy(queries->departures);
    free(queries);
}
