/* Follows a file in which a runtime describes its generated code, as it grows: a perf map or a
 * jitdump. Only positions are kept; names are read when a sample needs them. The file's owner may
 * be hostile. One thread at a time. */
#pragma once
#include "agent/runtimes/code_index.h"

enum jit_format {
    JIT_PERF_MAP,
    JIT_DUMP,
    JIT_FORMAT_COUNT,
};

struct jit_file {
    enum jit_format format;
    int fd; /* -1 while there is none. */
    struct code_index index;
    uint64_t next_ns; /* When the first unread jitdump record was written; 0 if there is none. */

    /* Private. */
    uint64_t position, tail_hash;
    bool is_timed;
};

void jit_file_init(struct jit_file *file, enum jit_format format, int fd); /* Takes over fd. */
void jit_file_deinit(struct jit_file *file);

/* Reads on, by at most about max_bytes. A jitdump is read only up to until_ns, unless its times are
 * after now_ns and so of another clock. A file that was written anew is read from its start. */
void jit_file_read(struct jit_file *file, uint64_t until_ns, uint64_t now_ns, size_t max_bytes);

/* The function at an address, with its name; NULL if there is none. Valid until the next read. */
const struct code_function *jit_file_find(struct jit_file *file, uint64_t runtime_addr);
