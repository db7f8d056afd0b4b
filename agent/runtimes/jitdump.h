/* The records of a jitdump, as the Linux source specifies them in
 * tools/perf/Documentation/jitdump-specification.txt. The contents are untrusted. */
#pragma once
#include "agent/runtimes/code_index.h"
#include "shared/base/cursor.h"

enum jitdump_record_id {
    JITDUMP_CODE_LOAD = 0,
    JITDUMP_CODE_MOVE = 1,
    JITDUMP_DEBUG_INFO = 2,
    JITDUMP_UNWINDING_INFO = 4,
};

enum {
    JITDUMP_PREFIX_BYTES = 16, /* Every record starts with an id, a size and a time. */
    JITDUMP_LOAD_BYTES = 56,   /* The part of a load record before the name. */
    JITDUMP_MOVE_BYTES = 64,
};

struct jitdump_header {
    uint32_t elf_machine;
    bool is_timed; /* The timestamps are clock times and not CPU counter values. */
    bool is_from_v8;
};

/* Returns the size of the header, or 0 if it is incomplete or invalid. */
uint64_t jitdump_parse_header(struct cursor bytes, struct jitdump_header *header);

/* Reads the name, lines and unwind table of a function. A function's load record comes after the
 * records that describe it, and `offset` is where the first of them starts. The caller owns the
 * result, whose name is empty if the records cannot be read. */
struct code_name *jitdump_read_function(int fd, const struct jitdump_header *header,
                                        uint64_t offset);
