#include "shared/base/files.h"

#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <libgen.h>
#include <limits.h>
#include <stdarg.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "shared/base/text.h"

void file_close(int *fd)
{
    int saved_errno = errno;
    if (*fd >= 0)
        close(file_take(fd));
    errno = saved_errno;
}

void file_close_stream(FILE **stream)
{
    if (*stream)
        fclose(TAKE(*stream));
}

void file_close_dir(DIR **dir)
{
    if (*dir)
        closedir(TAKE(*dir));
}

int file_reopen_regular(int path_fd)
{
    struct stat status;
    if (path_fd < 0 || fstat(path_fd, &status) != 0)
        return -1;
    if (!S_ISREG(status.st_mode)) {
        errno = S_ISDIR(status.st_mode) ? EISDIR : EINVAL;
        return -1;
    }
    char link[64];
    snprintf(link, sizeof link, "/proc/self/fd/%d", path_fd);
    return open(link, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
}

int file_open_regular(const char *path)
{
    AUTO_CLOSE path_fd = open(path, O_PATH | O_CLOEXEC);
    return file_reopen_regular(path_fd);
}

bool file_read(const char *path, size_t max_bytes, struct buffer *out, struct error *err)
{
    AUTO_CLOSE fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return error_errno(err, "reading %s", path);
    for (out->size = 0; out->size <= max_bytes;) {
        uint8_t *room = buffer_reserve(out, 4 * KIB);
        ssize_t got = read(fd, room, out->capacity - out->size);
        if (got == 0)
            return true;
        if (got < 0 && errno != EINTR)
            return error_errno(err, "reading %s", path);
        out->size += (size_t)MAX(got, 0);
    }
    return error_set(err, ERROR_INPUT, "%s is larger than %zu bytes", path, max_bytes);
}

char *file_read_line(const char *format, ...)
{
    char path[PATH_MAX], text[4096];
    va_list args;
    va_start(args, format);
    vsnprintf(path, sizeof path, format, args);
    va_end(args);

    AUTO_CLOSE fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t got = fd < 0 ? -1 : read(fd, text, sizeof text - 1);
    if (got < 0)
        return NULL;
    text[got] = '\0';
    text[strcspn(text, "\n")] = '\0';
    return string_copy(text_trim(text));
}

/* Invisible characters that editors and web pages put into text, and what each is replaced with. */
static const struct {
    const char *saved, *meant;
} respellings[] = {
    {"\r\n", "\n"},  {"\r", "\n"},    {"\ufeff", ""},  {"\u200b", ""},
    {"\u00a0", " "}, {"\u202f", " "}, {"\u3000", " "},
};

char *file_read_settings(const char *path, struct error *err)
{
    SCOPED_BUFFER bytes = {0};
    if (!file_read(path, 16 * MIB, &bytes, err))
        return NULL;
    SCOPED_BUFFER clean = {0};
    const char *start = buffer_string(&bytes), *at = start;
    while (*at) {
        size_t i = 0;
        while (i < COUNT_OF(respellings) && !text_starts_with(at, respellings[i].saved))
            i++;
        if (i == COUNT_OF(respellings)) {
            buffer_append_byte(&clean, (uint8_t)*at++);
        } else {
            buffer_append_string(&clean, respellings[i].meant);
            at += strlen(respellings[i].saved);
        }
    }
    if (at == start + bytes.size)
        return buffer_take_string(&clean);
    int line_number = 1;
    for (size_t i = 0; i < clean.size; i++)
        line_number += clean.data[i] == '\n';
    error_set(err, ERROR_USAGE, "%s line %d: this is UTF-16 or not text; save it as UTF-8", path,
              line_number);
    return NULL;
}

bool file_read_at(int fd, void *out, size_t size, uint64_t offset)
{
    return offset <= INT64_MAX && pread(fd, out, size, (off_t)offset) == (ssize_t)size;
}

struct file_part file_part_whole(int fd)
{
    struct stat file;
    return (struct file_part){fd, 0, fstat(fd, &file) == 0 ? (uint64_t)file.st_size : 0};
}

void file_part_deinit(struct file_part *part)
{
    file_close(&part->fd);
}

bool file_part_read(struct file_part part, void *out, size_t size, uint64_t offset)
{
    return offset <= part.size && size <= part.size - offset &&
           file_read_at(part.fd, out, size, part.offset + offset);
}

bool file_write_all(int fd, const void *bytes, size_t size)
{
    for (const uint8_t *at = bytes; size > 0;) {
        ssize_t written = write(fd, at, size);
        if (written < 0 && errno != EINTR)
            return false;
        at += MAX(written, 0);
        size -= (size_t)MAX(written, 0);
    }
    return true;
}

bool file_sync_parent(const char *path, struct error *err)
{
    AUTO_FREE char *copy = string_copy(path);
    AUTO_CLOSE fd = open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return (fd >= 0 && fsync(fd) == 0) || error_errno(err, "flushing the directory of %s", path);
}

bool file_write_durably(const char *path, const void *bytes, size_t size, struct error *err)
{
    AUTO_FREE char *temporary = string_format("%s.XXXXXX.tmp", path);
    AUTO_CLOSE fd = mkostemps(temporary, strlen(".tmp"), O_CLOEXEC);
    if (fd >= 0 && file_write_all(fd, bytes, size) && fsync(fd) == 0 &&
        rename(temporary, path) == 0)
        return file_sync_parent(path, err);
    error_errno(err, "writing %s", path);
    if (fd >= 0)
        unlink(temporary);
    return false;
}

bool file_make_dirs(const char *path, mode_t mode, struct error *err)
{
    AUTO_FREE char *partial = string_format("%s/", path);
    for (char *slash = partial; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        if (mkdir(partial, slash[1] ? 0755 : mode) != 0 && errno != EEXIST)
            return error_errno(err, "creating the directory %s", partial);
        *slash = '/';
    }
    return access(partial, F_OK) == 0 || error_errno(err, "creating the directory %s", path);
}

bool file_walk(const char *root, bool (*visit)(void *context, const char *path), void *context)
{
    char *roots[] = {(char *)root, NULL};
    FTS *tree = fts_open(roots, FTS_PHYSICAL | FTS_COMFOLLOW | FTS_NOCHDIR, NULL);
    bool going = true;
    for (FTSENT *entry; going && tree && (entry = fts_read(tree));) {
        struct stat target;
        if (entry->fts_info == FTS_F ||
            (entry->fts_info == FTS_SL && stat(entry->fts_path, &target) == 0 &&
             S_ISREG(target.st_mode)))
            going = visit(context, entry->fts_path);
    }
    if (tree)
        fts_close(tree);
    return going;
}

void file_remove_unlisted(const char *dir, const struct map *names)
{
    AUTO_CLOSEDIR stream = opendir(dir);
    for (const struct dirent *file; stream && (file = readdir(stream));) {
        /* The directory may also hold files that a user put there, which must never be deleted. */
        const char *name = file->d_name;
        size_t digits = strspn(name, "0123456789abcdef");
        bool is_ours = digits == 32 && name[digits] == '-';
        if (is_ours && !map_get(names, map_key_of_string(name)))
            unlinkat(dirfd(stream), name, 0);
    }
}

void file_raise_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

size_t file_limit(void)
{
    return (size_t)sysconf(_SC_OPEN_MAX);
}
