#include "tests/unit/agent/testing.h"

#include "agent/runtimes/java/vm_structs.h"

struct field {
    char *type, *name;
    uint64_t is_static, offset;
    void *address;
};

/* A libjvm in the test's own memory, with a table of fields and no other. */
static struct {
    uint64_t unused; /* No symbol has the ELF address 0. */
    uint64_t symbols[15];
    struct field fields[3];
    uint64_t interpreter;
    uint32_t major;
    char interpreter_names[2][128], version_names[2][128];
} jvm;

static size_t read_count;

static bool read_jvm(struct process_memory *memory, uint64_t runtime_addr, void *out, size_t size)
{
    (void)memory;
    read_count++;
    uint64_t offset = runtime_addr - (uintptr_t)&jvm;
    if (offset > sizeof jvm - size)
        return false;
    memcpy(out, (char *)&jvm + offset, size);
    return true;
}

static struct field static_field(char names[2][128], const char *type, const char *name,
                                 void *address)
{
    snprintf(names[0], sizeof names[0], "%s", type);
    snprintf(names[1], sizeof names[1], "%s", name);
    return (struct field){names[0], names[1], .is_static = true, .address = address};
}

static struct runtime_build load_jvm(uint32_t major, const char *interpreter_field)
{
    memset(&jvm, 0, sizeof jvm);
    jvm.major = major;
    jvm.fields[0] =
        static_field(jvm.version_names, "Abstract_VM_Version", "_vm_major_version", &jvm.major);
    jvm.fields[1] = static_field(jvm.interpreter_names, "AbstractInterpreter", interpreter_field,
                                 &jvm.interpreter);
    const uint64_t symbols[] = {(uintptr_t)jvm.fields,
                                sizeof(struct field),
                                offsetof(struct field, type),
                                offsetof(struct field, name),
                                offsetof(struct field, is_static),
                                offsetof(struct field, offset),
                                offsetof(struct field, address)};
    memcpy(jvm.symbols, symbols, sizeof symbols);

    struct java_details details = {0};
    for (size_t i = 0; i < COUNT_OF(jvm.symbols); i++)
        details.table_symbol_addrs[i] = (uint32_t)((char *)&jvm.symbols[i] - (char *)&jvm);
    struct runtime_build build = {.is_incomplete = true};
    memcpy(build.details, &details, sizeof details);
    return build;
}

static bool complete(struct runtime_build *build)
{
    struct process_memory memory = {read_jvm, -1};
    vm_structs_complete(&memory, (uintptr_t)&jvm, build);
    return !build->is_incomplete;
}

/* Has the next reading seem to be in another second. */
static void pass_a_second(struct runtime_build *build)
{
    struct java_details details;
    memcpy(&details, build->details, sizeof details);
    details.last_failed_s--;
    memcpy(build->details, &details, sizeof details);
}

static void a_jvm_that_has_not_started_costs_one_read(void **state)
{
    (void)state;
    struct runtime_build build = load_jvm(99, "_code");
    assert_false(complete(&build));
    read_count = 0;
    for (size_t i = 1; i <= 100; i++, pass_a_second(&build)) {
        assert_false(complete(&build));
        assert_int_equal(read_count, i);
    }
    jvm.interpreter = 1;
    assert_true(complete(&build));
    assert_non_null(strstr(build.problem, "use one of those, or a newer agent"));
}

static void tables_that_are_being_filled_are_awaited(void **state)
{
    (void)state;
    struct runtime_build build = load_jvm(17, "_code");
    jvm.fields[1].address = NULL;
    for (int i = 0; i < 100; i++)
        assert_false(complete(&build));
    jvm.fields[1].address = &jvm.interpreter;
    assert_false(complete(&build));
    jvm.interpreter = 1;
    assert_true(complete(&build));
}

static void tables_that_never_show_the_start_are_reported(void **state)
{
    (void)state;
    struct runtime_build build = load_jvm(17, "_renamed");
    for (int seconds = 0; !complete(&build); seconds++) {
        assert_in_range(seconds, 0, 60);
        pass_a_second(&build);
    }
    assert_non_null(strstr(build.problem, "this JVM does not describe"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_jvm_that_has_not_started_costs_one_read),
        cmocka_unit_test(tables_that_are_being_filled_are_awaited),
        cmocka_unit_test(tables_that_never_show_the_start_are_reported),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
