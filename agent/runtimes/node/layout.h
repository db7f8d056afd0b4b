/* Where one build of V8 keeps what the agent reads. Offsets count from an object's start, which is
 * one byte below a pointer to it. */
#pragma once
#include "agent/runtimes/thread_local.h"

/* What is the same in every supported build. node.c checks it against the build's own symbols. */
enum {
    V8_SMI_SHIFT = 32, /* A small integer is in the upper half of its word. */
    V8_MAP_TYPE = 12,
    V8_ARRAY_LENGTH = 8,
    V8_ARRAY_ITEMS = 16,

    V8_FIRST_NONSTRING_TYPE = 128,
    V8_STRING_FORM_MASK = 7,
    V8_SEQUENTIAL_STRING = 0,
    V8_CONS_STRING = 1,
    V8_EXTERNAL_STRING = 2,
    V8_SLICED_STRING = 3,
    V8_THIN_STRING = 5,
    V8_ONE_BYTE_STRING = 8,
    V8_UNCACHED_STRING = 16,
    V8_STRING_LENGTH = 12,
    V8_STRING_CONTENT = 16,

    V8_SCRIPT_SOURCE = 8,
    V8_SCRIPT_NAME = 16,
    V8_SCRIPT_LINE_OFFSET = 24,
    V8_SCRIPT_ID = 64,
    V8_DEBUG_INFO_SCRIPT = 24,
    V8_SHARED_CODE = 8, /* The bytecode, or the baseline code that refers to it. */

    /* The flags of a ScopeInfo, and how many names it lists before it uses a hash table. */
    V8_SCOPE_HAS_NAME = 3 << 12,
    V8_SCOPE_HAS_INFERRED_NAME = 1 << 14,
    V8_SCOPE_MAX_LISTED_NAMES = 74,
};

/* What the build's symbols leave out. releases.inc has this for each version of V8. */
struct node_release {
    uint32_t node_major, v8_major, v8_minor;
    uint32_t builtin_table; /* In the isolate. Its first entry is the start of the builtins. */
    uint32_t scope_flags_shift;
    uint32_t bytecode_positions;
    uint32_t stream_code; /* In an InstructionStream; 0 if a Code holds its own instructions. */
    uint32_t code_data;   /* Optimised code's DeoptimizationData, or baseline code's bytecode. */
    uint32_t code_positions, code_bytes;
    uint32_t position_flag_bits; /* In a source position table; 0 if a sign is the only flag. */
    uint32_t data_function, data_literals, data_inlinings; /* Indexes in a DeoptimizationData. */
};

struct node_layout {
    struct node_release release;

    /* A thread's isolate is in this variable, or in Node 18 under a pthread key. */
    struct thread_local_variable isolate;
    uint64_t isolate_key_elf_addr;
    /* The segment with V8's C++ code, and the builtins within it. */
    uint64_t text_elf_addr, text_bytes, builtins_elf_addr, builtins_bytes;
    /* In the isolate. */
    uint32_t exit_fp, outermost_entry_fp, c_caller_fp, c_caller_pc;
    /* Before V8 12 that pc is this far before the call, instead of just after it. */
    uint32_t c_caller_pc_lead;

    uint32_t entry_frame, construct_entry_frame, regexp_frame;
    uint32_t function_type, shared_type, scope_type, script_type, debug_info_type, bytecode_type;
    uint32_t code_type, stream_type, wrapper_type, byte_array_type, trusted_byte_array_type;
    uint32_t interpreter_data_type;
    uint32_t function_shared, shared_scope, shared_script, shared_flags;
    uint32_t scope_first_variable;
    uint32_t bytecode_start, stream_start;
};

/* The members of a SharedFunctionInfo from shared_scope on. */
struct node_shared {
    uint64_t scope, feedback, script, counts;
    uint32_t flags, number_in_script;
};

/* The variant of a frame. */
enum node_function_kind {
    NODE_FUNCTION, /* function_addr is its SharedFunctionInfo. */
    NODE_REGEXP,
};

/* The variant of a site. function_addr is the SharedFunctionInfo of the frame that follows, and
 * `position` is the check that node_site_check computed at the sample. */
enum node_site_kind {
    NODE_SITE_FUNCTION, /* Nothing is known of the place in the function. */
    NODE_SITE_BYTECODE, /* owner_addr is the offset in the bytecode. */
    NODE_SITE_CODE,     /* owner_addr is the pc. */
    NODE_SITE_LIKELY,   /* Likewise, but the pc may turn out to be in another function. */
};

/* A function's texts are the pieces of its name, and then its file. Its numbers are these. */
enum {
    NODE_NAME_PIECES = 4,
    NODE_FILE_TEXT = NODE_NAME_PIECES,
    NODE_NUMBER_KIND = 0,
    NODE_NUMBER_WIDE = 1, /* A bit for each text that is UTF-16, rather than Latin-1. */
    NODE_NUMBER_DOTS = 2, /* A bit for each piece that a dot follows. */
    NODE_NUMBER_IS_CUT = 3,
};
