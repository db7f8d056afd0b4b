/* Runs assembly code one instruction at a time, in a child process, and records its calls. Before
 * each instruction, the inferred rules must lead through exactly the calls that have not returned,
 * and must restore the registers that the outermost function was called with. */
#include <sys/ptrace.h>
#include <sys/user.h>
#include <sys/wait.h>

#include "collector/inspector/code/instructions.h"
#include "collector/unwind/expression.h"
#include "tests/unit/collector/inspect_fixture.h"

#ifdef __x86_64__
enum {
    RBX = 3,
    RBP = 6,
    RSP = 7,
    R12 = 12,
    COPY_BYTES = 16384,
    MAX_DEPTH = 8,
};

struct run {
    struct fixture *f;
    struct elf_file *file;
    struct decoded_sample sample;
    uint8_t copy[COPY_BYTES];
    uint64_t returns[MAX_DEPTH];
    size_t depth;
    size_t checked_count, guessed_count;
};

static struct word value_of(struct frame_state *state, const struct unwind_rule *rule,
                            const struct rule_value *value)
{
    if (value->how == RULE_REGISTER)
        return word_plus(state->registers[value->base], value->offset);
    if (value->how == RULE_AT_CFA)
        return sample_read(state->sample, state->cfa.value + (uint64_t)value->offset);
    if (value->how == RULE_EXPRESSION)
        return expression_evaluate(state, rule->operations + value->first_operation,
                                   value->operation_count);
    return WORD_UNKNOWN;
}

static uint64_t step_out(struct run *run, struct frame_state *state, uint64_t pc, bool is_return)
{
    uint64_t offset = 0;
    assert_true(elf_file_to_offset(run->file, pc, &offset));
    struct code_site site = site_at(run->f, offset, is_return);
    if (site.rule < 0)
        fail_msg("there is no rule at %#lx", pc);
    const struct unwind_rule *rule = &run->f->query.rules.items[site.rule];
    run->guessed_count += rule->source == RULE_GUESSED;
    state->cfa = value_of(state, rule, &rule->cfa);
    struct frame_state callee = *state;
    for (size_t i = 0; i < rule->register_count; i++) {
        /* As in the unwinder, a slot below the stack pointer is not in use. */
        const struct rule_value *value = &rule->registers[i].value;
        if (value->how != RULE_AT_CFA ||
            state->cfa.value + (uint64_t)value->offset >= run->sample.sp)
            state->registers[rule->registers[i].number] = value_of(&callee, rule, value);
    }
    state->registers[RSP] = state->cfa;
    return value_of(&callee, rule, &rule->return_address).value;
}

static void check_stack(struct run *run, pid_t pid, const struct user_regs_struct *r)
{
    for (size_t i = 0; i < COPY_BYTES; i += sizeof(long)) {
        long word = ptrace(PTRACE_PEEKDATA, pid, r->rsp + i, NULL);
        memcpy(run->copy + i, &word, sizeof word);
        run->sample.copy_bytes = (uint32_t)(i + sizeof word);
        if ((uint64_t)word == run->returns[0])
            break;
    }
    run->sample.sp = r->rsp;
    const uint64_t values[] = {r->rax, r->rdx, r->rcx, r->rbx, r->rsi, r->rdi, r->rbp, r->rsp,
                               r->r8,  r->r9,  r->r10, r->r11, r->r12, r->r13, r->r14, r->r15};
    struct frame_state state = {.sample = &run->sample};
    for (size_t i = 0; i < COUNT_OF(values); i++)
        state.registers[i] = WORD_NUMBER(values[i]);
    uint64_t pc = r->rip;
    for (size_t i = run->depth; i > 0; i--) {
        pc = step_out(run, &state, pc, i < run->depth);
        if (pc != run->returns[i - 1])
            fail_msg("at %#llx, a caller is %#lx and not %#lx", r->rip, pc, run->returns[i - 1]);
    }
    const unsigned preserved[] = {RBX, RBP, R12};
    for (size_t i = 0; i < COUNT_OF(preserved); i++)
        if (state.registers[preserved[i]].value != preserved[i])
            fail_msg("at %#llx, register %u is not restored", r->rip, preserved[i]);
    run->checked_count++;
}

/* The source defines the function f, which is called through a pointer. The program is stripped.
 * Returns how many steps rested on a guess. */
static size_t check_every_instruction(struct fixture *f, const char *source)
{
    AUTO_FREE char *program = string_format(
        ".globl _start; _start: mov $3, %%ebx; mov $6, %%ebp; mov $12, %%r12d; mov $1, %%edi\n"
        "lea f(%%rip), %%rax; call *%%rax; hlt; .p2align 8\n%s\n",
        source);
    write_text("a.s", program);
    shell("gcc -nostdlib -static -s a.s -o a");
    use_files(f, "a", "");
    struct error err;
    OWNED(elf_file) file = elf_file_map(open("a", O_RDONLY | O_CLOEXEC), "a", &err);
    AUTO_FREE struct run *run = NEW(struct run);
    *run = (struct run){f, file, {.arch = &arch_x86_64, .word_bytes = 8, .raw = run->copy}};

    pid_t pid = fork();
    if (pid == 0) {
        ptrace(PTRACE_TRACEME, 0, NULL, NULL);
        _exit(execl("./a", "a", NULL));
    }
    int status;
    while (waitpid(pid, &status, 0) == pid && WIFSTOPPED(status) && WSTOPSIG(status) == SIGTRAP) {
        struct user_regs_struct registers;
        struct x86_instruction instruction;
        ptrace(PTRACE_SETOPTIONS, pid, NULL, PTRACE_O_EXITKILL);
        ptrace(PTRACE_GETREGS, pid, NULL, &registers);
        assert_true(x86_decode(file, registers.rip, &instruction));
        if (run->depth > 0)
            check_stack(run, pid, &registers);
        if (instruction.head.mnemonic == ZYDIS_MNEMONIC_CALL)
            run->returns[run->depth++] = instruction.next_addr;
        run->depth -= instruction.head.mnemonic == ZYDIS_MNEMONIC_RET;
        ptrace(PTRACE_SINGLESTEP, pid, NULL, NULL);
    }
    kill(pid, SIGKILL);
    waitpid(pid, NULL, 0);
    assert_true(run->checked_count > 3);
    return run->guessed_count;
}

#define ASSERT_EXACT(source) assert_int_equal(check_every_instruction(*state, source), 0)

static void pushes_and_adjustments(void **state)
{
    ASSERT_EXACT("f: push %rbx; push %rbp; pushfq; sub $40, %rsp; mov $2, %ebp; xor %ebx, %ebx\n"
                 "1: push %rdi; pop %rdi; dec %ebp; jnz 1b\n"
                 "lea 40(%rsp), %rsp; popfq; pop %rbp; pop %rbx; ret");
}

/* This is how OpenBLAS's kernels begin. */
#define REALIGNING_KERNEL                                                           \
    "sub $96, %rsp; mov %rbx, (%rsp); mov %rbp, 8(%rsp); mov %r12, 16(%rsp)\n"      \
    "mov %rsp, %rbx; sub $4224, %rsp; and $-4096, %rsp; xor %ebp, %ebp; inc %r12\n" \
    "mov %rbx, %rsp; mov (%rsp), %rbx; mov 8(%rsp), %rbp; mov 16(%rsp), %r12\n"     \
    "add $96, %rsp; ret\n"

static void a_realigned_stack_whose_old_pointer_is_in_a_register(void **state)
{
    ASSERT_EXACT("f: " REALIGNING_KERNEL);
}

static void an_fde_that_ignores_the_frame(void **state)
{
    ASSERT_EXACT("f: .cfi_startproc\n" REALIGNING_KERNEL ".cfi_endproc");
}

static void a_realigned_stack_whose_old_pointer_is_in_a_slot(void **state)
{
    ASSERT_EXACT("f: push %rbx; mov %rsp, %rax; and $-32, %rsp; sub $96, %rsp; mov %rax, 64(%rsp)\n"
                 "xor %eax, %eax; xor %ebx, %ebx; mov 64(%rsp), %rsp; pop %rbx; ret");
}

static void the_prologue_of_libjpeg_turbo(void **state)
{
    ASSERT_EXACT(
        "f: push %rbp; mov %rsp, %rax; sub $4, %rsp; and $-16, %rsp; mov %rax, (%rsp)\n"
        "mov %rsp, %rbp; lea -64(%rbp), %rsp; push %r12; xor %r12d, %r12d; xor %eax, %eax\n"
        "pop %r12; mov %rbp, %rsp; pop %rsp; pop %rbp; ret");
}

static void registers_that_are_pushed_and_restored_through_the_frame_pointer(void **state)
{
    ASSERT_EXACT(
        "f: push %rbx; xor %ebx, %ebx; pop %rbx; jmp g\n"
        "g: push %rbp; mov %rsp, %rbp; push %r12; push %rbx; shl $4, %rdi; sub %rdi, %rsp\n"
        "inc %rbx; inc %r12; mov -8(%rbp), %r12; mov -16(%rbp), %rbx; leave; ret");
}

static void subroutines_that_rely_on_their_callers_scratch_registers(void **state)
{
    ASSERT_EXACT("inner: inc %ebx; ret\n"
                 "helper: call inner; inc %eax; ret\n"
                 "f: push %rbx; mov %rsp, %rcx; and $-32, %rsp; call helper; sub $32, %rsp\n"
                 "call helper; mov %rcx, %rsp; pop %rbx; ret");
}

static void a_jump_into_the_middle_of_another_function(void **state)
{
    ASSERT_EXACT("g: push %rbx; xor %edi, %edi; shared: mov %rdi, %rbx; pop %rbx; ret; .p2align 4\n"
                 "f: push %rbx; inc %edi; jmp shared");
}

static void a_branch_to_a_call_that_never_returns(void **state)
{
    ASSERT_EXACT("die: ud2\n"
                 "g: ret\n"
                 "f: push %rbx; test %edi, %edi; jz 1f; call g; call g; pop %rbx; ret\n"
                 "1: call die; .p2align 4\n"
                 "next: inc %eax; ret");
}

static void a_caller_whose_last_call_never_returns(void **state)
{
    ASSERT_EXACT("g: inc %eax; inc %eax; test %eax, %eax; jz 1f; hlt; 1: ret\n"
                 "f: push %rbx; xor %ebx, %ebx; call g; .p2align 6\n"
                 "next: push %rbp; pop %rbp; ret");
}

static void jumps_through_a_table_and_through_a_register(void **state)
{
    size_t guessed_count = check_every_instruction(
        *state, "g: inc %eax; ret\n"
                "f: push %rbx; lea table(%rip), %rbx; movslq (%rbx,%rdi,4), %rax; add %rbx, %rax\n"
                "jmp *%rax; .p2align 4\n"
                "0: inc %eax; 1: lea 2f(%rip), %r8; call g; jmp *%r8\n"
                "2: pop %rbx; ret\n"
                ".section .rodata; table: .long 0b - table, 1b - table");
    assert_true(guessed_count > 0);
}

static void a_loop_that_moves_the_stack_pointer_gives_no_rule(void **state)
{
    struct fixture *f = *state;
    write_text("a.s", "f: lea -16384(%rsp), %r11; probe: sub $4096, %rsp; cmp %r11, %rsp\n"
                      "jne probe; after: add $16384, %rsp; ret\n");
    shell("gcc -nostdlib -shared a.s -o a");
    use_files(f, "a", "");
    assert_int_equal(site_at(f, offset_of("a", "probe"), false).rule, -1);
    assert_int_equal(site_at(f, offset_of("a", "after"), false).rule, 0);
    assert_int_equal(f->query.rules.items[0].cfa.offset, 16392);
}

int main(int argc, char **argv)
{
    inspector_main(argc, argv);
    const struct CMUnitTest tests[] = {
        INSPECT_TEST(pushes_and_adjustments),
        INSPECT_TEST(a_realigned_stack_whose_old_pointer_is_in_a_register),
        INSPECT_TEST(an_fde_that_ignores_the_frame),
        INSPECT_TEST(a_realigned_stack_whose_old_pointer_is_in_a_slot),
        INSPECT_TEST(the_prologue_of_libjpeg_turbo),
        INSPECT_TEST(registers_that_are_pushed_and_restored_through_the_frame_pointer),
        INSPECT_TEST(subroutines_that_rely_on_their_callers_scratch_registers),
        INSPECT_TEST(a_jump_into_the_middle_of_another_function),
        INSPECT_TEST(a_branch_to_a_call_that_never_returns),
        INSPECT_TEST(a_caller_whose_last_call_never_returns),
        INSPECT_TEST(jumps_through_a_table_and_through_a_register),
        INSPECT_TEST(a_loop_that_moves_the_stack_pointer_gives_no_rule),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
#else
int main(void)
{
    return 0;
}
#endif
