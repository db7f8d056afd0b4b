#include "agent/runtimes/java/vm_structs.h"

#include <stdio.h>

#include "shared/base/clock.h"

enum {
    MAX_ENTRIES = 8192,
    MAX_ENTRY_BYTES = 128,
    MAX_NAME_BYTES = 96,
    MAX_STUB_ENTRIES = 512,
    MAX_FAILED_SECONDS = 10,
    PAGE_BYTES = 4096,
};

/* What the tables do not say. A row holds from its version up to the next row's. */
static const struct release {
    unsigned major;
    uint32_t bcp_below_fp, excluded_bytes, continuation_entry_bytes;
    enum java_nmethod_form nmethod_form;
} releases[] = {
    {8, 56, 0, 0, JAVA_ALL_INSIDE},       {9, 64, 0, 0, JAVA_ALL_INSIDE},
    {19, 64, 0, 64, JAVA_ALL_INSIDE},     {20, 64, 1, 64, JAVA_ALL_INSIDE},
    {23, 64, 1, 64, JAVA_SCOPES_OUTSIDE}, {25, 64, 1, 64, JAVA_METHODS_OUTSIDE},
};
#define NEWEST_MAJOR 25

/* Each of these exported variables holds a table's address, or a part of its entries' layout. */
enum table_symbol {
    FIELDS,
    FIELD_BYTES,
    FIELD_TYPE,
    FIELD_NAME,
    FIELD_IS_STATIC,
    FIELD_OFFSET,
    FIELD_ADDRESS,
    TYPES,
    TYPE_BYTES,
    TYPE_NAME,
    TYPE_SIZE,
    CONSTANTS,
    CONSTANT_BYTES,
    CONSTANT_NAME,
    CONSTANT_VALUE,
    TABLE_SYMBOL_COUNT
};

static const char *const table_symbols[TABLE_SYMBOL_COUNT] = {
    "gHotSpotVMStructs",
    "gHotSpotVMStructEntryArrayStride",
    "gHotSpotVMStructEntryTypeNameOffset",
    "gHotSpotVMStructEntryFieldNameOffset",
    "gHotSpotVMStructEntryIsStaticOffset",
    "gHotSpotVMStructEntryOffsetOffset",
    "gHotSpotVMStructEntryAddressOffset",
    "gHotSpotVMTypes",
    "gHotSpotVMTypeEntryArrayStride",
    "gHotSpotVMTypeEntryTypeNameOffset",
    "gHotSpotVMTypeEntrySizeOffset",
    "gHotSpotVMIntConstants",
    "gHotSpotVMIntConstantEntryArrayStride",
    "gHotSpotVMIntConstantEntryNameOffset",
    "gHotSpotVMIntConstantEntryValueOffset",
};

struct description {
    struct java_layout layout;
    struct java_details details;
};
_Static_assert(sizeof(struct java_layout) <= sizeof((struct runtime_build *)0)->layout, "");
_Static_assert(sizeof(struct java_details) <= sizeof((struct runtime_build *)0)->details, "");

#define LAYOUT(member) offsetof(struct description, layout.member)
#define DETAIL(member) offsetof(struct description, details.member)

/* The fields, sizes of types and constants that the agent needs, and the versions that must have
 * them. Rows with the same member are alternatives. */
static const struct wanted {
    const char *name;
    size_t member;
    unsigned first_major, last_major; /* 0 sets no limit. */
} wanted[] = {
    {"Abstract_VM_Version::_s_vm_release", DETAIL(release_addr)},
    {"Abstract_VM_Version::_vm_major_version", DETAIL(major_version_addr)},
    {"CodeCache::_heap", LAYOUT(only_heap_addr), 8, 8},
    {"CodeCache::_heaps", LAYOUT(heaps_addr), 9},
    {"AbstractInterpreter::_code", LAYOUT(interpreter_addr)},
    {"StubRoutines::_call_stub_return_address", LAYOUT(call_stub_return_addr)},
    {"GrowableArrayBase::_len", LAYOUT(array_length)},
    {"GenericGrowableArray::_len", LAYOUT(array_length)},
    {"GrowableArray<int>::_data", LAYOUT(array_items)},
    {"CodeHeap::_memory", LAYOUT(heap_memory)},
    {"CodeHeap::_segmap", LAYOUT(heap_segment_map)},
    {"CodeHeap::_log2_segment_size", LAYOUT(heap_segment_shift)},
    {"VirtualSpace::_low_boundary", LAYOUT(space_start)},
    {"VirtualSpace::_high_boundary", LAYOUT(space_end)},
    {"HeapBlock", LAYOUT(block_bytes)},
    {"HeapBlock::Header::_used", DETAIL(block_is_used)},
    {"StubQueue::_stub_buffer", LAYOUT(queue_buffer)},
    {"StubQueue::_buffer_limit", LAYOUT(queue_limit)},

    {"JavaThread::_stack_base", LAYOUT(thread_stack_end)},
    {"Thread::_stack_base", LAYOUT(thread_stack_end)},
    {"JavaThread::_stack_size", LAYOUT(thread_stack_bytes)},
    {"Thread::_stack_size", LAYOUT(thread_stack_bytes)},
    {"JavaThread::_thread_state", LAYOUT(thread_state)},
    {"JavaThread::_anchor", LAYOUT(thread_anchor)},
    {"JavaThread::_vframe_array_head", LAYOUT(thread_unpacking)},
    {"vframeArray::_frames", LAYOUT(unpacking_frame_count)},
    {"JavaFrameAnchor::_last_Java_sp", LAYOUT(anchor_sp)},
    {"JavaFrameAnchor::_last_Java_pc", LAYOUT(anchor_pc)},
    {"JavaFrameAnchor::_last_Java_fp", LAYOUT(anchor_fp)},
    {"JavaCallWrapper::_anchor", LAYOUT(wrapper_anchor)},
    {"_thread_in_Java", LAYOUT(state_in_java)},

    {"CodeBlob::_name", LAYOUT(blob_name)},
    {"CodeBlob::_size", LAYOUT(blob_size)},
    {"CodeBlob::_header_size", LAYOUT(blob_header_size)},
    {"CodeBlob::_frame_size", LAYOUT(blob_frame_words)},
    {"CodeBlob::_code_begin", DETAIL(blob_code_pointer), 9, 22},
    {"CodeBlob::_code_offset", DETAIL(blob_code_offset), 23},
    {"CodeBlob::_data_offset", DETAIL(blob_data_offset)},
    {"CodeBlob::_mutable_data", DETAIL(blob_mutable_data), 25},
    {"CodeBlob::_relocation_size", DETAIL(blob_relocation_size), 25},
    {"nmethod", LAYOUT(nmethod_bytes)},
    {"nmethod::_method", LAYOUT(nmethod_method)},
    {"CompiledMethod::_method", LAYOUT(nmethod_method)},
    {"nmethod::_compile_id", LAYOUT(nmethod_compile_id)},
    {"nmethod::_stub_offset", LAYOUT(nmethod_stubs)},
    {"nmethod::_orig_pc_offset", LAYOUT(nmethod_original_pc)},
    {"CompiledMethod::_deopt_handler_begin", LAYOUT(deopt_handler_pointer), 9, 22},
    {"CompiledMethod::_deopt_mh_handler_begin", LAYOUT(deopt_handle_handler_pointer), 9, 22},
    {"nmethod::_deoptimize_offset", LAYOUT(deopt_handler_offset), 8, 8},
    {"nmethod::_deoptimize_mh_offset", LAYOUT(deopt_handle_handler_offset), 8, 8},
    {"nmethod::_deopt_handler_offset", LAYOUT(deopt_handler_offset), 23},
    {"nmethod::_deopt_mh_handler_offset", LAYOUT(deopt_handle_handler_offset), 23},
    {"CompiledMethod::_scopes_data_begin", DETAIL(nmethod_scopes_pointer), 9, 22},
    {"nmethod::_scopes_data_offset", DETAIL(nmethod_scopes_offset), 23},
    {"nmethod::_scopes_pcs_offset", DETAIL(nmethod_places_offset)},
    {"nmethod::_dependencies_offset", DETAIL(nmethod_dependencies_offset), 8, 22},
    {"nmethod::_metadata_offset", DETAIL(nmethod_metadata_offset), 8, 24},
    {"nmethod::_immutable_data", DETAIL(nmethod_immutable_data), 23},
    {"PcDesc", DETAIL(place_bytes)},
    {"PcDesc::_pc_offset", DETAIL(place_pc_offset)},
    {"PcDesc::_scope_decode_offset", DETAIL(place_scope)},

    {"Method::_constMethod", LAYOUT(method_body)},
    {"ConstMethod", LAYOUT(body_bytes)},
    {"ConstMethod::_constants", LAYOUT(body_pool)},
    {"ConstMethod::_constMethod_size", LAYOUT(body_words)},
    {"ConstMethod::_flags", LAYOUT(body_flags)},
    {"ConstMethod::_flags._flags", LAYOUT(body_flags)},
    {"ConstMethod::_code_size", LAYOUT(body_code_size)},
    {"ConstMethod::_name_index", LAYOUT(body_name_index)},
    {"ConstMethod::_signature_index", LAYOUT(body_descriptor_index)},
    {"ConstMethod::_size_of_parameters", LAYOUT(body_argument_words)},
    {"ConstantPool", LAYOUT(pool_bytes)},
    {"ConstantPool::_pool_holder", LAYOUT(pool_class)},
    {"ConstantPool::_length", LAYOUT(pool_length)},
    {"ConstantPool::_source_file_name_index", LAYOUT(pool_file_index), 15},
    {"InstanceKlass::_source_file_name_index", LAYOUT(class_file_index), 8, 14},
    {"InstanceKlass::_constants", LAYOUT(class_pool)},
    {"Klass::_name", LAYOUT(class_name)},
    {"Symbol::_length", LAYOUT(symbol_length)},
    {"Symbol::_body", LAYOUT(symbol_text)},
};

uint64_t vm_read(struct process_memory *memory, uint64_t runtime_addr, size_t size)
{
    uint64_t value = 0;
    return memory->read(memory, runtime_addr, &value, size) ? value : 0;
}

bool vm_read_name(struct process_memory *memory, uint64_t runtime_addr, char *out, size_t size)
{
    if (!memory->read(memory, runtime_addr, out, size)) {
        size = MIN(size, PAGE_BYTES - runtime_addr % PAGE_BYTES);
        if (!memory->read(memory, runtime_addr, out, size))
            return false;
    }
    size_t length = 0;
    while (length < size && out[length] >= ' ' && out[length] <= '~')
        length++;
    return length > 0 && length < size && out[length] == '\0';
}

bool vm_structs_identify(const struct image *image, struct runtime_build *out)
{
    struct java_details details = {0};
    for (size_t i = 0; i < TABLE_SYMBOL_COUNT; i++) {
        details.table_symbol_addrs[i] = (uint32_t)image_address(image, table_symbols[i]);
        if (!details.table_symbol_addrs[i])
            return false;
    }
    memcpy(out->details, &details, sizeof details);
    out->is_incomplete = image->headers.file.e_machine == EM_X86_64;
    if (!out->is_incomplete)
        snprintf(out->problem, sizeof out->problem,
                 "the agent reads Java's frames only on x86-64; start Java with "
                 "-XX:+PreserveFramePointer and let it write a perf map");
    return true;
}

/* The reading of one process's tables. */
struct tables {
    struct process_memory *memory;
    uint64_t load_bias;
    uint64_t symbols[TABLE_SYMBOL_COUNT];
    uint8_t entry[MAX_ENTRY_BYTES];
    struct description found;
};

static uint32_t *member_of(struct description *description, const struct wanted *row)
{
    return (uint32_t *)((char *)description + row->member);
}

static void take_value(struct tables *tables, const char *name, uint64_t value)
{
    for (const struct wanted *row = wanted; row < wanted + COUNT_OF(wanted); row++)
        if (strcmp(row->name, name) == 0)
            *member_of(&tables->found, row) = (uint32_t)MIN(value, JAVA_ABSENT);
}

static uint64_t entry_value(const struct tables *tables, enum table_symbol offset, size_t size)
{
    struct cursor entry = cursor_over(tables->entry, sizeof tables->entry);
    cursor_take(&entry, tables->symbols[offset]);
    return cursor_uint(&entry, size);
}

/* Reads an entry and its name. Returns false at the end of the table. */
static bool read_entry(struct tables *tables, enum table_symbol table, size_t index,
                       enum table_symbol name_offset, char name[MAX_NAME_BYTES])
{
    uint64_t entry_bytes = tables->symbols[table + 1];
    if (index == MAX_ENTRIES || entry_bytes > sizeof tables->entry ||
        !tables->memory->read(tables->memory, tables->symbols[table] + index * entry_bytes,
                              tables->entry, entry_bytes))
        return false;
    uint64_t name_addr = entry_value(tables, name_offset, 8);
    if (!vm_read_name(tables->memory, name_addr, name, MAX_NAME_BYTES))
        *name = '\0';
    return name_addr != 0;
}

/* Forgets what has been found, and reads the table of fields. Returns whether it has any. */
static bool read_fields(struct tables *tables)
{
    struct java_details *details = &tables->found.details;
    for (size_t i = 0; i < TABLE_SYMBOL_COUNT; i++)
        tables->symbols[i] =
            vm_read(tables->memory, tables->load_bias + details->table_symbol_addrs[i], 8);
    for (const struct wanted *row = wanted; row < wanted + COUNT_OF(wanted); row++)
        *member_of(&tables->found, row) = JAVA_ABSENT;

    char type[MAX_NAME_BYTES], field[MAX_NAME_BYTES], name[2 * MAX_NAME_BYTES + 2];
    size_t first_stub = 0;
    bool has_fields = false;
    for (size_t i = 0; read_entry(tables, FIELDS, i, FIELD_TYPE, type); i++) {
        has_fields = true;
        if (!vm_read_name(tables->memory, entry_value(tables, FIELD_NAME, 8), field, sizeof field))
            continue;
        snprintf(name, sizeof name, "%s::%s", type, field);
        take_value(tables, name,
                   entry_value(tables, FIELD_IS_STATIC, 4)
                       ? entry_value(tables, FIELD_ADDRESS, 8) - tables->load_bias
                       : entry_value(tables, FIELD_OFFSET, 8));
        if (strcmp(type, "StubRoutines") == 0) {
            first_stub = first_stub ? first_stub : i;
            details->stub_entry_count = (uint32_t)MIN(i + 1 - first_stub, MAX_STUB_ENTRIES);
        }
    }
    details->entry_bytes = (uint32_t)tables->symbols[FIELD_BYTES];
    details->entry_name = (uint32_t)tables->symbols[FIELD_NAME];
    details->entry_address = (uint32_t)tables->symbols[FIELD_ADDRESS];
    details->stub_entries_addr =
        (uint32_t)(tables->symbols[FIELDS] + first_stub * details->entry_bytes - tables->load_bias);
    return has_fields;
}

static void read_tables(struct tables *tables)
{
    read_fields(tables);
    char name[MAX_NAME_BYTES];
    for (size_t i = 0; read_entry(tables, TYPES, i, TYPE_NAME, name); i++)
        take_value(tables, name, entry_value(tables, TYPE_SIZE, 8));
    for (size_t i = 0; read_entry(tables, CONSTANTS, i, CONSTANT_NAME, name); i++)
        take_value(tables, name, entry_value(tables, CONSTANT_VALUE, 4));
}

/* Sets the version's text, and returns its major number. */
static unsigned read_version(const struct tables *tables, struct runtime_build *build)
{
    const struct java_details *details = &tables->found.details;
    struct process_memory *memory = tables->memory;
    uint64_t release_addr = vm_read(memory, tables->load_bias + details->release_addr, 8);
    char release[MAX_NAME_BYTES];
    if (!vm_read_name(memory, release_addr, release, sizeof release))
        *release = '\0';
    release[strspn(release, "0123456789.")] = '\0';
    unsigned major = (unsigned)vm_read(memory, tables->load_bias + details->major_version_addr, 4);
    /* Up to Java 8, HotSpot had numbers of its own: 25.N is Java 8's update N. */
    if (tables->found.layout.only_heap_addr != JAVA_ABSENT && major <= 25) {
        const char *update = strchr(release, '.');
        major = major == 25 ? 8 : 7;
        snprintf(build->version, sizeof build->version, "%u.0%.8s", major, update ? update : "");
    } else {
        snprintf(build->version, sizeof build->version, "%.24s", release);
    }
    return major;
}

/* The loader and libjvm's constructors fill in the tables, so only a reading after the VM's start
 * counts. A program may load libjvm and never start it, so the tables are read until they tell of a
 * word that shows the start, and then only that word is. Tables that still lack it after many
 * seconds are taken as they are, so that their problem is reported and the readings end. */
static bool is_ready_to_read(struct tables *tables)
{
    struct java_details *details = &tables->found.details;
    if (!details->awaited_addr && read_fields(tables)) {
        uint32_t now_s = (uint32_t)(clock_read_ns(CLOCK_MONOTONIC) / NS_PER_S);
        if (tables->found.layout.interpreter_addr != JAVA_ABSENT) {
            details->awaited_addr = tables->found.layout.interpreter_addr;
        } else if (now_s != details->last_failed_s) {
            details->last_failed_s = now_s;
            details->failed_seconds++;
        }
    }
    if (!details->awaited_addr)
        return details->failed_seconds >= MAX_FAILED_SECONDS;
    return vm_read(tables->memory, tables->load_bias + details->awaited_addr, 8) != 0;
}

void vm_structs_complete(struct process_memory *memory, uint64_t load_bias,
                         struct runtime_build *build)
{
    struct tables tables = {memory, load_bias};
    struct description *found = &tables.found;
    memcpy(&found->details, build->details, sizeof found->details);
    bool is_ready = is_ready_to_read(&tables);
    memcpy(build->details, &found->details, sizeof found->details);
    if (!is_ready)
        return;
    read_tables(&tables);
    unsigned major = read_version(&tables, build);
    build->is_incomplete = false;
    if (major < releases[0].major || major > NEWEST_MAJOR) {
        snprintf(build->problem, sizeof build->problem,
                 "the agent knows the frames of Java %u to %u; use one of those, or a newer agent",
                 releases[0].major, NEWEST_MAJOR);
        return;
    }
    for (const struct wanted *row = wanted; row < wanted + COUNT_OF(wanted); row++) {
        bool is_needed =
            major >= row->first_major && (major <= row->last_major || !row->last_major);
        if (is_needed && *member_of(found, row) == JAVA_ABSENT) {
            snprintf(build->problem, sizeof build->problem,
                     "this JVM does not describe %s; use a regular build of OpenJDK", row->name);
            return;
        }
    }
    if (MAX(found->layout.body_bytes, found->layout.nmethod_bytes) > WALK_OBJECT_BYTES) {
        snprintf(build->problem, sizeof build->problem,
                 "this JVM's methods are too large to read; use a regular build of OpenJDK");
        return;
    }
    const struct release *release = releases + COUNT_OF(releases) - 1;
    while (release->major > major)
        release--;
    found->layout.bcp_below_fp = release->bcp_below_fp;
    found->layout.excluded_bytes = release->excluded_bytes;
    found->layout.continuation_entry_bytes = release->continuation_entry_bytes;
    found->details.nmethod_form = release->nmethod_form;
    memcpy(build->layout, &found->layout, sizeof found->layout);
    memcpy(build->details, &found->details, sizeof found->details);
}

bool vm_structs_name_routine(const struct site_reader *reader, uint64_t routine_addr, char *out,
                             size_t size)
{
    const struct java_details *details = (const struct java_details *)reader->build->details;
    struct process_memory *memory = reader->memory;
    uint64_t entry = reader->target->load_bias + details->stub_entries_addr;
    for (size_t i = 0; i < details->stub_entry_count; i++, entry += details->entry_bytes)
        if (vm_read(memory, vm_read(memory, entry + details->entry_address, 8), 8) == routine_addr)
            return vm_read_name(memory, vm_read(memory, entry + details->entry_name, 8), out, size);
    return false;
}
