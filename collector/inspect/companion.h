/* A further file that an ELF file refers to for its debuginfo. */
#pragma once
#include "shared/binary_id.h"

enum companion_kind {
    COMPANION_DEBUGLINK, /* The separate debug file, by .gnu_debuglink. */
    COMPANION_DWZ,       /* DWARF that several files share, by .gnu_debugaltlink or .debug_sup. */
    COMPANION_DWO,       /* One unit of split DWARF. */
    COMPANION_KIND_COUNT,
};

/* The texts are as the file states them: untrusted, and not always UTF-8. */
struct companion {
    enum companion_kind kind;
    /* A dwz file's build-id or checksum, or a dwo id as 8 big-endian bytes. A debuglink has none.
     */
    struct binary_id id;
    char name[512];
    char directory[512]; /* For a dwo: where its unit was compiled. May be empty or relative. */
    uint32_t crc;        /* For a debuglink: the CRC-32 of the whole debug file. */
};

struct binary_record;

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
