#include "collector/inspector/code/extent.h"
#include "tests/unit/shared/check.h"

static void code_without_instructions_takes_bounded_memory(void **state)
{
    (void)state;
    struct elf_file file = {.arch = &arch_x86_64};
    struct range code = {0, 16 * MIB};
    struct extents extents = {0};
    assert_int_equal(extents_find_start(&extents, &file, &code, code.end - 1), code.end - 1);
    assert_in_range(ranges_bytes(&extents.functions), 1, 32 * MIB);
    ranges_deinit(&extents.functions);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(code_without_instructions_takes_bounded_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
