/* Decodes the kernel's perf records. Their layout depends only on the attributes of the event that
 * wrote them, so records from a ring and from a recording are read alike. */
#pragma once
#include <linux/perf_event.h>

#include "shared/base/cursor.h"
#include "shared/wire/binary_id.h"

#define RECORD_UNKNOWN_REGISTER UINT64_MAX /* What a sample has for those it did not capture. */

enum {
    RECORD_CALLCHAIN_DEFERRED = 22 /* Newer than the headers that we build with. */
};

struct record_sample {
    uint64_t ip, id;
    uint64_t period;     /* The event's own when the record has none. */
    struct cursor read;  /* Counter values, laid out as the event's read_format says. */
    struct cursor chain; /* 64-bit addresses and context markers. */
    struct cursor raw;   /* A tracepoint's fields. */
    struct cursor branches;
    uint64_t branch_hw_index; /* UINT64_MAX if unknown. */
    uint64_t register_abi;
    struct cursor registers; /* A 64-bit value for each bit of sample_regs_user, or none. */
    struct cursor stack;     /* Only the bytes that the kernel could copy. */
};

struct record_mapping {
    uint64_t start, end, file_offset;
    uint64_t device, inode;    /* Zero when the kernel gave a build-id instead. */
    uint64_t inode_generation; /* Zero if unknown. */
    struct binary_id build_id; /* May be empty. */
    bool is_executable;
    const char *path;
};

/* Code that the kernel generated. */
struct record_symbol {
    uint64_t start, size;
    bool is_unloaded;
    const char *name;
};

struct record {
    uint32_t type; /* A PERF_RECORD_ value; see record_parse. */
    uint16_t misc;
    uint32_t pid, tid;
    uint64_t time_ns;
    union {
        struct record_sample sample;
        struct record_mapping mapping;
        struct record_symbol symbol;
        const char *comm;
        struct {
            uint32_t pid, tid;
        } parent; /* FORK and EXIT. */
        struct {
            uint64_t cookie;
            struct cursor chain;
        } deferred;
        uint64_t lost_count;
    };
};

/* Parses one record, header included, which out then borrows. An unknown type gives only the common
 * fields. MMAP2 reads as MMAP, LOST_SAMPLES as LOST, and SWITCH_CPU_WIDE as SWITCH. False if the
 * bytes end early. */
bool record_parse(const struct perf_event_attr *attr, struct cursor bytes, struct record *out);

static inline bool record_is_switch_out(const struct record *record)
{
    return record->type == PERF_RECORD_SWITCH && (record->misc & PERF_RECORD_MISC_SWITCH_OUT);
}
