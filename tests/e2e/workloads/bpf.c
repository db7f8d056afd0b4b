/* Loads a BPF program that only loops, and runs it for a while after a line or EOF on stdin.
 * Exits with 77 where that is not permitted. */
#include <linux/bpf.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(void)
{
    struct bpf_insn code[] = {
        {BPF_ALU64 | BPF_MOV | BPF_K, BPF_REG_0, .imm = 2000},
        {BPF_ALU64 | BPF_SUB | BPF_K, BPF_REG_0, .imm = 1},
        {BPF_JMP | BPF_JNE | BPF_K, BPF_REG_0, .off = -2},
        {BPF_JMP | BPF_EXIT},
    };
    union bpf_attr load = {.prog_type = BPF_PROG_TYPE_SOCKET_FILTER,
                           .insn_cnt = sizeof code / sizeof *code,
                           .insns = (unsigned long)code,
                           .license = (unsigned long)"MIT",
                           .prog_name = "count_down"};
    long program = syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof load);
    if (program < 0)
        return 77;
    fputs("loaded\n", stderr);
    getchar();
    char packet[64] = {0};
    union bpf_attr run = {.test = {.prog_fd = (unsigned)program,
                                   .data_size_in = sizeof packet,
                                   .data_in = (unsigned long)packet,
                                   .repeat = 800000}};
    return syscall(SYS_bpf, BPF_PROG_TEST_RUN, &run, sizeof run) != 0;
}
