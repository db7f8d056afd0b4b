#include "tests/unit/agent/testing.h"

#include <glob.h>
#include <unistd.h>

#include "agent/uplink/spool.h"
#include "shared/base/files.h"
#include "shared/wire/framing.h"

#define BLOCK_BYTES (4 * KIB)

static const struct wire_uuid first_store = {{1}}, second_store = {{2}};
static char directory[64];

static int make_directory(void **state)
{
    (void)state;
    strcpy(directory, "/tmp/spool-test-XXXXXX");
    return mkdtemp(directory) ? 0 : -1;
}

static bool remove_file(void *context, const char *path)
{
    (void)context;
    return unlink(path) == 0;
}

static int remove_directory(void **state)
{
    (void)state;
    file_walk(directory, remove_file, NULL);
    return rmdir(directory);
}

static struct spool *open_spool(size_t max_bytes)
{
    struct spool *spool = spool_create(max_bytes);
    struct error err;
    assert_true(spool_use_directory(spool, directory, NULL, &err));
    return spool;
}

static char *path_of_batch(size_t index)
{
    AUTO_FREE char *pattern = string_format("%s/*.batch", directory);
    glob_t found;
    assert_int_equal(glob(pattern, 0, NULL, &found), 0);
    assert_in_range(index, 0, found.gl_pathc - 1);
    char *path = string_copy(found.gl_pathv[index]);
    globfree(&found);
    return path;
}

/* Adds a batch with a body of 1000 bytes, which starts with the number of samples. */
static void add(struct spool *spool, uint64_t samples, uint64_t lost)
{
    struct batch *batch = NEW(struct batch);
    buffer_append(&batch->body, (uint64_t[125]){samples}, 1000);
    pack_string_field(&batch->plan, "host", "h");
    batch->plan_keys = 1;
    batch->sample_count = samples;
    ARRAY_PUSH(batch->samples_by_event, samples);
    losses_add(&batch->losses, (struct loss){0, LOSS_RING_FULL, 0, lost});
    spool_add(spool, batch);
    spool_flush(spool);
}

struct sent {
    struct batch_id id;
    uint64_t samples;
    uint64_t lost[LOSS_SPOOL_DAMAGED + 1];
};

static struct sent send_next(struct spool *spool, const struct wire_uuid *store)
{
    struct sent sent = {0};
    SCOPED_BUFFER body = {0};
    assert_true(spool_next(spool, store, &sent.id, &(int64_t){0}, &body));
    if (body.size == 1000) {
        memcpy(&sent.samples, body.data, sizeof sent.samples);
        return sent;
    }
    SCOPED_BUFFER packed = {0};
    SCOPED(document) doc = {0};
    struct error err;
    ZSTD_DCtx *context = ZSTD_createDCtx();
    assert_true(wire_decompress(context, cursor_over(body.data, body.size), MIB, &packed, &err));
    ZSTD_freeDCtx(context);
    assert_true(document_parse(&doc, packed.data, packed.size, &err));
    const msgpack_object *row;
    for (size_t i = 0; (row = document_item(&doc, document_field(&doc, "losses"), i)); i++)
        sent.lost[loss_reason_by_name(DOCUMENT_AT(string, &doc, row, 2))] +=
            DOCUMENT_AT(uint, &doc, row, 3);
    return sent;
}

static bool has_next(struct spool *spool, const struct wire_uuid *store)
{
    SCOPED_BUFFER body = {0};
    return spool_next(spool, store, &(struct batch_id){0}, &(int64_t){0}, &body);
}

TEST(a_full_spool_merges_the_oldest_unsent_batches_into_one_tombstone)
{
    OWNED(spool) spool = spool_create(3500);
    add(spool, 1, 0);
    send_next(spool, &first_store);
    spool_rewind(spool);
    for (int i = 0; i < 100; i++)
        add(spool, 20, 5);

    assert_int_equal(spool_status(spool).batches, 4);
    assert_int_equal(spool_status(spool).dropped_samples, 98 * 20);
    assert_int_equal(send_next(spool, &first_store).samples, 1);
    struct sent tombstone = send_next(spool, &first_store);
    assert_int_equal(tombstone.id.sequence, 2);
    assert_int_equal(tombstone.lost[LOSS_SPOOL_FULL], 98 * 20);
    assert_int_equal(tombstone.lost[LOSS_RING_FULL], 98 * 5);
}

TEST(a_dropped_batch_that_was_stored_after_all_is_no_loss)
{
    OWNED(spool) spool = spool_create(1500);
    add(spool, 7, 0);
    struct sent original = send_next(spool, &first_store);
    spool_rewind(spool);
    add(spool, 9, 0);
    struct sent tombstone = send_next(spool, &first_store);
    assert_memory_equal(&tombstone.id, &original.id, sizeof original.id);
    assert_int_equal(tombstone.lost[LOSS_SPOOL_FULL], 7);
    assert_true(spool_acknowledge(spool, &original.id, WIRE_ACK_DUPLICATE));
    assert_int_equal(spool_status(spool).dropped_samples, 0);
}

TEST(an_unacknowledged_batch_is_resent_only_to_the_same_store_even_after_a_restart)
{
    OWNED(spool) spool = open_spool(MIB);
    add(spool, 7, 0);
    struct sent sent = send_next(spool, &first_store);
    assert_false(has_next(spool, &first_store));
    spool_destroy(spool);
    spool = open_spool(MIB);
    assert_false(has_next(spool, &second_store));
    assert_false(spool_acknowledge(spool, &sent.id, WIRE_ACK_STORED));
    assert_int_equal(send_next(spool, &first_store).samples, 7);
    assert_true(spool_acknowledge(spool, &sent.id, WIRE_ACK_STORED));
    assert_false(spool_acknowledge(spool, &sent.id, WIRE_ACK_STORED));
    assert_int_equal(spool_status(spool).batches, 0);
}

TEST(a_refused_batch_is_counted_and_a_refused_count_is_not_sent_again)
{
    OWNED(spool) spool = spool_create(MIB);
    add(spool, 7, 0);
    struct sent sent = send_next(spool, &first_store);
    spool_acknowledge(spool, &sent.id, WIRE_ACK_REFUSED);
    assert_int_equal(send_next(spool, &first_store).lost[LOSS_REFUSED], 7);
    assert_true(spool_acknowledge(spool, &sent.id, WIRE_ACK_REFUSED));
    assert_false(has_next(spool, &first_store));
    assert_int_equal(spool_status(spool).refused_tombstones, 1);
}

TEST(a_batch_whose_store_stays_away_is_counted_at_another)
{
    OWNED(spool) spool = open_spool(MIB);
    add(spool, 9, 0);
    send_next(spool, &first_store);
    spool_rewind(spool);
    assert_int_equal(spool_expire_stranded(spool, &first_store, 1, 500), 0);
    assert_int_equal(spool_expire_stranded(spool, &second_store, 1000, 500), 1);
    assert_int_equal(spool_expire_stranded(spool, &second_store, 1499, 500), 1);
    assert_int_equal(spool_expire_stranded(spool, &second_store, 1500, 500), 0);
    assert_int_equal(send_next(spool, &second_store).lost[LOSS_STORE_GONE], 9);
}

TEST(a_file_left_over_from_a_merge_is_not_counted_twice)
{
    OWNED(spool) spool = open_spool(3 * BLOCK_BYTES);
    for (uint64_t samples = 1; samples <= 4; samples *= 2)
        add(spool, samples, 0);
    AUTO_FREE char *path = path_of_batch(1);
    SCOPED_BUFFER file = {0};
    struct error err;
    assert_true(file_read(path, MIB, &file, &err));
    add(spool, 8, 0);
    spool_destroy(spool);
    assert_true(file_write_durably(path, file.data, file.size, &err));

    spool = open_spool(3 * BLOCK_BYTES);
    assert_int_equal(send_next(spool, &first_store).lost[LOSS_SPOOL_FULL], 1 + 2);
    assert_int_equal(send_next(spool, &first_store).samples, 4);
    assert_int_equal(send_next(spool, &first_store).samples, 8);
    assert_false(has_next(spool, &first_store));
}

TEST(a_truncated_file_is_counted_or_deleted_and_never_sent)
{
    OWNED(spool) spool = open_spool(MIB);
    add(spool, 7, 0);
    spool_destroy(TAKE(spool));
    AUTO_FREE char *path = path_of_batch(0);
    SCOPED_BUFFER file = {0};
    struct error err;
    assert_true(file_read(path, MIB, &file, &err));
    for (size_t size = 0; size < file.size; size += 23) {
        assert_true(file_write_durably(path, file.data, size, &err));
        spool = open_spool(MIB);
        if (size >= file.size - 1000) {
            struct sent sent = send_next(spool, &first_store);
            assert_int_equal(sent.lost[LOSS_SPOOL_DAMAGED], 7);
            spool_acknowledge(spool, &sent.id, WIRE_ACK_STORED);
        }
        assert_false(has_next(spool, &first_store));
        spool_destroy(TAKE(spool));
    }
}

/* The keys are those of docs/spool.md. Renaming one would break the files of earlier releases. */
TEST(the_ledger_has_the_documented_keys)
{
    static const char *const keys[] = {
        "run",     "sequence",     "start",     "samples",      "losses",           "binaries",
        "profile", "profile_keys", "tombstone", "absorbed_run", "absorbed_sequence"};
    OWNED(spool) spool = open_spool(MIB);
    add(spool, 7, 0);
    AUTO_FREE char *path = path_of_batch(0);
    SCOPED_BUFFER file = {0};
    SCOPED(document) ledger = {0};
    struct error err;
    assert_true(file_read(path, MIB, &file, &err));
    const size_t header_bytes = 32, body_bytes = 1000;
    assert_true(document_parse(&ledger, file.data + header_bytes,
                               file.size - header_bytes - body_bytes, &err));
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (!document_field(&ledger, keys[i]))
            fail_msg("the ledger has no key '%s'", keys[i]);
}

#define ON_DISK(test) cmocka_unit_test_setup_teardown(test, make_directory, remove_directory)

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_full_spool_merges_the_oldest_unsent_batches_into_one_tombstone),
        cmocka_unit_test(a_dropped_batch_that_was_stored_after_all_is_no_loss),
        cmocka_unit_test(a_refused_batch_is_counted_and_a_refused_count_is_not_sent_again),
        ON_DISK(an_unacknowledged_batch_is_resent_only_to_the_same_store_even_after_a_restart),
        ON_DISK(a_batch_whose_store_stays_away_is_counted_at_another),
        ON_DISK(a_file_left_over_from_a_merge_is_not_counted_twice),
        ON_DISK(a_truncated_file_is_counted_or_deleted_and_never_sent),
        ON_DISK(the_ledger_has_the_documented_keys),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
