#include "tests/unit/agent/testing.h"

#include <elf.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "agent/pipeline/pipeline.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/wire/arch.h"
#include "shared/wire/framing.h"

#define SP UINT64_C(0x7ffc00000000)
#define SECRET UINT64_C(0x6472307773736170)
#define KERNEL_IP UINT64_C(0xffffffff81000010)

enum {
    START_S = 1000,
    PID = 10,
};

static struct plan plan;
static struct system fake_system;
static struct binaries *binaries;
static struct pipeline *pipeline;

/* body is the last batch that was delivered. spans has "START+SECONDS " for every batch so far. */
static struct buffer body_bytes, spans;
static struct document body;

/* Some tests map an ELF file without a build-id, which lies on a "slow disk": a read beyond
 * its headers blocks until the test clears disk_is_stalled. */
static int slow_fd;
static atomic_bool disk_is_stalled, sampler_read_the_contents;

static void open_batch(void *context, struct batch *batch)
{
    (void)context;
    ZSTD_DCtx *decompressor = ZSTD_createDCtx();
    struct error err;
    assert_true(wire_decompress(decompressor, cursor_over(batch->body.data, batch->body.size),
                                WIRE_MAX_BODY_BYTES, &body_bytes, &err));
    document_deinit(&body);
    body = (struct document){0};
    assert_true(document_parse(&body, body_bytes.data, body_bytes.size, &err));
    buffer_printf(&spans, "%d+%d ", (int)DOCUMENT_GET(int, &body, "start"),
                  (int)DOCUMENT_GET(int, &body, "seconds"));
    ZSTD_freeDCtx(decompressor);
    batch_destroy(batch);
}

/* Each test starts with a process that has just mapped its program. */
static void start_pipeline(void)
{
    pipeline = pipeline_create(&(struct pipeline_setup){
        .plan = &plan,
        .system = &fake_system,
        .binaries = binaries,
        .wall_offset_ns = START_S * NS_PER_S,
        .flush_interval_s = 10,
        .deliver = open_batch,
    });
    pipeline_add_metadata(pipeline, &(struct record){PERF_RECORD_COMM, PERF_RECORD_MISC_COMM_EXEC,
                                                     PID, PID, .comm = "app"});
    pipeline_add_metadata(pipeline,
                          &(struct record){PERF_RECORD_MMAP, 0, PID, PID,
                                           .mapping = {0x401000, 0x402000, 0x20,
                                                       .is_executable = true, .path = "/bin/app"}});
}

static int set_up(__attribute__((unused)) void **state)
{
    plan = (struct plan){string_copy("host"), string_copy("x86_64")};
    /* The register mask selects ax, bx, bp, sp and ip. */
    ARRAY_PUSH(plan.events, (struct plan_event){string_copy("cpu-clock"), WIRE_METHOD_DWARF,
                                                .attr.sample_regs_user = 0x1c3});
    fake_system = (struct system){0};
    slow_fd = -1;
    sampler_read_the_contents = false;
    binaries = binaries_create(true);
    start_pipeline();
    return 0;
}

static int tear_down(__attribute__((unused)) void **state)
{
    disk_is_stalled = false;
    pipeline_destroy(pipeline);
    binaries_destroy(binaries);
    file_close(&slow_fd);
    plan_deinit(&plan);
    document_deinit(&body);
    body = (struct document){0};
    buffer_deinit(&body_bytes);
    buffer_deinit(&spans);
    return 0;
}

static void add_sample(uint32_t pid, struct record_sample sample)
{
    sample.period = 5;
    pipeline_add_sample(pipeline, 0,
                        &(struct record){PERF_RECORD_SAMPLE, 0, pid, pid, 1, .sample = sample});
}

static void add_dwarf_sample(uint64_t ip, uint64_t user_pc)
{
    uint64_t registers[] = {SECRET, 3, SP + 16, SP, user_pc};
    uint64_t stack[] = {SECRET, 0x401010, SP + 24, 0};
    add_sample(PID, (struct record_sample){.ip = ip,
                                           .register_abi = PERF_SAMPLE_REGS_ABI_64,
                                           .registers = cursor_over(registers, sizeof registers),
                                           .stack = cursor_over(stack, sizeof stack)});
}

static void assert_column(const char *name, const uint64_t *expected, size_t count)
{
    struct cursor column = DOCUMENT_GET(bytes, &body, name);
    for (size_t i = 0; i < count; i++)
        assert_int_equal(cursor_varint(&column), expected[i]);
    assert_true(!column.failed && column.left == 0);
}

#define ASSERT_COLUMN(name, ...) \
    assert_column(name, (uint64_t[]){__VA_ARGS__}, COUNT_OF(((uint64_t[]){__VA_ARGS__})))

static bool body_has_secret(void)
{
    return memmem(body_bytes.data, body_bytes.size, &(uint64_t){SECRET}, sizeof(uint64_t));
}

TEST(a_sample_is_scrubbed_and_encoded_as_the_wire_format_says)
{
    add_dwarf_sample(0x401001, 0x401001);
    pipeline_flush(pipeline);
    ASSERT_COLUMN("addresses", 0, 0x21, 0, 0x30);
    ASSERT_COLUMN("heads", 0, 0, 0, 64 | 4 | 2, 6);
    ASSERT_COLUMN("chains", 0, 0);
    ASSERT_COLUMN("registers", 0, 1 << 3 | 1 << 6, 3 * 4 + 2, 32 * 4 + 1);
    ASSERT_COLUMN("stacks", 2 * (SP + 32), 32, 2, 1, 1 * 4 + 0, 0, 16 * 4 + 1);
    assert_false(body_has_secret());
}

TEST(a_raw_sample_keeps_all_registers_and_the_whole_stack)
{
    plan.keeps_raw_stacks = true;
    add_dwarf_sample(0x401001, 0x401001);
    pipeline_flush(pipeline);
    ASSERT_COLUMN("registers", 0, 1 | 1 << 3 | 1 << 6, 3, SECRET, 3 * 4 + 2, 32 * 4 + 1);
    assert_int_equal(DOCUMENT_GET(bytes, &body, "raw").left, 32);
    assert_true(body_has_secret());
}

TEST(a_walked_chain_is_cut_where_it_leaves_code)
{
    uint64_t chain[] = {
        PERF_CONTEXT_KERNEL, KERNEL_IP, PERF_CONTEXT_USER, 0x401001, 0x401002, SECRET, 0x401003};
    add_sample(PID,
               (struct record_sample){.ip = KERNEL_IP, .chain = cursor_over(chain, sizeof chain)});
    pipeline_flush(pipeline);
    ASSERT_COLUMN("addresses", 0, KERNEL_IP, 1, 0x21, 1, 0x22);
    ASSERT_COLUMN("chains", 0, 1, 0, 2, 1, 2);
}

TEST(a_sample_inside_exec_has_no_user_part_but_a_later_unmapped_pc_is_sent)
{
    add_dwarf_sample(KERNEL_IP, 0x999000);
    add_dwarf_sample(KERNEL_IP, 0x401001);
    add_dwarf_sample(KERNEL_IP, 0x999000);
    pipeline_flush(pipeline);
    ASSERT_COLUMN("heads", 0, 0, 0, 0, 6, 0, 0, 0, 70, 0, 0, 0, 0, 70, 0);
}

TEST(only_call_stack_branches_are_sent_and_a_user_chain_only_with_its_marker)
{
    struct perf_event_attr *attr = &plan.events.items[0].attr;
    uint64_t chain[] = {PERF_CONTEXT_USER}, branches[] = {0x401008, 0x401000, 0};
    struct record_sample sample = {
        .ip = 0x401001, .branch_hw_index = 6, .branches = cursor_over(branches, sizeof branches)};
    attr->sample_type = PERF_SAMPLE_BRANCH_STACK;
    add_sample(PID, sample);
    attr->branch_sample_type = PERF_SAMPLE_BRANCH_CALL_STACK;
    add_sample(PID, sample);
    add_sample(PID, (struct record_sample){.ip = 0x401001,
                                           .branch_hw_index = UINT64_MAX,
                                           .chain = cursor_over(chain, sizeof chain)});
    pipeline_flush(pipeline);
    ASSERT_COLUMN("heads", 0, 0, 0, 0, 6, 0, 0, 0, 16, 0, 0, 0, 0, 16 | 1, 0);
    ASSERT_COLUMN("branches", 1, 7, 1, 0, 0);
}

TEST(a_kernel_sp_gives_no_stack_and_guest_frames_are_left_out)
{
    uint64_t registers[] = {1, UINT64_MAX, 2, KERNEL_IP, 0x401001};
    uint64_t chain[] = {PERF_CONTEXT_HV,         0x401002, PERF_CONTEXT_GUEST_KERNEL, KERNEL_IP,
                        PERF_CONTEXT_GUEST_USER, 0x401003};
    add_sample(PID, (struct record_sample){.ip = 0x401001,
                                           .chain = cursor_over(chain, sizeof chain),
                                           .register_abi = PERF_SAMPLE_REGS_ABI_64,
                                           .registers = cursor_over(registers, sizeof registers)});
    pipeline_flush(pipeline);
    ASSERT_COLUMN("heads", 0, 0, 0, 64, 6);
    ASSERT_COLUMN("chains", 0, 0);
}

TEST(a_guests_ip_is_not_looked_up_in_the_process_that_runs_it)
{
    pipeline_add_sample(pipeline, 0,
                        &(struct record){PERF_RECORD_SAMPLE, PERF_RECORD_MISC_GUEST_USER, PID, PID,
                                         1, .sample.ip = 0x401001});
    pipeline_flush(pipeline);
    const msgpack_object *binary = document_item(&body, document_field(&body, "binaries"), 0);
    assert_int_equal(DOCUMENT_AT(uint, &body, binary, 0), CODE_UNKNOWN_KERNEL);
}

TEST(registers_that_read_minus_one_are_not_sent_even_raw)
{
    plan.keeps_raw_stacks = true;
    uint64_t registers[] = {UINT64_MAX, 3, UINT64_MAX, UINT64_MAX, 0x401001};
    add_sample(PID, (struct record_sample){.ip = 0x401001,
                                           .register_abi = PERF_SAMPLE_REGS_ABI_64,
                                           .registers = cursor_over(registers, sizeof registers)});
    pipeline_flush(pipeline);
    ASSERT_COLUMN("heads", 0, 0, 0, WIRE_SAMPLE_USER_PC | WIRE_SAMPLE_REGISTERS, 6);
    ASSERT_COLUMN("registers", 0, 1 << 3, 3 * 4 + 2);
}

TEST(only_the_pc_of_an_arm32_process_on_arm64_is_sent)
{
    string_replace(&plan.arch, "aarch64");
    plan.events.items[0].attr.sample_regs_user = arch_arm64.perf_dwarf_regs;
    pipeline_destroy(pipeline);
    start_pipeline();
    uint64_t registers[33] = {SECRET, [13] = 0xffd00000, [32] = 0x401001}, stack[] = {SECRET};
    add_sample(PID, (struct record_sample){.ip = KERNEL_IP,
                                           .register_abi = PERF_SAMPLE_REGS_ABI_32,
                                           .registers = cursor_over(registers, sizeof registers),
                                           .stack = cursor_over(stack, sizeof stack)});
    pipeline_flush(pipeline);
    ASSERT_COLUMN("heads", 0, 0, 0, WIRE_SAMPLE_32_BIT | WIRE_SAMPLE_USER_PC, 6);
    ASSERT_COLUMN("addresses", 0, KERNEL_IP, 1, 0x21);
    ASSERT_COLUMN("registers", 1 + 1);
}

TEST(totals_include_lost_samples_but_not_samples_without_a_process)
{
    add_sample(0, (struct record_sample){.ip = KERNEL_IP});
    add_dwarf_sample(0x401001, 0x401001);
    pipeline_add_lost(pipeline, 0, LOSS_RING_FULL, 4);
    pipeline_flush(pipeline);
    assert_int_equal(pipeline_totals(pipeline).samples, 5);
    assert_int_equal(pipeline_totals(pipeline).lost, 4);
    assert_int_equal(DOCUMENT_GET(uint, &body, "count"), 1);
    const msgpack_object *loss = document_item(&body, document_field(&body, "losses"), 0);
    assert_int_equal(DOCUMENT_AT(uint, &body, loss, 3), 4);
}

TEST(empty_batches_grow_longer_and_cover_every_second_once)
{
    for (uint64_t time_ns = 0; time_ns < 36 * NS_PER_S; time_ns += 200 * NS_PER_MS)
        pipeline_advance(pipeline, time_ns);
    assert_string_equal(buffer_string(&spans), "1000+1 1001+4 1005+10 1015+10 1025+10 ");
}

TEST(the_time_left_for_a_batch_runs_to_the_end_of_its_last_second)
{
    pipeline_advance(pipeline, 300 * NS_PER_MS);
    assert_int_equal(pipeline_batch_left_ms(pipeline), 700);
    pipeline_advance(pipeline, NS_PER_S);
    assert_int_equal(pipeline_batch_left_ms(pipeline), 4000);
}

TEST(a_step_of_the_wall_clock_starts_a_new_batch)
{
    pipeline_set_wall_offset(pipeline, 500 * NS_PER_S);
    add_dwarf_sample(0x401001, 0x401001);
    pipeline_flush(pipeline);
    assert_string_equal(buffer_string(&spans), "1000+1 500+1 ");
}

TEST(a_large_batch_is_sealed_early)
{
    while (spans.size == 0 && pipeline_totals(pipeline).samples < WIRE_MAX_SAMPLES)
        add_sample(PID, (struct record_sample){.ip = 0x401001});
    assert_int_equal(DOCUMENT_GET(uint, &body, "count"), pipeline_totals(pipeline).samples);
    assert_in_range(body_bytes.size, MIB, MIB + KIB);
}

/* Replaces libc's function for the whole test program. The main thread plays the sampler. */
/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
ssize_t pread(int fd, void *out, size_t size, off_t offset)
{
    if (disk_is_stalled && (size_t)offset >= 64 * KIB) {
        if (gettid() == getpid())
            sampler_read_the_contents = true;
        while (disk_is_stalled && gettid() != getpid())
            usleep(1000);
    }
    return syscall(SYS_pread64, fd, out, size, offset);
}

static int open_slow_file(struct system *system, uint32_t tid, const struct record_mapping *mapping,
                          file_check *check, void *context)
{
    (void)system, (void)tid, (void)mapping;
    return check(context, slow_fd) ? dup(slow_fd) : -1;
}

static bool is_always_running(struct system *system, uint32_t tid)
{
    (void)system, (void)tid;
    return true;
}

/* Restarts the pipeline on a live system, with a program of this size on the slow disk. Returns
 * the program's content hash. */
static struct binary_id start_on_slow_disk(off_t file_bytes)
{
    struct binary_id id;
    slow_fd = memfd_create("app", 0);
    assert_true(file_write_all(slow_fd, ELFMAG, SELFMAG) && ftruncate(slow_fd, file_bytes) == 0);
    assert_true(binary_id_of_elf(&id, slow_fd));
    pipeline_destroy(pipeline);
    fake_system = (struct system){.is_running = is_always_running, .open_mapped = open_slow_file};
    disk_is_stalled = true;
    start_pipeline();
    return id;
}

static void assert_first_binary(const struct binary_id *hash, bool has_hash_and_is_available)
{
    const msgpack_object *row = document_item(&body, document_field(&body, "binaries"), 0);
    struct binary_id id = DOCUMENT_AT(id, &body, row, 1);
    assert_int_equal(id.size, hash->size);
    assert_int_equal(binary_id_equal(&id, hash), has_hash_and_is_available);
    assert_int_equal(DOCUMENT_AT(bool, &body, row, 3), has_hash_and_is_available);
}

TEST(the_sampler_does_not_hash_even_a_small_file)
{
    struct binary_id hash = start_on_slow_disk(200 * KIB);
    add_dwarf_sample(0x401001, 0x401001);
    pipeline_advance(pipeline, NS_PER_S);
    assert_false(sampler_read_the_contents);
    assert_int_equal(spans.size, 0);

    disk_is_stalled = false;
    while (spans.size == 0)
        pipeline_advance(pipeline, NS_PER_S);
    assert_first_binary(&hash, true);
}

TEST(full_batches_wait_for_a_hash_while_the_sampler_goes_on)
{
    struct binary_id hash = start_on_slow_disk(5 * MIB);
    while (pipeline_totals(pipeline).samples < WIRE_MAX_SAMPLES)
        add_sample(PID, (struct record_sample){.ip = 0x401001});
    pipeline_set_wall_offset(pipeline, 500 * NS_PER_S);
    add_sample(PID, (struct record_sample){.ip = 0x401001});
    assert_int_equal(spans.size, 0);

    disk_is_stalled = false;
    pipeline_flush(pipeline);
    assert_string_equal(buffer_string(&spans), "1000+1 1000+1 500+1 ");
    assert_first_binary(&hash, true);
}

TEST(when_too_many_batches_wait_the_oldest_is_sent_with_a_made_up_id)
{
    struct binary_id hash = start_on_slow_disk(5 * MIB);
    while (spans.size == 0)
        add_sample(PID, (struct record_sample){.ip = 0x401001});
    assert_first_binary(&hash, false);
}

TEST(a_file_that_changes_while_it_is_hashed_is_not_offered)
{
    struct binary_id hash = start_on_slow_disk(200 * KIB);
    add_dwarf_sample(0x401001, 0x401001);
    assert_int_equal(ftruncate(slow_fd, 300 * KIB), 0);
    disk_is_stalled = false;
    pipeline_flush(pipeline);
    assert_first_binary(&hash, false);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(a_sample_is_scrubbed_and_encoded_as_the_wire_format_says),
        FIXTURE_TEST(a_raw_sample_keeps_all_registers_and_the_whole_stack),
        FIXTURE_TEST(a_walked_chain_is_cut_where_it_leaves_code),
        FIXTURE_TEST(a_sample_inside_exec_has_no_user_part_but_a_later_unmapped_pc_is_sent),
        FIXTURE_TEST(only_call_stack_branches_are_sent_and_a_user_chain_only_with_its_marker),
        FIXTURE_TEST(a_kernel_sp_gives_no_stack_and_guest_frames_are_left_out),
        FIXTURE_TEST(a_guests_ip_is_not_looked_up_in_the_process_that_runs_it),
        FIXTURE_TEST(registers_that_read_minus_one_are_not_sent_even_raw),
        FIXTURE_TEST(only_the_pc_of_an_arm32_process_on_arm64_is_sent),
        FIXTURE_TEST(totals_include_lost_samples_but_not_samples_without_a_process),
        FIXTURE_TEST(empty_batches_grow_longer_and_cover_every_second_once),
        FIXTURE_TEST(the_time_left_for_a_batch_runs_to_the_end_of_its_last_second),
        FIXTURE_TEST(a_step_of_the_wall_clock_starts_a_new_batch),
        FIXTURE_TEST(a_large_batch_is_sealed_early),
        FIXTURE_TEST(the_sampler_does_not_hash_even_a_small_file),
        FIXTURE_TEST(full_batches_wait_for_a_hash_while_the_sampler_goes_on),
        FIXTURE_TEST(when_too_many_batches_wait_the_oldest_is_sent_with_a_made_up_id),
        FIXTURE_TEST(a_file_that_changes_while_it_is_hashed_is_not_offered),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
