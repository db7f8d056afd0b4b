#include "agent/uplink/spool_file.h"

#include <xxhash.h>

#include "shared/base/files.h"
#include "shared/wire/framing.h"

#define MAGIC "FSSPOOL"

enum {
    VERSION = 1
};

/* Little-endian, like every machine that the agent runs on. */
struct header {
    char magic[sizeof MAGIC - 1];
    uint8_t version;
    uint32_t ledger_bytes, body_bytes;
    uint64_t ledger_hash, body_hash;
};

static void pack_announced(struct buffer *out, const struct batch *batch)
{
    AUTO_FREE ARRAY(const struct binary *) announced = {0};
    ARRAY_EACH (binary, batch->binaries)
        if (binary_was_announced(*binary) && code_kind_has((*binary)->kind, CODE_HAS_BUILD_ID))
            ARRAY_PUSH(announced, *binary);
    pack_string(out, "binaries");
    pack_array(out, announced.count);
    ARRAY_EACH (binary, announced) {
        pack_array(out, 3);
        pack_uint(out, (*binary)->kind);
        pack_bytes(out, (*binary)->id.bytes, (*binary)->id.size);
        pack_bytes(out, (*binary)->name, strlen((*binary)->name));
    }
}

static void pack_ledger(struct buffer *out, const struct batch *batch)
{
    pack_map(out, 11);
    batch_id_pack(out, &batch->id);
    pack_bool_field(out, "tombstone", batch->is_tombstone);
    pack_bytes_field(out, "absorbed_run", &batch->absorbed.run, sizeof batch->absorbed.run);
    pack_uint_field(out, "absorbed_sequence", batch->absorbed.sequence);
    pack_int_field(out, "start", batch->start_s);
    pack_uint_field(out, "plan_keys", batch->plan_keys);
    pack_bytes_field(out, "profile", batch->plan.data, batch->plan.size);
    pack_string(out, "samples");
    pack_array(out, batch->samples_by_event.count);
    ARRAY_EACH (count, batch->samples_by_event)
        pack_uint(out, *count);
    losses_pack(&batch->losses, out);
    pack_announced(out, batch);
}

void spool_file_encode(const struct batch *batch, struct buffer *out)
{
    SCOPED_BUFFER ledger = {0};
    pack_ledger(&ledger, batch);
    struct header header = {
        .version = VERSION,
        .ledger_bytes = (uint32_t)ledger.size,
        .body_bytes = (uint32_t)batch->body.size,
        .ledger_hash = XXH3_64bits(ledger.data, ledger.size),
        .body_hash = XXH3_64bits(batch->body.data, batch->body.size),
    };
    memcpy(header.magic, MAGIC, sizeof header.magic);
    buffer_append(out, &header, sizeof header);
    buffer_append(out, ledger.data, ledger.size);
    buffer_append(out, batch->body.data, batch->body.size);
}

static bool read_header(int fd, struct header *header, struct error *err)
{
    if (!file_read_at(fd, header, sizeof *header, 0) ||
        memcmp(header->magic, MAGIC, sizeof header->magic) != 0 || header->version == 0)
        return error_set(err, ERROR_INPUT, "its header is damaged");
    return header->version == VERSION ||
           error_set(err, ERROR_USAGE, "it has format %u, which needs a later farstack-agent",
                     header->version);
}

static bool read_part(int fd, uint64_t offset, uint32_t size, uint64_t hash, struct buffer *out,
                      struct error *err)
{
    out->size = 0;
    if (size > WIRE_MAX_FRAME_BYTES || !file_read_at(fd, buffer_reserve(out, size), size, offset))
        return error_set(err, ERROR_INPUT, "it is cut short or unreadable");
    out->size = size;
    return XXH3_64bits(out->data, size) == hash ||
           error_set(err, ERROR_INPUT, "its checksum is wrong");
}

static void read_counts(struct document *doc, struct batch *batch)
{
    const msgpack_object *samples = document_field(doc, "samples"), *row;
    for (size_t i = 0; i < document_length(doc, samples); i++) {
        uint64_t count = DOCUMENT_AT(uint, doc, samples, i);
        ARRAY_PUSH(batch->samples_by_event, count);
        batch->sample_count += count;
    }
    const msgpack_object *losses = document_field(doc, "losses");
    for (size_t i = 0; (row = document_item(doc, losses, i)); i++)
        losses_add(&batch->losses,
                   (struct loss){(uint32_t)DOCUMENT_AT(uint, doc, row, 0),
                                 loss_reason_by_name(DOCUMENT_AT(string, doc, row, 2)),
                                 DOCUMENT_AT(int, doc, row, 1), DOCUMENT_AT(uint, doc, row, 3)});
}

static void read_announced(struct document *doc, struct batch *batch, struct binaries *binaries)
{
    const msgpack_object *table = document_field(doc, "binaries"), *row;
    for (size_t i = 0; (row = document_item(doc, table, i)); i++) {
        uint64_t kind = DOCUMENT_AT(uint, doc, row, 0);
        struct binary_id id = DOCUMENT_AT(id, doc, row, 1);
        struct cursor name = DOCUMENT_AT(bytes, doc, row, 2);
        if (kind >= CODE_KIND_COUNT || !code_kind_has(kind, CODE_HAS_BUILD_ID) || name.left == 0)
            continue;
        AUTO_FREE char *path = string_copy_n((const char *)name.at, name.left);
        ARRAY_PUSH(batch->binaries,
                   binaries_for_earlier_run(binaries, (enum code_kind)kind, &id, path));
    }
}

struct batch *spool_file_read_ledger(int fd, struct binaries *binaries, struct error *err)
{
    struct header header;
    SCOPED_BUFFER ledger = {0};
    SCOPED(document) doc = {0};
    if (!read_header(fd, &header, err) ||
        !read_part(fd, sizeof header, header.ledger_bytes, header.ledger_hash, &ledger, err) ||
        !document_parse(&doc, ledger.data, ledger.size, err))
        return NULL;

    OWNED(batch) batch = NEW(struct batch);
    batch->is_tombstone = DOCUMENT_GET(bool, &doc, "tombstone");
    wire_uuid_read(&doc, "absorbed_run", &batch->absorbed.run);
    batch->absorbed.sequence = DOCUMENT_GET(uint, &doc, "absorbed_sequence");
    batch->start_s = DOCUMENT_GET(int, &doc, "start");
    batch->plan_keys = DOCUMENT_GET(uint, &doc, "plan_keys");
    struct cursor plan = DOCUMENT_GET(bytes, &doc, "profile");
    buffer_append(&batch->plan, plan.at, plan.left);
    read_counts(&doc, batch);
    read_announced(&doc, batch, binaries);
    if (batch_id_read(&doc, &batch->id) && !doc.mistyped)
        return TAKE(batch);
    error_set(err, ERROR_INPUT, "its ledger is malformed");
    return NULL;
}

bool spool_file_read_body(int fd, struct buffer *body, struct error *err)
{
    struct header header;
    return read_header(fd, &header, err) &&
           read_part(fd, sizeof header + (uint64_t)header.ledger_bytes, header.body_bytes,
                     header.body_hash, body, err);
}
