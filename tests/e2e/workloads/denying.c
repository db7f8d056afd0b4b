/* Runs a command under a seccomp filter that makes some system calls fail.
 * Usage: denying ERRNO NAME[,NAME...] COMMAND... */
#include <seccomp.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    if (argc < 4)
        return 2;
    scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ALLOW);
    for (const char *name; (name = strsep(&argv[2], ","));) {
        int number = seccomp_syscall_resolve_name(name);
        if (number >= 0 && seccomp_rule_add(filter, SCMP_ACT_ERRNO(atoi(argv[1])), number, 0) != 0)
            return 1;
    }
    if (seccomp_load(filter) == 0)
        execvp(argv[3], argv + 3);
    return 1;
}
