/* Keeps files within reach until the collector may request them, without harming the host.
 *
 * Only an open descriptor is sure to lead to a file after its process and its path are gone. But
 * descriptors are limited, and one that is open keeps a deleted file's disk space. So a bounded
 * number of files stay open, and the others are opened again through a process that mapped them, or
 * by their path. The caller does the locking. */
#pragma once
#include "agent/model/record.h"
#include "shared/base/files.h"

struct held_file {
    bool is_wanted; /* A batch has offered the file, so it is among the last to be closed. */

    /* Private. All zeroes is no file. */
    bool is_open;
    struct file_part part;
    struct map_key version;
    int64_t opened_ms;
    /* Where it was last mapped. The path is NULL if the file cannot be opened again. */
    char *path;
    uint32_t tid;
    uint64_t start, end;
};

/* All zeroes is an empty set. */
struct held_files {
    ARRAY(struct held_file *) open; /* Oldest first. */
    bool has_warned;
};

/* Returns a key that changes whenever the file is replaced or written to. */
struct map_key held_file_version(int fd);

/* Replaces what `file` holds, and takes ownership of part.fd. This may close other files. */
void held_files_add(struct held_files *files, struct held_file *file, struct file_part part,
                    struct map_key version);
/* Notes where the file can be opened again. */
void held_file_set_mapping(struct held_file *file, uint32_t tid,
                           const struct record_mapping *mapping);
/* Closes the file, but remembers where it can be opened again. */
void held_files_close(struct held_files *files, struct held_file *file);
/* Leaves `file` holding nothing. */
void held_files_remove(struct held_files *files, struct held_file *file);
/* Closes deleted files that have been open for a while, if they keep too much disk space. */
void held_files_limit_deleted(struct held_files *files, int64_t now_ms);

/* Returns whether the file is open, or may be opened again. */
static inline bool held_file_is_known(const struct held_file *file)
{
    return file->is_open || file->path;
}

/* Returns whether the file is open and unchanged. Even an open file can be overwritten in place. */
bool held_file_is_intact(const struct held_file *file);
/* Returns the file with a new descriptor, or with -1 if it is gone. *is_changed is set if it has
 * been written to. */
struct file_part held_file_open(const struct held_file *file, bool *is_changed);
