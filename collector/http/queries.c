/* The queries share half of the memory that the process's cgroup, or else the machine, has. A part
 * of that is set aside for their results, and the rest is for the children. Each child starts with
 * an equal share of it. One that runs out is started again with all of it, once the others have
 * finished, and no new query starts until it has ended. So the children never have more than the
 * whole together, and whether a query fails does not depend on what else is running. */
#include "collector/http/queries.h"

#include <errno.h>
#include <event2/buffer.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "collector/http/query_child.h"
#include "collector/query/report.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/resources.h"

#define READ_BYTES (64 * KIB)

enum {
    MAX_QUERIES = 4, /* The most at once. A query counts until its whole result is sent. */
    MAX_SQL_RESULT_MIB = 32,
    MAX_OUTCOME_BYTES = 32768,
    MEMORY_SHARE = 2,  /* The queries get 1/2 of the memory, */
    RESULT_SHARE = 32, /* and each result at most 1/32. */
};

struct query {
    struct queries *queries; /* NULL while the slot is free. */
    struct evhttp_request *request;
    const struct report *report;
    uint64_t memory_bytes; /* What the cgroup or the machine had when the request arrived. */
    bool runs_alone;       /* It has run out of memory. It is waiting unless it has a child. */
    pid_t pid;             /* 0 unless the child is running. */
    int result_fd, outcome_fd;
    struct event *readable, *deadline;
    struct buffer result;
};

struct queries {
    const struct http_settings *settings;
    struct event *child_ended;
    struct query slots[MAX_QUERIES];
};

static uint64_t max_result_bytes(const struct query *query)
{
    uint64_t most_mib =
        query->report->operand == OPERAND_SQL ? MAX_SQL_RESULT_MIB : QUERY_MAX_RESULT_MIB;
    return MIN(most_mib, query->memory_bytes / RESULT_SHARE / MIB) * MIB;
}

static uint64_t max_child_bytes(const struct query *query)
{
    uint64_t result_bytes = MIN(QUERY_MAX_RESULT_MIB * MIB, query->memory_bytes / RESULT_SHARE);
    uint64_t all = query->memory_bytes / MEMORY_SHARE - MAX_QUERIES * result_bytes;
    return query->runs_alone ? all : all / MAX_QUERIES;
}

/* Kills and reaps the child, and returns its wait status. */
static int stop_child(struct query *query)
{
    int status = 0;
    kill(query->pid, SIGKILL);
    while (waitpid(query->pid, &status, 0) < 0 && errno == EINTR)
        continue;
    query->pid = 0;
    event_free(query->readable);
    file_close(&query->result_fd);
    event_active(query->queries->child_ended, EV_TIMEOUT, 0);
    return status;
}

static void release(struct query *query)
{
    if (query->pid)
        stop_child(query);
    event_free(query->deadline);
    file_close(&query->outcome_fd);
    buffer_deinit(&query->result);
    *query = (struct query){0};
}

static void fail(struct query *query, int status, const char *reason)
{
    exchange_reply_error(query->request, status, "%s", reason);
    release(query);
}

static void on_result_sent(const void *bytes, size_t size, void *context)
{
    (void)bytes, (void)size;
    release(context);
}

static void send_result(struct query *query, const json_t *outcome)
{
    struct evhttp_request *request = query->request;
    query->runs_alone = false;
    event_del(query->deadline);
    AUTO_FREE char *summary = json_dumps(json_object_get(outcome, "summary"), JSON_ENSURE_ASCII);
    exchange_add_header(request, QUERY_SUMMARY_HEADER, summary ?: "{}");
    exchange_add_header(request, "Cache-Control", "no-store");
    if (query->result.size == 0)
        release(query);
    else
        evbuffer_add_reference(evhttp_request_get_output_buffer(request), query->result.data,
                               query->result.size, on_result_sent, query);
    exchange_reply(request, HTTP_OK, json_string_value(json_object_get(outcome, "type")) ?: "");
}

static void handle_lack_of_memory(struct query *query)
{
    if (!query->runs_alone) {
        query->runs_alone = true;
        file_close(&query->outcome_fd);
        buffer_deinit(&query->result);
        query->result = (struct buffer){0};
        return;
    }
    exchange_reply_error(query->request, HTTP_STATUS_UNPROCESSABLE,
                         "the query needs more than its limit of %" PRIu64 " MiB of memory, out of "
                         "the %" PRIu64 " MiB that the server's cgroup or machine has; narrow it, "
                         "or give the server more memory",
                         max_child_bytes(query) / MIB, query->memory_bytes / MIB);
    release(query);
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
 * exits, so killing the child now cannot change its exit status. */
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
    query->result.size += (size_t)MAX(size, 0);
    if (query->result.size > max_result_bytes(query)) {
        exchange_reply_error(query->request, HTTP_STATUS_UNPROCESSABLE,
                             "the result is larger than %" PRIu64 " MiB; ask for less",
                             max_result_bytes(query) / MIB);
        release(query);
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

    query->pid = pid;
    query->result_fd = file_take(&read_fd);
    query->outcome_fd = file_take(&outcome_fd);
    query->readable =
        event_new(settings->base, query->result_fd, EV_READ | EV_PERSIST, on_readable, query);
    event_add(query->readable, NULL);
    return true;
}

/* Returns a query that runs alone or is waiting to, or NULL. */
static struct query *find_alone(struct queries *queries)
{
    for (struct query *query = queries->slots; query < queries->slots + MAX_QUERIES; query++)
        if (query->runs_alone)
            return query;
    return NULL;
}

/* Starts a query that is waiting for all the memory, if no child is left. */
static void on_child_ended(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct queries *queries = context;
    for (size_t i = 0; i < MAX_QUERIES; i++)
        if (queries->slots[i].pid)
            return;
    struct error err;
    for (struct query *query; (query = find_alone(queries)) && !start_child(query, &err);)
        fail(query, HTTP_INTERNAL, err.text);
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
    struct query *query = exchange->queries->slots, *end = query + MAX_QUERIES;
    while (query < end && query->queries)
        query++;
    if (query == end) {
        exchange_reply_error(request, HTTP_SERVUNAVAIL,
                             "%d other queries are in progress; try again later", MAX_QUERIES);
        return;
    }
    if (find_alone(exchange->queries)) {
        exchange_reply_error(request, HTTP_SERVUNAVAIL,
                             "another query needs all the memory for queries; try again later");
        return;
    }
    const struct http_settings *settings = exchange->settings;
    *query = (struct query){.queries = exchange->queries,
                            .request = request,
                            .report = report,
                            .memory_bytes = resources_memory_bytes(""),
                            .outcome_fd = -1,
                            .deadline = evtimer_new(settings->base, on_deadline, query)};
    struct timeval timeout = clock_timeval(settings->sql_timeout_ms);
    event_add(query->deadline, &timeout);
    struct error err;
    if (!start_child(query, &err))
        fail(query, HTTP_INTERNAL, err.text);
}

struct queries *queries_create(const struct http_settings *settings)
{
    struct queries *queries = NEW(struct queries);
    queries->settings = settings;
    queries->child_ended = event_new(settings->base, -1, 0, on_child_ended, queries);
    return queries;
}

void queries_destroy(struct queries *queries)
{
    for (struct query *query = queries->slots; query < queries->slots + MAX_QUERIES; query++)
        if (query->queries)
            release(query);
    event_free(queries->child_ended);
    free(queries);
}
