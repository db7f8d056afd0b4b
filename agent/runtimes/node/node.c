/* Recognises Node, and reads the layout of its V8 from the v8dbg_ symbols, which V8 generates for
 * debuggers. */
#include <stdio.h>

#include "agent/runtimes/node/builtins.h"
#include "agent/runtimes/node/decode.h"
#include "agent/runtimes/node/sites.h"

#define USE_PERF_MAP "start node with --perf-basic-prof, and the agent will use its perf map"

static const struct node_release releases[] = {
#include "agent/runtimes/node/releases.inc"
};

/* Symbols that must have the values that the agent assumes. */
static const struct assumption {
    const char *symbol;
    int32_t value;
} assumptions[] = {
    {"TaggedSize", 8},
    {"SmiShiftSize", V8_SMI_SHIFT - 1},
    {"class_Map__instance_type__uint16_t", V8_MAP_TYPE},
    {"class_FixedArrayBase__length__SMI", V8_ARRAY_LENGTH},
    {"class_FixedArray__data__uintptr_t", V8_ARRAY_ITEMS},
    {"FirstNonstringType", V8_FIRST_NONSTRING_TYPE},
    {"StringRepresentationMask", V8_STRING_FORM_MASK},
    {"SeqStringTag", V8_SEQUENTIAL_STRING},
    {"ConsStringTag", V8_CONS_STRING},
    {"ExternalStringTag", V8_EXTERNAL_STRING},
    {"SlicedStringTag", V8_SLICED_STRING},
    {"ThinStringTag", V8_THIN_STRING},
    {"OneByteStringTag", V8_ONE_BYTE_STRING},
    {"class_String__length__int32_t", V8_STRING_LENGTH},
    {"class_SeqOneByteString__chars__char", V8_STRING_CONTENT},
    {"class_ConsString__first__String", V8_STRING_CONTENT},
    {"class_Script__source__Object", V8_SCRIPT_SOURCE},
    {"class_Script__name__Object", V8_SCRIPT_NAME},
    {"class_Script__line_ends__Object", V8_SCRIPT_ID - 8},
    {"scopeinfo_idx_ncontextlocals", 2},
    {"off_fp_context", -8},
    {"off_fp_function", -16},
    {"off_fp_bytecode_array", -32},
    {"off_fp_bytecode_offset", -40},
    {"JSFunctionRegister", 7},
    {"InterpreterBytecodeOffsetRegister", 9},
    {"InterpreterBytecodeArrayRegister", 12},
};

#define AT(member) offsetof(struct node_layout, member)
#define REQUIRED UINT32_MAX
#define NO_TYPE (UINT32_MAX - 1)

/* The members of the layout that come from a symbol, under the names that it has had. */
static const struct member {
    size_t offset;
    uint32_t fallback;
    const char *symbols[3];
} members[] = {
    {AT(entry_frame), REQUIRED, {"frametype_EntryFrame"}},
    {AT(construct_entry_frame), REQUIRED, {"frametype_ConstructEntryFrame"}},
    {AT(regexp_frame), 0, {"frametype_IrregexpFrame"}},
    {AT(function_type), REQUIRED, {"type_JSFunction__JS_FUNCTION_TYPE"}},
    {AT(shared_type), REQUIRED, {"type_SharedFunctionInfo__SHARED_FUNCTION_INFO_TYPE"}},
    {AT(scope_type), REQUIRED, {"type_ScopeInfo__SCOPE_INFO_TYPE"}},
    {AT(script_type), REQUIRED, {"type_Script__SCRIPT_TYPE"}},
    {AT(debug_info_type), REQUIRED, {"type_DebugInfo__DEBUG_INFO_TYPE"}},
    {AT(bytecode_type), REQUIRED, {"type_BytecodeArray__BYTECODE_ARRAY_TYPE"}},
    {AT(interpreter_data_type), REQUIRED, {"type_InterpreterData__INTERPRETER_DATA_TYPE"}},
    {AT(code_type), REQUIRED, {"type_Code__CODE_TYPE"}},
    {AT(stream_type),
     REQUIRED,
     {"type_InstructionStream__INSTRUCTION_STREAM_TYPE", "type_Code__CODE_TYPE"}},
    {AT(wrapper_type),
     NO_TYPE,
     {"type_SharedFunctionInfoWrapper__SHARED_FUNCTION_INFO_WRAPPER_TYPE"}},
    {AT(byte_array_type), REQUIRED, {"type_ByteArray__BYTE_ARRAY_TYPE"}},
    {AT(trusted_byte_array_type), NO_TYPE, {"type_TrustedByteArray__TRUSTED_BYTE_ARRAY_TYPE"}},
    {AT(function_shared), REQUIRED, {"class_JSFunction__shared__SharedFunctionInfo"}},
    {AT(shared_scope),
     REQUIRED,
     {"class_SharedFunctionInfo__name_or_scope_info__Object",
      "class_SharedFunctionInfo__name_or_scope_info__Tagged_Object_",
      "class_SharedFunctionInfo__name_or_scope_info__Tagged_NameOrScopeInfoT_"}},
    {AT(shared_script),
     REQUIRED,
     {"class_SharedFunctionInfo__script_or_debug_info__HeapObject",
      "class_SharedFunctionInfo__script__Tagged_HeapObject_"}},
    {AT(shared_flags), REQUIRED, {"class_SharedFunctionInfo__flags__int"}},
    {AT(scope_first_variable), REQUIRED, {"scopeinfo_idx_first_vars"}},
    {AT(bytecode_start), REQUIRED, {"class_BytecodeArray__data__uintptr_t"}},
    {AT(stream_start),
     REQUIRED,
     {"class_InstructionStream__instruction_start__uintptr_t",
      "class_Code__instruction_start__uintptr_t"}},
};

/* Reads an exported int. One that is 0 has no bytes in the file. */
static bool read_int(const struct image *image, const char *prefix, const char *name, uint32_t *out)
{
    char symbol[128];
    snprintf(symbol, sizeof symbol, "%s%s", prefix, name);
    uint64_t elf_addr = image_address(image, symbol);
    if (elf_addr && !image_read(image, elf_addr, out, sizeof *out))
        *out = 0;
    return elf_addr != 0;
}

static bool read_symbols(const struct image *image, struct node_layout *layout)
{
    for (const struct assumption *row = assumptions; row < assumptions + COUNT_OF(assumptions);
         row++) {
        uint32_t value;
        if (!read_int(image, "v8dbg_", row->symbol, &value) || value != (uint32_t)row->value)
            return false;
    }
    for (const struct member *row = members; row < members + COUNT_OF(members); row++) {
        uint32_t value = row->fallback;
        for (size_t i = 0; i < COUNT_OF(row->symbols) && row->symbols[i]; i++)
            if (read_int(image, "v8dbg_", row->symbols[i], &value))
                break;
        if (value == REQUIRED)
            return false;
        memcpy((char *)layout + row->offset, &value, sizeof value);
    }
    /* The walk reads these members together with their neighbours. */
    return (layout->function_shared == 24 || layout->function_shared == 32) &&
           layout->shared_script == layout->shared_scope + offsetof(struct node_shared, script) &&
           layout->shared_flags == layout->shared_scope + offsetof(struct node_shared, flags);
}

/* Also writes the version. The binary has Node's own only among its strings. */
static const struct node_release *find_release(const struct image *image, struct runtime_build *out)
{
    static const char prefix[] = "_ZN2v88internal7Version";
    uint32_t major, minor, build;
    if (!read_int(image, prefix, "6major_E", &major) ||
        !read_int(image, prefix, "6minor_E", &minor) ||
        !read_int(image, prefix, "6build_E", &build))
        return NULL;
    for (const struct node_release *row = releases; row < releases + COUNT_OF(releases); row++) {
        if (row->v8_major == major && row->v8_minor == minor) {
            snprintf(out->version, sizeof out->version, "%u (V8 %u.%u.%hu)", row->node_major, major,
                     minor, (uint16_t)build);
            return row;
        }
    }
    snprintf(out->version, sizeof out->version, "(V8 %hu.%hu.%hu)", (uint16_t)major,
             (uint16_t)minor, (uint16_t)build);
    return NULL;
}

static bool find_isolate(const struct image *image, struct node_layout *layout)
{
    if (thread_local_find(image, "_ZN2v87Isolate13TryGetCurrentEv", &layout->isolate))
        return true;
    layout->isolate_key_elf_addr = image_address(image, "_ZN2v88internal7Isolate12isolate_key_E");
    return layout->isolate_key_elf_addr && !layout->isolate.is_musl;
}

/* Returns why the frames cannot be read, or NULL. */
static const char *find_layout(const struct image *image, const struct node_release *release,
                               struct node_layout *layout)
{
    if (image->headers.file.e_machine != EM_X86_64)
        return "the agent reads Node only on x86-64; " USE_PERF_MAP;
    if (!image_address(image, "v8dbg_SmiTag"))
        return "this build of Node hides V8's symbols; use another build, or " USE_PERF_MAP;
    if (!release)
        return "the agent does not know this version of Node; use the newest agent, "
               "or " USE_PERF_MAP;
    layout->release = *release;
    if (!read_symbols(image, layout))
        return "this build of Node lays out its objects in an unknown way, as with pointer "
               "compression; " USE_PERF_MAP;
    if (!find_isolate(image, layout) || !node_find_builtins(image, layout))
        return "the agent cannot find where this build of Node keeps a thread's "
               "state; " USE_PERF_MAP;
    return NULL;
}

static bool identify(const struct image *image, struct runtime_build *out)
{
    if (!image_address(image, "_ZN4node5StartEiPPc"))
        return false;
    struct node_layout layout = {0};
    const char *problem = find_layout(image, find_release(image, out), &layout);
    snprintf(out->problem, sizeof out->problem, "%s", problem ? problem : "");
    _Static_assert(sizeof layout <= sizeof out->layout, "");
    memcpy(out->layout, &layout, sizeof layout);
    return true;
}

const struct runtime node_runtime = {.name = "node",
                                     .language = LANGUAGE_JAVASCRIPT,
                                     .identify = identify,
                                     .decode = node_decode,
                                     .name_site = node_name_site,
                                     .free_state = node_free_state};
