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
    PYTHON_NUMBER_FILE_WIDTH,
};

struct python_layout {
    /* ELF addresses. */
    uint64_t runtime, loop, code_type, string_type;

    /* Offsets, each in the struct that its name starts with. */
    uint16_t runtime_interpreters;
    uint16_t interpreter_next, interpreter_threads;
    uint16_t thread_next, thread_id, thread_cframe;
    uint16_t cframe_frame, cframe_previous;
    uint16_t frame_previous, frame_code, frame_instruction, frame_is_entry;
    uint16_t object_type;
    uint16_t code_name, code_file, code_lines, code_first_line, code_instructions;
    uint16_t string_length, string_state, string_ascii_data, string_compact_data;
    uint16_t bytes_size, bytes_data;
};
