#include "collector/store/sqlite/lock_file.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <sys/file.h>
#include <unistd.h>

#include "collector/store/sqlite/database.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/base/log.h"

enum {
    LOCK_ATTEMPTS = 20,
    RETRY_US = 10000,
};

int lock_file_take(const char *data_dir, struct error *err)
{
    AUTO_FREE char *path = string_format("%s/" DATABASE_LOCK_FILE, data_dir);
    if (!file_make_dirs(data_dir, 0755, err))
        return -1;
    AUTO_CLOSE fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0644);
    if (fd < 0) {
        error_errno(err, "the data directory must be writable: opening %s", path);
        return -1;
    }
    /* The command line takes the lock for an instant to see whether a collector is running, so one
     * failure does not prove that the directory is in use. */
    for (int attempt = 0; attempt < LOCK_ATTEMPTS; attempt++) {
        if (flock(fd, LOCK_EX | LOCK_NB) == 0)
            return file_take(&fd);
        if (errno != EWOULDBLOCK) {
            error_errno(err, "locking %s", path);
            return -1;
        }
        usleep(RETRY_US);
    }
    error_set(err, ERROR_BUSY,
              "another collector is using %s; stop it or use another --data directory", data_dir);
    return -1;
}

/* Every signal is a shared lock, so nobody can stop another process from signalling. */
bool lock_file_is_taken(const char *data_dir)
{
    AUTO_FREE char *path = string_format("%s/" DATABASE_LOCK_FILE, data_dir);
    AUTO_CLOSE fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return errno == EACCES;
    return flock(fd, LOCK_SH | LOCK_NB) != 0;
}

void lock_file_signal(int fd, enum lock_signal signal, bool is_on)
{
    struct flock lock = {.l_type = is_on ? F_RDLCK : F_UNLCK, .l_start = signal, .l_len = 1};
    fcntl(fd, F_OFD_SETLK, &lock);
}

bool lock_file_has_signal(int fd, enum lock_signal signal)
{
    /* The length is compared because NFS turns a flock into a lock on all bytes. */
    struct flock lock = {.l_type = F_WRLCK, .l_start = signal, .l_len = 1};
    return fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK && lock.l_len != 0;
}

void lock_file_write_warning(int fd, enum warning_kind kind, const char *text)
{
    char padded[WARNING_TEXT_BYTES] = {0};
    snprintf(padded, sizeof padded, "%s", text);
    if (pwrite(fd, padded, sizeof padded, (off_t)kind * WARNING_TEXT_BYTES) < 0)
        log_debug("a warning's text cannot be written for `farstack status`: %m");
}

void lock_file_read_warnings(int fd, struct warning_list *list)
{
    for (enum warning_kind kind = 0; kind < WARNING_KIND_COUNT; kind++) {
        if (!lock_file_has_signal(fd, SIGNAL_FIRST_WARNING + kind))
            continue;
        char text[WARNING_TEXT_BYTES] = {0};
        bool is_read = file_read_at(fd, text, sizeof text - 1, (uint64_t)kind * sizeof text);
        warning_list_set(list, kind, is_read && *text ? text : NULL);
    }
}

int lock_file_begin_read(sqlite3 *reader)
{
    AUTO_FREE char *database = string_copy(sqlite3_db_filename(reader, "main"));
    AUTO_FREE char *path = string_format("%s/" DATABASE_LOCK_FILE, dirname(database));
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    /* The deadline is for a collector that was suspended while it gave the signal. */
    int64_t deadline_ms = clock_monotonic_ms() + MAX_READER_WAIT_MS;
    while (lock_file_has_signal(fd, SIGNAL_WAIT) && clock_monotonic_ms() < deadline_ms)
        usleep(RETRY_US);
    lock_file_signal(fd, SIGNAL_READING, true);
    return fd;
}
