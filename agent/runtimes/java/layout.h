/* Where HotSpot keeps what the agent reads. vm_structs.c fills these structs from the tables that
 * libjvm exports for debuggers. Members are offsets in bytes, unless their names say otherwise. */
#pragma once
#include <stdint.h>

/* The offset of a field that this version does not have. */
#define JAVA_ABSENT UINT32_MAX

/* What a walk needs. */
struct java_layout {
    /* The ELF addresses of static fields. Java 8 has one code heap, and later versions an array. */
    uint32_t only_heap_addr, heaps_addr, interpreter_addr, call_stub_return_addr;

    uint32_t array_length, array_items;
    uint32_t heap_memory, heap_segment_map, heap_segment_shift, space_start, space_end;
    uint32_t block_bytes, queue_buffer, queue_limit;

    uint32_t thread_stack_end, thread_stack_bytes, thread_state, thread_anchor, thread_unpacking;
    uint32_t anchor_sp, anchor_pc, anchor_fp, wrapper_anchor, unpacking_frame_count;
    uint32_t state_in_java, continuation_entry_bytes;

    uint32_t blob_name, blob_size, blob_header_size, blob_frame_words;
    uint32_t nmethod_bytes, nmethod_method, nmethod_compile_id, nmethod_original_pc, nmethod_stubs;
    /* A version has either the handlers' addresses, or their offsets from the nmethod. */
    uint32_t deopt_handler_pointer, deopt_handle_handler_pointer;
    uint32_t deopt_handler_offset, deopt_handle_handler_offset;

    uint32_t method_body, body_bytes, body_pool, body_words, body_flags, body_code_size;
    uint32_t body_name_index, body_descriptor_index, body_argument_words;
    uint32_t pool_bytes, pool_class, pool_length, pool_file_index;
    uint32_t class_name, class_pool, class_file_index, symbol_length, symbol_text;

    uint32_t bcp_below_fp;   /* Where an interpreted frame has its bytecode pointer. */
    uint32_t excluded_bytes; /* How many byte values the compressed integers leave out. */
};

/* Where an nmethod has its debug information and the methods that this refers to. */
enum java_nmethod_form {
    JAVA_ALL_INSIDE,
    JAVA_SCOPES_OUTSIDE,
    JAVA_METHODS_OUTSIDE, /* And the scopes too. */
};

/* What only the naming of sites needs. */
struct java_details {
    uint32_t nmethod_form;
    uint32_t block_is_used;
    uint32_t blob_code_pointer, blob_code_offset, blob_data_offset;
    uint32_t blob_mutable_data, blob_relocation_size;
    uint32_t nmethod_scopes_pointer, nmethod_scopes_offset, nmethod_places_offset;
    uint32_t nmethod_dependencies_offset, nmethod_metadata_offset, nmethod_immutable_data;
    uint32_t place_bytes, place_pc_offset, place_scope;

    /* The ELF addresses of the version's text and of its major number. */
    uint32_t release_addr, major_version_addr;
    /* The ELF address of gHotSpotVMStructs' first entry for StubRoutines, the number of entries
     * from there to the last one, and the layout of an entry. */
    uint32_t stub_entries_addr, stub_entry_count, entry_bytes, entry_name, entry_address;
    uint32_t awaited_addr; /* The ELF address of a word that is 0 until the VM starts, or 0. */
    /* In how many seconds the tables had fields but not that word, and the last such second. */
    uint32_t failed_seconds, last_failed_s;
    uint32_t table_symbol_addrs[16]; /* In the order of table_symbols in vm_structs.c. */
};

enum java_text {
    JAVA_TEXT_CLASS,
    JAVA_TEXT_NAME,
    JAVA_TEXT_DESCRIPTOR,
    JAVA_TEXT_FILE,
    JAVA_TEXT_LINES,
};

enum java_number {
    JAVA_NUMBER_EXCLUDED_BYTES,
};

/* The variant of a site. Its function_addr is always that of a code blob. In an nmethod, owner_addr
 * is java_nmethod_identity, and the position is the pc's offset from the blob. */
enum java_site {
    JAVA_SITE_CALL,        /* A return address in an nmethod. */
    JAVA_SITE_INSTRUCTION, /* Any instruction of an nmethod. */
    JAVA_SITE_NO_FRAME,    /* An instruction of an nmethod's prologue or epilogue. */
    /* owner_addr points to the blob's name. The position is the offset of the routine that was
     * called, or 0. */
    JAVA_SITE_STUB,
    JAVA_SITE_FROZEN, /* The frames that a virtual thread still has in the heap. */
};

/* Tells an nmethod from any other that has had or will have its address. */
static inline uint64_t java_nmethod_identity(uint32_t compile_id, uint64_t method_addr)
{
    return method_addr << 32 | compile_id;
}
