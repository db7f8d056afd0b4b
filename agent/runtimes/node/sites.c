/* Compiled code has a table from its offsets to source positions. A position names the inlined call
 * that it is in, and the code's DeoptimizationData gives each such call a function and the position
 * of the call. Node has V8 keep these tables whole, for profilers.
 *
 * The process runs on meanwhile. So the check that the walk computed must still hold before and
 * after the reading, and the code must belong to the function that the frame had. */
#include "agent/runtimes/node/sites.h"

#include "agent/runtimes/node/lines.h"
#include "agent/runtimes/node/objects.h"
#include "agent/runtimes/node/translations.h"
#include "shared/base/buffer.h"

#define MAX_CODE_BYTES (4 * MIB)
#define MAX_TABLE_BYTES (1 * MIB)

enum {
    PAGE_BYTES = 4096,
    STREAM_ALIGNMENT = 16,
    MAX_TRIED_HEADERS = 1024,
    WEAK_BIT = 2,
    WRAPPER_SHARED = 8,
    CODE_KIND_MASK = 15,
    DATA_TRANSLATIONS = 0,

    /* The items of a DeoptimizationData that follow the inlinings, counted from those. */
    DATA_EXITS_START = 1,
    DATA_EAGER_EXIT_COUNT = 2,
    DATA_LAZY_EXIT_COUNT = 3,
    DATA_FIRST_EXIT = 4,
    EXIT_ITEMS = 3,
    EXIT_TRANSLATION = 1,
    EXIT_RETURN_OFFSET = 2, /* Where the exit's call would have returned to. */
    EXIT_CODE_BYTES = 4,
};

/* objects.h reads through this, as it does in BPF. */
static _Thread_local struct process_memory *current_memory;

WALK_INLINE bool walk_copy(uint64_t runtime_addr, void *out, uint32_t size)
{
    if (current_memory->read(current_memory, runtime_addr, out, size))
        return true;
    memset(out, 0, size);
    return false;
}

struct naming {
    struct site_reader *reader;
    const struct node_layout *at;
    const struct walk_frame *site;
    struct runtime_function *out;
};

/* V8's SourcePosition. Both members are -1 if there is none. */
struct source_position {
    int32_t in_script, inlining;
};

static const struct source_position no_position = {-1, -1};

static struct source_position unpack_position(uint64_t packed)
{
    bool is_external = packed & 1;
    return (struct source_position){is_external ? -1 : (int32_t)(packed >> 1 & 0x3fffffff) - 1,
                                    (int32_t)(packed >> 31 & 0xffff) - 1};
}

static uint32_t array_length(uint64_t array)
{
    return (uint32_t)(node_field(array, V8_ARRAY_LENGTH) >> V8_SMI_SHIFT);
}

static uint64_t array_item(uint64_t array, uint32_t index)
{
    if (index >= array_length(array))
        return 0;
    return node_field(array, V8_ARRAY_ITEMS + index * sizeof(uint64_t)) & ~(uint64_t)WEAK_BIT;
}

static bool is_byte_array(const struct node_layout *at, uint64_t object)
{
    uint32_t type = node_type(object);
    return type == at->byte_array_type || type == at->trusted_byte_array_type;
}

static bool read_bytes(uint64_t runtime_addr, uint32_t size, struct buffer *out)
{
    if (size > MAX_TABLE_BYTES)
        return false;
    uint8_t *bytes = buffer_reserve(out, size + 1);
    out->size += size;
    return walk_copy(runtime_addr, bytes, size);
}

static bool read_byte_array(const struct node_layout *at, uint64_t array, struct buffer *out)
{
    return is_byte_array(at, array) &&
           read_bytes(array - 1 + V8_ARRAY_ITEMS, array_length(array), out);
}

/* Finds the last entry of a source position table that lies before an offset. Each entry has two
 * varints, the differences in the offset and in the position. */
static bool find_position(const struct node_layout *at, uint64_t table, int64_t end,
                          struct source_position *out)
{
    uint32_t flag_bits = at->release.position_flag_bits & 3;
    SCOPED_BUFFER bytes = {0};
    if (!read_byte_array(at, table, &bytes))
        return false;
    *out = no_position;
    uint64_t packed = 0;
    int64_t offset = -1; /* That of the function's entry. */
    for (struct cursor entries = cursor_over(bytes.data, bytes.size); entries.left > 0;) {
        /* A negative difference in zigzag encoding is a flag in the lowest bit. */
        offset += (uint32_t)cursor_varint(&entries) >> (flag_bits ? flag_bits : 1);
        packed += (uint64_t)zigzag_decode(cursor_varint(&entries));
        if (entries.failed || offset >= end)
            return !entries.failed;
        *out = unpack_position(packed);
    }
    return true;
}

static int32_t function_start(const struct node_layout *at, uint64_t scope_addr)
{
    /* From V8 13 on, the start and the end are the two slots before the variables. */
    uint64_t slot = scope_addr - 1 + 4 * sizeof(uint64_t);
    if (at->scope_first_variable == 3) {
        struct node_scope scope = node_read_scope(at, scope_addr);
        size_t name_slots = (scope.flags & V8_SCOPE_HAS_NAME ? 2 : 0) +
                            (scope.flags & V8_SCOPE_HAS_INFERRED_NAME ? 1 : 0);
        slot = scope.tail_addr + name_slots * sizeof(uint64_t);
    }
    uint64_t start = node_peek(slot);
    return (uint32_t)start == 0 ? (int32_t)(start >> V8_SMI_SHIFT) : -1;
}

/* Returns the line of a position in a function's script, or else the function's first line, or 0.
 */
static uint32_t find_line(const struct naming *naming, uint64_t shared_addr, int32_t position)
{
    struct node_shared shared;
    node_read_shared(naming->at, shared_addr, &shared);
    if (position < 0)
        position = function_start(naming->at, shared.scope);
    uint64_t script = node_script(naming->at, shared.script);
    uint64_t string = node_field(script, V8_SCRIPT_SOURCE), id = node_field(script, V8_SCRIPT_ID);
    struct node_text text, text_after;
    if (!script || position < 0 || !node_read_text(string, &text))
        return 0;
    struct node_source source = {
        map_key_extend(MAP_KEY(naming->reader->target->id ^ id ^ text.length, script), string),
        text.runtime_addr, text.length, text.is_wide};
    void **lines = naming->reader->state;
    if (!*lines)
        *lines = node_lines_create();
    uint32_t line = node_lines_find(*lines, current_memory, &source, (uint32_t)position);
    if (node_field(script, V8_SCRIPT_SOURCE) != string || !node_read_text(string, &text_after) ||
        text_after.runtime_addr != text.runtime_addr) {
        node_lines_forget(*lines, &source);
        return 0;
    }
    int64_t skipped = (int64_t)node_field(script, V8_SCRIPT_LINE_OFFSET) >> V8_SMI_SHIFT;
    return line && line + skipped > 0 ? (uint32_t)(line + skipped) : 0;
}

static bool add_own_line(const struct naming *naming, int32_t position)
{
    uint32_t line = find_line(naming, naming->site->function_addr, position);
    ARRAY_PUSH(naming->out->calls, (struct runtime_call){FUNCTION_OF_NEXT_FRAME, line});
    return true;
}

/* Returns a function's bytecode, or 0. */
static uint64_t find_bytecode(const struct node_layout *at, uint64_t shared)
{
    uint64_t code = node_field(shared, V8_SHARED_CODE);
    if (node_type(code) == at->code_type)
        code = node_field(code, at->release.code_data);
    return node_type(code) == at->bytecode_type ? code : 0;
}

/* Returns the position in the script of an offset in a function's bytecode, or -1. */
static int32_t find_bytecode_position(const struct node_layout *at, uint64_t shared,
                                      uint64_t offset)
{
    uint64_t bytecode = find_bytecode(at, shared);
    struct source_position position;
    if (!bytecode || offset >= array_length(bytecode) ||
        !find_position(at, node_field(bytecode, at->release.bytecode_positions),
                       (int64_t)offset + 1, &position))
        return -1;
    return position.in_script;
}

/* Instructions may hold the address of any object. Only a map has a map that is its own map. */
static bool is_map(uint64_t object)
{
    uint64_t map = node_field(object, 0);
    return node_is_object(map) && node_field(map, 0) == map;
}

/* Returns the object on the heap whose instructions lie at or before an address, or 0. */
static uint64_t find_stream(const struct node_layout *at, uint64_t pc)
{
    uint64_t words[PAGE_BYTES / sizeof(uint64_t)];
    unsigned tried = 0;
    for (uint64_t page = pc & -(uint64_t)PAGE_BYTES;
         pc - page < MAX_CODE_BYTES && walk_copy(page, words, sizeof words); page -= PAGE_BYTES) {
        for (int offset = PAGE_BYTES - STREAM_ALIGNMENT; offset >= 0; offset -= STREAM_ALIGNMENT) {
            uint64_t map = words[(size_t)offset / sizeof *words];
            if (page + offset > pc || !node_is_object(map) || map >> 32 == 0)
                continue;
            if (node_map_type(map) == at->stream_type && is_map(map))
                return page + offset + 1;
            if (++tried == MAX_TRIED_HEADERS)
                return 0;
        }
    }
    return 0;
}

/* Returns the Code that holds a pc and sets the pc's offset in it, or returns 0. */
static uint64_t find_code(const struct node_layout *at, uint64_t pc, uint64_t *offset)
{
    uint64_t stream = find_stream(at, pc);
    uint64_t code = at->release.stream_code ? node_field(stream, at->release.stream_code) : stream;
    *offset = pc - (stream - 1 + at->stream_start);
    bool is_inside = stream && node_type(code) == at->code_type &&
                     *offset <= (uint32_t)node_field(code, at->release.code_bytes);
    return is_inside ? code : 0;
}

/* Returns a SharedFunctionInfo that DeoptimizationData refers to, or 0. */
static uint64_t unwrap_function(const struct node_layout *at, uint64_t object)
{
    if (node_type(object) == at->wrapper_type)
        object = node_field(object, WRAPPER_SHARED);
    return node_type(object) == at->shared_type ? object : 0;
}

static bool add_call(const struct naming *naming, uint64_t shared, int32_t position)
{
    struct walk_frame frame = {.function_addr = shared};
    struct runtime_call call = naming->reader->read_call(naming->reader, &frame);
    call.line = find_line(naming, shared, position);
    ARRAY_PUSH(naming->out->calls, call);
    return call.function != FUNCTION_UNKNOWN;
}

static bool add_inlined_calls(const struct naming *naming, uint64_t data,
                              struct source_position position)
{
    const struct node_layout *at = naming->at;
    uint64_t inlinings = array_item(data, at->release.data_inlinings);
    uint64_t literals = array_item(data, at->release.data_literals);
    while (position.inlining >= 0) {
        struct {
            uint64_t caller_position;
            int32_t literal, padding;
        } inlining;
        uint64_t offset = (uint64_t)position.inlining * sizeof inlining;
        if (naming->out->calls.count + 1 >= SITE_MAX_CALLS || !is_byte_array(at, inlinings) ||
            offset + sizeof inlining > array_length(inlinings) ||
            !walk_copy(inlinings - 1 + V8_ARRAY_ITEMS + offset, &inlining, sizeof inlining))
            return false;
        /* A function that is inlined into itself has no literal. */
        uint64_t shared =
            inlining.literal < 0
                ? naming->site->function_addr
                : unwrap_function(at, array_item(literals, (uint32_t)inlining.literal));
        if (!add_call(naming, shared, position.in_script))
            return false;
        position = unpack_position(inlining.caller_position);
    }
    return add_own_line(naming, position.in_script);
}

/* Optimised code ends with its exits to the deoptimiser, which have no source positions. When V8
 * drops code that is on the stack, it makes each of its calls return to one of them. For such an
 * offset this returns the original one, or 0, and any other offset as it is. */
static uint64_t offset_before_exit(const struct node_layout *at, uint64_t data, uint64_t offset)
{
    uint32_t base = at->release.data_inlinings;
    uint64_t start = array_item(data, base + DATA_EXITS_START) >> V8_SMI_SHIFT;
    uint64_t eager_count = array_item(data, base + DATA_EAGER_EXIT_COUNT) >> V8_SMI_SHIFT;
    uint64_t count = eager_count + (array_item(data, base + DATA_LAZY_EXIT_COUNT) >> V8_SMI_SHIFT);
    if (count == 0 || offset < start)
        return offset;
    uint64_t index = (offset - start) / EXIT_CODE_BYTES;
    if (index < eager_count || index >= count ||
        array_length(data) != base + DATA_FIRST_EXIT + count * EXIT_ITEMS)
        return 0;
    uint32_t item = (uint32_t)(base + DATA_FIRST_EXIT + index * EXIT_ITEMS + EXIT_RETURN_OFFSET);
    uint64_t original = array_item(data, item) >> V8_SMI_SHIFT;
    return original < start ? original : 0;
}

/* Finds the frames at a call in Maglev code that has no source positions. */
static bool translate(const struct naming *naming, uint64_t code, uint64_t data, uint64_t offset,
                      struct translated_frames *out)
{
    const struct node_release *release = &naming->at->release;
    /* A Code has its flags, the size of its instructions and that of their tables in a row. */
    uint32_t head[3];
    walk_copy(code - 1 + release->code_bytes - sizeof *head, head, sizeof head);
    SCOPED_BUFFER safepoints = {0};
    SCOPED_BUFFER translations = {0};
    if (release->v8_major != TRANSLATIONS_V8_MAJOR || release->v8_minor != TRANSLATIONS_V8_MINOR ||
        (head[0] & CODE_KIND_MASK) != TRANSLATIONS_CODE_KIND ||
        !read_bytes(naming->site->owner_addr - offset + head[1], head[2], &safepoints))
        return false;
    int64_t number = translations_find_exit(cursor_over(safepoints.data, safepoints.size), offset);
    uint64_t start = array_item(data, (uint32_t)(release->data_inlinings + DATA_FIRST_EXIT +
                                                 number * EXIT_ITEMS + EXIT_TRANSLATION));
    return number >= 0 &&
           read_byte_array(naming->at, array_item(data, DATA_TRANSLATIONS), &translations) &&
           translations_read(cursor_over(translations.data, translations.size),
                             start >> V8_SMI_SHIFT, out);
}

static bool add_translated_calls(const struct naming *naming, uint64_t data,
                                 const struct translated_frames *translated)
{
    const struct node_layout *at = naming->at;
    uint64_t literals = array_item(data, at->release.data_literals);
    for (size_t i = translated->count; i-- > 0;) {
        uint64_t shared = unwrap_function(at, array_item(literals, translated->frames[i].literal));
        int32_t position =
            find_bytecode_position(at, shared, translated->frames[i].bytecode_offset);
        if (i == 0)
            return shared == naming->site->function_addr && add_own_line(naming, position);
        if (!add_call(naming, shared, position))
            break;
    }
    return false;
}

/* Names a place in optimised code of which nothing is known. A leaf's stack may end early, but
 * further out a call must not go missing unnoticed. */
static bool name_unknown_place(const struct naming *naming, uint64_t data)
{
    if (naming->site->variant != NODE_SITE_LIKELY &&
        array_length(array_item(data, naming->at->release.data_inlinings)) > 0)
        ARRAY_PUSH(naming->out->calls, (struct runtime_call){FUNCTION_UNKNOWN});
    return add_own_line(naming, -1);
}

static bool name_optimised_code(const struct naming *naming, uint64_t code, uint64_t data,
                                uint64_t offset)
{
    const struct node_layout *at = naming->at;
    uint64_t positions = node_field(code, at->release.code_positions);
    if (!is_byte_array(at, positions) || array_length(positions) == 0) {
        struct translated_frames translated;
        return translate(naming, code, data, offset, &translated)
                   ? add_translated_calls(naming, data, &translated)
                   : name_unknown_place(naming, data);
    }
    offset = offset_before_exit(at, data, offset);
    if (offset == 0)
        return name_unknown_place(naming, data);
    struct source_position position;
    return find_position(at, positions, (int64_t)offset, &position) &&
           add_inlined_calls(naming, data, position);
}

static bool name_code(const struct naming *naming)
{
    const struct node_layout *at = naming->at;
    const struct walk_frame *site = naming->site;
    uint64_t offset, code = find_code(at, site->owner_addr, &offset);
    uint64_t data = code ? node_field(code, at->release.code_data) : 0;
    /* Baseline code has only a table from its offsets to the bytecodes' numbers. A copy of the
     * interpreter, which --interpreted-frames-native-stack makes, has no data. */
    uint32_t type = node_type(data);
    if (code &&
        (type == at->bytecode_type || type == at->interpreter_data_type || array_length(data) == 0))
        return add_own_line(naming, -1);
    if (!code ||
        unwrap_function(at, array_item(data, at->release.data_function)) != site->function_addr)
        return site->variant == NODE_SITE_LIKELY && add_own_line(naming, -1);
    return name_optimised_code(naming, code, data, offset) &&
           node_field(code, at->release.code_data) == data;
}

static bool is_unchanged(const struct naming *naming)
{
    const struct walk_frame *site = naming->site;
    struct node_shared shared;
    node_read_shared(naming->at, site->function_addr, &shared);
    return node_type(site->function_addr) == naming->at->shared_type &&
           (uint32_t)node_site_check(node_function_check(&shared), site) == site->position;
}

static bool name_place(const struct naming *naming)
{
    switch (naming->site->variant) {
    case NODE_SITE_FUNCTION:
        return add_own_line(naming, -1);
    case NODE_SITE_BYTECODE:
        return add_own_line(naming, find_bytecode_position(naming->at, naming->site->function_addr,
                                                           naming->site->owner_addr));
    default:
        return name_code(naming);
    }
}

/* A line is missing if the source moved while it was read. Such a result must not be cached. */
static bool has_all_lines(const struct runtime_function *site)
{
    ARRAY_EACH (call, site->calls)
        if (call->line == 0 && call->function != FUNCTION_UNKNOWN)
            return false;
    return true;
}

bool node_name_site(struct site_reader *reader, const struct walk_frame *site,
                    struct runtime_function *out)
{
    struct naming naming = {reader, (const void *)reader->target->layout, site, out};
    current_memory = reader->memory;
    if (is_unchanged(&naming) && name_place(&naming) && is_unchanged(&naming))
        return has_all_lines(out);
    /* The function itself is known from the sample, but others may have been inlined into it. */
    out->calls.count = 0;
    if (site->variant >= NODE_SITE_CODE)
        ARRAY_PUSH(out->calls, (struct runtime_call){FUNCTION_UNKNOWN});
    return false;
}

void node_free_state(void *state)
{
    node_lines_destroy(state);
}
