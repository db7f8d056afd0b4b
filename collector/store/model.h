/* What the pipeline hands to the store. The enums' numbers are stored: append only. */
#pragma once
#include "shared/binary_id.h"
#include "shared/memory.h"
#include "shared/wire.h"

enum stack_ending {
    ENDING_COMPLETE,
    ENDING_STITCHED,
    ENDING_TRUNCATED,
    ENDING_OTHER_STACK,
    ENDING_SCRUBBED,
    ENDING_NO_BINARY,
    ENDING_NO_UNWIND_INFO,
    ENDING_BAD_DATA,
    ENDING_UNVERIFIED,
    ENDING_COUNT,
};

/* Whether the agent names the code of this kind of binary, function by function. */
static inline bool binary_kind_is_function(enum wire_binary_kind kind)
{
    return kind == WIRE_BINARY_JIT_FUNCTION || kind == WIRE_BINARY_KERNEL_FUNCTION;
}

/* Whether binaries of this kind are files with an id that users see. */
static inline bool binary_kind_has_id(enum wire_binary_kind kind)
{
    return kind <= WIRE_BINARY_MODULE;
}

enum file_role {
    FILE_ROLE_CODE,
    FILE_ROLE_NAMES,
    FILE_ROLE_COUNT,
};

enum file_feature {
    FILE_HAS_CODE = 1,    /* Its text and .eh_frame are present, not stripped to NOBITS. */
    FILE_HAS_SYMBOLS = 2, /* A full symbol table or its like; .dynsym does not count. */
    FILE_HAS_DWARF = 4,
    FILE_HAS_CFI = 8,        /* Unwind tables that plausibly cover its code. */
    FILE_HAS_BUILD_ID = 256, /* Set by the intake, not by an inspector. */
};

/* In rising order of trust. */
enum file_source {
    FILE_SOURCE_AGENT,
    FILE_SOURCE_DEBUGINFOD,
    FILE_SOURCE_DEBUG_DIR,
    FILE_SOURCE_OPERATOR,
};

struct binary_file {
    char sha256[65]; /* Hex; empty when the role has no file. */
    uint64_t size;
    unsigned features;
    enum file_source source;
    char origin[256];
    uint32_t crc; /* As in .gnu_debuglink. */
};

/* A row of _binaries with its _files. */
struct binary_record {
    enum wire_binary_kind kind;
    struct binary_id id;
    char path[512]; /* Empty until an agent has announced it. */
    bool pending;   /* Some source may still supply its code. */
    bool is_sought; /* Some source has yet to be tried for the first time. */
    char last_error[1024];
    struct binary_file files[FILE_ROLE_COUNT];
};

enum companion_kind {
    COMPANION_DEBUGLINK, /* The separate debug file, by .gnu_debuglink. */
    COMPANION_DWZ,       /* DWARF that several files share, by .gnu_debugaltlink or .debug_sup. */
    COMPANION_DWO,       /* One unit of split DWARF. */
    COMPANION_KIND_COUNT,
};

/* A further file that an ELF file refers to for its debuginfo. The texts are as the file states
 * them: untrusted, and not always UTF-8. */
struct companion {
    enum companion_kind kind;
    /* A dwz file's build-id or checksum, or a dwo id as 8 big-endian bytes. A debuglink has
     * none. */
    struct binary_id id;
    char name[512];
    char directory[512]; /* For a dwo: where its unit was compiled. May be empty or relative. */
    uint32_t crc;        /* For a debuglink: the CRC-32 of the whole debug file. */
};

/* A row of _needs. */
struct binary_need {
    struct binary_id needer;
    struct companion companion;
    bool is_lacking; /* Saving it without this deletes it. */
};

/* One batch, unwound. Tables refer to each other by index, and all strings are borrowed, valid
 * UTF-8 and never NULL. Samples with equal keys are not merged yet. */
struct unwound_batch {
    struct unwound_host {
        const char *name, *arch, *kernel, *cpu_model, *agent_version;
        uint32_t cpus;
        int64_t skew_ms;
    } host;
    bool imported;
    int64_t arrival_time, start_time, seconds;
    int64_t head_ms, tail_ms; /* Of the first and the last second, that were not watched. */

    ARRAY(struct unwound_event {
        const char *name;
        uint32_t hz;
    })
    events;
    ARRAY(struct unwound_process {
        uint32_t pid;
        const char *labels; /* A JSON object with sorted keys. */
        const char *cgroup, *service, *container, *exe, *comm;
    })
    processes;
    ARRAY(struct unwound_thread {
        uint32_t process;
        const char *name, *state;
    })
    threads;
    ARRAY(struct unwound_binary {
        enum wire_binary_kind kind;
        struct binary_id id;
        const char *name; /* A path, or for the two function kinds the function's name. */
    })
    binaries;
    ARRAY(struct unwound_location {
        uint64_t offset;
        uint32_t binary;
        bool is_return;
    })
    locations;
    ARRAY(uint32_t) frames; /* Locations: each stack's run of them, leaf first. */
    ARRAY(struct unwound_stack {
        uint32_t first_frame, depth; /* Depth is at least 1. */
        uint8_t method, ending;
    })
    stacks; /* Distinct within the batch. */
    ARRAY(struct unwound_sample {
        uint64_t weight;
        uint32_t second; /* After start_time, and less than seconds. */
        uint32_t thread, event, stack;
    })
    samples;
    ARRAY(struct unwound_loss {
        int64_t time;
        uint32_t event;
        const char *reason;
        uint64_t count;
    })
    losses;
    ARRAY(char *) owned_names; /* Strings above that nothing else keeps alive. */
};

/* The names at one location, innermost first; all but the last are inlined. At most 256. */
struct named_frame {
    const char *function, *symbol, *file; /* Each may be NULL. */
    uint32_t line;
    uint64_t start; /* Without a function: the offset to show. */
};

struct named_location {
    int64_t id;
    uint64_t offset;
    bool is_return;
    uint32_t first_frame, frame_count;
};

/* A run of one binary's locations: read from the store, named, and written back. */
struct naming {
    int64_t binary_row, generation;
    struct binary_record binary;
    ARRAY(struct named_location) locations; /* In order of id. */
    ARRAY(struct named_frame) frames;       /* Their strings are borrowed. */
    char error[256];                        /* Shown in last_error until the files change. */
};

/* A change to the state of forwarding. */
struct forwarding_step {
    enum forwarding_step_kind {
        FORWARDING_OFF,
        FORWARDING_ON,
        FORWARDING_RESET,   /* Everything is to be sent again. */
        FORWARDING_ATTEMPT, /* Rows are about to leave. */
        FORWARDING_DONE,    /* They have arrived. */
        FORWARDING_FAILED,
    } kind;
    uint64_t attempt;
    const char *error;
    int64_t last_block, last_outbox;
    ARRAY(struct forwarded_names { int64_t binary_row, generation, last_location; }) names;
};
