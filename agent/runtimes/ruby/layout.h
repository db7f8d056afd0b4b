/* Where one build of Ruby keeps what a walk reads. */
#pragma once
#include "agent/runtimes/thread_local.h"

/* The texts and numbers of a function. A C method has only a label and a class. */
enum {
    RUBY_TEXT_LABEL,
    RUBY_TEXT_CLASS,
    RUBY_TEXT_FILE,
    RUBY_TEXT_INDEX, /* The succinct index, which maps a position to an entry of the next text. */
    RUBY_TEXT_LINES,
};
enum {
    RUBY_NUMBER_CODE_WORDS,
    RUBY_NUMBER_IS_SINGLETON,
};

/* The succinct index starts with words that each hold the ranks of nine positions. Blocks with a
 * bit for each further position follow. See iseq.c. */
enum {
    RUBY_RANKS_IN_WORD = 9,
    RUBY_RANKED_POSITIONS = 54,
    RUBY_BLOCK_POSITIONS = 512,
    RUBY_BLOCK_BYTES = 80,
    RUBY_LINE_ENTRY_BYTES = 12,
};

/* What differs between releases. An offset is in the struct that its name starts with, and is 0 if
 * the release has no such member. */
struct ruby_offsets {
    uint16_t nil, last_operator_id;
    uint16_t context_thread;
    uint16_t thread_native, thread_id; /* The id is in the native thread, if there is one. */
    uint16_t string_length_in_flags, array_length_mask;
    uint16_t frame_bytes, frame_jit_return;
    uint16_t body_lines, body_local_iseq;
    uint16_t definition_id;
    uint16_t
        merges_rescue_frames; /* Backtraces show a rescue clause and its method as one frame. */
    uint16_t singleton_flag;
    /* Before 3.3, the name of a class is one of its instance variables. */
    uint16_t class_variables, vm_shapes;
    uint16_t class_path, class_attached, class_flags, permanent_flag;
};

struct ruby_layout {
    struct thread_local_variable context;
    uint64_t code_start, code_bytes; /* The ELF addresses of the interpreter's code. */
    /* ELF addresses, each of which may be 0. */
    uint64_t symbol_table;
    uint64_t vm;
    uint64_t plain_class; /* A variable with a class that has no instance variable but its name. */
    uint64_t other_jit;   /* A variable that says whether MJIT, RJIT or ZJIT is on. */
    uint64_t other_jit_mask;
    struct ruby_offsets at;
};
