#include <dwarf.h>

#include "tests/unit/collector/inspect_fixture.h"

static void assemble(struct workshop *w, const char *name, const char *arch, const char *flags,
                     const char *source)
{
    write_text("a.s", source);
    shell("clang --target=%s-linux-gnu -fuse-ld=lld -nostdlib %s a.s -o %s", arch, flags, name);
    use_files(w, name, name);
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

/* "CFA, return address, saved registers", or "none". */
static const char *rule_at(struct workshop *w, uint64_t offset, bool is_return)
{
    struct code_site site = site_at(w, offset, is_return);
    if (site.rule < 0)
        return "none";
    const struct unwind_rule *rule = &w->query.rules.items[site.rule];
    w->text.size = 0;
    print_value(&w->text, &rule->cfa);
    buffer_append_byte(&w->text, ' ');
    print_value(&w->text, &rule->return_address);
    for (size_t i = 0; i < rule->register_count; i++) {
        buffer_printf(&w->text, " r%d=", rule->registers[i].number);
        print_value(&w->text, &rule->registers[i].value);
    }
    return buffer_string(&w->text);
}

static uint64_t label(const struct workshop *w, const char *name)
{
    return offset_of(w->binary.files[FILE_ROLE_CODE].sha256, name);
}

/* The escape is DW_CFA_val_offset, for which clang has no directive. */
#define SAVING_FUNCTION                                                               \
    "f: .cfi_startproc; push %rbx; .cfi_adjust_cfa_offset 8; .cfi_offset %rbx, -16\n" \
    "saved: .cfi_register %r12, %rdx; .cfi_escape 0x14, 13, 4; call f\n"              \
    ".cfi_endproc\n"                                                                  \
    "next: .cfi_startproc; ret; .cfi_endproc\n"

static void both_tables_give_the_same_rules(void **state)
{
    struct workshop *w = *state;
    static const struct {
        const char *name, *flags, *source;
    } builds[] = {
        {"eh", "-shared", SAVING_FUNCTION},
        {"no_header", "-shared -Wl,--no-eh-frame-hdr", SAVING_FUNCTION},
        {"debug", "-shared -Wl,--compress-debug-sections=zlib",
         ".cfi_sections .debug_frame\n" SAVING_FUNCTION},
    };
    for (size_t i = 0; i < COUNT_OF(builds); i++) {
        assemble(w, builds[i].name, "x86_64", builds[i].flags, builds[i].source);
        assert_string_equal(rule_at(w, label(w, "f"), false), "r7+8 [cfa-8]");
        assert_string_equal(rule_at(w, label(w, "next"), false), "r7+8 [cfa-8]");
        assert_string_equal(rule_at(w, label(w, "next"), true),
                            "r7+16 [cfa-8] r3=[cfa-16] r12=r1+0 r13=cfa-32");
        assert_int_equal(site_at(w, label(w, "next"), true).function_start, label(w, "f"));
    }

    uint64_t next = label(w, "next");
    shell("objcopy --only-keep-debug debug names && strip debug -o code");
    use_files(w, "code", "");
    assert_string_equal(rule_at(w, next, true), "none");
    use_files(w, "code", "names");
    assert_non_null(strstr(rule_at(w, next, true), "r7+16"));
}

static void a_file_without_section_headers_has_rules(void **state)
{
    struct workshop *w = *state;
    assemble(w, "whole", "x86_64", "-shared", SAVING_FUNCTION);
    uint64_t start = label(w, "f");
    SCOPED_BUFFER bytes = {0};
    struct error err;
    assert_true(file_read("whole", MIB, &bytes, &err));
    Elf64_Ehdr *header = (Elf64_Ehdr *)bytes.data;
    header->e_shoff = header->e_shnum = header->e_shstrndx = 0;
    write_bytes("bare", bytes.data, bytes.size);
    use_files(w, "bare", "");
    assert_non_null(strstr(rule_at(w, start + 1, false), "r7+16"));
    assert_int_equal(site_at(w, start + 1, false).function_start, start);
}

static void equal_rules_are_sent_once(void **state)
{
    struct workshop *w = *state;
    assemble(w, "a", "x86_64", "-shared", SAVING_FUNCTION);
    ARRAY_PUSH(w->query.sites, (struct code_site){.offset = label(w, "f")});
    ARRAY_PUSH(w->query.sites, (struct code_site){.offset = label(w, "saved")});
    ARRAY_PUSH(w->query.sites, (struct code_site){.offset = UINT64_MAX});
    ARRAY_PUSH(w->query.sites, (struct code_site){.offset = label(w, "next")});
    struct error err;
    assert_true(inspector_describe_sites(w->inspector, &w->binary, &w->query, &err));
    assert_int_equal(w->query.rules.count, 2);
    const int expected[] = {0, 1, -1, 0};
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        assert_int_equal(w->query.sites.items[i].rule, expected[i]);
}

static void expressions_keep_their_operations_and_branch_by_index(void **state)
{
    struct workshop *w = *state;
    /* CFA: breg7 8; dup; bra +2; const1u 9; deref. rbp is at: breg7 16; skip +0. */
    assemble(w, "a", "x86_64", "-shared",
             "f: .cfi_startproc; .cfi_signal_frame\n"
             ".cfi_escape 0x0f, 9, 0x77, 8, 0x12, 0x28, 2, 0, 0x08, 9, 0x06\n"
             ".cfi_escape 0x10, 6, 5, 0x77, 16, 0x2f, 0, 0\n"
             "nop; .cfi_endproc\n");
    assert_string_equal(rule_at(w, label(w, "f"), false), "expression [cfa-8] r6=[expression]");
    const struct unwind_rule *rule = w->query.rules.items;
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
    struct workshop *w = *state;
    assemble(w, "a", "aarch64", "-shared",
             "f: .cfi_startproc\n hint #25\n .cfi_negate_ra_state\n"
             "signed: stp x29, x30, [sp, #-32]!\n"
             ".cfi_def_cfa_offset 32\n .cfi_offset x29, -32\n .cfi_offset x30, -24\n"
             "bl f\n direct: blr x1\n indirect: bl far\n imported: nop\n plain: ret\n"
             ".cfi_endproc\n");
    assert_string_equal(rule_at(w, label(w, "signed"), false), "r31+0 r30+0");
    assert_string_equal(rule_at(w, label(w, "direct"), true),
                        "r31+32 [cfa-24] r29=[cfa-32] r30=[cfa-24]");
    assert_int_equal(site_at(w, label(w, "direct"), true).call_target, label(w, "f"));
    assert_int_equal(site_at(w, label(w, "indirect"), true).follows_call, SITE_YES);
    assert_int_equal(site_at(w, label(w, "plain"), true).follows_call, SITE_NO);
    uint64_t stub = site_at(w, label(w, "imported"), true).call_target;
    assert_string_equal(rule_at(w, stub + 4, false), "r31+0 r30+0");
}

static void x86_calls_of_every_length_are_recognised(void **state)
{
    struct workshop *w = *state;
    assemble(w, "a", "x86_64", "-shared",
             "f: call f; c0: call *%rax; c1: call *%r11; c2: call *8(%rbx); c3: call *(%rsp)\n"
             "c4: call *512(%rbx); c5: call *f(%rip); c6: call *512(%rsp); c7: call *8(,%rax,8)\n"
             "c8: .skip 8, 0x90; jmp *%rax; jumped: nop\n");
    for (int i = 0; i <= 8; i++) {
        AUTO_FREE char *name = string_format("c%d", i);
        struct code_site site = site_at(w, label(w, name), true);
        assert_int_equal(site.follows_call, SITE_YES);
        assert_int_equal(site.call_target, i == 0 ? label(w, "f") : SITE_NO_OFFSET);
    }
    assert_int_equal(site_at(w, label(w, "jumped"), true).follows_call, SITE_NO);
}

static void without_cfi_only_certain_places_have_rules(void **state)
{
    struct workshop *w = *state;
    assemble(w, "a", "x86_64", "-shared",
             "f: endbr64; push: push %rbp; move: mov %rsp, %rbp; body: call far@plt\n"
             "called: push %rbp; pop %rbp; pop %rbp; end: ret\n"
             ".type f, @function; .size f, . - f\n"
             "g: push %rbp; mov %rsp, %rbp; sub %rax, %rsp; grown: leave; ret\n"
             ".type g, @function; .size g, . - g\n"
             "h: push %rbx; unbalanced: nop; ret\n"
             ".type h, @function; .size h, . - h\n");
    assert_string_equal(rule_at(w, label(w, "grown"), false), "r6+16 [cfa-8] r6=[cfa-16]");
    assert_string_equal(rule_at(w, label(w, "unbalanced"), false), "none");
    assert_string_equal(rule_at(w, label(w, "f"), false), "r7+8 [cfa-8]");
    assert_string_equal(rule_at(w, label(w, "push"), false), "r7+8 [cfa-8]");
    assert_string_equal(rule_at(w, label(w, "move"), false), "r7+16 [cfa-8] r6=[cfa-16]");
    assert_string_equal(rule_at(w, label(w, "body"), false), "r6+16 [cfa-8] r6=[cfa-16]");
    assert_string_equal(rule_at(w, label(w, "called"), true), "r6+16 [cfa-8] r6=[cfa-16]");
    assert_string_equal(rule_at(w, label(w, "end"), false), "r7+8 [cfa-8]");
    assert_string_equal(rule_at(w, label(w, "end") + 1, true), "none");
    assert_int_equal(site_at(w, label(w, "body"), false).function_start, label(w, "f"));

    /* lld writes no CFI for the PLT. The first stub follows the header. */
    uint64_t stub = site_at(w, label(w, "called"), true).call_target;
    assert_string_equal(rule_at(w, stub, false), "r7+8 [cfa-8]");
    assert_string_equal(rule_at(w, stub + 6, false), "r7+8 [cfa-8]");
    assert_string_equal(rule_at(w, stub + 11, false), "r7+16 [cfa-8]");
    assert_string_equal(rule_at(w, stub - 16, false), "r7+16 [cfa-8]");
    assert_string_equal(rule_at(w, stub - 10, false), "r7+24 [cfa-8]");
}

static void i386_has_four_byte_words(void **state)
{
    struct workshop *w = *state;
    assemble(w, "a", "i386", "-shared",
             "f: .cfi_startproc; push %ebx; .cfi_adjust_cfa_offset 4; .cfi_offset %ebx, -8\n"
             "saved: nop; .cfi_endproc\n"
             "push %ebp; move: mov %esp, %ebp\n");
    assert_string_equal(rule_at(w, label(w, "saved"), false), "r4+8 [cfa-4] r3=[cfa-8]");
    assert_string_equal(rule_at(w, label(w, "move"), false), "r4+8 [cfa-4] r5=[cfa-8]");
}

static void the_entry_stub_is_outermost(void **state)
{
    struct workshop *w = *state;
    const char *source = ".globl _start; _start: call f; _user: call f; second: jmp *%r12\n"
                         "f: .cfi_startproc; ret; .cfi_endproc; nop; beyond: nop\n";
    assemble(w, "loader", "x86_64", "-shared -Wl,-e,_start", source);
    assert_string_equal(rule_at(w, label(w, "_user"), true), "r7+0 undefined");
    assert_string_equal(rule_at(w, label(w, "second"), true), "r7+0 undefined");
    assert_string_equal(rule_at(w, label(w, "beyond"), true), "none");

    assemble(w, "program", "x86_64", "-static", source);
    assert_string_equal(rule_at(w, label(w, "_user"), true), "r7+0 undefined");
    assemble(w, "library", "x86_64", "-shared -Wl,-e,_start ./loader", source);
    assert_string_equal(rule_at(w, label(w, "_user"), true), "none");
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
        INSPECT_TEST(without_cfi_only_certain_places_have_rules),
        INSPECT_TEST(i386_has_four_byte_words),
        INSPECT_TEST(the_entry_stub_is_outermost),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
