/* Reads a perf map or a jitdump, the files in which a runtime describes its generated code, and
 * keeps reading as the file grows. The index holds only the offsets of names, and a name is read
 * when a sample needs it. The contents are untrusted. One thread at a time. */
#pragma once
#include "agent/runtimes/jitdump.h"

enum jit_format {
    JIT_PERF_MAP,
    JIT_DUMP,
    JIT_FORMAT_COUNT,
};

/* What a runtime says about one address. The strings and the table are borrowed. */
struct jit_code {
    uint64_t start, end; /* Of the function. */
    uint64_t hash;       /* Of the members below. */
    const char *name, *file;
    uint32_t line;          /* 0 if unknown. */
    uint32_t elf_machine;   /* The architecture of eh_frame. */
    struct cursor eh_frame; /* The function's unwind table, which may be empty. */
};

struct jit_file {
    enum jit_format format;
    int fd; /* -1 if there is no file. */
    struct code_index index;
    uint64_t next_ns; /* The time of the first unread jitdump record, or 0 if there is none. */

    /* Private. */
    uint64_t position;
    uint64_t tail_hash;  /* A hash of the bytes just before position, to detect a rewritten file. */
    size_t name_bytes;   /* The memory of the names that were read since they were last freed. */
    uint64_t last_start; /* The address in the last line of a perf map. */
    struct jitdump_header header;
    uint64_t description_offset; /* Where the records for the next function start, or 0. */
};

void jit_file_init(struct jit_file *file, enum jit_format format, int fd); /* Takes over fd. */
void jit_file_deinit(struct jit_file *file);

/* Reads up to about max_bytes more of the file. A file that was rewritten is read again from its
 * start. In a jitdump, reading stops at the first record after until_ns. A timestamp after now_ns
 * must come from another clock, so reading does not stop there. */
void jit_file_read(struct jit_file *file, uint64_t until_ns, uint64_t now_ns, size_t max_bytes);

/* Describes the code at an address, unless it has no name or came there only after time_ns. The
 * result is valid until the next call for this file. */
bool jit_file_find(struct jit_file *file, uint64_t runtime_addr, bool is_return, uint64_t time_ns,
                   struct jit_code *code);
