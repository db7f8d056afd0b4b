/* The kinds of code that a frame can lie in, and what farstack can do with each.
 *
 * Every stage asks the table in code_kind.c about a trait, and never compares kinds by their order.
 * A new kind is therefore one more row there. */
#pragma once
#include <stdbool.h>

#include "shared/wire/language.h"

/* These numbers are sent on the wire and stored in both databases, so only append to them. */
enum code_kind {
    CODE_ELF = 0, /* A program or a shared library. */
    CODE_KERNEL = 1,
    CODE_MODULE = 2,          /* A kernel module. */
    CODE_ANONYMOUS = 3,       /* The anonymous executable memory of one process. */
    CODE_JIT_FUNCTION = 4,    /* One JIT-compiled function, which the agent has named. */
    CODE_KERNEL_FUNCTION = 5, /* A BPF program or trampoline, which the agent has named. */
    CODE_UNKNOWN = 6,         /* A user address that nothing is mapped at. */
    CODE_UNKNOWN_KERNEL = 7,
    /* One function of a language, which the agent has read from the language's runtime. */
    CODE_PYTHON = 8,
    CODE_RUBY = 9,
    CODE_PHP = 10,
    CODE_JAVA = 11,
    CODE_JAVASCRIPT = 12,
    CODE_KIND_COUNT,
};

enum code_trait {
    /* The code runs in the kernel. */
    CODE_IN_KERNEL = 1 << 0,
    /* A runtime generated the code inside a process. */
    CODE_IS_JIT = 1 << 1,
    /* Each binary of this kind has an id of its own, and may have files. The kinds without this
     * trait are each stored as a single binary. */
    CODE_HAS_ID = 1 << 2,
    /* The id is a build-id or a content hash, which users see and which debuginfo is found by. */
    CODE_HAS_BUILD_ID = 1 << 3,
    /* Unwinding through the code needs its ELF file, for the unwind tables and the instructions. */
    CODE_NEEDS_FILE_TO_UNWIND = 1 << 4,
    /* Where the code has no unwind rule, the unwinder may follow the frame pointer instead. */
    CODE_MAY_USE_FRAME_POINTER = 1 << 5,
    /* An agent may upload a list of the code's symbols instead of an ELF file. */
    CODE_TAKES_SYMBOL_LIST = 1 << 6,
    /* Offsets count from the start of the code in memory, and not from the start of a file. */
    CODE_OFFSETS_FROM_TEXT = 1 << 7,
    /* The agent sends the function names, so the collector never looks them up. */
    CODE_IS_NAMED = 1 << 8,
    /* The function comes from a runtime's own stack. An offset in it is a line of its file. */
    CODE_IS_RUNTIME = 1 << 9,
};

/* What the `kind` column of the views calls a frame, and what flame graphs colour it by. */
enum frame_category {
    FRAME_USER,
    FRAME_KERNEL,
    FRAME_JIT,
    FRAME_RUNTIME,
};

/* These treat an unknown kind, as a newer release may send, as CODE_UNKNOWN. */
bool code_kind_has(enum code_kind kind, enum code_trait trait);
enum frame_category code_kind_category(enum code_kind kind);
/* Returns the module name that all frames of this kind show, or NULL if each binary has its own. */
const char *code_kind_module(enum code_kind kind);
enum language code_kind_language(enum code_kind kind);
enum code_kind code_kind_of_language(enum language language);

/* Returns a copy of the SQL in which each trait's name in braces is replaced by the list of kinds
 * that have it, so that "kind IN {CODE_IS_JIT}" becomes "kind IN (3, 4)". The caller frees it. */
char *code_kind_expand_sql(const char *sql);
