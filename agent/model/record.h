/* Parses the kernel's perf records. A record's layout depends only on the attributes of the event
 * that wrote it, so the same code parses records from a ring and from a recording. */
#pragma once
#include <linux/perf_event.h>

#include "shared/base/cursor.h"
#include "shared/wire/binary_id.h"
#include "shared/wire/wire.h"

#define RECORD_UNKNOWN_REGISTER UINT64_MAX /* The kernel did not capture the register. */
#define RECORD_CALLCHAIN_DEFERRED 22 /* The build's kernel headers do not have this type yet. */

/* Where in a recording a sample comes from, as schema/wire.md describes. */
struct origin {
    uint64_t part : 48, place : 8, check : 8;
};

/* An item of a runtime's own stack, as schema/wire.md describes them. */
struct runtime_frame {
    /* Any boundary has WIRE_ITEM_AT_UNKNOWN here, and the scrubber chooses by its addresses. */
    enum wire_item_kind kind;
    enum language language; /* LANGUAGE_NONE for a frame of native code, at code_addr. */
    uint32_t line;
    uint32_t stack_bytes; /* After WIRE_ITEM_LEAVE come this many bytes of the stack. */
    uint64_t function;    /* A key in the cache of functions. */
    uint64_t stack_addr, code_addr, fp; /* Each may be 0. */
};

struct record_sample {
    uint64_t ip, id;
    struct origin origin; /* Only the importer sets it. */
    uint64_t period;      /* The event's fixed period if the record has none. */
    struct cursor read;   /* Counter values, laid out as the event's read_format says. */
    struct cursor chain;  /* 64-bit addresses and context markers. */
    struct cursor raw;    /* A tracepoint's fields. */
    struct cursor branches;
    uint64_t branch_hw_index; /* UINT64_MAX if unknown. */
    uint64_t register_abi;
    struct cursor registers; /* A 64-bit value per bit of sample_regs_user, or empty. */
    struct cursor stack;     /* The user stack that the kernel copied. NULL if not requested. */
    struct cursor
        runtime_frames; /* Each a struct runtime_frame, leaf first. The pipeline sets it. */
};

struct record_mapping {
    uint64_t start, end, file_offset;
    uint64_t device, inode;    /* Zero when the kernel gave a build-id instead. */
    uint64_t inode_generation; /* Zero if unknown. */
    struct binary_id build_id; /* May be empty. */
    bool is_executable;
    const char *path;

    /* record_parse does not set these. */
    bool is_deleted;  /* The kernel marked the path as deleted, and the mark has been removed. */
    uint64_t time_ns; /* When the mapping was made, or 0 if it was read from /proc. */
    uint32_t ancestors[4]; /* The pids of the process's parent, grandparent and so on, or 0. */
};

/* A function that the kernel generated, such as a BPF program. */
struct record_symbol {
    uint64_t start, size;
    bool is_unloaded;
    const char *name;
};

struct record {
    uint32_t type; /* A PERF_RECORD_ value. Variants are merged, so MMAP2 appears as MMAP. */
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
        } parent; /* For FORK and EXIT records. */
        struct {
            uint64_t cookie;
            struct cursor chain;
        } deferred;
        uint64_t lost_count;
        /* For THROTTLE and UNTHROTTLE records. Each inherited copy of an event has its own id. */
        uint64_t stream_id;
    };
};

/* Parses one record, including its header. out borrows from the bytes. Returns false if the record
 * is truncated. MMAP2 is reported as MMAP, LOST_SAMPLES as LOST, and SWITCH_CPU_WIDE as SWITCH. A
 * record of an unknown type gets only the common fields. */
bool record_parse(const struct perf_event_attr *attr, struct cursor bytes, struct record *out);

/* Returns whether records of this type start or end a time in which an event is throttled. */
static inline bool record_type_is_throttling(uint32_t type)
{
    return type == PERF_RECORD_THROTTLE || type == PERF_RECORD_UNTHROTTLE;
}

static inline bool record_is_switch_out(const struct record *record)
{
    return record->type == PERF_RECORD_SWITCH && (record->misc & PERF_RECORD_MISC_SWITCH_OUT);
}
