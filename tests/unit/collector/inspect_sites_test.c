#include <dwarf.h>

#include "tests/unit/collector/inspect_fixture.h"

static void assemble(struct fixture *f, const char *name, const char *arch, const char *flags,
                     const char *source)
{
    write_text("a.s", source);
    shell("clang --target=%s-linux-gnu -fuse-ld=lld -nostdlib %s a.s -o %s", arch, flags, name);
    use_files(f, name, name);
}

static void print_value(struct buffer *out, const struct rule_value *value)
{
    if (value->how == RULE_REGISTER)
        buffer_printf(out, "r%d%+d", value->base, value->offset);
    else if (value->how == RULE_AT_CFA || value->how == RULE_CFA)
        buffer_printf(out, value->how == RULE_CFA ? "cfa%+d" : "[cfa%+d]", value->offset);
    else if (value->how == RULE_UNDEFINED)
        buffer_append_string(out, "undefined");
    else
        buffer_append_string(out, value->how == RULE_EXPRESSION ? "expression" : "[expression]");
}

/* Returns a site's rule as text: the CFA, the return address and the saved registers. Returns
 * "none" if the site has no rule. */
static const char *rule_at(struct fixture *f, uint64_t offset, bool is_return)
{
    struct code_site site = site_at(f, offset, is_return);
    if (site.rule < 0)
        return "none";
    const struct unwind_rule *rule = &f->query.rules.items[site.rule];
    f->text.size = 0;
    print_value(&f->text, &rule->cfa);
    buffer_append_byte(&f->text, ' ');
    print_value(&f->text, &rule->return_address);
    for (size_t i = 0; i < rule->register_count; i++) {
        buffer_printf(&f->text, " r%d=", rule->registers[i].number);
        print_value(&f->text, &rule->registers[i].value);
    }
    return buffer_string(&f->text);
}

static uint64_t label(const struct fixture *f, const char *name)
{
    return offset_of(f->binary.files[FILE_ROLE_CODE].sha256, name);
}

/* The .cfi_escape encodes DW_CFA_val_offset, for which clang has no directive. */
#define SAVING_FUNCTION                                                               \
    "f: .cfi_startproc; push %rbx; .cfi_adjust_cfa_offset 8; .cfi_offset %rbx, -16\n" \
    "saved: .cfi_register %r12, %rdx; .cfi_escape 0x14, 13, 4; call f\n"              \
    ".cfi_endproc\n"                                                                  \
    "next: .cfi_startproc; ret; .cfi_endproc\n"

static void both_tables_give_the_same_rules(void **state)
{
    struct fixture *f = *state;
    static const struct {
        const char *name, *flags, *source;
    } builds[] = {
        {"eh", "-shared", SAVING_FUNCTION},
        {"no_header", "-shared -Wl,--no-eh-frame-hdr", SAVING_FUNCTION},
        {"debug", "-shared -Wl,--compress-debug-sections=zlib",
         ".cfi_sections .debug_frame\n" SAVING_FUNCTION},
    };
    for (size_t i = 0; i < COUNT_OF(builds); i++) {
        assemble(f, builds[i].name, "x86_64", builds[i].flags, builds[i].source);
        assert_string_equal(rule_at(f, label(f, "f"), false), "r7+8 [cfa-8]");
        assert_string_equal(rule_at(f, label(f, "next"), false), "r7+8 [cfa-8]");
        assert_string_equal(rule_at(f, label(f, "next"), true),
                            "r7+16 [cfa-8] r3=[cfa-16] r12=r1+0 r13=cfa-32");
        assert_int_equal(site_at(f, label(f, "next"), true).function_start, label(f, "f"));
    }

    uint64_t next = label(f, "next");
    shell("objcopy --only-keep-debug debug names && strip debug -o code");
    use_files(f, "code", "");
    assert_null(strstr(rule_at(f, next, true), "r7+16"));
    use_files(f, "code", "names");
    assert_non_null(strstr(rule_at(f, next, true), "r7+16"));
}

static void a_file_without_section_headers_has_rules(void **state)
{
    struct fixture *f = *state;
    assemble(f, "whole", "x86_64", "-shared", SAVING_FUNCTION);
    uint64_t start = label(f, "f");
    SCOPED_BUFFER bytes = {0};
    struct error err;
    assert_true(file_read("whole", MIB, &bytes, &err));
    Elf64_Ehdr *header = (Elf64_Ehdr *)bytes.data;
    header->e_shoff = header->e_shnum = header->e_shstrndx = 0;
    write_bytes("bare", bytes.data, bytes.size);
    use_files(f, "bare", "");
    assert_non_null(strstr(rule_at(f, start + 1, false), "r7+16"));
    assert_int_equal(site_at(f, start + 1, false).function_start, start);
}

static void equal_rules_are_sent_once(void **state)
{
    struct fixture *f = *state;
    assemble(f, "a", "x86_64", "-shared", SAVING_FUNCTION);
    ARRAY_PUSH(f->query.sites, (struct code_site){.offset = label(f, "f")});
    ARRAY_PUSH(f->query.sites, (struct code_site){.offset = label(f, "saved")});
    ARRAY_PUSH(f->query.sites, (struct code_site){.offset = UINT64_MAX});
    ARRAY_PUSH(f->query.sites, (struct code_site){.offset = label(f, "next")});
    struct error err;
    assert_true(inspector_describe_sites(f->inspector, &f->binary, &f->query, &err));
    assert_int_equal(f->query.rules.count, 2);
    const int expected[] = {0, 1, -1, 0};
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        assert_int_equal(f->query.sites.items[i].rule, expected[i]);
}

static void expressions_keep_their_operations_and_branch_by_index(void **state)
{
    struct fixture *f = *state;
    /* The first escape defines the CFA as "breg7 8; dup; bra +2; const1u 9; deref". The second says
     * that rbp is saved at "breg7 16; skip +0". */
    assemble(f, "a", "x86_64", "-shared",
             "f: .cfi_startproc; .cfi_signal_frame\n"
             ".cfi_escape 0x0f, 9, 0x77, 8, 0x12, 0x28, 2, 0, 0x08, 9, 0x06\n"
             ".cfi_escape 0x10, 6, 5, 0x77, 16, 0x2f, 0, 0\n"
             "nop; .cfi_endproc\n");
    assert_string_equal(rule_at(f, label(f, "f"), false), "expression [cfa-8] r6=[expression]");
    const struct unwind_rule *rule = f->query.rules.items;
    assert_true(rule->is_signal_frame);
    const struct rule_operation *cfa = &rule->operations[rule->cfa.first_operation];
    assert_int_equal(rule->cfa.operation_count, 5);
    assert_int_equal(cfa[2].atom, DW_OP_bra);
    assert_int_equal(cfa[2].operand, 4);
    const struct rule_value *rbp = &rule->registers[0].value;
    const struct rule_operation *last =
        &rule->operations[rbp->first_operation + rbp->operation_count - 1];
    assert_int_equal(last->atom, DW_OP_skip);
    assert_int_equal(last->operand, rbp->operation_count);
}

static void arm64_keeps_the_return_address_in_the_link_register_until_it_is_saved(void **state)
{
    struct fixture *f = *state;
    assemble(f, "a", "aarch64", "-shared",
             "f: .cfi_startproc\n hint #25\n .cfi_negate_ra_state\n"
             "signed: stp x29, x30, [sp, #-32]!\n"
             ".cfi_def_cfa_offset 32\n .cfi_offset x29, -32\n .cfi_offset x30, -24\n"
             "bl f\n direct: blr x1\n indirect: bl far\n imported: nop\n plain: ret\n"
             ".cfi_endproc\n");
    assert_string_equal(rule_at(f, label(f, "signed"), false), "r31+0 r30+0");
    assert_string_equal(rule_at(f, label(f, "direct"), true),
                        "r31+32 [cfa-24] r29=[cfa-32] r30=[cfa-24]");
    assert_int_equal(site_at(f, label(f, "direct"), true).call_target, label(f, "f"));
    assert_int_equal(site_at(f, label(f, "indirect"), true).follows_call, TRISTATE_YES);
    assert_int_equal(site_at(f, label(f, "plain"), true).follows_call, TRISTATE_NO);
    uint64_t stub = site_at(f, label(f, "imported"), true).call_target;
    assert_string_equal(rule_at(f, stub + 4, false), "r31+0 r30+0");
}

static void x86_calls_of_every_length_are_recognised(void **state)
{
    struct fixture *f = *state;
    assemble(f, "a", "x86_64", "-shared",
             "f: call f; c0: call *%rax; c1: call *%r11; c2: call *8(%rbx); c3: call *(%rsp)\n"
             "c4: call *512(%rbx); c5: call *f(%rip); c6: call *512(%rsp); c7: call *8(,%rax,8)\n"
             "c8: .skip 8, 0x90; jmp *%rax; jumped: nop\n");
    for (int i = 0; i <= 8; i++) {
        AUTO_FREE char *name = string_format("c%d", i);
        struct code_site site = site_at(f, label(f, name), true);
        assert_int_equal(site.follows_call, TRISTATE_YES);
        assert_int_equal(site.call_target, i == 0 ? label(f, "f") : SITE_NO_OFFSET);
    }
    assert_int_equal(site_at(f, label(f, "jumped"), true).follows_call, TRISTATE_NO);
}

static void prologues_and_plt_stubs_have_rules_without_cfi(void **state)
{
    struct fixture *f = *state;
    assemble(f, "a", "x86_64", "-shared",
             "f: endbr64; push: push %rbp; move: mov %rsp, %rbp; body: call far@plt\n"
             "called: push %rbp; pop %rbp; pop %rbp; end: ret\n"
             ".type f, @function; .size f, . - f\n"
             "g: push %rbp; mov %rsp, %rbp; sub %rax, %rsp; grown: leave; ret\n"
             ".type g, @function; .size g, . - g\n"
             "h: sub %rax, %rsp; lost: nop; ud2\n"
             ".type h, @function; .size h, . - h\n");
    assert_string_equal(rule_at(f, label(f, "grown"), false), "r6+16 [cfa-8] r6=[cfa-16]");
    assert_string_equal(rule_at(f, label(f, "lost"), false), "none");
    assert_string_equal(rule_at(f, label(f, "f"), false), "r7+8 [cfa-8]");
    assert_string_equal(rule_at(f, label(f, "push"), false), "r7+8 [cfa-8]");
    assert_string_equal(rule_at(f, label(f, "move"), false), "r7+16 [cfa-8] r6=[cfa-16]");
    assert_string_equal(rule_at(f, label(f, "body"), false), "r7+16 [cfa-8] r6=[cfa-16]");
    assert_string_equal(rule_at(f, label(f, "called"), true), "r7+16 [cfa-8] r6=[cfa-16]");
    assert_string_equal(rule_at(f, label(f, "end"), false), "r7+8 [cfa-8]");
    assert_string_equal(rule_at(f, label(f, "end") + 1, true), "none");
    assert_int_equal(site_at(f, label(f, "body"), false).function_start, label(f, "f"));

    /* lld writes no CFI for the PLT. The first stub follows the header. */
    uint64_t stub = site_at(f, label(f, "called"), true).call_target;
    assert_string_equal(rule_at(f, stub, false), "r7+8 [cfa-8]");
    assert_string_equal(rule_at(f, stub + 6, false), "r7+8 [cfa-8]");
    assert_string_equal(rule_at(f, stub + 11, false), "r7+16 [cfa-8]");
    assert_string_equal(rule_at(f, stub - 16, false), "r7+16 [cfa-8]");
    assert_string_equal(rule_at(f, stub - 10, false), "r7+24 [cfa-8]");
}

static void arm64_rules_are_inferred_from_the_code(void **state)
{
    struct fixture *f = *state;
    assemble(f, "a", "aarch64", "-shared",
             "f: stp x29, x30, [sp, #-48]!\n pushed: stp d8, d9, [sp, #32]\n str x19, [sp, #16]\n"
             "sub sp, sp, #1, lsl #12\n bl g\n called: add sp, sp, #1, lsl #12\n"
             "ldr x19, [sp, #16]\n ldp x29, x30, [sp], #48\n ret\n"
             "g: mov x15, x30\n str q8, [sp, #-16]!\n bl h\n kept: ld1 {v8.2d}, [sp], #16\n"
             "ret x15\n"
             "h: ret\n");
    assert_string_equal(rule_at(f, label(f, "f"), false), "r31+0 r30+0");
    assert_string_equal(rule_at(f, label(f, "pushed"), false), "r31+48 [cfa-40] r29=[cfa-48]");
    assert_string_equal(rule_at(f, label(f, "called"), true),
                        "r31+4144 [cfa-40] r29=[cfa-48] r19=[cfa-32]");
    assert_string_equal(rule_at(f, label(f, "g"), false), "r31+0 r30+0");
    assert_string_equal(rule_at(f, label(f, "kept"), true), "r31+16 r15+0");
}

static void a_switch_of_stacks_is_not_taken_for_a_return(void **state)
{
    struct fixture *f = *state;
    assemble(f, "a", "x86_64", "-shared",
             "f: .cfi_startproc; syscall; mov 160(%rsi), %rsp; mov 168(%rsi), %rcx\n"
             "push %rcx; ret; .cfi_endproc\n"
             "g: syscall; mov 160(%rsi), %rsp; mov 168(%rsi), %rcx; push %rcx; ret\n");
    assert_string_equal(rule_at(f, label(f, "g"), false), "none");
    assert_string_equal(rule_at(f, label(f, "f"), false), "r7+8 [cfa-8]");
    assert_int_equal(f->query.rules.items[0].source, RULE_FROM_TABLE);
}

static void the_code_can_be_asked_instead_of_the_cfi(void **state)
{
    struct fixture *f = *state;
    assemble(f, "a", "x86_64", "-shared",
             "f: .cfi_startproc; push %rbx; .cfi_adjust_cfa_offset 8; sub $32, %rsp\n"
             "body: add $32, %rsp; pop %rbx; ret; .cfi_endproc\n");
    assert_string_equal(rule_at(f, label(f, "body"), false), "r7+16 [cfa-8]");
    assert_string_equal(rule_at(f, label(f, "body") | SITE_WITHOUT_CFI, false),
                        "r7+48 [cfa-8] r3=[cfa-16]");
}

static void a_thread_in_sigreturn_is_in_a_signal_frame(void **state)
{
    struct fixture *f = *state;
    assemble(f, "a", "x86_64", "-shared",
             "movq $15, %rax; at: syscall; after: nop; movq $15, %rax; syscall; f: ret\n");
    assert_string_equal(rule_at(f, label(f, "f"), false), "r7+8 [cfa-8]");
    assert_non_null(strstr(rule_at(f, label(f, "at"), false), "[expression]"));
    assert_int_equal(site_at(f, label(f, "after"), false).rule, 0);
    assert_true(f->query.rules.items[0].is_signal_frame);
}

static void an_exported_label_does_not_name_the_hidden_code_after_it(void **state)
{
    struct fixture *f = *state;
    assemble(f, "a", "x86_64", "-shared",
             ".globl f; f: jz late; ret; late: inc %eax; ret; nop; hidden: inc %eax; ret\n");
    uint64_t late = label(f, "late"), hidden = label(f, "hidden");
    shell("strip a -o stripped");
    use_files(f, "stripped", "");
    assert_string_equal(names_at(f, late, false), "f");
    assert_string_equal(names_at(f, hidden, false), "?");
    assert_string_equal(names_at(f, hidden + 2, false), "?");
    assert_int_equal(f->naming.frames.items[0].start, hidden);
}

static void i386_has_four_byte_words(void **state)
{
    struct fixture *f = *state;
    assemble(f, "a", "i386", "-shared",
             "f: .cfi_startproc; push %ebx; .cfi_adjust_cfa_offset 4; .cfi_offset %ebx, -8\n"
             "saved: nop; .cfi_endproc\n"
             "push %ebp; move: mov %esp, %ebp\n");
    assert_string_equal(rule_at(f, label(f, "saved"), false), "r4+8 [cfa-4] r3=[cfa-8]");
    assert_string_equal(rule_at(f, label(f, "move"), false), "r4+8 [cfa-4] r5=[cfa-8]");
}

static void the_entry_stub_is_outermost(void **state)
{
    struct fixture *f = *state;
    const char *source = ".globl _start; _start: call f; _user: call f; second: jmp *%r12\n"
                         "f: .cfi_startproc; ret; .cfi_endproc; nop; beyond: nop\n";
    assemble(f, "loader", "x86_64", "-shared -Wl,-e,_start", source);
    assert_string_equal(rule_at(f, label(f, "_user"), true), "r7+0 undefined");
    assert_string_equal(rule_at(f, label(f, "second"), true), "r7+0 undefined");
    assert_string_equal(rule_at(f, label(f, "beyond"), true), "none");

    assemble(f, "program", "x86_64", "-static", source);
    assert_string_equal(rule_at(f, label(f, "_user"), true), "r7+0 undefined");
    assemble(f, "library", "x86_64", "-shared -Wl,-e,_start ./loader", source);
    assert_string_equal(rule_at(f, label(f, "_user"), true), "none");
}

int main(int argc, char **argv)
{
    inspector_main(argc, argv);
    const struct CMUnitTest tests[] = {
        INSPECT_TEST(both_tables_give_the_same_rules),
        INSPECT_TEST(a_file_without_section_headers_has_rules),
        INSPECT_TEST(equal_rules_are_sent_once),
        INSPECT_TEST(expressions_keep_their_operations_and_branch_by_index),
        INSPECT_TEST(arm64_keeps_the_return_address_in_the_link_register_until_it_is_saved),
        INSPECT_TEST(x86_calls_of_every_length_are_recognised),
        INSPECT_TEST(prologues_and_plt_stubs_have_rules_without_cfi),
        INSPECT_TEST(arm64_rules_are_inferred_from_the_code),
        INSPECT_TEST(a_switch_of_stacks_is_not_taken_for_a_return),
        INSPECT_TEST(the_code_can_be_asked_instead_of_the_cfi),
        INSPECT_TEST(a_thread_in_sigreturn_is_in_a_signal_frame),
        INSPECT_TEST(an_exported_label_does_not_name_the_hidden_code_after_it),
        INSPECT_TEST(i386_has_four_byte_words),
        INSPECT_TEST(the_entry_stub_is_outermost),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
