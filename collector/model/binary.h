/* Binaries, the files that the collector holds for them, and requests to name their locations.
 * The numbers of these enums are stored, so only append to them. */
#pragma once
#include "collector/model/location.h"
#include "collector/model/unwind_rule.h"

enum file_role {
    FILE_ROLE_CODE,
    FILE_ROLE_NAMES,
    FILE_ROLE_COUNT,
};

enum file_feature {
    /* The file has the text and .eh_frame. A separate debug file has only their headers. */
    FILE_HAS_CODE = 1,
    /* The file has .symtab, MiniDebugInfo or Go's table, or is a symbol list. .dynsym alone does
     * not count. */
    FILE_HAS_SYMBOLS = 2,
    FILE_HAS_DWARF = 4,
    FILE_HAS_CFI = 8, /* The file has unwind tables that plausibly cover its code. */
    /* The collector sets these itself when it imports a file; the inspector does not. */
    FILE_HAS_BUILD_ID = 256,
    FILE_HAS_SPLIT_UNITS = 512, /* It is a .dwo file or a .dwp package. */
};

/* Says where a file came from, in rising order of trust. */
enum file_source {
    FILE_SOURCE_AGENT,
    FILE_SOURCE_DEBUGINFOD,
    FILE_SOURCE_DEBUG_DIR,
    FILE_SOURCE_OPERATOR,
};

struct binary_file {
    char sha256[65]; /* In hex. It is empty if the binary has no such file. */
    uint64_t size;
    unsigned features;
    enum file_source source;
    char origin[256];
    uint32_t crc;             /* The CRC-32 by which .gnu_debuglink identifies a file. */
    int64_t checked_ctime_ns; /* The stored file's ctime when its hash was last checked, or 0. */
};

/* All that the collector knows about one binary. */
struct binary_record {
    enum code_kind kind;
    struct binary_id id;
    char path[512]; /* This is empty until an agent has announced the binary. */
    bool pending;   /* Batches wait while this is true, because a file for unwinding may arrive. */
    bool is_searching; /* True until each directory, peer and server has been searched once. */
    char last_error[1024];
    struct binary_file files[FILE_ROLE_COUNT];
    uint64_t refused_bytes; /* The least size of an agent's upload that did not fit, or 0. */
    bool gave_up_files; /* Its files were deleted for room, and it has not been sampled since. */
    /* Its stored names came from a file of another program, so poorer ones must replace them. This
     * applies to one save, and is not stored. */
    bool has_wrong_names;
    int64_t file_serial; /* Orders the binaries by when they last gained a file. */
};

/* A binary's last_error has this text if a debuginfod server might have the missing file. */
#define BINARY_NO_DEBUGINFOD "no debuginfod server is set"

enum companion_kind {
    COMPANION_DEBUGLINK, /* The separate debug file that .gnu_debuglink names. */
    COMPANION_DWZ, /* DWARF that several files share, named by .gnu_debugaltlink or .debug_sup. */
    COMPANION_DWO, /* One unit of split DWARF, in a .dwo file or a .dwp package. */
    COMPANION_KIND_COUNT,
};

/* A companion is another file that holds part of an ELF file's debuginfo. The name and directory
 * are copied from the ELF file, so they are untrusted and not always UTF-8. */
struct companion {
    enum companion_kind kind;
    /* This is a dwz file's build-id or checksum, or a dwo id as 8 big-endian bytes. It is empty for
     * a debuglink. */
    struct binary_id id;
    char name[512];
    char directory[512]; /* Where a dwo's unit was compiled. It may be empty or relative. */
    uint32_t crc;        /* The CRC-32 of the whole debug file that a debuglink names. */
    /* The stored file with this id is damaged or from another build, so it counts as missing. */
    bool rejects_stored_file;
};

/* Records that a binary refers to a companion file which the collector does not have. */
struct companion_record {
    struct binary_id referrer;
    struct companion companion;
    bool is_missing; /* Saving the record with this set to false deletes it. */
};

/* A copy of a binary's record, which the unwinder uses for the whole of one batch. */
struct binary_snapshot {
    struct binary_record record;
    uint64_t version; /* A unique number for the binary's present files, or 0 if it has none. */
    /* A JIT function may have this instead of files. Its version is then a hash of the table. */
    struct jit_unwind_table jit_table;
};

/* Sets sha256 to the hash of the stored dwz or dwo file that `referrer` needs, or returns false if
 * it is not stored yet. It never waits for a download. Callers do not cache a miss, so they call it
 * again whenever they name the binary's locations. */
typedef bool companion_finder(void *context, const struct binary_record *referrer,
                              const struct companion *companion, char sha256[65]);

/* What the inspector learns from a file's headers, without reading its DWARF in full. */
struct examination {
    unsigned features;          /* Bits of enum file_feature. */
    struct companion debuglink; /* Its name is empty if the file has none. */
    /* A .dwo file and a DWARF 5 supplementary file have no build-id, so this is the id by which
     * other files refer to them. It is empty for any other file. */
    struct binary_id companion_id;
    /* The dwo ids of a .dwo file or a .dwp package, of which companion_id is the first. They are
     * valid until the inspector's next call. */
    const struct binary_id *unit_ids;
    size_t unit_count;
};

/* What a comparison shows about whether a file's names describe another file's code. */
enum file_fit {
    FIT_NO,       /* The files come from different programs. */
    FIT_POSSIBLE, /* Nothing disagrees, but a very similar program might fit as well. */
    FIT_PROVEN,   /* They have the same function symbols, or a debuglink joins them. */
    FIT_COUNT,
};

struct named_location {
    int64_t id;
    uint64_t offset;
    bool is_return;
    uint32_t first_frame, frame_count;
};

/* A set of one binary's locations on their way to being named. The store fills in the locations,
 * the inspector adds the frames, and the store writes the frames back. */
struct naming {
    int64_t binary_row, generation;
    struct binary_record binary;
    ARRAY(struct named_location) locations; /* Sorted by id. */
    ARRAY(struct frame) frames;             /* Their strings are borrowed. */
    /* Why some names are missing, or "". Users see this until the binary's files change. */
    char error[256];
};
