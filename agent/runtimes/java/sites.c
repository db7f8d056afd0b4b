/* An nmethod has a sorted table of places (PcDesc). Each points to a scope, which names a method
 * and a bytecode, and points to the scope into which that method was inlined.
 *
 * By default only calls and safepoints have a place. For another instruction, the next place often
 * belongs to an inlined method that has not even begun. So such an instruction gets only the
 * methods that the places on both sides of it share, unless it is in a loop with one of them. With
 * -XX:+DebugNonSafepoints, each place describes all the instructions since the one before. */
#include "agent/runtimes/java/sites.h"

#include "agent/runtimes/java/block_cache.h"
#include "agent/runtimes/java/compressed.h"
#include "agent/runtimes/java/vm_structs.h"

enum {
    MAX_SCOPES = 128,
    MAX_SCOPE_BYTES = 30,
    MAX_STUB_NAME_BYTES = 80,
    MAX_LOOP_BYTES = 2048,
    /* The jump that closes a loop is at most this far from the loop's safepoint poll. */
    MAX_POLL_DISTANCE = 64,
    /* How many places are looked at to see whether any of them is not a safepoint. */
    PROBED_PLACES = 8,
    KNOWN_METHODS = 8192,
};

/* A method that has been read. Its class stays loaded while the nmethod in which it was seen
 * exists, so until then its address means the same function. */
struct known_method {
    uint64_t tag; /* A hash of the process and the address. */
    uint64_t function, nmethod_addr, nmethod_identity;
};

struct nmethod {
    struct site_reader *reader;
    struct process_memory *memory; /* It goes through a block_cache. */
    const struct java_layout *layout;
    const struct java_details *details;
    uint64_t method_addr, code_addr, places_addr, scopes_addr, metadata_addr;
    size_t place_count;
};

struct place {
    int32_t pc_offset;
    uint32_t scope;
};

/* The methods at a place, innermost first. */
struct scopes {
    struct scope {
        uint32_t method_index, bytecode_index;
    } items[MAX_SCOPES];
    size_t count;
    bool has_values; /* It says where variables are, as only a safepoint does. */
};

static void read_nmethod(struct nmethod *nmethod, uint64_t blob)
{
    struct process_memory *memory = nmethod->memory;
    const struct java_details *details = nmethod->details;
    nmethod->method_addr = vm_read(memory, blob + nmethod->layout->nmethod_method, 8);
    nmethod->code_addr = details->blob_code_pointer != JAVA_ABSENT
                             ? vm_read(memory, blob + details->blob_code_pointer, 8)
                             : blob + vm_read(memory, blob + details->blob_code_offset, 4);
    bool is_inside = details->nmethod_form == JAVA_ALL_INSIDE;
    uint64_t base = is_inside ? blob : vm_read(memory, blob + details->nmethod_immutable_data, 8);
    nmethod->places_addr = base + vm_read(memory, blob + details->nmethod_places_offset, 4);
    nmethod->scopes_addr = details->nmethod_scopes_pointer != JAVA_ABSENT
                               ? vm_read(memory, blob + details->nmethod_scopes_pointer, 8)
                               : base + vm_read(memory, blob + details->nmethod_scopes_offset, 4);
    uint64_t places_end = nmethod->scopes_addr;
    if (is_inside) {
        places_end = blob + vm_read(memory, blob + details->nmethod_dependencies_offset, 4);
        nmethod->metadata_addr = blob + vm_read(memory, blob + details->nmethod_metadata_offset, 4);
    } else if (details->nmethod_form == JAVA_SCOPES_OUTSIDE) {
        nmethod->metadata_addr = blob + vm_read(memory, blob + details->blob_data_offset, 4) +
                                 vm_read(memory, blob + details->nmethod_metadata_offset, 2);
    } else {
        nmethod->metadata_addr = vm_read(memory, blob + details->blob_mutable_data, 8) +
                                 vm_read(memory, blob + details->blob_relocation_size, 4);
    }
    if (places_end > nmethod->places_addr && details->place_bytes > 0)
        nmethod->place_count = (uint32_t)(places_end - nmethod->places_addr) / details->place_bytes;
}

static struct place read_place(const struct nmethod *nmethod, size_t index)
{
    const struct java_details *details = nmethod->details;
    struct process_memory *memory = nmethod->memory;
    uint8_t bytes[16];
    if (index >= nmethod->place_count ||
        !memory->read(memory, nmethod->places_addr + index * details->place_bytes, bytes,
                      sizeof bytes))
        return (struct place){INT32_MAX};
    struct cursor pc = cursor_from(cursor_over(bytes, sizeof bytes), details->place_pc_offset);
    struct cursor scope = cursor_from(cursor_over(bytes, sizeof bytes), details->place_scope);
    return (struct place){(int32_t)cursor_u32(&pc), cursor_u32(&scope)};
}

/* Returns the index of the first place at or after an offset. */
static size_t find_place(const struct nmethod *nmethod, int64_t pc_offset)
{
    size_t low = 0, high = nmethod->place_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (read_place(nmethod, middle).pc_offset < pc_offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Leaves the list empty if the place has no scope, or if its scopes make no sense. */
static void read_scopes(const struct nmethod *nmethod, struct place place, struct scopes *out)
{
    struct process_memory *memory = nmethod->memory;
    uint32_t excluded_bytes = nmethod->layout->excluded_bytes;
    out->count = out->has_values = 0;
    for (uint32_t offset = place.scope; offset != 0;) {
        uint8_t bytes[MAX_SCOPE_BYTES];
        if (out->count == MAX_SCOPES ||
            !memory->read(memory, nmethod->scopes_addr + offset, bytes, sizeof bytes)) {
            out->count = 0;
            return;
        }
        struct cursor record = cursor_over(bytes, sizeof bytes);
        struct scope *scope = &out->items[out->count++];
        offset = java_read_unsigned(&record, excluded_bytes);
        scope->method_index = java_read_unsigned(&record, excluded_bytes);
        /* The index is stored plus one, and -1 stands for the method's entry. */
        uint32_t stored_index = java_read_unsigned(&record, excluded_bytes);
        scope->bytecode_index = MAX(stored_index, 1) - 1;
        for (int list = 0; list < 3; list++) /* Locals, operands and monitors. */
            out->has_values |= java_read_unsigned(&record, excluded_bytes) != 0;
    }
}

static bool describes_all_instructions(const struct nmethod *nmethod, size_t index)
{
    size_t first = index > PROBED_PLACES / 2 ? index - PROBED_PLACES / 2 : 0;
    for (size_t i = first; i < first + PROBED_PLACES; i++) {
        struct scopes scopes;
        read_scopes(nmethod, read_place(nmethod, i), &scopes);
        if (scopes.count > 0 && !scopes.has_values)
            return true;
    }
    return false;
}

/* Returns the target of the jump that these bytes may begin with, relative to them, or 0. */
static int64_t jump_distance(struct cursor code)
{
    uint8_t opcode = cursor_u8(&code);
    if (opcode == 0xeb || opcode >> 4 == 7)
        return 2 + (int8_t)cursor_u8(&code);
    if (opcode == 0xe9)
        return 5 + (int64_t)(int32_t)cursor_u32(&code);
    if (opcode == 0x0f && cursor_u8(&code) >> 4 == 8)
        return 6 + (int64_t)(int32_t)cursor_u32(&code);
    return 0;
}

/* Returns whether a place is a safepoint poll, and its loop also holds an instruction. The poll is
 * near one of the loop's two ends. */
static bool shares_loop(const struct nmethod *nmethod, struct place poll, int64_t pc_offset)
{
    struct process_memory *memory = nmethod->memory;
    uint8_t code[MAX_LOOP_BYTES];
    if (poll.scope == 0)
        return false;
    uint64_t start = vm_read(memory, nmethod->code_addr + (uint64_t)poll.pc_offset, 2);
    bool is_test = (uint8_t)start == 0x85 || start == 0x8541;
    int64_t first = MIN(poll.pc_offset, pc_offset), last = MAX(poll.pc_offset, pc_offset);
    size_t size = poll.pc_offset > pc_offset ? MAX_POLL_DISTANCE : MAX_LOOP_BYTES;
    if (!is_test || !memory->read(memory, nmethod->code_addr + (uint64_t)last, code, size))
        return false;
    for (size_t i = 0; i < size; i++) {
        int64_t at = last + (int64_t)i;
        int64_t target = at + jump_distance(cursor_over(code + i, size - i));
        if (target < at && target <= first && target >= 0 &&
            MIN(at - poll.pc_offset, poll.pc_offset - target) <= MAX_POLL_DISTANCE)
            return true;
    }
    return false;
}

/* Drops the inner scopes that the other list does not have. */
static void keep_shared_scopes(struct scopes *scopes, const struct scopes *other)
{
    size_t kept = 0;
    while (kept < MIN(scopes->count, other->count)) {
        struct scope mine = scopes->items[scopes->count - 1 - kept];
        struct scope theirs = other->items[other->count - 1 - kept];
        if (mine.method_index != theirs.method_index)
            break;
        kept++;
        if (mine.bytecode_index != theirs.bytecode_index)
            break;
    }
    kept = MIN(MAX(kept, 1), scopes->count);
    memmove(scopes->items, scopes->items + scopes->count - kept, kept * sizeof *scopes->items);
    scopes->count = kept;
}

static void find_scopes(const struct nmethod *nmethod, const struct walk_frame *site,
                        struct scopes *out)
{
    int64_t pc_offset = (int32_t)(site->function_addr + site->position - nmethod->code_addr);
    bool is_call = site->variant == JAVA_SITE_CALL;
    size_t index = find_place(nmethod, is_call ? pc_offset : pc_offset + 1);
    struct place next = read_place(nmethod, index), previous = read_place(nmethod, index - 1);
    read_scopes(nmethod, next, out);
    if (is_call && next.pc_offset == pc_offset)
        return;
    struct scopes before = {0};
    if (site->variant != JAVA_SITE_NO_FRAME) {
        if (describes_all_instructions(nmethod, index) || shares_loop(nmethod, next, pc_offset))
            return;
        read_scopes(nmethod, previous, &before);
        if (previous.pc_offset == pc_offset || shares_loop(nmethod, previous, pc_offset)) {
            *out = before;
            return;
        }
    }
    keep_shared_scopes(out, &before);
}

static bool has_nmethod(const struct site_reader *reader, struct process_memory *memory,
                        uint64_t blob, uint64_t identity)
{
    const struct java_layout *layout = (const struct java_layout *)reader->target->layout;
    const struct java_details *details = (const struct java_details *)reader->build->details;
    uint32_t compile_id = (uint32_t)vm_read(memory, blob + layout->nmethod_compile_id, 4);
    uint64_t method_addr = vm_read(memory, blob + layout->nmethod_method, 8);
    return vm_read(memory, blob - layout->block_bytes + details->block_is_used, 1) && method_addr &&
           java_nmethod_identity(compile_id, method_addr) == identity;
}

/* Returns the function of a Method that the site's nmethod refers to. */
static uint64_t find_function(const struct nmethod *nmethod, const struct walk_frame *site,
                              uint64_t method_addr)
{
    struct site_reader *reader = nmethod->reader;
    if (!*reader->state)
        *reader->state = NEW_ARRAY(struct known_method, KNOWN_METHODS);
    uint64_t tag = hash_word(hash_word(reader->target->id + reader->pid) ^ method_addr);
    struct known_method *known = (struct known_method *)*reader->state + tag % KNOWN_METHODS;
    if (known->tag != tag || !functions_find(reader->functions, known->function) ||
        !has_nmethod(reader, nmethod->memory, known->nmethod_addr, known->nmethod_identity)) {
        struct walk_frame frame = {.function_addr = method_addr};
        *known = (struct known_method){tag, reader->read_call(reader, &frame).function,
                                       site->function_addr, site->owner_addr};
    }
    return known->function;
}

static bool name_compiled(struct site_reader *reader, const struct walk_frame *site,
                          struct runtime_function *out)
{
    struct block_cache cache;
    block_cache_init(&cache, reader->memory);
    struct nmethod nmethod = {reader, &cache.memory,
                              (const struct java_layout *)reader->target->layout,
                              (const struct java_details *)reader->build->details};
    if (!has_nmethod(reader, &cache.memory, site->function_addr, site->owner_addr))
        return false;
    read_nmethod(&nmethod, site->function_addr);
    struct scopes scopes;
    find_scopes(&nmethod, site, &scopes);
    uint64_t method_addr = nmethod.method_addr;
    for (const struct scope *scope = scopes.items; scope < scopes.items + scopes.count; scope++) {
        uint64_t slot = nmethod.metadata_addr + ((uint64_t)scope->method_index - 1) * 8;
        method_addr = vm_read(&cache.memory, slot, 8);
        struct runtime_call call = {find_function(&nmethod, site, method_addr)};
        const struct runtime_function *function = functions_find(reader->functions, call.function);
        call.line = function ? runtime_function_line(function, scope->bytecode_index) : 0;
        ARRAY_PUSH(out->calls, call);
    }
    if (scopes.count == 0)
        ARRAY_PUSH(out->calls, (struct runtime_call){find_function(&nmethod, site, method_addr)});
    /* If the nmethod is still there, all that was read belongs to it. */
    block_cache_init(&cache, reader->memory);
    return method_addr == nmethod.method_addr &&
           has_nmethod(reader, &cache.memory, site->function_addr, site->owner_addr);
}

static bool name_stub(struct site_reader *reader, const struct walk_frame *site,
                      struct runtime_function *out)
{
    const struct java_layout *layout = (const struct java_layout *)reader->target->layout;
    uint64_t blob = site->function_addr;
    char name[MAX_STUB_NAME_BYTES] = "frozen frames";
    if (site->variant == JAVA_SITE_STUB) {
        bool is_named = (site->position && vm_structs_name_routine(reader, blob + site->position,
                                                                   name, sizeof name)) ||
                        vm_read_name(reader->memory, site->owner_addr, name, sizeof name);
        if (!is_named || vm_read(reader->memory, blob + layout->blob_name, 8) != site->owner_addr)
            return false;
    }
    SCOPED(runtime_function) stub = {.name = string_copy(name + (*name == '_')), .is_stub = true};
    ARRAY_PUSH(out->calls, (struct runtime_call){reader->keep_function(reader, &stub)});
    return true;
}

bool java_name_site(struct site_reader *reader, const struct walk_frame *site,
                    struct runtime_function *out)
{
    if (site->variant >= JAVA_SITE_STUB ? name_stub(reader, site, out)
                                        : name_compiled(reader, site, out))
        return true;
    out->calls.count = 0;
    ARRAY_PUSH(out->calls, (struct runtime_call){FUNCTION_UNKNOWN});
    return false;
}
