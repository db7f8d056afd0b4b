#include "agent/encode/batch_writer.h"

#include "shared/base/clock.h"
#include "shared/wire/framing.h"

/* A closed batch waits for its files to be hashed at most this long, and only while all closed
 * batches fit into this many bytes. Then those files get made-up ids, and their frames no names. */
#define HASH_TIMEOUT_MS 120000
#define MAX_CLOSED_BYTES (16 * MIB)

enum {
    COMPRESSION_LEVEL = 3,
    /* Larger zstd tables cost more in memory and cache misses than they gain in compression. */
    COMPRESSION_TABLE_LOG = 15,
    COMPRESSION_WINDOW_LOG = 18,
    PLAN_KEYS = 10,
    BODY_KEYS = PLAN_KEYS + 10 + CODE_TABLE_KEYS + WIRE_COLUMN_COUNT,
};

static void open_batch(struct batch_writer *writer)
{
    writer->open = (struct batch_draft){.batch = NEW(struct batch)};
    for (size_t i = 0; i < writer->plan->events.count; i++)
        ARRAY_PUSH(writer->open.batch->samples_by_event, 0);
    memset(writer->last_weights, 0xff, sizeof writer->last_weights);
    writer->last_stack_ends.count = 0;
}

void batch_writer_init(struct batch_writer *writer, const struct plan *plan, struct system *system,
                       struct binaries *binaries)
{
    *writer = (struct batch_writer){.plan = plan, .binaries = binaries};
    code_table_init(&writer->code, plan->host, system, binaries);
    if (!plan->is_imported)
        identities_read_own(&writer->identities);
    writer->compressor = ZSTD_createCCtx();
    ZSTD_CCtx_setParameter(writer->compressor, ZSTD_c_compressionLevel, COMPRESSION_LEVEL);
    ZSTD_CCtx_setParameter(writer->compressor, ZSTD_c_hashLog, COMPRESSION_TABLE_LOG);
    ZSTD_CCtx_setParameter(writer->compressor, ZSTD_c_chainLog, COMPRESSION_TABLE_LOG);
    ZSTD_CCtx_setParameter(writer->compressor, ZSTD_c_windowLog, COMPRESSION_WINDOW_LOG);
    open_batch(writer);
}

static void draft_deinit(struct batch_draft *draft)
{
    batch_destroy(draft->batch);
    for (size_t i = 0; i < WIRE_COLUMN_COUNT; i++)
        buffer_deinit(&draft->columns[i]);
    binary_rows_deinit(&draft->binary_rows);
    buffer_deinit(&draft->head);
}

void batch_writer_deinit(struct batch_writer *writer)
{
    draft_deinit(&writer->open);
    ARRAY_EACH (draft, writer->closed)
        draft_deinit(draft);
    ARRAY_FREE(writer->closed);
    buffer_deinit(&writer->process_table.rows);
    map_deinit(&writer->process_table.row_by_key);
    buffer_deinit(&writer->thread_table.rows);
    map_deinit(&writer->thread_table.row_by_key);
    ARRAY_FREE(writer->last_stack_ends);
    identities_deinit(&writer->identities);
    code_table_deinit(&writer->code);
    ZSTD_freeCCtx(writer->compressor);
}

/* Numbers keys from 0 in the order of their first appearance. Returns whether this key is new. */
static bool number_key(struct map *numbers, struct map_key key, uint32_t *number)
{
    uint64_t *slot = map_slot(numbers, key);
    bool is_new = *slot == 0;
    if (is_new)
        *slot = numbers->count;
    *number = (uint32_t)(*slot - 1);
    return is_new;
}

/* Packs the labels of a process and of its pod. If keys clash, the user's own label is kept. */
static void pack_process_labels(const struct process *process, struct buffer *out)
{
    SCOPED(labels) all = {0};
    if (process->workload.pod && process->labels.list.count + 2 <= WIRE_MAX_LABELS) {
        labels_set(&all, "namespace", process->workload.namespace);
        labels_set(&all, "pod", process->workload.pod);
        if (process->workload.container_name && process->labels.list.count + 3 <= WIRE_MAX_LABELS)
            labels_set(&all, "container_name", process->workload.container_name);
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
        struct inner_pid inner =
            identities_inner_pid(&writer->identities, process->pid, process->instance);
        pack_array(out, inner.pid ? 10 : 8);
        pack_uint(out, process->pid);
        pack_uint(out, process->instance);
        pack_string(out, process->comm);
        pack_string(out, process->exe);
        pack_string(out, process->cgroup);
        pack_string(out, process->workload.service);
        pack_string(out, process->workload.container);
        pack_process_labels(process, out);
        if (inner.pid) {
            pack_uint(out, inner.pid_namespace);
            pack_uint(out, inner.pid);
        }
    }
    return row;
}

static uint32_t thread_row(struct batch_writer *writer, const struct thread *thread,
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
        ARRAY_PUSH(writer->last_stack_ends, 0);
    }
    return row;
}

static inline void put(struct batch_writer *writer, enum wire_column column, uint64_t value)
{
    buffer_append_varint(&writer->open.columns[column], value);
}

static uint32_t user_address(struct batch_writer *writer, const struct process *process,
                             uint64_t runtime_addr, bool is_return)
{
    return code_table_user_address(&writer->code, process,
                                   mappings_find(process->mappings, runtime_addr), runtime_addr,
                                   is_return);
}

static uint64_t tag(uint64_t payload, enum wire_word_kind kind)
{
    return payload * 4 + kind;
}

/* Encodes a code address as its index, and a stack address as its distance from stack_base. */
static inline uint64_t encode_address(struct batch_writer *writer, const struct process *process,
                                      const struct scrubbed_word *word, uint64_t stack_base)
{
    if (word->kind == WIRE_WORD_STACK)
        return tag(zigzag_encode(word->value - stack_base), WIRE_WORD_STACK);
    return tag(code_table_user_address(&writer->code, process, word->mapping, word->value, true),
               WIRE_WORD_CODE);
}

static void put_registers(struct batch_writer *writer, const struct process *process,
                          const struct scrubbed_sample *sample)
{
    uint32_t mask = 0;
    ARRAY_EACH (word, sample->registers.list)
        mask |= UINT32_C(1) << word->position;
    put(writer, WIRE_COLUMN_REGISTERS, mask);
    ARRAY_EACH (word, sample->registers.list) {
        uint64_t encoded = word->value;
        if (word->kind == WIRE_WORD_LITERAL)
            put(writer, WIRE_COLUMN_REGISTERS, tag(0, WIRE_WORD_LITERAL));
        else if (word->kind == WIRE_WORD_SMALL)
            encoded = tag(word->value, WIRE_WORD_SMALL);
        else
            encoded = encode_address(writer, process, word, sample->header.sp);
        put(writer, WIRE_COLUMN_REGISTERS, encoded);
    }
}

/* Writes the words of a stack copy that starts at sp. */
static void put_words(struct batch_writer *writer, struct buffer *column,
                      const struct process *process, const struct scrubbed_words *stack,
                      uint64_t sp, uint64_t word_bytes)
{
    const struct scrubbed_word *words = stack->list.items;
    size_t count = stack->list.count;
    buffer_append_varint(column, count);
    uint8_t *out = buffer_reserve(column, count * 2 * VARINT_MAX_BYTES);
    uint64_t first_addr = (sp + word_bytes - 1) & -word_bytes;
    uint32_t next_position = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t position = words[i].position;
        uint64_t own_addr = first_addr + position * word_bytes;
        out = varint_write(out, position - next_position);
        out = varint_write(out, encode_address(writer, process, &words[i], own_addr));
        next_position = position + 1;
    }
    column->size = (size_t)(out - column->data);
}

static void put_stack(struct batch_writer *writer, const struct process *process,
                      const struct scrubbed_sample *sample, uint64_t *last_end)
{
    const struct scrubbed_header *header = &sample->header;
    uint64_t end = header->sp + header->stack_bytes;
    put(writer, WIRE_COLUMN_STACKS, zigzag_encode(end - *last_end));
    *last_end = end;
    put(writer, WIRE_COLUMN_STACKS, header->stack_bytes);
    put_words(writer, &writer->open.columns[WIRE_COLUMN_STACKS], process, &sample->stack,
              header->sp, header->word_bytes);
}

static void put_branches(struct batch_writer *writer, const struct process *process,
                         const struct scrubbed_sample *sample, bool with_checks)
{
    uint64_t hw_index = sample->header.branch_hw_index;
    put(writer, WIRE_COLUMN_BRANCHES, sample->branches.count);
    put(writer, WIRE_COLUMN_BRANCHES, hw_index < WIRE_MAX_BRANCHES ? hw_index + 1 : 0);
    ARRAY_EACH (branch, sample->branches) {
        put(writer, WIRE_COLUMN_BRANCHES,
            branch->is_in_kernel ? code_table_kernel_address(&writer->code, branch->from)
                                 : user_address(writer, process, branch->from, false));
        if (with_checks)
            put(writer, WIRE_COLUMN_BRANCHES, branch->check);
    }
}

/* Returns the distance from *last_addr to a stack address, as the wire has it, and moves there. */
static uint64_t step_to(uint64_t *last_addr, uint64_t stack_addr, uint32_t word_bytes)
{
    int64_t words = (int64_t)(stack_addr - *last_addr) / word_bytes;
    *last_addr += (uint64_t)words * word_bytes;
    return zigzag_encode((uint64_t)words);
}

static void put_runtime_stack(struct batch_writer *writer, const struct process *process,
                              const struct scrubbed_sample *sample)
{
    const struct scrubbed_header *header = &sample->header;
    const struct scrubbed_stretch *stretch = sample->stretches.items;
    struct buffer *column = &writer->open.columns[WIRE_COLUMN_RUNTIME];
    size_t count = sample->runtime_stack.count;
    bool is_cut = sample->runtime_stack.items[count - 1].value == FUNCTION_TRUNCATED;
    buffer_append_varint(column, 2 * count + is_cut);
    uint32_t word_bytes = header->parts & WIRE_SAMPLE_32_BIT ? 4 : 8;
    uint64_t last_addr = (header->sp + header->stack_bytes) & -(uint64_t)word_bytes;
    ARRAY_EACH (item, sample->runtime_stack) {
        uint64_t payload = 0;
        if (item->kind > WIRE_ITEM_AT_UNKNOWN)
            payload = item->kind - WIRE_ITEM_AT_UNKNOWN;
        else if (item->kind == WIRE_ITEM_AT_STACK)
            payload = step_to(&last_addr, item->value, word_bytes);
        else if (item->language != LANGUAGE_NONE)
            payload =
                code_table_runtime_address(&writer->code, item->language, item->value, item->line);
        else if (item->kind != WIRE_ITEM_AT_UNKNOWN)
            payload = user_address(writer, process, item->code_addr, item->kind == WIRE_ITEM_FRAME);
        buffer_append_varint(column, payload * 4 + MIN(item->kind, WIRE_ITEM_AT_UNKNOWN));
        if (item->kind <= WIRE_ITEM_AT_UNKNOWN)
            continue;

        /* A leaf's address is not a return address, which matters to a JIT function's line. */
        bool is_return = item->code_addr != header->pc && item->code_addr != header->ip;
        buffer_append_varint(
            column,
            item->code_addr ? user_address(writer, process, item->code_addr, is_return) + 1 : 0);
        buffer_append_varint(column,
                             item->value ? step_to(&last_addr, item->value, word_bytes) + 1 : 0);
        if (item->kind == WIRE_ITEM_LEAVE) {
            buffer_append_varint(column,
                                 stretch->header.fp ? stretch->header.fp - last_addr + 1 : 0);
            buffer_append_varint(column, stretch->header.stack_bytes);
            put_words(writer, column, process, &stretch++->stack, last_addr, word_bytes);
        }
    }
}

void batch_writer_add(struct batch_writer *writer, const struct scrubbed_sample *sample,
                      uint32_t event, uint64_t second, const struct thread *thread,
                      enum thread_state state)
{
    const struct scrubbed_header *header = &sample->header;
    const struct process *process = thread->process;
    uint32_t row = thread_row(writer, thread, state);
    writer->code.sample_time_ns = header->time_ns;

    uint32_t ip_index;
    if (header->ip_space == SPACE_USER)
        ip_index = user_address(writer, process, header->ip, false);
    else if (header->ip_space == SPACE_KERNEL)
        ip_index = code_table_kernel_address(&writer->code, header->ip);
    else
        ip_index = code_table_other_kernel_address(&writer->code, header->ip);
    put(writer, WIRE_COLUMN_CHAINS, ip_index);
    put(writer, WIRE_COLUMN_CHAINS, sample->kernel_chain.count);
    ARRAY_EACH (entry, sample->kernel_chain)
        put(writer, WIRE_COLUMN_CHAINS, code_table_kernel_address(&writer->code, *entry));
    if (header->parts & WIRE_SAMPLE_USER_CHAIN) {
        put(writer, WIRE_COLUMN_CHAINS, sample->user_chain.count);
        ARRAY_EACH (entry, sample->user_chain)
            put(writer, WIRE_COLUMN_CHAINS,
                user_address(writer, process, *entry,
                             entry > sample->user_chain.items ||
                                 header->parts & WIRE_SAMPLE_CHAIN_TAIL));
    }
    if (header->parts & WIRE_SAMPLE_USER_PC) {
        uint32_t pc_index = user_address(writer, process, header->pc, false);
        put(writer, WIRE_COLUMN_REGISTERS, pc_index == ip_index ? 0 : pc_index + 1);
    }
    if (header->parts & WIRE_SAMPLE_REGISTERS)
        put_registers(writer, process, sample);
    if (header->parts & WIRE_SAMPLE_STACK)
        put_stack(writer, process, sample, &writer->last_stack_ends.items[row]);
    if (header->parts & WIRE_SAMPLE_RAW)
        buffer_append(&writer->open.columns[WIRE_COLUMN_RAW], sample->raw_stack.at,
                      sample->raw_stack.left);
    if (header->parts & WIRE_SAMPLE_BRANCHES)
        put_branches(writer, process, sample,
                     plan_event_stitches(writer->plan, &writer->plan->events.items[event]));
    if (header->parts & WIRE_SAMPLE_RUNTIME)
        put_runtime_stack(writer, process, sample);

    uint64_t weight = MIN(header->weight, WIRE_MAX_WEIGHT);
    put(writer, WIRE_COLUMN_HEADS, row);
    put(writer, WIRE_COLUMN_HEADS, event);
    put(writer, WIRE_COLUMN_HEADS, second);
    put(writer, WIRE_COLUMN_HEADS, header->parts);
    put(writer, WIRE_COLUMN_HEADS, weight == writer->last_weights[event] ? 0 : weight + 1);
    writer->last_weights[event] = weight;
    writer->open.batch->sample_count++;
    writer->open.batch->samples_by_event.items[event]++;
}

static size_t draft_bytes(const struct batch_draft *draft)
{
    size_t bytes = draft->head.size + draft->binary_rows.bytes;
    for (size_t i = 0; i < WIRE_COLUMN_COUNT; i++)
        bytes += draft->columns[i].size;
    return bytes;
}

size_t batch_writer_bytes(const struct batch_writer *writer)
{
    return writer->process_table.rows.size + writer->thread_table.rows.size +
           code_table_bytes(&writer->code) + draft_bytes(&writer->open);
}

static void pack_plan(struct buffer *out, const struct plan *plan, const uint32_t *boosted_hz)
{
    pack_string_field(out, "host", plan->host);
    pack_string_field(out, "arch", plan->arch);
    pack_string_field(out, "kernel", plan->kernel);
    pack_string_field(out, "cpu_model", plan->cpu_model);
    pack_string_field(out, "os", plan->distribution);
    pack_uint_field(out, "cpus", plan->cpu_count);
    pack_string_field(out, "agent_version", FARSTACK_VERSION);
    pack_bool_field(out, "imported", plan->is_imported);
    pack_string(out, "labels");
    labels_pack(&plan->labels, out);
    pack_string(out, "events");
    pack_array(out, plan->events.count);
    ARRAY_EACH (event, plan->events) {
        bool is_user_only = !plan->is_imported && !event->is_offcpu && event->attr.exclude_kernel;
        pack_array(out, 5);
        pack_string(out, event->name);
        pack_uint(out, event->method);
        uint64_t hz = MAX(event->attr.sample_freq, boosted_hz[event - plan->events.items]);
        pack_uint(out, event->attr.freq ? hz : 0);
        pack_uint(out, (event->attr.precise_ip ? WIRE_EVENT_PRECISE : 0) |
                           (is_user_only ? WIRE_EVENT_USER_ONLY : 0) |
                           (plan_event_has_taken_branches(event) ? WIRE_EVENT_TAKEN_BRANCHES : 0) |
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

static void pack_scope(const struct batch_writer *writer, struct buffer *out)
{
    const char *cgroup = writer->plan->target_cgroup;
    pack_string(out, "scope");
    pack_array(out, cgroup ? 3 : 2);
    pack_uint(out, writer->identities.boot);
    pack_uint(out, writer->identities.pid_namespace);
    if (cgroup)
        pack_string(out, cgroup);
}

void batch_writer_close(struct batch_writer *writer, int64_t start_ms, int64_t end_ms)
{
    struct batch *batch = writer->open.batch;
    int64_t start_s = start_ms / 1000, end_s = (end_ms + 999) / 1000;
    batch->start_s = start_s;
    batch->plan_keys = PLAN_KEYS;
    pack_plan(&batch->plan, writer->plan, writer->boosted_hz);
    memset(writer->boosted_hz, 0, sizeof writer->boosted_hz);

    struct buffer *head = &writer->open.head;
    pack_map(head, BODY_KEYS + (writer->origins ? ORIGINS_KEYS : 1));
    if (writer->origins)
        origins_close_batch(writer->origins, &batch->losses, head);
    else
        pack_scope(writer, head);
    buffer_append(head, batch->plan.data, batch->plan.size);
    pack_int_field(head, "start", start_s);
    pack_int_field(head, "seconds", end_s - start_s);
    pack_int_field(head, "head_ms", start_ms % 1000);
    pack_int_field(head, "tail_ms", end_s * 1000 - end_ms);
    pack_uint_field(head, "count", batch->sample_count);
    pack_bool_field(head, "whole_host", writer->plan->is_whole_host);
    pack_bool_field(head, "last", writer->is_finishing);
    losses_pack(&batch->losses, head);
    move_table(head, "processes", &writer->process_table);
    move_table(head, "threads", &writer->thread_table);
    writer->open.binary_rows =
        code_table_close(&writer->code, batch, &writer->open.columns[WIRE_COLUMN_ADDRESSES], head);

    writer->open.deadline_ms = clock_monotonic_ms() + HASH_TIMEOUT_MS;
    writer->closed_bytes += draft_bytes(&writer->open);
    ARRAY_PUSH(writer->closed, writer->open);
    open_batch(writer);
}

/* Compresses the encoded tables (draft->head) and the columns of samples into the batch's body. The
 * columns are too large to copy, so each is passed as a separate piece, after its map key. */
static void compress_body(ZSTD_CCtx *compressor, struct batch_draft *draft)
{
    struct buffer *head = &draft->head, *body = &draft->batch->body;
    size_t starts[WIRE_COLUMN_COUNT + 1] = {0};
    for (size_t i = 0; i < WIRE_COLUMN_COUNT; i++) {
        pack_string(head, wire_column_names[i]);
        pack_bytes_header(head, draft->columns[i].size);
        starts[i + 1] = head->size;
    }
    struct cursor pieces[2 * WIRE_COLUMN_COUNT];
    for (size_t i = 0; i < WIRE_COLUMN_COUNT; i++) {
        pieces[2 * i] = cursor_over(head->data + starts[i], starts[i + 1] - starts[i]);
        pieces[2 * i + 1] = cursor_over(draft->columns[i].data, draft->columns[i].size);
    }
    wire_compress_pieces(compressor, pieces, COUNT_OF(pieces), body);
    /* The batch may wait a long time to be sent, so its buffer is shrunk to fit. */
    body->data = memory_resize(body->data, body->size, 1);
    body->capacity = body->size;
}

/* Returns whether the oldest closed batch should go on waiting for one of its files to be
 * hashed. */
static bool must_wait(const struct batch_writer *writer, bool may_block)
{
    const struct batch_draft *oldest = &writer->closed.items[0];
    ARRAY_EACH (binary, oldest->batch->binaries) {
        if ((*binary)->id_state != BINARY_ID_HASHING)
            continue;
        if (!may_block)
            return writer->closed_bytes <= MAX_CLOSED_BYTES &&
                   clock_monotonic_ms() < oldest->deadline_ms;
        binaries_wait_for_hash(writer->binaries, *binary, oldest->deadline_ms);
    }
    return false;
}

struct batch *batch_writer_seal(struct batch_writer *writer, bool may_block)
{
    if (writer->closed.count == 0 || must_wait(writer, may_block))
        return NULL;
    struct batch_draft draft = writer->closed.items[0];
    writer->closed.count--;
    memmove(writer->closed.items, writer->closed.items + 1, writer->closed.count * sizeof draft);
    writer->closed_bytes -= draft_bytes(&draft);

    binary_rows_pack(&draft.binary_rows, writer->binaries, &draft.head);
    compress_body(writer->compressor, &draft);
    /* The batch that is being filled reuses these buffers, unless it has already allocated some. */
    for (size_t i = 0; i < WIRE_COLUMN_COUNT; i++)
        if (!writer->open.columns[i].data)
            writer->open.columns[i] =
                (struct buffer){TAKE(draft.columns[i].data), .capacity = draft.columns[i].capacity};
    struct batch *batch = TAKE(draft.batch);
    draft_deinit(&draft);
    return batch;
}
