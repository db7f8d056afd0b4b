/* Binaries, the files that the collector holds for them, and requests to name their locations.
 * The numbers of these enums are stored, so only append to them. */
#pragma once
#include "collector/model/location.h"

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
    enum code_kind kind;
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

/* A binary as the unwinder sees it during one batch. */
struct binary_snapshot {
    struct binary_record record;
    uint64_t version; /* Changes whenever its files do, and is unique. It is 0 if it has no file. */
};

/* Says which stored file is the dwz or dwo companion of a binary, without waiting for a source. A
 * miss is not remembered: the question comes again whenever the binary is named. */
typedef bool companion_finder(void *context, const struct binary_record *needer,
                              const struct companion *companion, char sha256[65]);

/* What a quick look at a file tells. */
struct examination {
    unsigned features;          /* enum file_feature bits. */
    struct companion debuglink; /* Its name is empty if the file has none. */
    /* The id by which others refer to a .dwo or a DWARF 5 supplementary file, which have no
     * build-id. Empty for any other file. */
    struct binary_id companion_id;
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
    ARRAY(struct frame) frames;             /* Their strings are borrowed. */
    char error[256];                        /* Shown in last_error until the files change. */
};
