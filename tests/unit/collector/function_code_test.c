#include "tests/unit/collector/inspect_fixture.h"

/* `far` is reached only from `cold`, and `other` by a tail call. */
static const char x86_source[] =
    "cold: .cfi_startproc; .cfi_def_cfa_offset 16; call other; je far; jmp back; .cfi_endproc\n"
    "other: .cfi_startproc; ret; .cfi_endproc\n"
    "thunk: .cfi_startproc; nop; jmp loop; .cfi_endproc\n"
    "loop: .cfi_startproc; sub $8, %SP; .cfi_def_cfa_offset 16; call other; je cold\n"
    "back: add $8, %SP; .cfi_def_cfa_offset WORD; jmp other; .cfi_endproc\n"
    "far: .cfi_startproc; .cfi_def_cfa_offset 16; ud2; .cfi_endproc\n"
    "foreign: .cfi_startproc; .cfi_def_cfa_offset 16; ud2; .cfi_endproc\n";

static const char arm64_source[] =
    "cold: .cfi_startproc; .cfi_def_cfa_offset 16; bl other; cbz x0, far; b back; .cfi_endproc\n"
    "other: .cfi_startproc; ret; .cfi_endproc\n"
    "thunk: .cfi_startproc; nop; b loop; .cfi_endproc\n"
    "loop: .cfi_startproc; sub sp, sp, 16; .cfi_def_cfa_offset 16; bl other; b.eq cold\n"
    "back: add sp, sp, 16; .cfi_def_cfa_offset 0; b other; .cfi_endproc\n"
    "far: .cfi_startproc; .cfi_def_cfa_offset 16; brk 0; .cfi_endproc\n"
    "foreign: .cfi_startproc; .cfi_def_cfa_offset 16; brk 0; .cfi_endproc\n";

static void assemble(struct fixture *f, const char *name, const char *target, const char *flags,
                     const char *source)
{
    write_text("a.S", source);
    shell("clang --target=%s-linux-gnu -fuse-ld=lld -nostdlib -shared a.S -o labelled", target);
    shell("clang --target=%s-linux-gnu -fuse-ld=lld -nostdlib -shared %s a.S -o %s", target, flags,
          name);
    use_files(f, name, name);
}

/* Returns those of the labels that are in the function at `start`. */
static const char *labels_in(struct fixture *f, const char *start, const char *const *labels)
{
    struct function_code code;
    f->query.function = &code;
    site_at(f, offset_of("labelled", start), false);
    f->query.function = NULL;
    f->text.size = 0;
    for (; *labels; labels++)
        if (function_code_holds(&code, offset_of("labelled", *labels)))
            buffer_printf(&f->text, "%s ", *labels);
    return buffer_string(&f->text);
}

static void the_parts_of_a_stripped_function_are_found(void **state)
{
    struct fixture *f = *state;
    static const char *const labels[] = {"cold", "other", "thunk", "loop", "far", "foreign", NULL};
    static const struct {
        const char *target, *defines, *source;
    } cases[] = {{"x86_64", "#define SP rsp\n#define WORD 8\n", x86_source},
                 {"i386", "#define SP esp\n#define WORD 4\n", x86_source},
                 {"aarch64", "", arm64_source}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        AUTO_FREE char *source = string_format("%s%s", cases[i].defines, cases[i].source);
        assemble(f, cases[i].target, cases[i].target, "-s", source);
        assert_string_equal(labels_in(f, "loop", labels), "cold loop far ");
        assert_string_equal(labels_in(f, "cold", labels), "cold loop far ");
        assert_string_equal(labels_in(f, "thunk", labels), "cold thunk loop far ");
        assert_string_equal(labels_in(f, "other", labels), "other ");
    }
}

static void without_cfi_the_symbols_or_the_instructions_give_the_bounds(void **state)
{
    struct fixture *f = *state;
    static const char *const labels[] = {"loop", "back", "loop.cold", "other", NULL};
    static const char source[] = "loop: call other; je loop.cold; jne back; ret\n"
                                 "back: jmp other; .size loop, . - loop; .fill 2048, 1, 0xcc\n"
                                 "loop.cold: jmp back; .size loop.cold, . - loop.cold\n"
                                 "other: ret; .size other, . - other\n";
    assemble(f, "with-symbols", "x86_64", "", source);
    assert_string_equal(labels_in(f, "loop", labels), "loop back loop.cold ");
    assemble(f, "stripped", "x86_64", "-s",
             "loop: call other; jne back; ret\nback: ret\n"
             "loop.cold: nop\nother: ret\n");
    assert_string_equal(labels_in(f, "loop", labels), "loop back ");
}

int main(int argc, char **argv)
{
    inspector_main(argc, argv);
    const struct CMUnitTest tests[] = {
        INSPECT_TEST(the_parts_of_a_stripped_function_are_found),
        INSPECT_TEST(without_cfi_the_symbols_or_the_instructions_give_the_bounds),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
