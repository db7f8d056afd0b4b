#include "collector/http/queries.h"

#include <errno.h>
#include <event2/buffer.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "collector/http/query_child.h"
#include "collector/query/report.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"

#define READ_BYTES (64 * KIB)

enum {
    MAX_QUERIES = 4, /* The most at once. A query counts until its whole result is sent. */
    MAX_SQL_RESULT_MIB = 32,
    MAX_OUTCOME_BYTES = 32768,
};

struct query {
    bool is_in_use;
    struct evhttp_request *request;
    int max_result_mib;
    pid_t pid; /* 0 unless the child is running. */
    int result_fd, outcome_fd;
    struct event *readable, *deadline;
    struct buffer result;
};

struct queries {
    struct query slots[MAX_QUERIES];
};

/* Kills and reaps the child, and returns its wait status. */
static int stop_child(struct query *query)
{
    int status = 0;
    kill(query->pid, SIGKILL);
    while (waitpid(query->pid, &status, 0) < 0 && errno == EINTR)
        continue;
    query->pid = 0;
    event_free(query->readable);
    event_free(query->deadline);
    file_close(&query->result_fd);
    return status;
}

static void release(struct query *query)
{
    if (query->pid)
        stop_child(query);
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

static int http_status_for(enum error_kind kind)
{
    if (kind == ERROR_USAGE)
        return HTTP_BADREQUEST;
    return kind == ERROR_INPUT ? HTTP_STATUS_UNPROCESSABLE : HTTP_INTERNAL;
}

/* Sends the response once the result pipe has reached its end. The pipe closes only when the child
 * exits, so killing the child now cannot change its exit status. */
static void finish(struct query *query)
{
    int status = stop_child(query);
    AUTO_FREE char *text = memory_zeroed(MAX_OUTCOME_BYTES + 1, 1);
    bool has_text = pread(query->outcome_fd, text, MAX_OUTCOME_BYTES, 0) > 0;
    json_auto_t *outcome = status == 0 ? json_loads(text, 0, NULL) : NULL;
    enum error_kind kind = WIFEXITED(status) ? WEXITSTATUS(status) : ERROR_SYSTEM;
    if (outcome)
        send_result(query, outcome);
    else
        fail(query, http_status_for(kind),
             has_text ? text : "the query's process died, perhaps for lack of memory; narrow it");
}

static void on_readable(int fd, short what, void *context)
{
    (void)what;
    struct query *query = context;
    ssize_t size = read(fd, buffer_reserve(&query->result, READ_BYTES), READ_BYTES);
    query->result.size += (size_t)MAX(size, 0);
    if (query->result.size > (size_t)query->max_result_mib * MIB) {
        exchange_reply_error(query->request, HTTP_STATUS_UNPROCESSABLE,
                             "the result is larger than %d MiB; ask for less",
                             query->max_result_mib);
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

static bool start(struct query *query, const struct exchange *exchange, struct error *err)
{
    const struct http_settings *settings = exchange->settings;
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
    if (!query_child_start(&settings->address, exchange->path_suffix, parameters ?: "",
                           (int[]){body_fd, write_fd, outcome_fd}, &query->pid, err))
        return false;

    query->is_in_use = true;
    query->result_fd = file_take(&read_fd);
    query->outcome_fd = file_take(&outcome_fd);
    query->readable =
        event_new(settings->base, query->result_fd, EV_READ | EV_PERSIST, on_readable, query);
    query->deadline = evtimer_new(settings->base, on_deadline, query);
    struct timeval timeout = clock_timeval(settings->sql_timeout_ms);
    event_add(query->readable, NULL);
    event_add(query->deadline, &timeout);
    return true;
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
    while (query < end && query->is_in_use)
        query++;
    if (query == end) {
        exchange_reply_error(request, HTTP_SERVUNAVAIL,
                             "%d other queries are in progress; try again later", MAX_QUERIES);
        return;
    }
    struct error err;
    query->request = request;
    query->max_result_mib = is_sql ? MAX_SQL_RESULT_MIB : QUERY_MAX_RESULT_MIB;
    if (!start(query, exchange, &err))
        exchange_reply_error(request, HTTP_INTERNAL, "%s", err.text);
}

struct queries *queries_create(void)
{
    return NEW(struct queries);
}

void queries_destroy(struct queries *queries)
{
    for (struct query *query = queries->slots; query < queries->slots + MAX_QUERIES; query++)
        if (query->is_in_use)
            release(query);
    free(queries);
}
