#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "collector/inspector/symbols/demangle.h"

static void assert_demangles(const char *symbol, const char *expected)
{
    SCOPED_BUFFER out = {0};
    demangle_append(&out, symbol, strlen(symbol));
    assert_string_equal(buffer_string(&out), expected);
}

static void cpp_names_lose_parameters_and_return_types(void **state)
{
    (void)state;
    assert_demangles("_ZNK4mill5WheelIjLi3EEclEj", "mill::Wheel<unsigned int, 3>::operator()");
    assert_demangles("_Z3maxIiET_S0_S0_", "max<int>");
    assert_demangles("_Znwm", "operator new");
}

static void rust_names_lose_their_hash(void **state)
{
    (void)state;
    assert_demangles("_ZN41_$LT$app..Wheel$u20$as$u20$app..Turns$GT$4turn17h0123456789abcdefE",
                     "<app::Wheel as app::Turns>::turn");
    assert_demangles("_ZN3app4main17h0123456789abcdefE.llvm.123", "app::main");
    assert_demangles("_RNvCs1234_3app4main", "app::main");
}

static void clones_share_their_function_name(void **state)
{
    (void)state;
    assert_demangles("work.cold", "work");
    assert_demangles("work.cold.12", "work");
    assert_demangles("work.lto_priv.0.constprop.1.isra.0.part.0.cold", "work");
    assert_demangles("_ZN4mill3runEl.isra.0", "mill::run");
}

static void other_names_are_unchanged(void **state)
{
    (void)state;
    static const char *const names[] = {
        "main.(*mill).turn", "main.main.func1.2", "main.part", "main.colder", "_Zbroken", "_Reset",
    };
    for (size_t i = 0; i < COUNT_OF(names); i++)
        assert_demangles(names[i], names[i]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(cpp_names_lose_parameters_and_return_types),
        cmocka_unit_test(rust_names_lose_their_hash),
        cmocka_unit_test(clones_share_their_function_name),
        cmocka_unit_test(other_names_are_unchanged),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
