#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "collector/inspector/symbols/demangle.h"

static void assert_demangles_as(enum mangling mangling, const char *symbol, const char *expected)
{
    SCOPED_BUFFER out = {0};
    /* The prefixes are for the sanitizers, which see any read past the end of a name. */
    for (size_t length = 0; length <= strlen(symbol); length++) {
        out.size = 0;
        demangle_append(&out, symbol, length, mangling);
    }
    assert_string_equal(buffer_string(&out), expected);
}

static void assert_demangles(const char *symbol, const char *expected)
{
    assert_demangles_as(MANGLING_BY_FORM, symbol, expected);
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

static void ocaml_names_are_the_same_in_every_version(void **state)
{
    (void)state;
    static const char *const names[][4] = {
        {"Mill.add", "camlMill__add_81", "camlMill.add_270", "camlMill$add_270"},
        {"Mill.entry", "camlMill__entry", "camlMill.entry", "camlMill$entry"},
        {"Mill.fun_295", "camlMill__fun_295", "camlMill.fun_295", "camlMill$fun_295"},
        {"Mill.>>=", "camlMill__$3e$3e$3d_99", "camlMill.$3e$3e$3d_9", "camlMill$$$3e$$3e$$3d_9"},
        {"Mill.f'", "camlMill__f$27_103", "camlMill.f$27_103", "camlMill$f$$27_103"},
        {"Mill._a__b_12", "camlMill___a__b_12_1", "camlMill._a__b_12_1", "camlMill$_a__b_12_1"},
        {"Mill.Make", "camlMill__Make_91", "camlMill.Make_91", "camlMill$Make_91"},
        {"Stdlib.List.map", "camlStdlib__List__map_236", "camlStdlib__List.map_334",
         "camlStdlib__List$map_334"},
        {"Dune__exe.Main.run", "camlDune__exe__Main__run_5", "camlDune__exe__Main.run_5",
         "camlDune__exe__Main$run_5"},
    };
    for (size_t i = 0; i < COUNT_OF(names); i++)
        for (size_t version = 1; version < COUNT_OF(names[i]); version++)
            assert_demangles(names[i][version], names[i][0]);
    assert_demangles("camlMill__anon_fn$5bmill$2eml$3a3$2c1$2d$2d9$5d_12",
                     "Mill.anon_fn[mill.ml:3,1--9]");
    assert_demangles("camlMill.cold_12", "Mill.cold");
}

static void d_names_lose_parameters_and_keep_template_arguments(void **state)
{
    (void)state;
    assert_demangles("_Dmain", "D main");
    assert_demangles("_D3std3uni7toUpperFNaNfNkMAyuZQe", "std.uni.toUpper");
    assert_demangles("_DTi16_D4mill5Wheel4turnMFZv", "mill.Wheel.turn");
    assert_demangles("_DThn16_4mill5Wheel4turnMFZv", "mill.Wheel.turn");
    assert_demangles("_D4shop4mill5Stone5grindMxFiZi", "shop.mill.Stone.grind");
    assert_demangles("_D4shop4mill5Stone6__dtorMFZv.part.0", "shop.mill.Stone.~this");
    assert_demangles("_D4shop4mill5outerFiZ6nestedMFNaNbNiNfiZi", "shop.mill.outer.nested");
    assert_demangles("_D4shop4mill__T5twiceTiZQjFNaNbNiNfiZi", "shop.mill.twice!(int).twice");
    assert_demangles("_D4mill__T3sayVAyaa1_28Z3sayFiZv", "mill.say!(\"(\").say(int)");
}

static void fortran_names_are_the_same_from_every_compiler(void **state)
{
    (void)state;
    assert_demangles("__grid_mod_MOD_relax", "grid_mod::relax");
    assert_demangles("__grid_mod.impl_MOD_relax.constprop.0", "grid_mod.impl::relax");
    assert_demangles("__grid_MOD_relax._omp_fn.0", "grid::relax._omp_fn.0");
    assert_demangles("inner.0.isra.0", "inner");
    assert_demangles("_QMgrid_modPrelax", "grid_mod::relax");
    assert_demangles("_QMgridSimplFrelaxPinner", "grid.impl::relax::inner");
    assert_demangles("_QFPinner", "inner");
    assert_demangles_as(MANGLING_INTEL_FORTRAN, "grid_mod_mp_relax_", "grid_mod::relax");
    assert_demangles_as(MANGLING_INTEL_FORTRAN, "grid_MP_use_mp_too_", "grid::use_mp_too");
    assert_demangles_as(MANGLING_INTEL_FORTRAN, "relax_IP_inner_", "relax::inner");
    assert_demangles_as(MANGLING_INTEL_FORTRAN, "dgemm_", "dgemm_");
}

static void ada_and_pascal_names_get_dots(void **state)
{
    (void)state;
    assert_demangles_as(MANGLING_GNAT, "mill__stones__grind__2", "mill.stones.grind");
    assert_demangles_as(MANGLING_GNAT, "mill__Oadd.cold", "mill.\"+\"");
    assert_demangles_as(MANGLING_GNAT, "_ada_shop", "shop");
    assert_demangles_as(MANGLING_GNAT, "mill__wheelIP", "mill.wheelIP");
    assert_demangles("P$MILL_$$_TURN", "MILL.TURN");
    assert_demangles("SYSUTILS_$$_STRTODATE$ANSISTRING$$TDATETIME", "SYSUTILS.STRTODATE");
    assert_demangles("P$MILL$_$TSTONE_$__$$_GRIND$LONGINT$$LONGINT", "MILL.TSTONE.GRIND");
    assert_demangles("P$MILL$_$OUTER$LONGINT$$LONGINT_$$_INNER$LONGINT", "MILL.OUTER.INNER");
}

static void c_names_that_look_mangled_are_unchanged(void **state)
{
    (void)state;
    static const char *const names[] = {
        "dgemm_",
        "caml_call_gen",
        "caml_curry3_1",
        "caml_system__code_begin",
        "camlZip__inflate",
        "camlFoo_12",
        "camlMill__bad$2z_1",
        "foo__bar",
        "uv__io_poll",
        "big_mp_add_",
        "_ada_boost",
        "__BN_MOD_exp",
        "__bn_MOD_EXP",
        "_DYNAMIC",
        "_D3",
        "_QPixmap_New",
        "_QMutexLock",
        "MAIN__",
    };
    for (size_t i = 0; i < COUNT_OF(names); i++)
        assert_demangles(names[i], names[i]);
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
        cmocka_unit_test(ocaml_names_are_the_same_in_every_version),
        cmocka_unit_test(d_names_lose_parameters_and_keep_template_arguments),
        cmocka_unit_test(fortran_names_are_the_same_from_every_compiler),
        cmocka_unit_test(ada_and_pascal_names_get_dots),
        cmocka_unit_test(c_names_that_look_mangled_are_unchanged),
        cmocka_unit_test(clones_share_their_function_name),
        cmocka_unit_test(other_names_are_unchanged),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
