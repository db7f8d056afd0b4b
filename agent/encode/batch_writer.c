#include "agent/encode/batch_writer.h"

#include "shared/base/clock.h"
#include "shared/wire/framing.h"

enum {
    COMPRESSION_LEVEL = 3,
    /* Larger tables cost more in memory and cache misses than they find. */
    COMPRESSION_TABLE_LOG = 15,
    COMPRESSION_WINDOW_LOG = 18,
    PROFILE_KEYS = 9,
    BODY_KEYS_BESIDE_COLUMNS = PROFILE_KEYS + 9,
    /* Keys of binaries are their pointers, or this tag on an instance or a name's hash, or an
     * unmapped kind. */
    KIND_BITS = 3,
};

static void start_batch(struct batch_writer *writer)
{
    writer->batch = NEW(struct batch);
    for (size_t i = 0; i < writer->plan->events.count; i++)
        ARRAY_PUSH(writer->batch->samples_by_event, 0);
    memset(writer->last_weights, 0xff, sizeof writer->last_weights);
    writer->threads.count = 0;
    map_clear(&writer->address_indexes);
}

static ZSTD_CCtx *create_compressor(void)
{
    ZSTD_CCtx *compressor = ZSTD_createCCtx();
    ZSTD_CCtx_setParameter(compressor, ZSTD_c_compressionLevel, COMPRESSION_LEVEL);
    ZSTD_CCtx_setParameter(compressor, ZSTD_c_hashLog, COMPRESSION_TABLE_LOG);
    ZSTD_CCtx_setParameter(compressor, ZSTD_c_chainLog, COMPRESSION_TABLE_LOG);
    ZSTD_CCtx_setParameter(compressor, ZSTD_c_windowLog, COMPRESSION_WINDOW_LOG);
    return compressor;
}

void batch_writer_init(struct batch_writer *writer, const struct plan *plan,
                       struct binaries *binaries)
{
    *writer = (struct batch_writer){
        .plan = plan, .binaries = binaries, .compressor = create_compressor()};
    start_batch(writer);
}

static void table_deinit(struct batch_table *table)
{
    buffer_deinit(&table->rows);
    map_deinit(&table->row_by_key);
}

void batch_writer_deinit(struct batch_writer *writer)
{
    batch_destroy(writer->batch);
    for (size_t i = 0; i < WIRE_COLUMN_COUNT; i++)
        buffer_deinit(&writer->columns[i]);
    table_deinit(&writer->process_table);
    table_deinit(&writer->thread_table);
    table_deinit(&writer->binary_table);
    ARRAY_FREE(writer->threads);
    map_deinit(&writer->address_indexes);
    buffer_deinit(&writer->packed);
    ZSTD_freeCCtx(writer->compressor);
}

/* Numbers keys in order of appearance; true if this one is new. */
static bool number_key(struct map *numbers, struct map_key key, uint32_t *number)
{
    uint64_t *slot = map_slot(numbers, key);
    bool is_new = *slot == 0;
    if (is_new)
        *slot = numbers->count;
    *number = (uint32_t)(*slot - 1);
    return is_new;
}

/* The labels that the user asked for win over the pod's. */
static void pack_process_labels(const struct process *process, struct buffer *out)
{
    SCOPED(labels) all = {0};
    if (process->workload.pod && process->labels.list.count + 2 <= WIRE_MAX_LABELS) {
        labels_set(&all, "namespace", process->workload.namespace);
        labels_set(&all, "pod", process->workload.pod);
    }
    ARRAY_EACH (label, process->labels.list)
        labels_set(&all, label->key, label->value);
    labels_pack(&all, out);
}

static uint32_t process_row(struct batch_writer *writer, const struct process *process)
{
    struct buffer *out = &writer->process_table.rows;
    uint32_t row;
    if (number_key(&writer->process_table.row_by_key, MAP_KEY(0, process->version), &row)) {
        pack_array(out, 8);
        pack_uint(out, process->pid);
        pack_uint(out, process->instance);
        pack_string(out, process->comm);
        pack_string(out, process->exe);
        pack_string(out, process->cgroup);
        pack_string(out, process->workload.service);
        pack_string(out, process->workload.container);
        pack_process_labels(process, out);
    }
    return row;
}

struct batch_thread *batch_writer_thread(struct batch_writer *writer, const struct thread *thread,
                                         enum thread_state state)
{
    static const char *const state_names[THREAD_STATE_COUNT] = {[THREAD_STATE_SLEEP] = "sleep",
                                                                [THREAD_STATE_IO] = "io",
                                                                [THREAD_STATE_RUNNABLE] =
                                                                    "runnable"};
    struct buffer *out = &writer->thread_table.rows;
    struct map_key key =
        MAP_KEY(thread->process->version, thread->version * THREAD_STATE_COUNT + state);
    uint32_t row;
    if (number_key(&writer->thread_table.row_by_key, key, &row)) {
        pack_array(out, 4);
        pack_uint(out, process_row(writer, thread->process));
        pack_uint(out, thread->tid);
        pack_string(out, thread->name);
        pack_string(out, state_names[state]);
        ARRAY_PUSH(writer->threads, (struct batch_thread){.row = row});
    }
    return &writer->threads.items[row];
}

static void pack_binary(struct buffer *out, enum code_kind kind, const struct binary_id *id,
                        const char *name, bool is_available)
{
    pack_array(out, 4);
    pack_uint(out, kind);
    pack_bytes(out, id->bytes, id->size);
    pack_string(out, name);
    pack_bool(out, is_available);
}

/* Adds the address if it is new. True if its binary is new too, and the caller must add that. */
static bool add_address(struct batch_writer *writer, uint64_t binary_key, uint64_t offset,
                        uint32_t *index)
{
    if (!number_key(&writer->address_indexes, MAP_KEY(binary_key, offset), index))
        return false;
    uint32_t row;
    bool is_new = number_key(&writer->binary_table.row_by_key, MAP_KEY(0, binary_key), &row);
    buffer_append_varint(&writer->columns[WIRE_COLUMN_ADDRESSES], row);
    buffer_append_varint(&writer->columns[WIRE_COLUMN_ADDRESSES], offset);
    return is_new;
}

static void add_binary_row(struct batch_writer *writer, struct binary *binary)
{
    pack_binary(&writer->binary_table.rows, binary->kind, &binary->id, binary->name,
                binaries_announce(writer->binaries, binary));
    ARRAY_PUSH(writer->batch->binaries, binary_hold(binary));
}

static uint32_t binary_address(struct batch_writer *writer, struct binary *binary, uint64_t offset)
{
    uint32_t index;
    if (add_address(writer, (uintptr_t)binary, offset, &index))
        add_binary_row(writer, binary);
    return index;
}

static uint32_t function_address(struct batch_writer *writer, enum code_kind kind,
                                 const struct code_function *function, uint64_t runtime_addr)
{
    uint32_t index;
    if (add_address(writer, function->name->hash << KIND_BITS | kind,
                    runtime_addr - function->start, &index))
        pack_binary(&writer->binary_table.rows, kind, &(struct binary_id){0}, function->name->text,
                    false);
    return index;
}

/* It may already have a row, from before it had anything to upload. */
static void offer_symbols(void *context, struct binary *memory)
{
    struct batch_writer *writer = context;
    uint32_t row;
    number_key(&writer->binary_table.row_by_key, MAP_KEY(1, (uintptr_t)memory), &row);
    add_binary_row(writer, memory);
}

static uint32_t anonymous_address(struct batch_writer *writer, const struct process *process,
                                  uint64_t runtime_addr)
{
    struct binary *memory = NULL;
    const struct code_function *function =
        writer->jit ? jit_find(writer->jit, process, runtime_addr, writer->time_ns, &memory) : NULL;
    if (function)
        return function_address(writer, CODE_JIT_FUNCTION, function, runtime_addr);
    if (memory)
        return binary_address(writer, memory, runtime_addr);
    uint32_t index;
    uint64_t key = process->instance << KIND_BITS | CODE_ANONYMOUS;
    if (add_address(writer, key, runtime_addr, &index)) {
        struct map_key host = map_key_of_string(writer->plan->host);
        struct binary_id id =
            binary_id_from_key(MAP_KEY(host.high ^ process->pid, host.low ^ process->instance));
        pack_binary(&writer->binary_table.rows, CODE_ANONYMOUS, &id, "[anon]", false);
    }
    return index;
}

static uint32_t unmapped_address(struct batch_writer *writer, enum code_kind kind,
                                 uint64_t runtime_addr)
{
    uint32_t index;
    if (add_address(writer, kind, runtime_addr, &index))
        pack_binary(&writer->binary_table.rows, kind, &(struct binary_id){0}, "[unknown]", false);
    return index;
}

uint32_t batch_writer_user_address(struct batch_writer *writer, const struct process *process,
                                   const struct mapping *mapping, uint64_t runtime_addr)
{
    if (!mapping)
        return unmapped_address(writer, CODE_UNKNOWN, runtime_addr);
    if (!mapping->binary)
        return anonymous_address(writer, process, runtime_addr);
    return binary_address(writer, mapping->binary,
                          runtime_addr - mapping->start + mapping->file_offset);
}

uint32_t batch_writer_kernel_address(struct batch_writer *writer, struct binary *binary,
                                     uint64_t offset)
{
    if (binary)
        return binary_address(writer, binary, offset);
    const struct code_function *function =
        writer->kernel_functions
            ? kernel_functions_find(writer->kernel_functions, writer->system, offset)
            : NULL;
    return function ? function_address(writer, CODE_KERNEL_FUNCTION, function, offset)
                    : unmapped_address(writer, CODE_UNKNOWN_KERNEL, offset);
}

size_t batch_writer_bytes(const struct batch_writer *writer)
{
    size_t bytes = writer->process_table.rows.size + writer->thread_table.rows.size +
                   writer->binary_table.rows.size;
    for (size_t i = 0; i < WIRE_COLUMN_COUNT; i++)
        bytes += writer->columns[i].size;
    return bytes;
}

static void pack_profile(struct buffer *out, const struct plan *plan)
{
    pack_string_field(out, "host", plan->host);
    pack_string_field(out, "arch", plan->arch);
    pack_string_field(out, "kernel", plan->kernel);
    pack_string_field(out, "cpu_model", plan->cpu_model);
    pack_uint_field(out, "cpus", plan->cpu_count);
    pack_string_field(out, "agent_version", FARSTACK_VERSION);
    pack_bool_field(out, "imported", plan->is_imported);
    pack_string(out, "labels");
    labels_pack(&plan->labels, out);
    pack_string(out, "events");
    pack_array(out, plan->events.count);
    ARRAY_EACH (event, plan->events) {
        pack_array(out, 5);
        pack_string(out, event->name);
        pack_uint(out, event->method);
        pack_uint(out, event->attr.freq ? event->attr.sample_freq : 0);
        pack_uint(out, (event->attr.precise_ip ? WIRE_EVENT_PRECISE : 0) |
                           (plan_event_stitches(plan, event) ? WIRE_EVENT_STITCH_LBR : 0));
        pack_uint(out, event->lbr_depth);
    }
}

static void move_table(struct buffer *out, const char *key, struct batch_table *table)
{
    pack_string(out, key);
    pack_array(out, table->row_by_key.count);
    buffer_append(out, table->rows.data, table->rows.size);
    table->rows.size = 0;
    map_clear(&table->row_by_key);
}

bool batch_writer_awaits_id(const struct batch_writer *writer)
{
    ARRAY_EACH (binary, writer->batch->binaries)
        if (binary_is_hashing(*binary))
            return true;
    return false;
}

/* A stand-in is a 128-bit hash, so nothing else in the rows looks like it. */
static void settle_ids(struct batch_writer *writer)
{
    const struct buffer *rows = &writer->binary_table.rows;
    ARRAY_EACH (binary, writer->batch->binaries) {
        struct binary_id packed = (*binary)->id;
        binaries_settle_id(writer->binaries, *binary);
        if (!binary_id_equal(&packed, &(*binary)->id))
            memcpy(memmem(rows->data, rows->size, packed.bytes, packed.size), (*binary)->id.bytes,
                   packed.size);
    }
}

/* Compresses what is packed and then the columns, which are too large to copy, and empties those.
 */
static void compress_body(struct batch_writer *writer, struct buffer *body)
{
    struct buffer *packed = &writer->packed;
    size_t starts[WIRE_COLUMN_COUNT + 1] = {0};
    for (size_t i = 0; i < WIRE_COLUMN_COUNT; i++) {
        pack_string(packed, wire_column_names[i]);
        pack_bytes_header(packed, writer->columns[i].size);
        starts[i + 1] = packed->size;
    }
    struct cursor pieces[2 * WIRE_COLUMN_COUNT];
    for (size_t i = 0; i < WIRE_COLUMN_COUNT; i++) {
        pieces[2 * i] = cursor_over(packed->data + starts[i], starts[i + 1] - starts[i]);
        pieces[2 * i + 1] = cursor_over(writer->columns[i].data, writer->columns[i].size);
        writer->columns[i].size = 0;
    }
    wire_compress_pieces(writer->compressor, pieces, COUNT_OF(pieces), body);
}

struct batch *batch_writer_seal(struct batch_writer *writer, int64_t start_ms, int64_t end_ms)
{
    struct batch *batch = writer->batch;
    struct buffer *out = &writer->packed;
    if (writer->jit)
        jit_review(writer->jit, offer_symbols, writer);
    settle_ids(writer);
    out->size = 0;
    pack_map(out, BODY_KEYS_BESIDE_COLUMNS + WIRE_COLUMN_COUNT);
    pack_profile(&batch->plan, writer->plan);
    batch->plan_keys = PROFILE_KEYS;
    buffer_append(out, batch->plan.data, batch->plan.size);
    int64_t start_s = start_ms / 1000, end_s = (end_ms + 999) / 1000;
    pack_int_field(out, "start", start_s);
    pack_int_field(out, "seconds", end_s - start_s);
    pack_int_field(out, "head_ms", start_ms % 1000);
    pack_int_field(out, "tail_ms", end_s * 1000 - end_ms);
    pack_uint_field(out, "count", batch->sample_count);
    losses_pack(&batch->losses, out);
    move_table(out, "processes", &writer->process_table);
    move_table(out, "threads", &writer->thread_table);
    move_table(out, "binaries", &writer->binary_table);
    compress_body(writer, &batch->body);

    batch->start_s = start_s;
    /* It may wait in the spool for long. */
    batch->body.data = memory_resize(batch->body.data, batch->body.size, 1);
    batch->body.capacity = batch->body.size;
    start_batch(writer);
    return batch;
}
