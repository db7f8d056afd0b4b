#include "shared/wire/framing.h"
#include "tests/unit/shared/check.h"

static struct error err;

TEST(a_frame_is_ready_only_with_its_last_byte)
{
    struct batch_id sent = {wire_uuid_random(), 7}, got;
    SCOPED_BUFFER payload = {0};
    pack_map(&payload, 2);
    batch_id_pack(&payload, &sent);
    struct evbuffer *wire = evbuffer_new(), *input = evbuffer_new();
    SCOPED(wire_frame) frame = {0};
    for (unsigned type = WIRE_BATCH; type <= WIRE_ACK; type++) {
        wire_frame_write(wire, type, &payload);
        while (evbuffer_get_length(wire) > 0) {
            assert_int_equal(wire_frame_read(input, payload.size, &frame, &err),
                             WIRE_FRAME_INCOMPLETE);
            evbuffer_remove_buffer(wire, input, 1);
        }
        assert_int_equal(wire_frame_read(input, payload.size, &frame, &err), WIRE_FRAME_READY);
        assert_int_equal(frame.type, type);
        assert_true(batch_id_read(&frame.message, &got));
        assert_memory_equal(&got, &sent, sizeof got);
    }
    evbuffer_free(wire);
    evbuffer_free(input);
}

TEST(a_bad_header_is_refused_before_its_payload_comes)
{
    const char *headers[][2] = {
        {"GET / HT", "not the farstack protocol"}, {"\x16\3\1\2\0\1\0\1", "TLS"},
        {"FS\2\1\0\0\0\1", "version 2"},           {"FS\0\1\0\0\0\1", "version 0"},
        {"FS\1\1\0\0\1\1", "257 bytes"},           {"FS\1\1\0\0\0\0", "malformed"},
    };
    for (size_t i = 0; i < COUNT_OF(headers); i++) {
        SCOPED(wire_frame) frame = {0};
        struct evbuffer *input = evbuffer_new();
        evbuffer_add(input, headers[i][0], WIRE_HEADER_BYTES);
        assert_int_equal(wire_frame_read(input, 256, &frame, &err), WIRE_FRAME_BAD);
        assert_contains(err.text, headers[i][1]);
        evbuffer_free(input);
    }
}

static bool decompresses(const struct buffer *packed, size_t size, size_t limit, struct buffer *out)
{
    ZSTD_DCtx *context = ZSTD_createDCtx();
    bool done = wire_decompress(context, cursor_over(packed->data, size), limit, out, &err);
    ZSTD_freeDCtx(context);
    return done;
}

TEST(compressed_data_comes_back_only_whole_undamaged_and_within_the_limit)
{
    SCOPED_BUFFER text = {0};
    SCOPED_BUFFER packed = {0};
    SCOPED_BUFFER out = {0};
    for (int i = 0; i < 100; i++)
        buffer_printf(&text, "line %d\n", i);
    ZSTD_CCtx *context = ZSTD_createCCtx();
    wire_compress(context, text.data, text.size, 3, &packed);
    ZSTD_freeCCtx(context);

    for (size_t size = 0; size < packed.size; size++)
        assert_false(decompresses(&packed, size, text.size, &out));
    assert_false(decompresses(&packed, packed.size, text.size - 1, &out));
    assert_contains(err.text, "limit");
    assert_true(decompresses(&packed, packed.size, text.size, &out));
    assert_string_equal(buffer_string(&out), buffer_string(&text));
    packed.data[packed.size / 2] ^= 1;
    assert_false(decompresses(&packed, packed.size, text.size, &out));
}

TEST(a_run_id_has_exactly_sixteen_bytes)
{
    const uint8_t bytes[WIRE_UUID_BYTES + 1] = {0};
    for (size_t size = 0; size <= sizeof bytes; size++) {
        SCOPED_BUFFER out = {0};
        pack_map(&out, 1);
        pack_bytes_field(&out, "run", bytes, size);
        SCOPED(document) doc = {0};
        assert_true(document_parse(&doc, out.data, out.size, &err));
        assert_int_equal(batch_id_read(&doc, &(struct batch_id){0}), size == WIRE_UUID_BYTES);
    }
}

int main(void)
{
    return RUN_TESTS(
        cmocka_unit_test(a_frame_is_ready_only_with_its_last_byte),
        cmocka_unit_test(a_bad_header_is_refused_before_its_payload_comes),
        cmocka_unit_test(compressed_data_comes_back_only_whole_undamaged_and_within_the_limit),
        cmocka_unit_test(a_run_id_has_exactly_sixteen_bytes));
}
