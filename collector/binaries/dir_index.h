/* Knows which ELF files lie in some directory trees, by id and by name. One thread at a time. */
#pragma once
#include <stdatomic.h>

#include "collector/binaries/identity.h"

struct dir_index;

/* Borrows the inspector. */
struct dir_index *dir_index_create(struct inspector *inspector);
void dir_index_destroy(struct dir_index *index); /* Accepts NULL. */
void dir_index_add_root(struct dir_index *index, const char *dir);

/* Walks the trees, but reads only files that are new or changed. Ends early once *stop is set. */
void dir_index_rescan(struct dir_index *index, const atomic_bool *stop);

typedef void dir_index_visitor(void *context, const char *path);
void dir_index_each_with_id(struct dir_index *index, const struct binary_id *id,
                            dir_index_visitor *visit, void *context);
/* The files with a debuglink's name and CRC, leaving out those that build-ids rule out. */
void dir_index_each_linked(struct dir_index *index, const struct companion *debuglink,
                           bool needer_has_build_id, dir_index_visitor *visit, void *context);

/* A key that changes whenever the file at path does. False if there is no such regular file. */
bool dir_index_version_of(const char *path, struct map_key *version);
