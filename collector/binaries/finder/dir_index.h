/* An index of the ELF files in some directory trees, by id and by file name. Only one thread may
 * use it at a time. */
#pragma once
#include <stdatomic.h>

#include "collector/binaries/identity.h"

struct dir_index;

/* Borrows the inspector. */
struct dir_index *dir_index_create(struct inspector *inspector);
void dir_index_destroy(struct dir_index *index); /* Accepts NULL. */
void dir_index_add_root(struct dir_index *index, const char *dir);

/* Walks the trees, and reads only the files that are new or have changed. Returns early if another
 * thread sets *stop. */
void dir_index_rescan(struct dir_index *index, const atomic_bool *stop);

typedef void dir_index_visitor(void *context, const char *path);
void dir_index_each_with_id(struct dir_index *index, const struct binary_id *id,
                            dir_index_visitor *visit, void *context);
/* Visits the files that have the debuglink's name and CRC. If the binary has a build-id, files that
 * also have one are left out, because those must match by id. */
void dir_index_each_linked(struct dir_index *index, const struct companion *debuglink,
                           bool binary_has_build_id, dir_index_visitor *visit, void *context);

/* Sets `version` to a key that changes whenever the file does. Returns false unless the path is a
 * regular file. */
bool dir_index_version_of(const char *path, struct map_key *version);
