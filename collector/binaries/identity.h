/* Identifies a file by its contents: its checksums, its id and what it contains. */
#pragma once
#include "collector/inspector/inspector.h"

#define SHA256_HEX_LENGTH 64

struct checksums {
    char sha256[SHA256_HEX_LENGTH + 1]; /* In hex. A stored file has this as its name. */
    uint32_t crc;                       /* The CRC-32 that .gnu_debuglink uses. */
    uint64_t size;
};

bool checksums_of_file(int fd, struct checksums *sums, struct error *err);

struct identity {
    /* The build-id, or else the dwo id, the supplementary-file checksum or a content hash. */
    struct binary_id id;
    uint32_t layout;   /* That part of the fingerprint, or 0 without a build-id. `id` has none. */
    unsigned features; /* Bits of enum file_feature. */
    struct companion debuglink; /* Its name is empty if the file has no .gnu_debuglink. */
    /* A .dwp package is stored under the dwo id of each of its units, and `id` is the first. These
     * are borrowed from the inspector, as in struct examination. */
    const struct binary_id *unit_ids;
    size_t unit_count;
};

/* Returns whether the file has this id, or has a unit of split DWARF with this id. */
bool identity_has_id(const struct identity *identity, const struct binary_id *id);

/* Identifies an ELF file. fd and path must refer to the same file. */
bool identity_read(struct inspector *inspector, int fd, const char *path, struct identity *identity,
                   struct error *err);

/* Returns whether an ELF file is an ordinary .o file. Directory walks skip those, because nothing
 * runs them and build trees are full of them. Kernel modules and split DWARF are relocatable too,
 * but a module has a build-id, and split DWARF is recognised by its file name. */
bool identity_is_plain_object(int fd, const char *path);
