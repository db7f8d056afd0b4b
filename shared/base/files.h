/* File system chores. */
#pragma once
#include <dirent.h>
#include <stdio.h>
#include <sys/types.h>

#include "shared/base/buffer.h"
#include "shared/base/map.h"

/* Each accepts -1 or NULL, and leaves that behind. */
void file_close(int *fd);
void file_close_stream(FILE **stream);
void file_close_dir(DIR **dir);
#define AUTO_CLOSE __attribute__((cleanup(file_close))) int
#define AUTO_FCLOSE __attribute__((cleanup(file_close_stream))) FILE *
#define AUTO_CLOSEDIR __attribute__((cleanup(file_close_dir))) DIR *

static inline int file_take(int *fd)
{
    int taken = *fd;
    *fd = -1;
    return taken;
}

/* Opens for reading, and only a regular file: opening a FIFO or a device can block or have
 * effects. Returns -1 with errno set. */
int file_open_regular(const char *path);
/* The same for a file already held by an O_PATH descriptor. */
int file_reopen_regular(int path_fd);

/* Replaces the buffer's contents with the file's. Fails if that is longer than max_bytes. */
bool file_read(const char *path, size_t max_bytes, struct buffer *out, struct error *err);
/* The trimmed first line of a small file such as a sysctl, or NULL. The caller frees it. */
char *file_read_line(const char *format, ...) PRINTF_LIKE(1);
/* A text file that a person wrote, with LF line ends, plain spaces and no byte order mark. */
char *file_read_settings(const char *path, struct error *err);
bool file_read_at(int fd, void *out, size_t size, uint64_t offset);
bool file_write_all(int fd, const void *bytes, size_t size);

/* Writes a private file so that a crash leaves all of it or none. */
bool file_write_durably(const char *path, const void *bytes, size_t size, struct error *err);
/* Flushes the directory that holds path. */
bool file_sync_parent(const char *path, struct error *err);
bool file_make_dirs(const char *path, mode_t mode, struct error *err);

/* Calls visit for each regular file at or under root, following links to files but not to
 * directories. Stops early, with false, when visit returns false. */
bool file_walk(const char *root, bool (*visit)(void *context, const char *path), void *context);

/* Deletes the files in dir that farstack made, which start with a long hex number or "incoming-",
 * unless their names are among the keys (map_key_of_string) of names. */
void file_remove_unlisted(const char *dir, const struct map *names);

/* Lifts the soft limit on open files to the hard one. */
void file_raise_limit(void);
