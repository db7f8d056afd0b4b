/* Tests hardware events on machines that have none, with a fake sysfs and with perf's
 * recordings. */
#include "tests/unit/agent/testing.h"

#include <fcntl.h>
#include <ftw.h>

#include "agent/perf/event_catalog.h"
#include "agent/perf/event_spec.h"
#include "shared/base/files.h"

static char sysfs[] = "/tmp/farstack-sysfs-XXXXXX";

static int make_sysfs(__attribute__((unused)) void **state)
{
    static const char *const files[][3] = {
        {"cpu", "type", "4"},
        {"cpu/caps", "branches", "32"},
        {"cpu/format", "event", "config:0-7,32-35"},
        {"cpu/format", "umask", "config:8-15"},
        {"cpu/format", "edge", "config:18"},
        {"cpu/format", "ldlat", "config1:0-15"},
        {"cpu/events", "mem-loads", "event=0xcd,umask=0x1,ldlat=3"},
        {"cpu_atom", "type", "10"},
        {"cpu_atom", "cpus", "8-15"},
    };
    struct error err;
    assert_non_null(mkdtemp(sysfs));
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        AUTO_FREE char *dir = string_format("%s/%s", sysfs, files[i][0]);
        AUTO_FREE char *path = string_format("%s/%s", dir, files[i][1]);
        assert_true(file_make_dirs(dir, 0700, &err) &&
                    file_write_durably(path, files[i][2], strlen(files[i][2]), &err));
    }
    return 0;
}

static int remove_entry(const char *path, const struct stat *file, int kind, struct FTW *walk)
{
    (void)file, (void)kind, (void)walk;
    return remove(path);
}

static int remove_sysfs(__attribute__((unused)) void **state)
{
    return nftw(sysfs, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

static const struct plan_event *parse(struct plan *plan, const char *text, const struct arch *arch)
{
    struct event_defaults defaults = {arch, 99, WIRE_METHOD_FP, 8192, .pmu_dir = sysfs};
    struct error err;
    if (!event_spec_parse(text, &defaults, plan, &err))
        fail_msg("%s", err.text);
    return plan->events.items;
}

TEST(events_are_spelled_as_for_perf)
{
    static const struct {
        const char *text, *name;
        uint64_t type, config, config1, precision;
    } cases[] = {
        {"cycles:upp", "cycles:upp", 0, 0, 0, 2},
        {"branch-misses/period=9/:P", "branch-misses:P", 0, 5, 0, 3},
        {"L1-dcache-load-misses", "L1-dcache-load-misses", 3, 0x10000},
        {"dTLB-stores:k", "dTLB-stores:k", 3, 0x103},
        {"r01c2:p", "r01c2:p", 4, 0x1c2, 0, 1},
        {"cpu/event=0x1c2,period=9,umask=1,edge/u", "cpu/event=0x1c2,umask=1,edge/u", 4,
         0x1000401c2},
        {"cpu/mem-loads,ldlat=64/pp", "cpu/mem-loads,ldlat=64/pp", 4, 0x1cd, 64, 2},
        {"mem-loads:p", "mem-loads:p", 4, 0x1cd, 3, 1},
        {"cpu_atom/instructions/", "cpu_atom/instructions/", 0, 0xa00000001},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        SCOPED(plan) plan = {0};
        const struct plan_event *event = parse(&plan, cases[i].text, &arch_x86_64);
        assert_string_equal(event->name, cases[i].name);
        assert_int_equal(event->attr.type, cases[i].type);
        assert_int_equal(event->attr.config, cases[i].config);
        assert_int_equal(event->attr.config1, cases[i].config1);
        assert_int_equal(event->attr.precise_ip, cases[i].precision);
    }
}

TEST(a_hybrid_event_runs_only_on_its_own_cpus)
{
    SCOPED(plan) plan = {0};
    AUTO_FREE char *cpus =
        pmu_read_cpus(sysfs, &parse(&plan, "cpu_atom/cycles/", &arch_x86_64)->attr);
    assert_string_equal(cpus, "8-15");
}

TEST(stitching_asks_for_the_hardware_index_and_knows_the_depth)
{
    SCOPED(plan) plan = {.stitches_lbr = true};
    const struct plan_event *event = parse(&plan, "cycles/call-graph=lbr/", &arch_x86_64);
    assert_true(event->attr.branch_sample_type & PERF_SAMPLE_BRANCH_HW_INDEX);
    assert_int_equal(event->lbr_depth, 32);
}

/* Reads the first attr of a perf.data file. The file's header has the size of an attr entry at byte
 * 16, and the offset of the entries at byte 24. */
static struct perf_event_attr first_recorded_attr(const char *name)
{
    const char *dir = getenv("FARSTACK_RECORDINGS");
    AUTO_FREE char *checkout = string_copy_n(__FILE__, strstr(__FILE__, "tests/unit/") - __FILE__);
    AUTO_FREE char *path = dir ? string_format("%s/%s", dir, name)
                               : string_format("%s../shared/recordings/public/%s", checkout, name);
    AUTO_CLOSE fd = file_open_regular(path);
    struct perf_event_attr attr = {0};
    uint64_t header[4];
    if (fd >= 0 && file_read_at(fd, header, sizeof header, 0))
        file_read_at(fd, &attr, MIN(sizeof attr, header[2] - 2 * sizeof(uint64_t)), header[3]);
    return attr;
}

TEST(attributes_agree_with_those_that_perf_opened_on_real_hardware)
{
    static const struct {
        const char *recording, *text;
        const struct arch *arch;
    } cases[] = {
        {"lbr-cs-fp-5.3.data", "cycles/call-graph=lbr,freq=4000/", &arch_x86_64},
        {"lbr-cs-pebs-5.4.data", "cycles/call-graph=lbr,freq=4000/ppp", &arch_x86_64},
        {"pebs-fp-kernel-5.13.data", "cycles:P", &arch_x86_64},
        {"arm64-fp-lr-6.1.data", "cpu-clock/call-graph=fp/", &arch_arm64},
    };
    const uint64_t bookkeeping = PERF_SAMPLE_CPU | PERF_SAMPLE_ID | PERF_SAMPLE_IDENTIFIER;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct perf_event_attr theirs = first_recorded_attr(cases[i].recording);
        if (theirs.size == 0) {
            print_message("set FARSTACK_RECORDINGS to the folder with %s\n", cases[i].recording);
            skip();
        }
        SCOPED(plan) plan = {0};
        struct perf_event_attr ours = parse(&plan, cases[i].text, cases[i].arch)->attr;
        assert_int_equal(ours.type, theirs.type);
        assert_int_equal(ours.config, theirs.config);
        assert_int_equal(ours.sample_freq, theirs.sample_freq);
        assert_int_equal(ours.sample_type, theirs.sample_type & ~bookkeeping);
        assert_int_equal(ours.branch_sample_type, theirs.branch_sample_type);
        assert_int_equal(ours.sample_regs_user, theirs.sample_regs_user);
        assert_int_equal(ours.exclude_callchain_user, theirs.exclude_callchain_user);
        if (event_is_hardware(&ours)) {
            assert_int_equal(ours.precise_ip, theirs.precise_ip);
            assert_int_equal(ours.exclude_guest, theirs.exclude_guest);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(events_are_spelled_as_for_perf),
        cmocka_unit_test(a_hybrid_event_runs_only_on_its_own_cpus),
        cmocka_unit_test(stitching_asks_for_the_hardware_index_and_knows_the_depth),
        cmocka_unit_test(attributes_agree_with_those_that_perf_opened_on_real_hardware),
    };
    return cmocka_run_group_tests(tests, make_sysfs, remove_sysfs);
}
