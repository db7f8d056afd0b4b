#include <unistd.h>

#include "collector/inspector/inspector.h"
#include "collector/naming/namer.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "tests/unit/collector/store_fixture.h"

static void supply_symbols(struct fixture *f, const char *name, const char *list)
{
    struct error err;
    AUTO_FREE char *path = string_format("%s/%s", f->dir, name);
    assert_true(file_write_durably(path, list, strlen(list), &err));
    struct binary_record record = app_with_file(name, FILE_HAS_SYMBOLS);
    record.kind = CODE_KERNEL;
    save_binary(f, &record);
}

static void await_stack(struct fixture *f, const char *expected)
{
    const char *sql = "SELECT folded FROM stacks";
    int64_t deadline_ms = clock_monotonic_ms() + 30000;
    while (strcmp(query(f, sql), expected) != 0 && clock_monotonic_ms() < deadline_ms)
        usleep(2000);
    assert_rows(f, sql, expected);
}

static void locations_are_named_at_startup_and_after_each_wake(void **state)
{
    struct fixture *f = *state;
    f->batch.binaries.items[0].kind = CODE_KERNEL;
    add_sample(f, ADD_STACK(f, 0, 0x10, 0x30), 0, 1);
    store_batch(f);
    supply_symbols(f, "first", WIRE_SYMBOLS_MAGIC "0 T leaf\n20 T caller\n30 T next\n");

    struct namer *namer = namer_create(f->store, f->dir, NULL, NULL);
    await_stack(f, "caller;leaf\n");
    supply_symbols(f, "second", WIRE_SYMBOLS_MAGIC "0 T inner\n20 T outer\n");
    namer_wake(namer);
    await_stack(f, "outer;inner\n");
    namer_destroy(namer);
}

int main(int argc, char **argv)
{
    inspector_main(argc, argv);
    const struct CMUnitTest tests[] = {
        STORE_TEST(locations_are_named_at_startup_and_after_each_wake)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
