#include "collector/http/boost_routes.h"

#include <event2/buffer.h>
#include <event2/keyvalq_struct.h>

#include "collector/ingest/boosts.h"
#include "shared/base/clock.h"
#include "shared/base/text.h"
#include "shared/options/units.h"

enum {
    ANSWER_TIMEOUT_MS = 10000,
    CHECK_INTERVAL_MS = 20,
};

struct waiting_request {
    struct evhttp_request *request;
    uint32_t id;
    int64_t deadline_ms;
    bool is_start;
};

struct boost_routes {
    struct boosts *boosts;
    ARRAY(struct waiting_request) waiting;
    struct event *timer; /* Pending while requests wait. */
};

static void respond(struct boost_routes *routes, const struct waiting_request *waiting)
{
    struct error err;
    bool has_failed = waiting->is_start && !boosts_check_granted(routes->boosts, waiting->id, &err);
    if (has_failed)
        boosts_cancel(routes->boosts, waiting->id);
    json_t *body = boosts_describe(routes->boosts, waiting->id) ?: json_object();
    if (has_failed) {
        AUTO_FREE char *text = text_copy_utf8(err.text, strlen(err.text));
        json_object_set_new(body, "error", json_string(text));
    }
    exchange_reply_json(waiting->request, has_failed ? HTTP_STATUS_UNPROCESSABLE : HTTP_OK, body);
}

static void on_timer(int fd, short what, void *context)
{
    (void)fd, (void)what;
    struct boost_routes *routes = context;
    for (size_t i = routes->waiting.count; i-- > 0;) {
        struct waiting_request waiting = routes->waiting.items[i];
        if (clock_monotonic_ms() < waiting.deadline_ms &&
            boosts_await_answer(routes->boosts, waiting.id))
            continue;
        routes->waiting.items[i] = routes->waiting.items[--routes->waiting.count];
        respond(routes, &waiting);
    }
    if (routes->waiting.count == 0)
        evtimer_del(routes->timer);
}

static void await_answers(struct exchange *exchange, uint32_t id, bool is_start)
{
    struct boost_routes *routes = exchange->boost_routes;
    int64_t deadline_ms = clock_monotonic_ms() + ANSWER_TIMEOUT_MS;
    ARRAY_PUSH(routes->waiting,
               (struct waiting_request){exchange->request, id, deadline_ms, is_start});
    struct timeval interval = clock_timeval(CHECK_INTERVAL_MS);
    evtimer_add(routes->timer, &interval);
}

struct boost_routes *boost_routes_create(const struct http_settings *settings)
{
    struct boost_routes *routes = NEW(struct boost_routes);
    routes->boosts = ingest_boosts(settings->ingest);
    routes->timer = event_new(settings->base, -1, EV_PERSIST, on_timer, routes);
    return routes;
}

void boost_routes_destroy(struct boost_routes *routes)
{
    ARRAY_EACH (waiting, routes->waiting)
        exchange_reply_error(waiting->request, HTTP_SERVUNAVAIL, "the collector is stopping");
    ARRAY_FREE(routes->waiting);
    event_free(routes->timer);
    free(routes);
}

static bool read_duration(struct boost *boost, const char *text, struct error *err)
{
    if (!units_parse_duration(text, &boost->duration_ms, err))
        return false;
    return (boost->duration_ms >= 1000 && boost->duration_ms <= BOOST_MAX_DURATION_MS) ||
           error_set(err, ERROR_USAGE, "'%s' is not between 1s and %dh", text, BOOST_MAX_HOURS);
}

static bool read_label(struct boost *boost, const char *text, struct error *err)
{
    const char *equals = strchr(text, '=');
    if (!equals || equals == text)
        return error_set(err, ERROR_USAGE, "'%s' is not KEY=VALUE, such as region=eu", text);
    char *key = string_copy_n(text, (size_t)(equals - text));
    ARRAY_PUSH(boost->labels, (struct boost_label){key, string_copy(equals + 1)});
    return true;
}

static bool read_parameter(struct boost_request *request, const char *name, const char *value,
                           struct error *err)
{
    if (strcmp(name, "frequency") == 0) {
        uint64_t hz = 0;
        bool is_valid = units_parse_count(value, 1, BOOST_MAX_HZ, &hz, err);
        request->boost.hz = (uint32_t)hz;
        return is_valid;
    }
    if (strcmp(name, "duration") == 0)
        return read_duration(&request->boost, value, err);
    if (strcmp(name, "label") == 0)
        return read_label(&request->boost, value, err);
    if (strcmp(name, "host") == 0)
        ARRAY_PUSH(request->hosts, string_copy(value));
    else if (strcmp(name, "service") == 0)
        ARRAY_PUSH(request->boost.services, string_copy(value));
    else /* Ignoring a filter would boost more than the user means to. */
        return error_set(err, ERROR_USAGE,
                         "a boost takes only frequency, duration, host, service and label");
    return true;
}

static bool read_request(struct boost_request *request, struct evhttp_request *http,
                         struct error *err)
{
    if (evbuffer_get_length(evhttp_request_get_input_buffer(http)) > 0)
        return error_set(err, ERROR_USAGE, "put the parameters in the URL, and send no body");
    const char *query = evhttp_uri_get_query(evhttp_request_get_evhttp_uri(http)) ?: "";
    struct evkeyvalq parameters;
    if (evhttp_parse_query_str(query, &parameters) != 0)
        return error_set(err, ERROR_USAGE, "each parameter must be NAME=VALUE");
    bool is_valid = true;
    for (struct evkeyval *each = TAILQ_FIRST(&parameters); each && is_valid;
         each = TAILQ_NEXT(each, next)) {
        AUTO_FREE char *value = text_copy_utf8(each->value, strlen(each->value));
        is_valid =
            read_parameter(request, each->key, value, err) || error_wrap(err, "%s", each->key);
    }
    evhttp_clear_headers(&parameters);
    if (is_valid && (!request->boost.hz || !request->boost.duration_ms))
        return error_set(err, ERROR_USAGE, "a boost needs a frequency and a duration");
    return is_valid && boost_check_size(&request->boost, err);
}

void boost_routes_start(struct exchange *exchange)
{
    SCOPED(boost_request) request = {0};
    struct error err;
    uint32_t id;
    if (!read_request(&request, exchange->request, &err))
        exchange_reply_error(exchange->request, HTTP_BADREQUEST, "%s", err.text);
    else if (!boosts_start(exchange->boost_routes->boosts, &request, &id, &err))
        exchange_reply_error(exchange->request, HTTP_STATUS_UNPROCESSABLE, "%s", err.text);
    else
        await_answers(exchange, id, true);
}

void boost_routes_cancel(struct exchange *exchange)
{
    const char *text = exchange->path_suffix;
    bool is_id = strlen(text) == 8 && strspn(text, "0123456789abcdef") == 8;
    uint32_t id = is_id ? (uint32_t)strtoul(text, NULL, 16) : 0;
    if (boosts_cancel(exchange->boost_routes->boosts, id))
        await_answers(exchange, id, false);
    else
        exchange_reply_error(exchange->request, HTTP_NOTFOUND,
                             "no boost with the id '%s' is running; it may have ended", text);
}

void boost_routes_list(struct exchange *exchange)
{
    json_t *list = boosts_list(exchange->boost_routes->boosts);
    exchange_add_header(exchange->request, "Cache-Control", "no-store");
    exchange_reply_json(exchange->request, HTTP_OK, json_pack("{so}", "boosts", list));
}
