#include "collector/model/jit_name.h"
#include "tests/unit/shared/check.h"

/* Each row has a raw name, and its function, file, line and language. */
static const char *const known[][2] = {
    {"JS:~turn /a/m.js:5:14", "turn|/a/m.js|5|javascript"},
    {"JS:^turn /a/m.js:5:14", "turn|/a/m.js|5|javascript"},
    {"JS:+'turn /a/m.js:5:14", "turn|/a/m.js|5|javascript"},
    {"JS:o*turn /a/m.js:5:14", "turn|/a/m.js|5|javascript"},
    {"JS:open /a/m.js:5:14", "open|/a/m.js|5|javascript"},
    {"LazyCompile:*get size /a b/m.js:5", "get size|/a b/m.js|5|javascript"},
    {"InterpretedFunction:turn m.js:5", "turn|m.js|5|javascript"},
    {"JS:*GET /users /a/m.js:5:1", "GET /users|/a/m.js|5|javascript"},
    {"Function:^Module._load node:internal/loader:9",
     "Module._load|node:internal/loader|9|javascript"},
    {"Script:~ file:///a%20%C3%A9/m.mjs?v=2:1:1", "(anonymous)|/a é/m.mjs|1|javascript"},
    {"JS:~f file:///%ff.mjs:1:1", "f|file:///%ff.mjs|1|javascript"},
    {"Eval:~ :1:1", "(anonymous)||1|javascript"},
    {"JS:wasm-function[0]-0-liftoff", "wasm-function[0]||0|"},
    {"Function:turn-12-turbofan", "turn||0|"},
    {"long Prog.spin(long)", "Prog.spin||0|java"},
    {"void a.B$C.<init>(byte[], a.D)", "a.B$C.<init>||0|java"},
    {"int[] a.B.turns twice()", "a.B.turns twice||0|java"},
    {"void a.B$$Lambda$1/0x00007f3c01000a00.run()", "a.B$$Lambda.run||0|java"},
    {"LProg;::spin", "Prog.spin||0|java"},
    {"La/B;turn(La/C;I)V", "a.B.turn||0|java"},
    {"La/B;.turn(I)V(B.java:12)", "a.B.turn|B.java|12|java"},
    {"La/B$$Lambda.0x0000a0;::run", "a.B$$Lambda.run||0|java"},
    {"py::Mill.turn:/a/m:1.py", "Mill.turn|/a/m:1.py|0|python"},
    {"py::<module>:<frozen os>", "<module>|<frozen os>|0|python"},
    {"[JIT] Mill#turn", "Mill#turn||0|ruby"},
    {"[JIT] Mill#-@", "Mill#-@||0|ruby"},
    {"[JIT] -@@/a@2/m.rb:3", "-@|/a@2/m.rb|3|ruby"},
    {"[JIT] block in turn@<internal:numeric>:255", "block in turn|<internal:numeric>|255|ruby"},
    {"JIT$A\\Mill::turn", "A\\Mill::turn||0|php"},
    {"TRACE-12$A\\Mill::turn$7", "A\\Mill::turn||7|php"},
    {"TRACE-3$/a/m.php$2", "{main}|/a/m.php|2|php"},
    {"JIT${closure:/a/m.php:2}", "{closure}||0|php"},
    {"instance int32[] [Shop] Shop.Mill::Turn(int32)[OptimizedTier1]", "Shop.Mill::Turn||0|"},
    {"void [Shop] Shop.Box`1[System.Int32]::.ctor(class [Shop]Shop.Mill)",
     "Shop.Box`1[System.Int32]::.ctor||0|"},
    {"Shop.Box`2<int, string>:.ctor (int)", "Shop.Box`2<int, string>:.ctor||0|"},
    {"(wrapper managed-to-native) object:Clone ()", "(wrapper managed-to-native) object:Clone||0|"},
    {"$lists:reverse/2-CodeInfoPrologue", "lists:reverse/2||0|"},
    {"TRACE_7::m.lua:12", "m.lua:12||0|"},
};

static void assert_tidied(struct frame raw, const char *expected)
{
    SCOPED_BUFFER storage = {0};
    struct frame frame = jit_name_tidy(raw, &storage);
    AUTO_FREE char *text = string_format("%s|%s|%u|%s", frame.function, frame.file ?: "",
                                         frame.line, language_name(frame.language) ?: "");
    assert_string_equal(text, expected);
    assert_string_equal(frame.symbol, raw.function);
}

TEST(known_forms_are_taken_apart)
{
    for (size_t i = 0; i < COUNT_OF(known); i++)
        assert_tidied((struct frame){known[i][0]}, known[i][1]);
}

TEST(stubs_and_unknown_forms_stay_as_they_are)
{
    static const char *const names[] = {
        "",
        "turn",
        "Builtin:ArrayPush",
        "BytecodeHandler:Add",
        "RegExp:a b:1",
        "RegExp:a (b)",
        "JS:*cut /a/m.j",
        "Interpreter",
        "StubRoutines (1)",
        "I2C/C2I adapters(0xb)",
        "int A.run(B).cold",
        "void a::run(int)",
        "int run(a.B)",
        "La/B;::f->La/C;::g",
        "py::f",
        "[JIT] gen_send",
        "JIT$$exception_handler",
        "$global::apply_fun_shared",
        "wasm[0]::function[3]",
        "stub<1> AllocateTemporaryEntryPoints<PRECODE_FIXUP>",
    };
    SCOPED_BUFFER storage = {0};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        struct frame frame = jit_name_tidy((struct frame){names[i], .line = 3}, &storage);
        assert_string_equal(frame.function, names[i]);
        assert_true(frame.line == 3 && frame.language == LANGUAGE_NONE);
    }
}

TEST(a_jitdump_line_counts_unless_it_is_in_another_file)
{
    const char *name = "JS:*turn /a/m.js:5:14";
    assert_tidied((struct frame){name, .file = "/a/m.js", .line = 7}, "turn|/a/m.js|7|javascript");
    assert_tidied((struct frame){name, .file = "", .line = 7}, "turn|/a/m.js|7|javascript");
    assert_tidied((struct frame){name, .file = "/b.js", .line = 7}, "turn|/a/m.js|5|javascript");
    assert_tidied((struct frame){"LA;f()V", .file = "A.java", .line = 7}, "A.f|A.java|7|java");
}

TEST(any_start_joined_to_any_end_gives_a_name)
{
    SCOPED_BUFFER storage = {0};
    for (size_t i = 0; i < COUNT_OF(known); i++) {
        const char *head = known[i][0], *tail = known[(i * 7 + 3) % COUNT_OF(known)][0];
        for (int length = 1; head[length - 1]; length++) {
            for (size_t start = 0; start <= strlen(tail); start++) {
                AUTO_FREE char *name = string_format("%.*s%s", length, head, tail + start);
                struct frame frame = jit_name_tidy((struct frame){name}, &storage);
                assert_true(*frame.function);
                assert_string_equal(frame.symbol ?: frame.function, name);
            }
        }
    }
}

int main(void)
{
    return RUN_TESTS(cmocka_unit_test(known_forms_are_taken_apart),
                     cmocka_unit_test(stubs_and_unknown_forms_stay_as_they_are),
                     cmocka_unit_test(a_jitdump_line_counts_unless_it_is_in_another_file),
                     cmocka_unit_test(any_start_joined_to_any_end_gives_a_name));
}
