/* Tells what a file is, by its contents alone. */
#pragma once
#include "collector/inspector/inspector.h"

struct identity {
    /* Its build-id; or else the id by which others refer to it; or else a hash of its contents. */
    struct binary_id id;
    unsigned features;          /* enum file_feature bits. */
    struct companion debuglink; /* Its name is empty if the file has none. */
};

/* fd and path are the same ELF file. */
bool identity_read(struct inspector *inspector, int fd, const char *path, struct identity *identity,
                   struct error *err);

/* Whether an ELF file is a compiler's output and no more: relocatable, without a build-id as kernel
 * modules have, and not named as split DWARF. Nothing runs these, and build trees are full of them.
 */
bool identity_is_plain_object(int fd, const char *path);
