#include "collector/unwind/decoded_batch.h"

#include <jansson.h>

/* The year 9999 ends here; later times are nonsense, and would overflow date arithmetic. */
#define LATEST_TIME_S INT64_C(253402300799)
#define MAX_LOSS_COUNT (UINT64_C(1) << 40)

static bool check_count(size_t count, size_t limit, const char *what, struct error *err)
{
    return count <= limit ||
           error_set(err, ERROR_INPUT, "it has %zu %s, and the limit is %zu", count, what, limit);
}

static bool read_host(struct batch *batch, struct error *err)
{
    struct document *doc = &batch->document;
    struct sample_batch *out = &batch->unwound;
    out->host = (struct sampled_host){
        .name = DOCUMENT_GET(string, doc, "host"),
        .arch = DOCUMENT_GET(string, doc, "arch"),
        .kernel = DOCUMENT_GET(string, doc, "kernel"),
        .cpu_model = DOCUMENT_GET(string, doc, "cpu_model"),
        .agent_version = DOCUMENT_GET(string, doc, "agent_version"),
        .cpus = (uint32_t)DOCUMENT_GET(uint, doc, "cpus"),
    };
    batch->arch = arch_by_name(out->host.arch);
    out->imported = DOCUMENT_GET(bool, doc, "imported");
    out->start_time = DOCUMENT_GET(int, doc, "start");
    out->seconds = DOCUMENT_GET(int, doc, "seconds");
    out->head_ms = (int64_t)(DOCUMENT_GET(uint, doc, "head_ms") % 1000);
    out->tail_ms = (int64_t)(DOCUMENT_GET(uint, doc, "tail_ms") % 1000);
    if (!*out->host.name)
        return error_set(err, ERROR_INPUT, "it names no host");
    if (out->start_time < 0 || out->start_time > LATEST_TIME_S)
        return error_set(err, ERROR_INPUT, "its start time is out of range");
    return check_count(strlen(out->host.name), WIRE_MAX_HOST_BYTES, "bytes of host name", err) &&
           check_count((size_t)out->seconds, WIRE_MAX_SECONDS, "seconds", err);
}

static bool read_events(struct batch *batch, struct error *err)
{
    struct document *doc = &batch->document;
    const msgpack_object *table = document_field(doc, "events");
    if (!check_count(document_length(doc, table), WIRE_MAX_EVENTS, "events", err))
        return false;
    const msgpack_object *row;
    for (size_t i = 0; (row = document_item(doc, table, i)); i++) {
        uint64_t method = DOCUMENT_AT(uint, doc, row, 1), depth = DOCUMENT_AT(uint, doc, row, 4);
        /* A later agent's method is unknown here, but its samples still have their chains. */
        ARRAY_PUSH(batch->unwound.events,
                   (struct sampled_event){
                       .type = event_type_of(DOCUMENT_AT(string, doc, row, 0)),
                       .hz = (uint32_t)DOCUMENT_AT(uint, doc, row, 2),
                       .method = method <= WIRE_METHOD_LBR ? method : WIRE_METHOD_FP,
                       .flags = (unsigned)DOCUMENT_AT(uint, doc, row, 3),
                       .lbr_depth = (unsigned)MIN(depth, WIRE_MAX_BRANCHES),
                   });
    }
    return true;
}

static bool add_labels(struct document *doc, const msgpack_object *list, json_t *labels,
                       struct error *err)
{
    if (!check_count(document_length(doc, list), WIRE_MAX_LABELS, "labels", err))
        return false;
    const msgpack_object *pair;
    for (size_t i = 0; (pair = document_item(doc, list, i)); i++) {
        const char *key = DOCUMENT_AT(string, doc, pair, 0);
        const char *value = DOCUMENT_AT(string, doc, pair, 1);
        /* Escaping a byte that is not UTF-8 makes four of it. */
        if (!check_count(strlen(key) + strlen(value),
                         (strstr(value, "\\x") ? 4 : 1) * (size_t)WIRE_MAX_LABEL_BYTES,
                         "bytes in a label", err))
            return false;
        json_object_set_new(labels, key, json_string(value));
    }
    return true;
}

static const char *keep_labels(struct batch *batch, const json_t *labels)
{
    char *text = json_dumps(labels, JSON_COMPACT | JSON_SORT_KEYS);
    return ARRAY_PUSH(batch->unwound.owned_names, text ? text : string_copy("{}"));
}

static bool read_processes(struct batch *batch, struct error *err)
{
    struct document *doc = &batch->document;
    json_auto_t *common = json_object();
    if (!add_labels(doc, document_field(doc, "labels"), common, err))
        return false;
    const char *common_text = keep_labels(batch, common);
    const msgpack_object *table = document_field(doc, "processes"), *row;
    size_t label_bytes = 0;
    for (size_t i = 0; (row = document_item(doc, table, i)); i++) {
        const char *labels = common_text;
        if (document_length(doc, document_item(doc, row, 7)) > 0) {
            json_auto_t *own = json_copy(common);
            if (!add_labels(doc, document_item(doc, row, 7), own, err))
                return false;
            labels = keep_labels(batch, own);
        }
        if (!check_count(label_bytes += strlen(labels), WIRE_MAX_BODY_BYTES, "bytes of labels",
                         err))
            return false;
        ARRAY_PUSH(batch->unwound.processes, (struct sampled_process){
                                                 .pid = (uint32_t)DOCUMENT_AT(uint, doc, row, 0),
                                                 .comm = DOCUMENT_AT(string, doc, row, 2),
                                                 .exe = DOCUMENT_AT(string, doc, row, 3),
                                                 .cgroup = DOCUMENT_AT(string, doc, row, 4),
                                                 .service = DOCUMENT_AT(string, doc, row, 5),
                                                 .container = DOCUMENT_AT(string, doc, row, 6),
                                                 .labels = labels,
                                             });
    }
    return true;
}

static bool read_threads(struct batch *batch, struct error *err)
{
    struct document *doc = &batch->document;
    const msgpack_object *processes = document_field(doc, "processes");
    const msgpack_object *table = document_field(doc, "threads"), *row;
    for (size_t i = 0; (row = document_item(doc, table, i)); i++) {
        uint64_t process = DOCUMENT_AT(uint, doc, row, 0);
        if (process >= batch->unwound.processes.count)
            return error_set(err, ERROR_INPUT, "thread %zu names no process of the batch", i);
        ARRAY_PUSH(batch->unwound.threads, (struct sampled_thread){
                                               .process = (uint32_t)process,
                                               .name = DOCUMENT_AT(string, doc, row, 2),
                                               .state = DOCUMENT_AT(string, doc, row, 3),
                                           });
        ARRAY_PUSH(batch->threads, (struct batch_thread){
                                       .tid = (uint32_t)DOCUMENT_AT(uint, doc, row, 1),
                                       .instance = DOCUMENT_AT(
                                           uint, doc, document_item(doc, processes, process), 1),
                                   });
    }
    return true;
}

static bool read_binaries(struct batch *batch, struct error *err)
{
    struct document *doc = &batch->document;
    const msgpack_object *table = document_field(doc, "binaries"), *row;
    if (!check_count(document_length(doc, table), WIRE_MAX_BINARIES, "binaries", err))
        return false;
    for (size_t i = 0; (row = document_item(doc, table, i)); i++) {
        uint64_t kind = DOCUMENT_AT(uint, doc, row, 0);
        struct binary_ref binary = {
            .kind = kind < CODE_KIND_COUNT ? kind : CODE_UNKNOWN,
            .id = DOCUMENT_AT(id, doc, row, 1),
            .name = DOCUMENT_AT(string, doc, row, 2),
        };
        if (!code_kind_has(binary.kind, CODE_HAS_ID))
            binary.id = (struct binary_id){0};
        else if (binary.id.size == 0)
            return error_set(err, ERROR_INPUT, "binary %zu has no id of 1 to %d bytes", i,
                             BINARY_ID_MAX_BYTES);
        ARRAY_PUSH(batch->unwound.binaries, binary);
        ARRAY_PUSH(batch->available, DOCUMENT_AT(bool, doc, row, 3));
    }
    return true;
}

static bool read_losses(struct batch *batch, struct error *err)
{
    struct document *doc = &batch->document;
    const msgpack_object *table = document_field(doc, "losses"), *row;
    for (size_t i = 0; (row = document_item(doc, table, i)); i++) {
        uint64_t event = DOCUMENT_AT(uint, doc, row, 0);
        struct sample_loss loss = {
            .event = (uint32_t)event,
            .time = DOCUMENT_AT(int, doc, row, 1),
            .reason = DOCUMENT_AT(string, doc, row, 2),
            .count = DOCUMENT_AT(uint, doc, row, 3),
        };
        if (event >= batch->unwound.events.count || loss.time < 0 || loss.time > LATEST_TIME_S ||
            loss.count > MAX_LOSS_COUNT)
            return error_set(err, ERROR_INPUT, "loss %zu is out of range", i);
        if (loss.count > 0)
            ARRAY_PUSH(batch->unwound.losses, loss);
    }
    return true;
}

static bool read_columns(struct batch *batch, struct error *err)
{
    struct document *doc = &batch->document;
    for (size_t i = 0; i < WIRE_COLUMN_COUNT; i++)
        batch->columns[i] = DOCUMENT_GET(bytes, doc, wire_column_names[i]);
    batch->sample_count = DOCUMENT_GET(uint, doc, "count");

    struct cursor column = batch->columns[WIRE_COLUMN_ADDRESSES];
    while (column.left > 0 && batch->addresses.count <= WIRE_MAX_ADDRESSES) {
        uint32_t binary = cursor_index(&column, batch->unwound.binaries.count);
        ARRAY_PUSH(batch->addresses, (struct location){cursor_varint(&column), binary});
    }
    if (column.failed)
        return error_set(err, ERROR_INPUT, "its addresses are cut short or name no binary");
    return check_count(batch->addresses.count, WIRE_MAX_ADDRESSES, "or more addresses", err) &&
           check_count(batch->sample_count, WIRE_MAX_SAMPLES, "samples", err);
}

bool batch_parse(struct batch *batch, struct cursor body, struct error *err)
{
    bool parsed = document_parse(&batch->document, body.at, body.left, err) &&
                  read_host(batch, err) && read_events(batch, err) && read_processes(batch, err) &&
                  read_threads(batch, err) && read_binaries(batch, err) &&
                  read_losses(batch, err) && read_columns(batch, err);
    if (batch->document.mistyped)
        return error_set(err, ERROR_INPUT, "one of its values has the wrong type");
    return parsed;
}

bool batch_decode(struct batch *batch, ZSTD_DCtx *context, struct cursor compressed,
                  struct error *err)
{
    return wire_decompress(context, compressed, WIRE_MAX_BODY_BYTES, &batch->body, err) &&
           batch_parse(batch, cursor_over(batch->body.data, batch->body.size), err);
}

void batch_release_columns(struct batch *batch)
{
    ARRAY_FREE(batch->addresses);
    buffer_deinit(&batch->body);
    memset(batch->columns, 0, sizeof batch->columns);
}

void batch_deinit(struct batch *batch)
{
    struct sample_batch *unwound = &batch->unwound;
    ARRAY_FREE(unwound->events);
    ARRAY_FREE(unwound->processes);
    ARRAY_FREE(unwound->threads);
    ARRAY_FREE(unwound->binaries);
    ARRAY_FREE(unwound->locations);
    ARRAY_FREE(unwound->stack_locations);
    ARRAY_FREE(unwound->stacks);
    ARRAY_FREE(unwound->samples);
    ARRAY_FREE(unwound->losses);
    ARRAY_FREE(batch->threads);
    ARRAY_FREE(batch->available);
    ARRAY_EACH (text, batch->unwound.owned_names)
        free(*text);
    ARRAY_FREE(batch->unwound.owned_names);
    document_deinit(&batch->document);
    batch_release_columns(batch);
}
