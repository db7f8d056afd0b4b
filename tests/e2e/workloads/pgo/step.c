/* step COUNT PROGRAM ARGUMENTS... runs an x86-64 program until it raises SIGTRAP. It then prints
 * the program's mappings, an empty line, and the addresses of its next COUNT instructions. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

static void resume(int request, pid_t child)
{
    int status;
    if (ptrace(request, child, 0, 0) != 0 || waitpid(child, &status, 0) < 0 || !WIFSTOPPED(status))
        exit(1);
}

int main(int argc, char **argv)
{
    pid_t child = argc > 2 ? fork() : -1;
    if (child == 0 && ptrace(PTRACE_TRACEME, 0, 0, 0) == 0)
        execv(argv[2], argv + 2);
    if (child <= 0 || waitpid(child, NULL, 0) < 0)
        return 1;
    resume(PTRACE_CONT, child);

    char line[4200];
    snprintf(line, sizeof line, "/proc/%d/maps", child);
    for (FILE *maps = fopen(line, "r"); maps && fgets(line, sizeof line, maps);)
        fputs(line, stdout);
    puts("");
    for (long left = atol(argv[1]); left > 0; left--) {
        struct user_regs_struct registers;
        resume(PTRACE_SINGLESTEP, child);
        ptrace(PTRACE_GETREGS, child, 0, &registers);
        printf("%llx\n", registers.rip);
    }
    kill(child, SIGKILL);
    return waitpid(child, NULL, 0) < 0;
}
