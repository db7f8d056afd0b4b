/* Runs a command as on a kernel without IPv6. Usage: without_ipv6 COMMAND... */
#include <errno.h>
#include <seccomp.h>
#include <sys/socket.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ALLOW);
    if (argc > 1 &&
        seccomp_rule_add(filter, SCMP_ACT_ERRNO(EAFNOSUPPORT), SCMP_SYS(socket), 1,
                         SCMP_A0(SCMP_CMP_EQ, AF_INET6)) == 0 &&
        seccomp_load(filter) == 0)
        execvp(argv[1], argv + 1);
    return 1;
}
