#include "collector/clickhouse/read/host_times.h"

#include <inttypes.h>

#include "collector/clickhouse/client/row_binary.h"

static struct selected_bucket take_edge(struct cursor *row)
{
    struct selected_bucket edge = {.time = (int64_t)cursor_u64(row)};
    edge.duration = cursor_u32(row);
    edge.weight = row_take_double(row);
    edge.is_shared = cursor_u8(row);
    return edge;
}

static void read_edges(void *context, struct cursor *row)
{
    struct profile_load *load = context;
    SCOPED_BUFFER text = {0};
    const char *host = row_text(row_take_text(row), &text);
    struct selected_bucket first = take_edge(row);
    struct selected_bucket last = take_edge(row);
    if (row->failed || !names_has(&load->builder.profile->group_names, host))
        return;
    uint32_t group = builder_group(&load->builder, host);
    host_edges_add(&load->edges, group, &first);
    host_edges_add(&load->edges, group, &last);
}

void clickhouse_read_host_edges(struct clickhouse *client, struct profile_load *load,
                                const char *on_samples, const char *on_series)
{
    clickhouse_select(
        client, read_edges, load,
        "SELECT host, min(time), argMin(duration, time), argMin(selected, time), "
        "argMin(is_shared, time), max(time), argMax(duration, time), argMax(selected, time), "
        "argMax(is_shared, time) FROM (SELECT host, time, duration, "
        "sumIf(toFloat64(weight), (%s) AS is_selected) AS selected, "
        "min(is_selected) = 0 AS is_shared FROM _samples WHERE %s "
        "GROUP BY host, time, duration HAVING selected > 0) GROUP BY host",
        on_series, on_samples);
}

static void read_span(void *context, struct cursor *row)
{
    const struct span_request *request = context;
    SCOPED_BUFFER host = {0};
    SCOPED_BUFFER labels = {0};
    struct span span = {.host = row_text(row_take_text(row), &host)};
    span.labels = row_text(row_take_text(row), &labels);
    span.is_of_process = cursor_u8(row);
    span.interval.start_ms = (int64_t)cursor_u64(row);
    span.interval.end_ms = (int64_t)cursor_u64(row);
    if (!row->failed)
        request->visit(request->context, &span);
}

void clickhouse_visit_spans(struct clickhouse *client, const struct span_request *request)
{
    SCOPED_BUFFER on_event = {0};
    buffer_append_string(&on_event, request->event ? "event = " : "1");
    if (request->event)
        sql_append_literal(&on_event, request->event);
    struct span_request context = *request;
    clickhouse_select(client, read_span, &context,
                      "SELECT host, labels, is_of_process, start_ms, max(end_ms) FROM _spans "
                      "WHERE %s AND is_of_process <= %d AND end_ms > %" PRId64
                      " AND start_ms < %" PRId64 " AND labels != '' "
                      "GROUP BY host, labels, is_of_process, start_ms",
                      buffer_string(&on_event), request->includes_processes,
                      request->range.start_ms, request->range.end_ms);
}
