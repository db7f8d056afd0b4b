/* Helpers for reading, writing and walking files. */
#pragma once
#include <dirent.h>
#include <stdio.h>
#include <sys/types.h>

#include "shared/base/buffer.h"
#include "shared/base/map.h"

/* Each of these closes its argument and sets it to -1 or NULL. Closing again does nothing. */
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

/* Opens a regular file for reading, or returns -1 with errno set. It refuses a FIFO or a device
 * without opening it, because that could block or have side effects. */
int file_open_regular(const char *path);
/* Does what file_open_regular does, for a file that an O_PATH descriptor refers to. */
int file_reopen_regular(int path_fd);

/* Replaces the buffer's contents with the file's. Fails if that is longer than max_bytes. */
bool file_read(const char *path, size_t max_bytes, struct buffer *out, struct error *err);
/* Returns the trimmed first line of a small file such as a sysctl, or NULL. The caller frees it. */
char *file_read_line(const char *format, ...) PRINTF_LIKE(1);
/* Reads a text file that a person wrote. Line ends become LF, unusual spaces become plain ones, and
 * a byte order mark is removed. The caller frees the result. */
char *file_read_settings(const char *path, struct error *err);
bool file_read_at(int fd, void *out, size_t size, uint64_t offset);
bool file_write_all(int fd, const void *bytes, size_t size);

/* A range of an open file, such as a member of an archive. */
struct file_part {
    int fd;
    uint64_t offset, size;
};

struct file_part file_part_whole(int fd);      /* The size is 0 if fd is not an open file. */
void file_part_deinit(struct file_part *part); /* Closes the descriptor. */
/* The offset counts from the start of the part. Fails if the bytes reach beyond the part. */
bool file_part_read(struct file_part part, void *out, size_t size, uint64_t offset);

/* Writes a file that only its owner can read. After a crash, either all of it exists or none. */
bool file_write_durably(const char *path, const void *bytes, size_t size, struct error *err);
/* Flushes the directory that holds path. */
bool file_sync_parent(const char *path, struct error *err);
bool file_make_dirs(const char *path, mode_t mode, struct error *err);

/* Calls visit for each regular file at or under root. It follows links to files but not to
 * directories. If visit returns false, the walk stops and returns false. */
bool file_walk(const char *root, bool (*visit)(void *context, const char *path), void *context);

/* Deletes the files in dir that farstack made and that are not listed in names, whose keys come
 * from map_key_of_string. Their names start with 32 hex digits and a dash. */
void file_remove_unlisted(const char *dir, const struct map *names);

/* Lifts the soft limit on open files to the hard one. */
void file_raise_limit(void);
/* Returns the soft limit on open files. */
size_t file_limit(void);
