/* Finds the source file that debuginfo names by a path.
 *
 * That path is untrusted, so it is never opened. It only chooses among the files under a source
 * directory, in a stored pack, or on a debuginfod server. A search belongs to one thread. */
#pragma once
#include "collector/binaries/source_text.h"
#include "collector/profile/names.h"
#include "shared/options/options.h"

/* These two say where this process looks, and so do the query children that it starts later. They
 * change the environment, so call them before any thread starts. The first reads --source-dir. */
bool source_search_use_dirs(const struct options *options, struct error *err);
void source_search_use_servers(char *const *urls, size_t count);

struct source_search;

/* data_dir is NULL if there are no stored packs. */
struct source_search *source_search_create(const char *data_dir, bool asks_servers);
void source_search_destroy(struct source_search *search); /* Accepts NULL. */
DEFINE_OWNED(source_search)

/* Returns the real path of the file under a source directory that has the longest ending of `path`,
 * or NULL. The caller frees it. */
char *source_search_in_dirs(const struct source_search *search, const char *path);

/* Several paths of one build can lead to one file under a source directory, as src/lib.rs of a
 * program and of its dependencies do. This gives such a file to the path whose root has the most
 * files there, or to the first of equals. Until the next call, the other paths find no file there.
 * The paths must be normalized. */
void source_search_set_paths(struct source_search *search, const struct names *paths);

/* Returns the root of a path that has led to `local_path`, which is what precedes their common
 * ending. The caller frees it. */
char *source_path_root(const char *path, const char *local_path);

struct source_wanted {
    const char *build_id; /* In hex, or NULL for code that has none. */
    const char *path;
    size_t last_line; /* A file with fewer lines is another version, and is passed over. */
};

/* Tries the source directories, the stored pack and the servers, in that order. If it finds no
 * file, err->text says why, or is "" if there simply is none. */
bool source_search_find(struct source_search *search, struct source_wanted wanted,
                        struct source_text *text, struct error *err);
