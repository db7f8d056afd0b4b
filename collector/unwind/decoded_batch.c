#include "collector/unwind/decoded_batch.h"

#include <jansson.h>

/* Times after the end of the year 9999 are refused, because they overflow date arithmetic. */
#define LATEST_TIME_S INT64_C(253402300799)
#define MAX_LOSS_COUNT (UINT64_C(1) << 40)

static bool check_count(size_t count, size_t limit, const char *what, struct error *err)
{
    return count <= limit ||
           error_set(err, ERROR_INPUT, "it has %zu %s, and the limit is %zu", count, what, limit);
}

/* Reads an item that release 0.1.0 skipped, whatever it was. So another type is no error. */
static uint64_t read_added_number(struct document *doc, const msgpack_object *row, size_t index)
{
    const msgpack_object *item = document_item(doc, row, index);
    return item && item->type == MSGPACK_OBJECT_POSITIVE_INTEGER ? item->via.u64 : 0;
}

static bool read_host(struct decoded_batch *batch, struct document *doc, struct error *err)
{
    struct sample_batch *model = &batch->model;
    model->host = (struct sampled_host){.name = DOCUMENT_GET(string, doc, "host"),
                                        .arch = DOCUMENT_GET(string, doc, "arch"),
                                        .kernel = DOCUMENT_GET(string, doc, "kernel"),
                                        .cpu_model = DOCUMENT_GET(string, doc, "cpu_model"),
                                        .agent_version = DOCUMENT_GET(string, doc, "agent_version"),
                                        .distribution = DOCUMENT_GET(string, doc, "os"),
                                        .cpus = (uint32_t)DOCUMENT_GET(uint, doc, "cpus")};
    batch->arch = arch_by_name(model->host.arch);
    model->imported = DOCUMENT_GET(bool, doc, "imported");
    model->is_whole_host = DOCUMENT_GET(bool, doc, "whole_host");
    const msgpack_object *scope = document_field(doc, "scope");
    model->boot = DOCUMENT_AT(uint, doc, scope, 0);
    model->pid_namespace = (uint32_t)DOCUMENT_AT(uint, doc, scope, 1);
    model->target_cgroup = DOCUMENT_AT(string, doc, scope, 2);
    model->is_last = DOCUMENT_GET(bool, doc, "last");
    model->start_time = DOCUMENT_GET(int, doc, "start");
    model->seconds = DOCUMENT_GET(int, doc, "seconds");
    model->head_ms = (int64_t)(DOCUMENT_GET(uint, doc, "head_ms") % 1000);
    model->tail_ms = (int64_t)(DOCUMENT_GET(uint, doc, "tail_ms") % 1000);
    if (!*model->host.name)
        return error_set(err, ERROR_INPUT, "it names no host");
    if (model->start_time < 0 || model->start_time > LATEST_TIME_S)
        return error_set(err, ERROR_INPUT, "its start time is out of range");
    return check_count(strlen(model->host.name), WIRE_MAX_HOST_BYTES, "bytes of host name", err) &&
           check_count((size_t)model->seconds, WIRE_MAX_SECONDS, "seconds", err);
}

static bool read_events(struct decoded_batch *batch, struct document *doc, struct error *err)
{
    const msgpack_object *table = document_field(doc, "events");
    if (!check_count(document_length(doc, table), WIRE_MAX_EVENTS, "events", err))
        return false;
    for (size_t i = 0; i < document_length(doc, table); i++) {
        const msgpack_object *row = document_item(doc, table, i);
        uint64_t method = DOCUMENT_AT(uint, doc, row, 1), depth = DOCUMENT_AT(uint, doc, row, 4);
        /* A newer agent may use a method that this release does not know. Its samples still contain
         * the kernel's callchains, so they are treated as frame-pointer samples. */
        struct sampled_event event = {.type = event_type_of(DOCUMENT_AT(string, doc, row, 0)),
                                      .hz = (uint32_t)DOCUMENT_AT(uint, doc, row, 2),
                                      .method = method <= WIRE_METHOD_LBR ? method : WIRE_METHOD_FP,
                                      .flags = (unsigned)DOCUMENT_AT(uint, doc, row, 3),
                                      .lbr_depth = (unsigned)MIN(depth, WIRE_MAX_BRANCHES)};
        ARRAY_PUSH(batch->model.events, event);
    }
    return true;
}

static bool add_labels(struct document *doc, const msgpack_object *list, json_t *labels,
                       struct error *err)
{
    if (!check_count(document_length(doc, list), WIRE_MAX_LABELS, "labels", err))
        return false;
    for (size_t i = 0; i < document_length(doc, list); i++) {
        const msgpack_object *pair = document_item(doc, list, i);
        const char *key = DOCUMENT_AT(string, doc, pair, 0);
        const char *value = DOCUMENT_AT(string, doc, pair, 1);
        /* Each byte that was not UTF-8 has become a four-byte \xNN, so the limit grows to match. */
        size_t limit = (strstr(value, "\\x") ? 4 : 1) * (size_t)WIRE_MAX_LABEL_BYTES;
        if (!check_count(strlen(key) + strlen(value), limit, "bytes in a label", err))
            return false;
        json_object_set_new(labels, key, json_string(value));
    }
    return true;
}

/* Returns the labels as JSON text, which the batch owns. */
static const char *labels_to_json(struct decoded_batch *batch, const json_t *labels)
{
    char *text = json_dumps(labels, JSON_COMPACT | JSON_SORT_KEYS);
    return ARRAY_PUSH(batch->model.owned_names, text ? text : string_copy("{}"));
}

/* Each process gets the batch's labels, overridden by its own. */
static bool read_processes(struct decoded_batch *batch, struct document *doc, struct error *err)
{
    json_auto_t *common = json_object();
    if (!add_labels(doc, document_field(doc, "labels"), common, err))
        return false;
    const char *common_text = labels_to_json(batch, common);
    batch->model.labels = common_text;
    const msgpack_object *table = document_field(doc, "processes");
    size_t label_bytes = 0;
    for (size_t i = 0; i < document_length(doc, table); i++) {
        const msgpack_object *row = document_item(doc, table, i);
        const char *labels = common_text;
        if (document_length(doc, document_item(doc, row, 7)) > 0) {
            json_auto_t *own = json_copy(common);
            if (!add_labels(doc, document_item(doc, row, 7), own, err))
                return false;
            labels = labels_to_json(batch, own);
        }
        label_bytes += strlen(labels);
        if (!check_count(label_bytes, WIRE_MAX_BODY_BYTES, "bytes of labels", err))
            return false;
        ARRAY_PUSH(batch->model.processes,
                   (struct sampled_process){
                       .pid = (uint32_t)DOCUMENT_AT(uint, doc, row, 0),
                       .comm = DOCUMENT_AT(string, doc, row, 2),
                       .exe = DOCUMENT_AT(string, doc, row, 3),
                       .cgroup = DOCUMENT_AT(string, doc, row, 4),
                       .service = DOCUMENT_AT(string, doc, row, 5),
                       .container = DOCUMENT_AT(string, doc, row, 6),
                       .labels = labels,
                       .inner_namespace = (uint32_t)read_added_number(doc, row, 8),
                       .inner_pid = (uint32_t)read_added_number(doc, row, 9),
                   });
    }
    return true;
}

static bool read_threads(struct decoded_batch *batch, struct document *doc, struct error *err)
{
    const msgpack_object *processes = document_field(doc, "processes");
    const msgpack_object *table = document_field(doc, "threads");
    for (size_t i = 0; i < document_length(doc, table); i++) {
        const msgpack_object *row = document_item(doc, table, i);
        uint64_t process = DOCUMENT_AT(uint, doc, row, 0);
        if (process >= batch->model.processes.count)
            return error_set(err, ERROR_INPUT, "thread %zu names no process of the batch", i);
        const char *name = DOCUMENT_AT(string, doc, row, 2),
                   *state = DOCUMENT_AT(string, doc, row, 3);
        ARRAY_PUSH(batch->model.threads, (struct sampled_thread){(uint32_t)process, name, state});
        uint32_t tid = (uint32_t)DOCUMENT_AT(uint, doc, row, 1);
        uint64_t instance = DOCUMENT_AT(uint, doc, document_item(doc, processes, process), 1);
        ARRAY_PUSH(batch->threads, (struct thread_identity){tid, instance});
    }
    return true;
}

static bool read_binaries(struct decoded_batch *batch, struct document *doc, struct error *err)
{
    const msgpack_object *table = document_field(doc, "binaries");
    if (!check_count(document_length(doc, table), WIRE_MAX_BINARIES, "binaries", err))
        return false;
    for (size_t i = 0; i < document_length(doc, table); i++) {
        const msgpack_object *row = document_item(doc, table, i);
        uint64_t kind = DOCUMENT_AT(uint, doc, row, 0);
        struct binary_ref binary = {.kind = kind < CODE_KIND_COUNT ? kind : CODE_UNKNOWN,
                                    .id = DOCUMENT_AT(id, doc, row, 1),
                                    .name = DOCUMENT_AT(string, doc, row, 2)};
        if (!code_kind_has(binary.kind, CODE_HAS_ID))
            binary.id = (struct binary_id){0};
        else if (binary.id.size == 0)
            return error_set(err, ERROR_INPUT, "binary %zu has no id of 1 to %d bytes", i,
                             BINARY_ID_MAX_BYTES);
        if (binary.kind == CODE_ELF)
            binary.id.fingerprint = read_added_number(doc, row, 4);
        ARRAY_PUSH(batch->model.binaries, binary);
        ARRAY_PUSH(batch->is_offered, DOCUMENT_AT(bool, doc, row, 3));
    }
    return true;
}

/* A runtime's function that has no row of `functions` is in the file of the one before it. */
static void repeat_runtime_files(struct decoded_batch *batch)
{
    const char *file = NULL;
    ARRAY_EACH (binary, batch->model.binaries)
        if (code_kind_has(binary->kind, CODE_IS_RUNTIME))
            file = binary->file = binary->file ?: file;
}

static bool read_functions(struct decoded_batch *batch, struct document *doc, struct error *err)
{
    const msgpack_object *table = document_field(doc, "functions");
    size_t binary_count = batch->model.binaries.count;
    for (size_t i = 0; i < document_length(doc, table); i++) {
        const msgpack_object *row = document_item(doc, table, i);
        uint64_t number = DOCUMENT_AT(uint, doc, row, 0);
        if (number >= binary_count)
            return error_set(err, ERROR_INPUT, "function %zu names no binary of the batch", i);
        struct binary_ref *binary = &batch->model.binaries.items[number];
        if (code_kind_has(binary->kind, CODE_IS_RUNTIME)) {
            const char *symbol = DOCUMENT_AT(string, doc, row, 5);
            binary->file = DOCUMENT_AT(string, doc, row, 1);
            binary->symbol = *symbol ? symbol : NULL;
        }
        if (!code_kind_has(binary->kind, CODE_IS_JIT))
            continue;
        if (code_kind_has(binary->kind, CODE_IS_NAMED)) {
            binary->file = DOCUMENT_AT(string, doc, row, 1);
            binary->line = (uint32_t)DOCUMENT_AT(uint, doc, row, 2);
        }
        struct jit_unwind_table unwind = {DOCUMENT_AT(bytes, doc, row, 4),
                                          (uint16_t)DOCUMENT_AT(uint, doc, row, 3)};
        if (!check_count(unwind.eh_frame.left, WIRE_MAX_EH_FRAME_BYTES, "bytes in an unwind table",
                         err))
            return false;
        while (batch->unwind_tables.count < binary_count)
            ARRAY_PUSH(batch->unwind_tables, (struct jit_unwind_table){0});
        batch->unwind_tables.items[number] = unwind;
    }
    repeat_runtime_files(batch);
    return true;
}

static bool read_runtimes(struct decoded_batch *batch, struct document *doc, struct error *err)
{
    const msgpack_object *table = document_field(doc, "runtimes");
    if (!check_count(document_length(doc, table), WIRE_MAX_RUNTIMES, "runtimes", err))
        return false;
    for (size_t i = 0; i < document_length(doc, table); i++) {
        const msgpack_object *row = document_item(doc, table, i);
        uint64_t samples = DOCUMENT_AT(uint, doc, row, 4), unread = DOCUMENT_AT(uint, doc, row, 5);
        if (samples > MAX_LOSS_COUNT || unread > samples)
            return error_set(err, ERROR_INPUT, "the counts of runtime %zu are out of range", i);
        ARRAY_PUSH(batch->model.runtimes,
                   (struct sampled_runtime){.name = DOCUMENT_AT(string, doc, row, 0),
                                            .version = DOCUMENT_AT(string, doc, row, 1),
                                            .path = DOCUMENT_AT(string, doc, row, 2),
                                            .problem = DOCUMENT_AT(string, doc, row, 3),
                                            .samples = samples,
                                            .unread_samples = unread});
    }
    return true;
}

static bool read_losses(struct decoded_batch *batch, struct document *doc, struct error *err)
{
    const msgpack_object *table = document_field(doc, "losses");
    const msgpack_object *origins = document_field(doc, "loss_origins");
    for (size_t i = 0; i < document_length(doc, table); i++) {
        const msgpack_object *row = document_item(doc, table, i);
        const msgpack_object *origin = document_item(doc, origins, i);
        uint64_t event = DOCUMENT_AT(uint, doc, row, 0);
        struct sample_loss loss = {.event = (uint32_t)event,
                                   .time = DOCUMENT_AT(int, doc, row, 1),
                                   .reason = DOCUMENT_AT(string, doc, row, 2),
                                   .count = DOCUMENT_AT(uint, doc, row, 3),
                                   .part = DOCUMENT_AT(uint, doc, origin, 0),
                                   .total = DOCUMENT_AT(uint, doc, origin, 1)};
        if (event >= batch->model.events.count || loss.time < 0 || loss.time > LATEST_TIME_S ||
            loss.count > MAX_LOSS_COUNT)
            return error_set(err, ERROR_INPUT, "loss %zu is out of range", i);
        if (loss.count > 0)
            ARRAY_PUSH(batch->model.losses, loss);
    }
    return true;
}

static bool read_columns(struct decoded_batch *batch, struct document *doc, struct error *err)
{
    for (size_t i = 0; i < WIRE_COLUMN_COUNT; i++)
        batch->columns[i] = DOCUMENT_GET(bytes, doc, wire_column_names[i]);
    batch->sample_count = DOCUMENT_GET(uint, doc, "count");

    struct cursor column = batch->columns[WIRE_COLUMN_ADDRESSES];
    while (column.left > 0 && batch->addresses.count <= WIRE_MAX_ADDRESSES) {
        uint32_t binary = cursor_index(&column, batch->model.binaries.count);
        uint64_t offset = cursor_varint(&column);
        ARRAY_PUSH(batch->addresses, (struct location){.offset = offset, .binary = binary});
    }
    if (column.failed)
        return error_set(err, ERROR_INPUT, "its addresses are cut short or name no binary");
    return check_count(batch->addresses.count, WIRE_MAX_ADDRESSES, "or more addresses", err) &&
           check_count(batch->sample_count, WIRE_MAX_SAMPLES, "samples", err);
}

static bool read_origins(struct decoded_batch *batch, struct document *doc, struct error *err)
{
    struct sample_batch *model = &batch->model;
    const msgpack_object *parts = document_field(doc, "parts");
    if (!check_count(document_length(doc, parts), batch->sample_count, "parts", err))
        return false;
    model->host_alias = DOCUMENT_GET(string, doc, "host_alias");
    for (size_t i = 0; i < document_length(doc, parts); i++)
        ARRAY_PUSH(model->parts, DOCUMENT_AT(uint, doc, parts, i));
    struct cursor places = DOCUMENT_GET(bytes, doc, "places");
    struct cursor checks = DOCUMENT_GET(bytes, doc, "checks");
    uint64_t place = 0;
    for (size_t i = 0; model->parts.count > 0 && i < batch->sample_count; i++) {
        place += zigzag_decode(cursor_varint(&places));
        uint64_t part = place / WIRE_PART_SAMPLES;
        uint8_t check = cursor_u8(&checks);
        if (places.failed || check == 0 || part >= model->parts.count)
            return error_set(err, ERROR_INPUT,
                             "the origin of sample %zu is missing or out of range", i);
        ARRAY_PUSH(model->origins,
                   (struct sample_origin){(uint32_t)part, place % WIRE_PART_SAMPLES, check});
    }
    return true;
}

bool decoded_batch_parse(struct decoded_batch *batch, struct cursor body, struct error *err)
{
    struct document *doc = &batch->document;
    bool parsed = document_parse(doc, body.at, body.left, err) && read_host(batch, doc, err) &&
                  read_events(batch, doc, err) && read_processes(batch, doc, err) &&
                  read_threads(batch, doc, err) && read_binaries(batch, doc, err) &&
                  read_functions(batch, doc, err) && read_runtimes(batch, doc, err) &&
                  read_losses(batch, doc, err) && read_columns(batch, doc, err) &&
                  read_origins(batch, doc, err);
    if (doc->mistyped)
        return error_set(err, ERROR_INPUT, "one of its values has the wrong type");
    return parsed;
}

bool decoded_batch_decompress(struct decoded_batch *batch, ZSTD_DCtx *context,
                              struct cursor compressed, struct error *err)
{
    return wire_decompress(context, compressed, WIRE_MAX_BODY_BYTES, &batch->body, err) &&
           decoded_batch_parse(batch, cursor_over(batch->body.data, batch->body.size), err);
}

void decoded_batch_free_columns(struct decoded_batch *batch)
{
    ARRAY_FREE(batch->addresses);
    ARRAY_FREE(batch->unwind_tables);
    buffer_deinit(&batch->body);
    memset(batch->columns, 0, sizeof batch->columns);
}

void decoded_batch_deinit(struct decoded_batch *batch)
{
    struct sample_batch *model = &batch->model;
    ARRAY_FREE(model->events);
    ARRAY_FREE(model->processes);
    ARRAY_FREE(model->threads);
    ARRAY_FREE(model->binaries);
    ARRAY_FREE(model->locations);
    ARRAY_FREE(model->stack_locations);
    ARRAY_FREE(model->branches);
    ARRAY_FREE(model->stacks);
    ARRAY_FREE(model->samples);
    ARRAY_FREE(model->losses);
    ARRAY_FREE(model->runtimes);
    ARRAY_FREE(model->parts);
    ARRAY_FREE(model->origins);
    ARRAY_FREE(batch->threads);
    ARRAY_FREE(batch->is_offered);
    ARRAY_EACH (text, batch->model.owned_names)
        free(*text);
    ARRAY_FREE(batch->model.owned_names);
    document_deinit(&batch->document);
    decoded_batch_free_columns(batch);
}

struct sample_reader sample_reader_over(const struct decoded_batch *batch)
{
    struct sample_reader reader = {.batch = batch};
    memcpy(reader.columns, batch->columns, sizeof reader.columns);
    reader.last_stack_ends = NEW_ARRAY(uint64_t, batch->threads.count);
    return reader;
}

void sample_reader_deinit(struct sample_reader *reader)
{
    free(reader->last_stack_ends);
}

static void read_head(struct sample_reader *reader, struct decoded_sample *sample)
{
    const struct decoded_batch *batch = reader->batch;
    struct cursor *c = &reader->columns[WIRE_COLUMN_HEADS];
    sample->model.thread = cursor_index(c, batch->threads.count);
    sample->model.event = cursor_index(c, batch->model.events.count);
    sample->model.second = cursor_index(c, (size_t)batch->model.seconds);
    sample->flags = (uint32_t)cursor_varint(c);
    uint64_t weight = cursor_varint(c);
    if (weight > 0)
        reader->last_weights[sample->model.event] = MIN(weight - 1, WIRE_MAX_WEIGHT);
    sample->model.weight = reader->last_weights[sample->model.event];
    sample->arch = arch_of_process(batch->arch, sample->flags & WIRE_SAMPLE_32_BIT);
    sample->word_bytes = sample->flags & WIRE_SAMPLE_32_BIT ? 4 : 8;
    if (sample->arch && sample->arch->word_bytes != sample->word_bytes)
        sample->arch = NULL;
}

static uint32_t read_chain(const struct decoded_batch *batch, struct cursor *c, uint32_t *chain)
{
    uint32_t depth = cursor_index(c, WIRE_MAX_CHAIN + 1);
    for (uint32_t i = 0; i < depth; i++)
        chain[i] = cursor_index(c, batch->addresses.count);
    return depth;
}

/* Reads a varint. Most words take one or two bytes, in an order that the CPU cannot predict, so
 * those two lengths are decoded without a branch. */
static inline uint64_t read_short_varint(struct cursor *c)
{
    if (c->left < 2 || (c->at[0] & c->at[1] & 0x80))
        return cursor_varint(c);
    uint64_t is_long = c->at[0] >> 7;
    uint64_t value = (c->at[0] & 0x7f) | (c->at[1] & -is_long) << 7;
    c->at += 1 + is_long;
    c->left -= 1 + is_long;
    return value;
}

/* Reads a register or a stack word. A pointer into the stack is encoded relative to `base`. */
static inline struct word read_word(const struct decoded_batch *batch, struct cursor *c,
                                    uint64_t base)
{
    uint64_t encoded = read_short_varint(c), payload = encoded >> 2;
    enum wire_word_kind kind = encoded & 3;
    if (kind == WIRE_WORD_LITERAL)
        return WORD_NUMBER(cursor_varint(c));
    /* Pointers to code and to the stack alternate unpredictably. To avoid a branch, the value is
     * computed for each kind of word, and masks of all ones or all zeroes select the right one. */
    uint64_t is_code = -(uint64_t)(kind == WIRE_WORD_CODE);
    uint64_t is_stack = -(uint64_t)(kind == WIRE_WORD_STACK);
    uint64_t index = payload & is_code;
    if (index >= batch->addresses.count) {
        cursor_fail(c);
        return WORD_UNKNOWN;
    }
    uint64_t value = (batch->addresses.items[index].offset & is_code) |
                     ((base + zigzag_decode(payload)) & is_stack) |
                     (payload & ~(is_code | is_stack));
    return (struct word){value, (uint32_t)(index | ~is_code), true};
}

/* Reads the words of a stack copy whose sp and size are set. */
static inline void read_words(const struct decoded_batch *batch, struct cursor *column,
                              struct decoded_sample *sample)
{
    /* The compiler can keep a local copy of the cursor in registers. */
    struct cursor c = *column;
    uint32_t unaligned_bytes = -sample->sp & (sample->word_bytes - 1);
    uint32_t slots =
        (MAX(sample->copy_bytes, unaligned_bytes) - unaligned_bytes) / sample->word_bytes;
    sample->word_count = cursor_index(&c, slots + 1);
    uint64_t base = sample->sp + unaligned_bytes, word_bytes = sample->word_bytes;
    for (uint32_t i = 0, slot = 0, count = sample->word_count; i < count && !c.failed;
         i++, slot++) {
        slot += cursor_index(&c, slots - slot);
        sample->index_of_slot[slot] = (uint16_t)i;
        sample->slot_of_index[i] = (uint16_t)slot;
        sample->words[i] = read_word(batch, &c, base + slot * word_bytes);
    }
    *column = c;
}

static void read_stack(struct sample_reader *reader, struct decoded_sample *sample)
{
    sample->sp = sample->copy_bytes = sample->word_count = 0;
    if (!(sample->flags & WIRE_SAMPLE_STACK) || reader->skips_stacks)
        return;
    struct cursor *c = &reader->columns[WIRE_COLUMN_STACKS];
    uint64_t *last_end = &reader->last_stack_ends[sample->model.thread];
    *last_end += zigzag_decode(cursor_varint(c));
    sample->copy_bytes = cursor_index(c, WIRE_MAX_COPY_BYTES + 1);
    sample->sp = *last_end - sample->copy_bytes;
    read_words(reader->batch, c, sample);
}

static void read_registers(struct sample_reader *reader, struct decoded_sample *sample)
{
    struct cursor *c = &reader->columns[WIRE_COLUMN_REGISTERS];
    sample->user_pc = NOT_CODE;
    if (sample->flags & WIRE_SAMPLE_USER_PC) {
        uint32_t address_plus_one = cursor_index(c, reader->batch->addresses.count + 1);
        sample->user_pc = address_plus_one ? address_plus_one - 1 : sample->ip;
    }
    uint32_t mask =
        sample->flags & WIRE_SAMPLE_REGISTERS ? cursor_index(c, (size_t)UINT32_MAX + 1) : 0;
    for (unsigned i = 0; i < ARCH_REGISTER_COUNT; i++)
        sample->registers[i] = WORD_UNKNOWN;
    mask &= (uint32_t)((UINT64_C(1) << ARCH_REGISTER_COUNT) - 1);
    for (; mask; mask &= mask - 1)
        sample->registers[__builtin_ctz(mask)] = read_word(reader->batch, c, sample->sp);
}

static void read_branches(struct sample_reader *reader, struct decoded_sample *sample)
{
    sample->branch_count = 0;
    sample->branch_hw_index = -1;
    if (!(sample->flags & WIRE_SAMPLE_BRANCHES))
        return;
    struct cursor *c = &reader->columns[WIRE_COLUMN_BRANCHES];
    bool has_checks =
        reader->batch->model.events.items[sample->model.event].flags & WIRE_EVENT_STITCH_LBR;
    sample->branch_count = cursor_index(c, WIRE_MAX_BRANCHES + 1);
    uint64_t hw_index = cursor_varint(c);
    if (hw_index <= WIRE_MAX_BRANCHES)
        sample->branch_hw_index = (int32_t)hw_index - 1;
    for (uint32_t i = 0; i < sample->branch_count; i++) {
        sample->branches[i].from = cursor_index(c, reader->batch->addresses.count);
        sample->branches[i].check = has_checks ? (uint32_t)cursor_varint(c) : 0;
    }
}

/* Checks the native frames after an item of WIRE_ITEM_LEAVE, and passes over them. */
static void skip_stretch(const struct decoded_batch *batch, struct cursor *c, uint32_t word_bytes)
{
    cursor_varint(c);
    uint32_t slots = cursor_index(c, WIRE_MAX_COPY_BYTES + 1) / word_bytes;
    for (uint32_t count = cursor_index(c, slots + 1); count > 0 && !c->failed; count--) {
        slots -= cursor_index(c, slots) + 1;
        read_word(batch, c, 0);
    }
}

void decoded_batch_read_stretch(const struct decoded_batch *batch,
                                const struct decoded_sample *sample,
                                const struct runtime_item *leave, struct decoded_sample *out)
{
    struct cursor c = batch->columns[WIRE_COLUMN_RUNTIME];
    c = cursor_from(c, (size_t)(leave->stretch - c.at));
    out->flags = WIRE_SAMPLE_STACK;
    out->arch = sample->arch;
    out->word_bytes = sample->word_bytes;
    out->user_pc = leave->address;
    out->sp = leave->stack_addr & -(uint64_t)sample->word_bytes;
    out->raw = NULL;
    for (unsigned i = 0; i < ARCH_REGISTER_COUNT; i++)
        out->registers[i] = WORD_UNKNOWN;
    uint64_t fp_distance = cursor_varint(&c);
    if (fp_distance && out->arch)
        out->registers[out->arch->fp] = WORD_NUMBER(out->sp + fp_distance - 1);
    out->copy_bytes = cursor_index(&c, WIRE_MAX_COPY_BYTES + 1);
    read_words(batch, &c, out);
}

/* Reads what follows an item of WIRE_ITEM_ENTER or WIRE_ITEM_LEAVE. */
static void read_crossing(const struct decoded_batch *batch, struct cursor *c, uint32_t word_bytes,
                          uint64_t *stack_addr, struct runtime_item *item)
{
    item->address = cursor_index(c, batch->addresses.count + 1) - 1;
    uint64_t distance = cursor_varint(c);
    item->stack_addr =
        distance ? *stack_addr += zigzag_decode(distance - 1) * word_bytes : UINT64_MAX;
    if (item->kind == WIRE_ITEM_ENTER)
        return;
    if (item->address == NOT_CODE)
        cursor_fail(c);
    item->stretch = c->at;
    skip_stretch(batch, c, word_bytes);
}

static void read_runtime_stack(struct sample_reader *reader, struct decoded_sample *sample)
{
    const struct decoded_batch *batch = reader->batch;
    struct cursor *c = &reader->columns[WIRE_COLUMN_RUNTIME];
    uint32_t head =
        sample->flags & WIRE_SAMPLE_RUNTIME ? cursor_index(c, 2 * WIRE_MAX_CHAIN + 2) : 0;
    sample->runtime_depth = head / 2;
    sample->is_runtime_cut = head % 2;
    uint64_t stack_addr = (sample->sp + sample->copy_bytes) & -(uint64_t)sample->word_bytes;
    for (uint32_t i = 0; i < sample->runtime_depth && !c->failed; i++) {
        uint64_t encoded = cursor_varint(c), payload = encoded >> 2;
        struct runtime_item *item = &sample->runtime_stack[i];
        *item = (struct runtime_item){.kind = encoded & 3, .address = NOT_CODE};
        if (item->kind == WIRE_ITEM_AT_UNKNOWN &&
            payload - 1 <= WIRE_ITEM_LEAVE - WIRE_ITEM_ENTER) {
            item->kind += payload;
            read_crossing(batch, c, sample->word_bytes, &stack_addr, item);
        } else if (item->kind == WIRE_ITEM_AT_STACK)
            item->stack_addr = stack_addr += zigzag_decode(payload) * sample->word_bytes;
        else if (payload < batch->addresses.count)
            item->address = (uint32_t)payload;
        else
            cursor_fail(c);
    }
}

bool sample_reader_next(struct sample_reader *reader, struct decoded_sample *sample)
{
    const struct decoded_batch *batch = reader->batch;
    if (reader->position == batch->sample_count)
        return false;
    read_head(reader, sample);
    if (reader->columns[WIRE_COLUMN_HEADS].failed)
        return false;
    struct cursor *chains = &reader->columns[WIRE_COLUMN_CHAINS];
    sample->ip = cursor_index(chains, batch->addresses.count);
    sample->kernel_depth = read_chain(batch, chains, sample->kernel_chain);
    sample->user_depth =
        sample->flags & WIRE_SAMPLE_USER_CHAIN ? read_chain(batch, chains, sample->user_chain) : 0;
    read_stack(reader, sample);
    read_registers(reader, sample);
    read_branches(reader, sample);
    read_runtime_stack(reader, sample);
    sample->raw = sample->flags & WIRE_SAMPLE_RAW
                      ? cursor_take(&reader->columns[WIRE_COLUMN_RAW], sample->copy_bytes)
                      : NULL;
    for (size_t i = 0; i < WIRE_COLUMN_COUNT; i++)
        if (reader->columns[i].failed)
            return false;
    reader->position++;
    return true;
}

bool sample_reader_finish(const struct sample_reader *reader, struct error *err)
{
    for (size_t i = WIRE_COLUMN_HEADS; i < WIRE_COLUMN_COUNT; i++)
        if (reader->columns[i].failed)
            return error_set(err, ERROR_INPUT, "sample %zu is cut short or out of range in '%s'",
                             reader->position, wire_column_names[i]);
    for (size_t i = WIRE_COLUMN_HEADS; i < WIRE_COLUMN_COUNT; i++)
        if (reader->columns[i].left > 0)
            return error_set(err, ERROR_INPUT, "'%s' goes on after its last sample",
                             wire_column_names[i]);
    return true;
}
