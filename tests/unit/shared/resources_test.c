#include "shared/base/resources.h"

#include <ftw.h>
#include <libgen.h>
#include <unistd.h>

#include "shared/base/files.h"
#include "tests/unit/shared/check.h"

#define V2_MOUNT(root) "30 24 0:26 " root " /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"
#define V1_MOUNT(root, name) "31 24 0:27 " root " /cg/" name " rw - cgroup cgroup rw," name "\n"

static char root[64];

static void put(const char *name, const char *text)
{
    AUTO_FREE char *path = string_format("%s/%s", root, name);
    AUTO_FREE char *dir = string_copy(path);
    struct error err;
    assert_true(file_make_dirs(dirname(dir), 0700, &err));
    AUTO_FCLOSE file = fopen(path, "we");
    fputs(text, file);
}

static int make_root(void **state)
{
    (void)state;
    snprintf(root, sizeof root, "/tmp/farstack-resources-XXXXXX");
    return !mkdtemp(root);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status, (void)type, (void)place;
    return remove(path);
}

static int remove_root(void **state)
{
    (void)state;
    return nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

TEST(without_a_limit_the_machine_counts)
{
    uint64_t machine = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    assert_int_equal(resources_memory_bytes(root), machine);
    put("proc/self/cgroup", "4:memory:/a\n0::/a\n");
    put("proc/self/mountinfo", V2_MOUNT("/") V1_MOUNT("/", "memory"));
    put("cg/a/memory.max", "max\n");
    put("cg/memory/a/memory.limit_in_bytes", "9223372036854771712\n");
    put("cg/b/memory.max", "1000\n");
    assert_int_equal(resources_memory_bytes(root), machine);
}

TEST(the_lowest_ancestor_counts)
{
    put("proc/self/cgroup", "0::/a/b:c/d\n");
    put("proc/self/mountinfo", V2_MOUNT("/"));
    put("cg/a/b:c/d/memory.max", "3000\n");
    put("cg/a/b:c/memory.max", "max\n");
    put("cg/a/memory.max", "2000\n");
    assert_int_equal(resources_memory_bytes(root), 2000);
    put("cg/a/b:c/memory.high", "1000\n");
    assert_int_equal(resources_memory_bytes(root), 1000);
    put("cg/a/b:c/d/cpu.max", "max 100000\n");
    put("cg/a/cpu.max", "50000 100000\n");
    assert_int_equal(resources_cpu_count(root), 1);
}

TEST(a_container_of_version_1_sees_only_its_own_directory)
{
    put("proc/self/cgroup", "5:cpuset:/\n4:memory:/x\\x2dy/id\n3:cpu,cpuacct:/x\\x2dy/id\n");
    put("proc/self/mountinfo",
        V1_MOUNT("/x\\134x2dy/id", "memory") V1_MOUNT("/x\\134x2dy/id", "cpu,cpuacct"));
    put("cg/memory/memory.limit_in_bytes", "5000\n");
    assert_int_equal(resources_memory_bytes(root), 5000);
    put("cg/memory/memory.stat", "cache 0\nhierarchical_memory_limit 4000\n");
    assert_int_equal(resources_memory_bytes(root), 4000);
    put("cg/cpu,cpuacct/cpu.cfs_quota_us", "100000\n");
    put("cg/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
    assert_int_equal(resources_cpu_count(root), 1);
}

TEST(a_namespace_with_its_own_mount_has_the_limit_at_the_top)
{
    put("proc/self/cgroup", "0::/\n");
    put("proc/self/mountinfo", V2_MOUNT("/"));
    put("cg/memory.max", "6000\n");
    assert_int_equal(resources_memory_bytes(root), 6000);
}

TEST(a_namespace_with_the_hosts_mount_is_searched_for)
{
    AUTO_FREE char *pids = string_format("%d0\n%d\n", getpid(), getpid());
    AUTO_FREE char *others = string_format("%d0\n", getpid());
    put("proc/self/cgroup", "0::/\n");
    put("proc/self/mountinfo", V2_MOUNT("/../.."));
    put("cg/a/other/cgroup.procs", others);
    put("cg/a/other/memory.max", "1000\n");
    put("cg/b/ours/cgroup.procs", pids);
    put("cg/b/memory.max", "7000\n");
    assert_int_equal(resources_memory_bytes(root), 7000);
}

#define WITH_ROOT(test) cmocka_unit_test_setup_teardown(test, make_root, remove_root)

int main(void)
{
    return RUN_TESTS(WITH_ROOT(without_a_limit_the_machine_counts),
                     WITH_ROOT(the_lowest_ancestor_counts),
                     WITH_ROOT(a_container_of_version_1_sees_only_its_own_directory),
                     WITH_ROOT(a_namespace_with_its_own_mount_has_the_limit_at_the_top),
                     WITH_ROOT(a_namespace_with_the_hosts_mount_is_searched_for));
}
