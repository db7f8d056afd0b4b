#include "tests/unit/agent/testing.h"

#include <elf.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "agent/process/binaries.h"
#include "agent/uplink/uploads.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/wire/framing.h"

#define FILE_BYTES (600 * KIB)

static int file_fd;
static struct binaries *binaries;

static int open_test_file(struct system *system, uint32_t tid, const struct record_mapping *mapping,
                          file_check *check, void *context)
{
    (void)system, (void)tid, (void)mapping;
    return check(context, file_fd) ? dup(file_fd) : -1;
}

static struct binary *map_file(struct record_mapping mapping)
{
    mapping.path = "/bin/app";
    return binaries_for_mapping(binaries, &(struct system){.open_mapped = open_test_file}, 1,
                                &mapping, &(uint64_t){0});
}

static bool is_always_running(struct system *system, uint32_t tid)
{
    (void)system, (void)tid;
    return true;
}

static struct binary *map_live_file(void)
{
    struct system live = {.is_running = is_always_running, .open_mapped = open_test_file};
    return binaries_for_mapping(binaries, &live, 1, &(struct record_mapping){.path = "/a"},
                                &(uint64_t){0});
}

static int create_test_file(void)
{
    file_fd = memfd_create("test", 0);
    return !file_write_all(file_fd, ELFMAG, SELFMAG) || ftruncate(file_fd, FILE_BYTES);
}

static int set_up(__attribute__((unused)) void **state)
{
    binaries = binaries_create(true);
    return create_test_file();
}

static int tear_down(__attribute__((unused)) void **state)
{
    binaries_destroy(binaries);
    return close(file_fd);
}

TEST(a_file_with_another_build_id_is_not_offered)
{
    assert_false(
        binaries_announce(binaries, map_file((struct record_mapping){.build_id = {2, {1, 2}}})));
    assert_true(binaries_announce(binaries, map_file((struct record_mapping){0})));
}

TEST(a_file_that_is_not_elf_counts_as_generated_code)
{
    assert_int_equal(pwrite(file_fd, "data", 4, 0), 4);
    assert_null(map_file((struct record_mapping){0}));
}

TEST(a_binary_is_kept_while_held_and_for_a_while_after)
{
    struct binary *binary = map_file((struct record_mapping){0});
    struct binary_id id = binary->id;
    binaries_announce(binaries, binary);
    binaries_expire(binaries, 1);
    binaries_expire(binaries, 100000);
    binary_release(binary);
    binaries_expire(binaries, 200000);
    binaries_expire(binaries, 201000);
    assert_ptr_equal(binaries_find_announced(binaries, &id), binary);
    binary_release(binary);
    binaries_expire(binaries, 300000);
    assert_null(binaries_find_announced(binaries, &id));
}

/* Requests a binary twice. Appends the uploaded bytes to contents, and returns the type of the last
 * wire frame. */
static unsigned upload(const struct binary_id *id, struct buffer *contents)
{
    struct uploads *uploads = uploads_create(binaries);
    struct evbuffer *wire = evbuffer_new();
    ZSTD_DCtx *decompressor = ZSTD_createDCtx();
    uploads_request(uploads, id, wire);
    uploads_request(uploads, id, wire);
    while (uploads_write_next(uploads, wire))
        continue;
    SCOPED(wire_frame) frame = {0};
    SCOPED_BUFFER chunk = {0};
    struct error err;
    while (wire_frame_read(wire, WIRE_MAX_FRAME_BYTES, &frame, &err) == WIRE_FRAME_READY &&
           frame.type == WIRE_CHUNK) {
        assert_int_equal(DOCUMENT_GET(uint, &frame.message, "offset"), contents->size);
        assert_true(wire_decompress(decompressor, DOCUMENT_GET(bytes, &frame.message, "data"),
                                    WIRE_MAX_CHUNK_BYTES, &chunk, &err));
        buffer_append(contents, chunk.data, chunk.size);
        assert_int_equal(DOCUMENT_GET(bool, &frame.message, "last"), contents->size == FILE_BYTES);
    }
    assert_int_equal(uploads_pending(uploads), frame.type == WIRE_CHUNK);
    uploads_received(uploads, id, "");
    assert_int_equal(uploads_pending(uploads), 0);
    ZSTD_freeDCtx(decompressor);
    evbuffer_free(wire);
    uploads_destroy(uploads);
    return frame.type;
}

TEST(a_binary_is_uploaded_only_after_it_was_announced_and_once)
{
    struct binary *binary = map_file((struct record_mapping){0});
    SCOPED_BUFFER contents = {0};
    assert_int_equal(upload(&binary->id, &contents), WIRE_UNAVAILABLE);
    binaries_announce(binaries, binary);
    assert_int_equal(upload(&binary->id, &contents), WIRE_CHUNK);
    assert_int_equal(contents.size, FILE_BYTES);
    assert_memory_equal(contents.data, ELFMAG, SELFMAG);
}

TEST(of_two_hashed_copies_the_intact_one_is_uploaded)
{
    int first_fd = file_fd;
    struct binary *copies[2];
    for (size_t i = 0; i < COUNT_OF(copies); i++) {
        if (i > 0)
            assert_int_equal(create_test_file(), 0);
        copies[i] = map_live_file();
        binaries_wait_for_hash(binaries, copies[i], clock_monotonic_ms() + 600000);
        assert_true(binaries_announce(binaries, copies[i]));
    }
    assert_true(binary_id_equal(&copies[0]->id, &copies[1]->id));
    assert_int_equal(pwrite(first_fd, "other", 5, FILE_BYTES), 5);
    assert_ptr_equal(binaries_find_announced(binaries, &copies[0]->id), copies[1]);
    close(first_fd);
}

/* Makes the file a program with a build-id that is too large to be hashed when it is mapped. */
static void write_large_program(void)
{
    AUTO_CLOSE self = open("/proc/self/exe", O_RDONLY | O_CLOEXEC);
    assert_int_equal(lseek(file_fd, 0, SEEK_SET), 0);
    while (sendfile(file_fd, self, NULL, MIB) > 0)
        continue;
    assert_int_equal(ftruncate(file_fd, lseek(file_fd, 0, SEEK_CUR) + MIB), 0);
}

TEST(a_build_id_does_not_go_out_alone_while_its_file_awaits_hashing)
{
    write_large_program();
    struct binary *binary = map_live_file();
    assert_int_equal(binary->id_state, BINARY_ID_HASHING);
    uint64_t early = binary_current_id(binary).fingerprint;
    assert_int_not_equal(early, 0);

    binaries_announce(binaries, binary);
    binaries_wait_for_hash(binaries, binary, clock_monotonic_ms() + 600000);
    struct binary_id id = binary_current_id(binary);
    assert_int_not_equal(id.fingerprint, early);
    assert_ptr_equal(binaries_find_announced(binaries, &id), binary);
}

TEST(a_failed_hash_is_retried_as_soon_as_the_file_is_mapped_again)
{
    write_large_program();
    struct binary *binary = map_live_file();
    binaries_announce(binaries, binary);
    binaries_wait_for_hash(binaries, binary, clock_monotonic_ms() + 600000);
    binary->id_state = BINARY_ID_HASH_FAILED;

    assert_ptr_equal(map_live_file(), binary);
    binaries_wait_for_hash(binaries, binary, clock_monotonic_ms() + 120000);
    assert_int_equal(binary->id_state, BINARY_ID_FINAL);
}

TEST(an_overwritten_file_is_not_uploaded)
{
    struct binary *binary = map_file((struct record_mapping){0});
    binaries_announce(binaries, binary);
    assert_int_equal(pwrite(file_fd, "secret", 6, FILE_BYTES), 6);
    SCOPED_BUFFER contents = {0};
    assert_int_equal(upload(&binary->id, &contents), WIRE_UNAVAILABLE);
    assert_int_equal(contents.size, 0);
}

TEST(an_agent_that_uploads_nothing_can_read_a_file_after_hashing_it)
{
    binaries_destroy(binaries);
    binaries = binaries_create(false);
    close(file_fd);
    file_fd = open("/proc/self/exe", O_RDONLY | O_CLOEXEC);
    struct system live = {.is_running = is_always_running, .open_mapped = open_test_file};
    struct record_mapping mapping = {.path = "/proc/self/exe"};
    /* The second time, the hash is in the cache, although the binary has expired. */
    for (int i = 0; i < 2; i++) {
        struct binary *binary =
            binaries_for_mapping(binaries, &live, (uint32_t)getpid(), &mapping, &(uint64_t){0});
        binaries_wait_for_hash(binaries, binary, clock_monotonic_ms() + 120000);
        SCOPED(file_part) file = binaries_open(binaries, binary, &(struct error){0});
        assert_true(file.fd >= 0);
        assert_false(binaries_announce(binaries, binary));
        binary_release(binary);
        binaries_expire(binaries, 1);
        binaries_expire(binaries, 100000);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(a_file_with_another_build_id_is_not_offered),
        FIXTURE_TEST(a_file_that_is_not_elf_counts_as_generated_code),
        FIXTURE_TEST(a_binary_is_kept_while_held_and_for_a_while_after),
        FIXTURE_TEST(a_binary_is_uploaded_only_after_it_was_announced_and_once),
        FIXTURE_TEST(of_two_hashed_copies_the_intact_one_is_uploaded),
        FIXTURE_TEST(a_build_id_does_not_go_out_alone_while_its_file_awaits_hashing),
        FIXTURE_TEST(a_failed_hash_is_retried_as_soon_as_the_file_is_mapped_again),
        FIXTURE_TEST(an_overwritten_file_is_not_uploaded),
        FIXTURE_TEST(an_agent_that_uploads_nothing_can_read_a_file_after_hashing_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
