/* Where one build of CPython keeps what a walk reads. */
#pragma once
#include <stdint.h>

/* The texts and numbers of a function. */
enum {
    PYTHON_TEXT_NAME,
    PYTHON_TEXT_FILE,
    PYTHON_TEXT_LINES,
};
enum {
    PYTHON_NUMBER_FIRST_LINE,
    PYTHON_NUMBER_NAME_WIDTH, /* The bytes in a character: 1, 2 or 4. */
    PYTHON_NUMBER_FILE_WIDTH, /* The same, or 0 if the file is unknown. */
    PYTHON_NUMBER_MINOR,      /* The version decides the format of the line table. */
};

/* Each is an offset in the struct that its name starts with, or 0 if the version has no such
 * member. tests/layouts/python says which member of CPython's structs each one is. */
struct python_offsets {
    /* These structs are private to CPython, so a patch release may change them. */
    uint16_t runtime_interpreters;
    uint16_t interpreter_next, interpreter_threads;
    uint16_t thread_next, thread_id, thread_frame, thread_cframe;
    uint16_t thread_root_cframe, thread_stack_top, thread_stack_limit;
    uint16_t cframe_frame, cframe_previous;
    uint16_t frame_previous, frame_code, frame_instruction, frame_owner, frame_copy_index;
    uint16_t copies_entries; /* A free-threaded build copies the bytecode for each thread. */

    /* These are part of the ABI, which is fixed for a minor version. */
    uint16_t object_type;
    uint16_t type_name, type_size;
    uint16_t code_name, code_file, code_lines, code_first_line, code_first_traceable, code_copies;
    uint16_t code_size; /* From 3.11 on, the bytecode follows. */
    uint16_t string_length, string_state, string_ascii_data, string_compact_data;
    uint16_t string_kind_bit; /* The number of a bit in the state. */
    uint16_t bytes_size, bytes_data;
};

enum {
    PYTHON_SPAN_WORDS = 20
};

/* The part of a struct that holds the members that a walk needs, so that one read fetches them.
 * Both numbers are multiples of 8. */
struct python_span {
    uint16_t start, size;
};

struct python_layout {
    /* ELF addresses. All but the first are 0 if the binary does not export them. */
    uint64_t runtime, loop, code_type, string_type, bytes_type;
    uint16_t minor;
    struct python_offsets offsets;
    struct python_span frame_span, code_span, string_span, bytes_span;
};
