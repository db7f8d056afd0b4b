/* Anybody may ask, so a request must neither reveal nor cost much. A client that may not read
 * reports gets only the warnings' summaries. In `farstack serve`, all the requests that are waiting
 * share one child, and its result is reused for a while. */
#include "collector/http/readiness.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "collector/http/admission.h"
#include "collector/http/query_child.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/text.h"

enum {
    PROBE_TIMEOUT_S = 10,
    MIN_REUSE_MS = 1000,
    MAX_REUSE_MS = 10000,
    REUSE_FACTOR = 10, /* A result is reused for this many times as long as it took to get. */
    MAX_WAITING = 128,
};

struct readiness_request {
    struct evhttp_request *request;
    enum duty only; /* DUTY_NONE stands for all duties. */
    bool shows_details;
};

struct readiness {
    const struct http_settings *settings;
    struct warning_list result;
    int64_t started_ms, valid_until_ms;
    ARRAY(struct readiness_request) waiting;
    pid_t pid; /* 0 unless a child is running. */
    int result_fd;
    struct event *finished;
};

static void respond(const struct readiness_request *asked, const struct warning_list *warnings)
{
    SCOPED_BUFFER text = {0};
    json_auto_t *causes = json_array();
    for (enum warning_kind kind = 0; kind < WARNING_KIND_COUNT; kind++) {
        const struct warning_type *type = &warning_types[kind];
        /* A database that cannot be read says nothing of its collector's duties. */
        bool is_asked =
            asked->only == DUTY_NONE || type->stops == asked->only || type->stops == DUTY_READING;
        if (!*warnings->texts[kind] || type->stops == DUTY_NONE || !is_asked)
            continue;
        const char *cause = asked->shows_details ? warnings->texts[kind] : type->summary;
        buffer_append_string(&text, text.size ? "; also, " : "");
        text_append_utf8(&text, cause, strnlen(cause, WARNING_TEXT_BYTES));
        json_array_append_new(causes, json_string(type->name));
    }
    exchange_add_header(asked->request, "Cache-Control", "no-store");
    if (text.size == 0)
        exchange_reply_text(asked->request, HTTP_OK, "ok");
    else
        exchange_reply_json(asked->request, HTTP_SERVUNAVAIL,
                            json_pack("{ss sO}", "error", buffer_string(&text), "causes", causes));
}

static void stop_child(struct readiness *readiness)
{
    kill(readiness->pid, SIGKILL);
    TEMP_FAILURE_RETRY(waitpid(readiness->pid, NULL, 0));
    readiness->pid = 0;
    event_free(readiness->finished);
    file_close(&readiness->result_fd);
}

/* A failure of NULL means that readiness->result has been filled. */
static void finish_probe(struct readiness *readiness, const char *failure)
{
    if (failure) {
        readiness->result = (struct warning_list){0};
        warning_list_set(&readiness->result, WARNING_UNREADABLE, failure);
    }
    int64_t now_ms = clock_monotonic_ms();
    int64_t reuse_ms = MAX((now_ms - readiness->started_ms) * REUSE_FACTOR, MIN_REUSE_MS);
    readiness->valid_until_ms = now_ms + MIN(reuse_ms, MAX_REUSE_MS);
    ARRAY_EACH (asked, readiness->waiting)
        respond(asked, &readiness->result);
    readiness->waiting.count = 0;
}

static void on_child_finished(int fd, short what, void *context)
{
    struct readiness *readiness = context;
    bool has_result = (what & EV_READ) && read(fd, &readiness->result, sizeof readiness->result) ==
                                              (ssize_t)sizeof readiness->result;
    stop_child(readiness);
    if (what & EV_READ)
        finish_probe(readiness, has_result ? NULL : "the process that tries the database died");
    else
        finish_probe(readiness, "the database does not respond");
}

static bool start_probe(struct readiness *readiness, struct error *err)
{
    readiness->started_ms = clock_monotonic_ms();
    int ends[2]; /* This type of socket delivers the whole result to a single read. */
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
        return error_errno(err, "preparing to try the database");
    AUTO_CLOSE ours = ends[0];
    AUTO_CLOSE theirs = ends[1];
    pid_t pid;
    struct query_job job = {&readiness->settings->address, QUERY_CHILD_PROBE, ""};
    if (!query_child_start(&job, (int[]){theirs, theirs, STDERR_FILENO}, &pid, err))
        return false;
    readiness->pid = pid;
    readiness->result_fd = file_take(&ours);
    readiness->finished = event_new(readiness->settings->base, readiness->result_fd, EV_READ,
                                    on_child_finished, readiness);
    event_add(readiness->finished, &(struct timeval){PROBE_TIMEOUT_S, 0});
    return true;
}

static bool parse_duty(struct evhttp_request *request, enum duty *only)
{
    AUTO_FREE char *name = exchange_parameter(request, "only");
    for (enum duty duty = DUTY_STORING; name && duty < DUTY_COUNT; duty++)
        if (strcmp(name, duty_names[duty]) == 0)
            *only = duty;
    return !name || *only != DUTY_NONE;
}

void readiness_serve(struct exchange *exchange)
{
    struct readiness *readiness = exchange->readiness;
    struct readiness_request asked = {
        exchange->request,
        .shows_details = admission_allows(exchange->admission, exchange->request, ROLE_READ)};
    struct error err;
    if (!parse_duty(asked.request, &asked.only)) {
        exchange_reply_error(asked.request, HTTP_BADREQUEST,
                             "only: give storing, expiring, forwarding or reading");
    } else if (exchange->settings->warnings) {
        warnings_list(exchange->settings->warnings, &readiness->result);
        respond(&asked, &readiness->result);
    } else if (clock_monotonic_ms() < readiness->valid_until_ms) {
        respond(&asked, &readiness->result);
    } else if (readiness->waiting.count == MAX_WAITING) {
        exchange_reply_error(asked.request, HTTP_SERVUNAVAIL, "the database has not responded yet");
    } else {
        ARRAY_PUSH(readiness->waiting, asked);
        if (!readiness->pid && !start_probe(readiness, &err))
            finish_probe(readiness, err.text);
    }
}

struct readiness *readiness_create(const struct http_settings *settings)
{
    struct readiness *readiness = NEW(struct readiness);
    readiness->settings = settings;
    return readiness;
}

void readiness_destroy(struct readiness *readiness)
{
    if (readiness->pid)
        stop_child(readiness);
    ARRAY_FREE(readiness->waiting);
    free(readiness);
}
