#include "collector/http/sql_queries.h"

#include <errno.h>
#include <event2/buffer.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "collector/http/sql_child.h"
#include "collector/query/render.h"
#include "shared/clock.h"
#include "shared/files.h"

#define READ_BYTES (64 * KIB)

enum {
    MAX_QUERIES = 4, /* Running, or with a result on its way. */
    MAX_RESULT_MIB = 32,
};

struct query {
    bool is_taken;
    struct evhttp_request *request;
    enum render_format format;
    pid_t pid; /* 0 unless it runs. */
    int result_fd, complaint_fd;
    struct event *readable, *deadline;
    struct buffer result;
};

struct sql_queries {
    struct query each[MAX_QUERIES];
};

/* Returns the child's wait status. */
static int stop(struct query *query)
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
        stop(query);
    file_close(&query->complaint_fd);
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

static void send_result(struct query *query)
{
    static const char *const types[] = {[RENDER_TABLE] = "text/plain; charset=utf-8",
                                        [RENDER_CSV] = "text/csv; charset=utf-8",
                                        [RENDER_JSON] = "application/json"};
    struct evhttp_request *request = query->request;
    const char *type = types[query->format];
    if (query->result.size == 0)
        release(query);
    else
        evbuffer_add_reference(evhttp_request_get_output_buffer(request), query->result.data,
                               query->result.size, on_result_sent, query);
    exchange_reply(request, HTTP_OK, type);
}

/* The pipe ends only as the child exits, so its status is settled. */
static void finish(struct query *query)
{
    int status = stop(query);
    if (status == 0) {
        send_result(query);
        return;
    }
    struct error err = {.kind = WIFEXITED(status) ? WEXITSTATUS(status) : ERROR_SYSTEM};
    if (pread(query->complaint_fd, err.text, sizeof err.text - 1, 0) <= 0)
        error_set(&err, ERROR_SYSTEM, "the query's process died");
    bool is_their_fault = err.kind == ERROR_USAGE || err.kind == ERROR_INPUT;
    fail(query, is_their_fault ? HTTP_STATUS_UNPROCESSABLE : HTTP_INTERNAL, err.text);
}

static void on_readable(int fd, short what, void *context)
{
    (void)what;
    struct query *query = context;
    ssize_t size = read(fd, buffer_reserve(&query->result, READ_BYTES), READ_BYTES);
    query->result.size += (size_t)MAX(size, 0);
    if (query->result.size > MAX_RESULT_MIB * MIB) {
        struct error err;
        error_set(&err, ERROR_INPUT, "the result is larger than %d MiB; ask for less",
                  MAX_RESULT_MIB);
        fail(query, HTTP_STATUS_UNPROCESSABLE, err.text);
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

static bool start(struct query *query, const struct http_settings *settings,
                  struct sql_child_setup setup, struct error *err)
{
    struct evbuffer *text = evhttp_request_get_input_buffer(query->request);
    AUTO_CLOSE query_fd = memfd_create("query", MFD_CLOEXEC);
    AUTO_CLOSE complaint_fd = memfd_create("complaint", MFD_CLOEXEC);
    int ends[2];
    if (query_fd < 0 || complaint_fd < 0 ||
        !file_write_all(query_fd, evbuffer_pullup(text, -1), evbuffer_get_length(text)) ||
        pipe2(ends, O_CLOEXEC) != 0)
        return error_errno(err, "preparing the query");
    AUTO_CLOSE read_fd = ends[0];
    AUTO_CLOSE write_fd = ends[1];
    setup.query_fd = query_fd;
    setup.result_fd = write_fd;
    setup.complaint_fd = complaint_fd;
    if (!sql_child_start(&setup, &query->pid, err))
        return false;

    query->is_taken = true;
    query->result_fd = file_take(&read_fd);
    query->complaint_fd = file_take(&complaint_fd);
    query->readable =
        event_new(settings->base, query->result_fd, EV_READ | EV_PERSIST, on_readable, query);
    query->deadline = evtimer_new(settings->base, on_deadline, query);
    struct timeval timeout = clock_timeval(settings->sql_timeout_ms);
    event_add(query->readable, NULL);
    event_add(query->deadline, &timeout);
    return true;
}

void sql_queries_serve(struct exchange *exchange)
{
    struct evhttp_request *request = exchange->request;
    struct query *query = exchange->queries->each, *end = query + MAX_QUERIES;
    while (query < end && query->is_taken)
        query++;
    if (query == end) {
        exchange_reply_error(request, HTTP_SERVUNAVAIL,
                             "%d other queries are in progress; try again later", MAX_QUERIES);
        return;
    }
    AUTO_FREE char *format = exchange_parameter(request, "format");
    struct sql_child_setup setup = {exchange->settings->data_dir, format ?: "json"};
    struct error err;
    query->request = request;
    if (!render_parse_format(setup.format, &query->format, &err) ||
        !exchange_count(request, "limit", SIZE_MAX, &setup.row_limit, &err) ||
        !exchange_count(request, "width", UINT16_MAX, &setup.terminal_width, &err))
        exchange_reply_error(request, HTTP_BADREQUEST, "%s", err.text);
    else if (!start(query, exchange->settings, setup, &err))
        exchange_reply_error(request, HTTP_INTERNAL, "%s", err.text);
}

struct sql_queries *sql_queries_create(void)
{
    return NEW(struct sql_queries);
}

void sql_queries_destroy(struct sql_queries *all)
{
    for (struct query *query = all->each; query < all->each + MAX_QUERIES; query++)
        if (query->is_taken)
            release(query);
    free(all);
}
