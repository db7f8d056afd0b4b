/* Where PHP keeps what a walk reads. tests/layouts/php checks the structs and constants here
 * against the headers of each version, and writes the offsets that differ into versions.h. */
#pragma once
#include "agent/runtimes/thread_local.h"

/* The texts and numbers of a function. */
enum {
    PHP_TEXT_NAME,
    PHP_TEXT_CLASS,
    PHP_TEXT_FILE,
};
enum {
    PHP_NUMBER_INCLUDE, /* How top-level code came to run: the includer's operand, or 0. */
};

/* The starts of zend_execute_data, zend_function, zend_op and zend_string. */
struct php_frame {
    uint64_t op, pending_call;
    uint64_t return_value; /* In a generator's frame, this is the generator. */
    uint64_t function, object;
    uint32_t call_info, argument_count;
    uint64_t previous;
};
struct php_function {
    uint8_t type;
    uint32_t flags;
    uint64_t name, scope;
};
struct php_op {
    uint64_t handler;
    uint32_t operands[2], result, extended_value, line;
    uint8_t code;
};
struct php_string {
    uint32_t references, type_info;
    uint64_t hash, length;
};

enum {
    PHP_INTERNAL_FUNCTION = 1,
    PHP_USER_FUNCTION = 2,
    PHP_EVAL_CODE = 4,
    PHP_IS_TRAMPOLINE = 1 << 18, /* In a function's flags. */

    /* In a frame's call_info. */
    PHP_CALL_CODE = 1 << 16, /* It runs top-level code, not a function. */
    PHP_CALL_TOP = 1 << 17,  /* C code has called it. */
    PHP_CALL_GENERATOR = 1 << 24,

    PHP_GENERATOR_IS_RUNNING = 1, /* In a generator's flags. */

    PHP_OP_INCLUDE_OR_EVAL = 73,
    PHP_OP_HANDLE_EXCEPTION = 149,
    PHP_OP_FIRST_FRAMELESS = 204,
    PHP_OP_LAST_FRAMELESS = 207,

    /* The operand of PHP_OP_INCLUDE_OR_EVAL. */
    PHP_EVAL = 1,
    PHP_INCLUDE = 2,
    PHP_INCLUDE_ONCE = 4,
    PHP_REQUIRE = 8,
    PHP_REQUIRE_ONCE = 16,

    PHP_TYPE_NULL = 1,
    PHP_TYPE_STRING = 6,
    PHP_TYPE_OBJECT = 8,
    PHP_STRING_FLAGS = 0x3f0, /* All that a string's type_info may hold besides its type. */

    PHP_CLASS_NAME_OFFSET = 8,
    PHP_VALUE_TYPE_OFFSET = 8,
};

/* Each offset is in the struct that its name starts with. */
struct php_offsets {
    uint16_t globals_frame, globals_bailout, globals_throwing_op;
    uint16_t function_ops, function_op_count, function_file;
    uint16_t generator_frame, generator_flags;
    uint16_t generator_delegate, generator_delegator_count, generator_delegator;
};

struct php_layout {
    /* ELF addresses. */
    uint64_t loop;
    uint64_t globals;             /* 0 in a thread-safe build. */
    uint64_t frameless_functions; /* 0 before PHP 8.4. */

    /* A thread-safe build has a block of storage for each thread. This is the ELF address of the
     * offset of the globals in it. */
    uint64_t globals_offset;
    struct thread_local_variable storage;

    struct php_offsets offsets;
};
