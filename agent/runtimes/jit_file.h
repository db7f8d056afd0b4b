/* Reads a perf map or a jitdump, the files in which a runtime describes its generated code, and
 * keeps reading as the file grows. The index holds only the offsets of names, and a name is read
 * when a sample needs it. The contents are untrusted. One thread at a time. */
#pragma once
#include "agent/runtimes/code_index.h"

enum jit_format {
    JIT_PERF_MAP,
    JIT_DUMP,
    JIT_FORMAT_COUNT,
};

struct jit_file {
    enum jit_format format;
    int fd; /* -1 if there is no file. */
    struct code_index index;
    uint64_t next_ns; /* The time of the first unread jitdump record, or 0 if there is none. */

    /* Private. */
    uint64_t position;
    uint64_t tail_hash; /* A hash of the bytes just before position, to detect a rewritten file. */
    bool is_timed;      /* The jitdump's timestamps are clock times and not CPU counter values. */
};

void jit_file_init(struct jit_file *file, enum jit_format format, int fd); /* Takes over fd. */
void jit_file_deinit(struct jit_file *file);

/* Reads up to about max_bytes more of the file. A file that was rewritten is read again from its
 * start. In a jitdump, reading stops at the first record after until_ns. A timestamp after now_ns
 * must come from another clock, so reading does not stop there. */
void jit_file_read(struct jit_file *file, uint64_t until_ns, uint64_t now_ns, size_t max_bytes);

/* Returns the function at an address, with its name, or NULL. It is valid until the next read. */
const struct code_function *jit_file_find(struct jit_file *file, uint64_t runtime_addr);
