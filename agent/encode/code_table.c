#include "agent/encode/code_table.h"

#include "agent/runtimes/python_trampolines.h"
#include "shared/wire/framing.h"

enum {
    ROW_OVERHEAD_BYTES = 8, /* What an encoded row takes beside its id and name. */
    ADDRESS_BYTES = 4,      /* What an encoded address usually takes. */
};

struct binary_row {
    struct binary *binary; /* NULL for code that has nothing to upload. */
    enum code_kind kind;
    char *name;
    char *file, *symbol;      /* Only a runtime's function has these, and either may be NULL. */
    struct map_key id_source; /* If binary is NULL, any id that is needed is made from this. */
    bool is_available;        /* The agent can upload the file if the collector requests it. */
    bool needs_hash;          /* Its id was not final when the row was added. */
};

struct table_address {
    uint64_t offset;
    uint32_t row;
};

struct unnamed_address {
    struct jit_address address;
    uint32_t index;
    bool is_trampoline;
};

/* A group and an identity form the key of a binary_row. In most groups below, the identity is a
 * pointer to a struct binary. Other code is grouped by its kind, and is identified by the hash of a
 * function's description or by a process's instance. */
enum {
    GROUP_BINARIES = CODE_KIND_COUNT,
    GROUP_RUNTIMES, /* Only addresses are in this group. Their identity is the key of a function. */
    GROUP_TRAMPOLINES,  /* Anonymous memory again, with the unwind table of Python's trampolines. */
    GROUP_LATE_SYMBOLS, /* The rows that offer_symbols adds. No address refers to them. */
};

void code_table_init(struct code_table *table, const char *host, struct system *system,
                     struct binaries *binaries)
{
    *table = (struct code_table){.system = system, .binaries = binaries};
    table->jit = (struct jit){.system = system, .binaries = binaries};
    table->host = map_key_of_string(host);
}

void binary_rows_deinit(struct binary_rows *rows)
{
    ARRAY_EACH (row, rows->list) {
        binary_release(row->binary);
        free(row->name);
        free(row->file);
        free(row->symbol);
    }
    ARRAY_FREE(rows->list);
}

void code_table_deinit(struct code_table *table)
{
    jit_deinit(&table->jit);
    code_index_deinit(&table->kernel_functions.index);
    binary_rows_deinit(&table->rows);
    map_deinit(&table->row_by_key);
    for (size_t i = 0; i < COUNT_OF(table->address_indexes); i++)
        map_deinit(&table->address_indexes[i]);
    ARRAY_FREE(table->addresses);
    ARRAY_FREE(table->unnamed);
    buffer_deinit(&table->functions);
}

/* Sets *number to the row with this key. Returns the row if it is new, and otherwise NULL. */
static struct binary_row *add_row(struct code_table *table, struct map_key key, enum code_kind kind,
                                  const char *name, uint32_t *number)
{
    struct binary_rows *rows = &table->rows;
    uint64_t *slot = map_slot(&table->row_by_key, key);
    bool is_new = *slot == 0;
    if (is_new) {
        ARRAY_PUSH(rows->list, (struct binary_row){.kind = kind, .name = string_copy(name)});
        *slot = rows->list.count;
        rows->bytes += ROW_OVERHEAD_BYTES + strlen(name) +
                       (code_kind_has(kind, CODE_HAS_ID) ? sizeof(struct map_key) : 0);
    }
    *number = (uint32_t)(*slot - 1);
    return is_new ? &rows->list.items[*number] : NULL;
}

static uint32_t binary_row(struct code_table *table, unsigned group, struct binary *binary)
{
    uint32_t number;
    struct binary_row *row =
        add_row(table, MAP_KEY(group, (uintptr_t)binary), binary->kind, binary->name, &number);
    if (row) {
        row->binary = binary_hold(binary);
        row->needs_hash = binary->id_state == BINARY_ID_HASHING;
        row->is_available = binaries_announce(table->binaries, binary);
    }
    return number;
}

static void add_function(struct code_table *table, uint32_t row, const struct jit_code *code)
{
    pack_array(&table->functions, 5);
    pack_uint(&table->functions, row);
    pack_string(&table->functions, code->file);
    pack_uint(&table->functions, code->line);
    pack_uint(&table->functions, code->elf_machine);
    pack_bytes(&table->functions, code->eh_frame.at, code->eh_frame.left);
    table->function_count++;
}

/* A function has a row for each of its lines that a sample refers to. */
static uint32_t jit_function_row(struct code_table *table, const struct jit_code *code)
{
    uint32_t number;
    if (add_row(table, MAP_KEY(CODE_JIT_FUNCTION, code->hash), CODE_JIT_FUNCTION, code->name,
                &number) &&
        (code->line || code->eh_frame.left))
        add_function(table, number, code);
    return number;
}

static uint32_t trampolines_row(struct code_table *table, struct binary *memory)
{
    size_t known_count = table->rows.list.count;
    uint32_t number = binary_row(table, GROUP_TRAMPOLINES, memory);
    if (table->rows.list.count > known_count) {
        struct jit_code code = {.file = ""};
        python_trampoline_set_table(&code);
        add_function(table, number, &code);
    }
    return number;
}

/* Sets *index to a code address's number in the batch. If the address is new, this adds it, and
 * returns its entry for the caller to set the row. Otherwise it returns NULL. */
static inline struct table_address *add_address(struct code_table *table, unsigned group,
                                                uint64_t identity, uint64_t offset, uint32_t *index)
{
    uint64_t *slot = map_slot(&table->address_indexes[group], MAP_KEY(identity, offset));
    bool is_new = *slot == 0;
    if (is_new) {
        ARRAY_PUSH(table->addresses, (struct table_address){.offset = offset});
        *slot = table->addresses.count;
    }
    *index = (uint32_t)(*slot - 1);
    return is_new ? &table->addresses.items[*index] : NULL;
}

static inline uint32_t binary_address(struct code_table *table, struct binary *binary,
                                      uint64_t offset)
{
    uint32_t index;
    struct table_address *added =
        add_address(table, GROUP_BINARIES, (uintptr_t)binary, offset, &index);
    if (added)
        added->row = binary_row(table, GROUP_BINARIES, binary);
    return index;
}

/* Takes an address in code that has only a name. */
static uint32_t named_address(struct code_table *table, enum code_kind kind, uint64_t identity,
                              const char *name, uint64_t offset)
{
    uint32_t index;
    struct table_address *added = add_address(table, kind, identity, offset, &index);
    if (added)
        add_row(table, MAP_KEY(kind, identity), kind, name, &added->row);
    return index;
}

static uint32_t generated_address(struct code_table *table, const struct process *process,
                                  uint64_t runtime_addr, bool is_return)
{
    struct jit_address address = {process->pid, is_return, process->instance, runtime_addr,
                                  table->sample_time_ns};
    struct jit_code code;
    uint32_t index;
    if (system_is_live(table->system) && jit_find(&table->jit, &address, &code)) {
        struct table_address *added =
            add_address(table, CODE_JIT_FUNCTION, code.hash, runtime_addr - code.start, &index);
        if (added)
            added->row = jit_function_row(table, &code);
    } else if (add_address(table, CODE_ANONYMOUS, process->instance, runtime_addr, &index)) {
        bool is_trampoline = jit_is_trampoline(&table->jit, &address);
        ARRAY_PUSH(table->unnamed, (struct unnamed_address){address, index, is_trampoline});
    }
    return index;
}

uint32_t code_table_user_address(struct code_table *table, const struct process *process,
                                 const struct mapping *mapping, uint64_t runtime_addr,
                                 bool is_return)
{
    if (!mapping)
        return named_address(table, CODE_UNKNOWN, 0, "[unknown]", runtime_addr);
    if (!mapping->binary)
        return generated_address(table, process, runtime_addr, is_return);
    return binary_address(table, mapping->binary,
                          runtime_addr - mapping->start + mapping->file_offset);
}

uint32_t code_table_other_kernel_address(struct code_table *table, uint64_t runtime_addr)
{
    const struct code_function *function =
        kernel_functions_find(&table->kernel_functions, table->system, runtime_addr);
    if (!function)
        return named_address(table, CODE_UNKNOWN_KERNEL, 0, "[unknown]", runtime_addr);
    return named_address(table, CODE_KERNEL_FUNCTION, function->name->hash, function->name->text,
                         runtime_addr - function->start);
}

uint32_t code_table_kernel_address(struct code_table *table, uint64_t runtime_addr)
{
    struct system *system = table->system;
    uint64_t offset = runtime_addr;
    struct binary *binary =
        system->find_kernel_code ? system->find_kernel_code(system, runtime_addr, &offset) : NULL;
    return binary ? binary_address(table, binary, offset)
                  : code_table_other_kernel_address(table, offset);
}

static uint32_t runtime_function_row(struct code_table *table, enum code_kind kind, uint64_t key)
{
    const struct runtime_function *function =
        functions_find(runtimes_functions(table->runtimes), key);
    const char *name = key == FUNCTION_TRUNCATED ? "[truncated]" : "[unknown]";
    uint32_t number;
    if (function && function->is_stub)
        kind = CODE_JIT_FUNCTION;
    struct binary_row *row =
        add_row(table, MAP_KEY(kind, key), kind, function ? function->name : name, &number);
    if (!row || !function || function->is_stub)
        return number;
    row->file = function->file ? string_copy(function->file) : NULL;
    row->symbol = function->symbol ? string_copy(function->symbol) : NULL;
    table->rows.bytes += strlen(row->file ?: "") + strlen(row->symbol ?: "");
    return number;
}

uint32_t code_table_runtime_address(struct code_table *table, enum language language, uint64_t key,
                                    uint32_t line)
{
    uint32_t index;
    struct table_address *added =
        add_address(table, GROUP_RUNTIMES, key, (uint64_t)language << 32 | line, &index);
    if (added)
        *added = (struct table_address){
            line, runtime_function_row(table, code_kind_of_language(language), key)};
    return index;
}

size_t code_table_bytes(const struct code_table *table)
{
    return table->rows.bytes + table->functions.size + table->addresses.count * ADDRESS_BYTES;
}

/* Gives a row to an address that had no name when it was sampled. Runtimes buffer what they write,
 * so it may have one by now. */
static void place_unnamed(struct code_table *table, const struct unnamed_address *unnamed)
{
    const struct jit_address *address = &unnamed->address;
    struct table_address *entry = &table->addresses.items[unnamed->index];
    struct jit_code code;
    struct binary *memory;
    if (jit_find_late(&table->jit, address, &code, &memory)) {
        *entry = (struct table_address){entry->offset - code.start, jit_function_row(table, &code)};
    } else if (memory && unnamed->is_trampoline) {
        entry->row = trampolines_row(table, memory);
    } else if (memory) {
        entry->row = binary_row(table, GROUP_BINARIES, memory);
    } else {
        struct binary_row *row = add_row(table, MAP_KEY(CODE_ANONYMOUS, address->instance),
                                         CODE_ANONYMOUS, "[anon]", &entry->row);
        if (row)
            row->id_source =
                MAP_KEY(table->host.high ^ address->pid, table->host.low ^ address->instance);
    }
}

/* Tells the collector that it can now request symbols for a process's JIT code. */
static void offer_symbols(void *context, struct binary *memory)
{
    binary_row(context, GROUP_LATE_SYMBOLS, memory);
}

struct numbered_row {
    struct binary_row row;
    uint32_t number;
};

static int compare_by_file(const void *left, const void *right)
{
    const struct binary_row *a = left, *b = right;
    int order = strcmp(a->file ?: "", b->file ?: "");
    return order ? order : strcmp(a->name, b->name);
}

static void add_runtime_function(struct code_table *table, uint32_t number,
                                 const struct binary_row *row)
{
    pack_array(&table->functions, row->symbol ? 6 : 2);
    pack_uint(&table->functions, number);
    pack_string(&table->functions, row->file);
    if (row->symbol) {
        for (size_t i = 0; i < 3; i++) /* The line and the unwind table are for JIT code. */
            pack_string(&table->functions, NULL);
        pack_string(&table->functions, row->symbol);
    }
    table->function_count++;
}

/* Sorts the rows of runtimes' functions among themselves, and gives them their rows of `functions`.
 * Each file is then sent once, and similar names compress well. */
static void sort_runtime_functions(struct code_table *table)
{
    struct binary_row *rows = table->rows.list.items;
    uint32_t row_count = (uint32_t)table->rows.list.count;
    ARRAY(struct numbered_row) sorted = {0};
    for (uint32_t i = 0; i < row_count; i++)
        if (code_kind_has(rows[i].kind, CODE_IS_RUNTIME))
            ARRAY_PUSH(sorted, (struct numbered_row){rows[i], i});
    if (sorted.count == 0)
        return;
    qsort(sorted.items, sorted.count, sizeof *sorted.items, compare_by_file);

    AUTO_FREE uint32_t *new_numbers = memory_resize(NULL, row_count, sizeof *new_numbers);
    const struct numbered_row *next = sorted.items;
    const char *last_file = "";
    for (uint32_t i = 0; i < row_count; i++) {
        if (!code_kind_has(rows[i].kind, CODE_IS_RUNTIME)) {
            new_numbers[i] = i;
            continue;
        }
        rows[i] = next->row;
        new_numbers[next++->number] = i;
        const char *file = rows[i].file ?: "";
        if (rows[i].symbol || strcmp(file, last_file) != 0)
            add_runtime_function(table, i, &rows[i]);
        last_file = file;
    }
    ARRAY_FREE(sorted);
    ARRAY_EACH (address, table->addresses)
        address->row = new_numbers[address->row];
}

struct binary_rows code_table_close(struct code_table *table, struct batch *batch,
                                    struct buffer *addresses, struct buffer *head)
{
    jit_offer_late_names(&table->jit, offer_symbols, table);
    ARRAY_EACH (unnamed, table->unnamed)
        place_unnamed(table, unnamed);
    jit_forget_ended(&table->jit);
    sort_runtime_functions(table);

    ARRAY_EACH (address, table->addresses) {
        buffer_append_varint(addresses, address->row);
        buffer_append_varint(addresses, address->offset);
    }
    pack_string(head, "functions");
    pack_array(head, table->function_count);
    buffer_append(head, table->functions.data, table->functions.size);
    runtimes_pack_report(table->runtimes, head);
    struct binary_rows rows = table->rows;
    ARRAY_EACH (row, rows.list)
        if (row->binary)
            ARRAY_PUSH(batch->binaries, binary_hold(row->binary));

    table->rows = (struct binary_rows){0};
    table->addresses.count = table->unnamed.count = 0;
    table->functions.size = table->function_count = 0;
    map_clear(&table->row_by_key);
    for (size_t i = 0; i < COUNT_OF(table->address_indexes); i++)
        map_clear(&table->address_indexes[i]);
    return rows;
}

void binary_rows_pack(struct binary_rows *rows, struct binaries *binaries, struct buffer *out)
{
    pack_string(out, "binaries");
    pack_array(out, rows->list.count);
    ARRAY_EACH (row, rows->list) {
        /* The hash may finish at any moment. Availability is checked before the id is read, so that
         * the batch never offers a file under a made-up id. */
        if (row->needs_hash)
            row->is_available = binaries_announce(binaries, row->binary);
        struct binary_id id = {0};
        if (row->binary)
            id = binary_current_id(row->binary);
        else if (code_kind_has(row->kind, CODE_HAS_ID))
            id = binary_id_from_key(row->id_source);
        pack_array(out, id.fingerprint ? 5 : 4);
        pack_uint(out, row->kind);
        pack_bytes(out, id.bytes, id.size);
        pack_string(out, row->name);
        pack_bool(out, row->is_available);
        if (id.fingerprint)
            pack_uint(out, id.fingerprint);
    }
}
