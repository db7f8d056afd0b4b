#include "collector/inspector/dwarf/open_guard.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>

#include "shared/base/files.h"

static bool raised;
static const char *redirection;

/* Assembler names, since <fcntl.h> renames and wraps these functions depending on build flags. */
int open_guard_open(const char *path, int flags, ...) __asm__("open");
int open_guard_open64(const char *path, int flags, ...) __asm__("open64")
    __attribute__((alias("open")));

int open_guard_open(const char *path, int flags, ...)
{
    if (redirection)
        return open_guard_open_trusted(TAKE(redirection));
    if (raised) {
        errno = EACCES;
        return -1;
    }
    mode_t mode = 0;
    if ((flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE) {
        va_list arguments;
        va_start(arguments, flags);
        mode = va_arg(arguments, mode_t);
        va_end(arguments);
    }
    return openat(AT_FDCWD, path, flags, mode);
}

void open_guard_raise(void)
{
    raised = true;
}

void open_guard_redirect(const char *path)
{
    redirection = path;
}

int open_guard_open_trusted(const char *path)
{
    bool was_raised = raised;
    raised = false;
    int fd = file_open_regular(path);
    raised = was_raised;
    return fd;
}
