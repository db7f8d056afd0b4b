#include "collector/http/exchange.h"

#include <event2/buffer.h>
#include <event2/keyvalq_struct.h>
#include <inttypes.h>
#include <stdarg.h>

#include "shared/base/text.h"
#include "shared/options/units.h"

struct bufferevent *exchange_socket(struct evhttp_request *request)
{
    return evhttp_connection_get_bufferevent(evhttp_request_get_connection(request));
}

void exchange_add_header(struct evhttp_request *request, const char *name, const char *value)
{
    evhttp_add_header(evhttp_request_get_output_headers(request), name, value);
}

void exchange_add_number(struct evhttp_request *request, const char *header, uint64_t value)
{
    char text[24];
    snprintf(text, sizeof text, "%" PRIu64, value);
    exchange_add_header(request, header, text);
}

void exchange_reply(struct evhttp_request *request, int status, const char *content_type)
{
    exchange_add_header(request, "Content-Type", content_type);
    exchange_add_header(request, "X-Content-Type-Options", "nosniff");
    struct evbuffer *body = evhttp_request_get_output_buffer(request);
    exchange_add_number(request, "Content-Length", evbuffer_get_length(body));
    /* libevent would send the body even for HEAD. */
    if (evhttp_request_get_command(request) == EVHTTP_REQ_HEAD)
        evbuffer_drain(body, evbuffer_get_length(body));
    evhttp_send_reply(request, status, NULL, NULL);
}

void exchange_reply_text(struct evhttp_request *request, int status, const char *line)
{
    evbuffer_add_printf(evhttp_request_get_output_buffer(request), "%s\n", line);
    exchange_reply(request, status, "text/plain; charset=utf-8");
}

void exchange_reply_json(struct evhttp_request *request, int status, json_t *body)
{
    AUTO_FREE char *text = json_dumps(body, 0);
    json_decref(body);
    evbuffer_add_printf(evhttp_request_get_output_buffer(request), "%s\n", text ?: "{}");
    exchange_reply(request, status, "application/json");
}

void exchange_reply_error(struct evhttp_request *request, int status, const char *format, ...)
{
    char bytes[600];
    va_list args;
    va_start(args, format);
    vsnprintf(bytes, sizeof bytes, format, args);
    va_end(args);
    AUTO_FREE char *text = text_copy_utf8(bytes, strlen(bytes));
    exchange_reply_json(request, status, json_pack("{ss}", "error", text));
}

char *exchange_parameter(struct evhttp_request *request, const char *name)
{
    const char *query = evhttp_uri_get_query(evhttp_request_get_evhttp_uri(request));
    struct evkeyvalq parameters;
    if (!query || evhttp_parse_query_str(query, &parameters) != 0)
        return NULL;
    const char *value = evhttp_find_header(&parameters, name);
    char *copy = value ? text_copy_utf8(value, strlen(value)) : NULL;
    evhttp_clear_headers(&parameters);
    return copy;
}

bool exchange_count(struct evhttp_request *request, const char *name, uint64_t max, uint64_t *count,
                    struct error *err)
{
    AUTO_FREE char *text = exchange_parameter(request, name);
    return !text || units_parse_count(text, 0, max, count, err) || error_wrap(err, "%s", name);
}
