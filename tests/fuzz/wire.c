/* Fuzzes the collector's decoding. The input is read once as a stream of wire frames, and once as a
 * batch body, which is then unwound. */
#include "collector/unwind/resolver.h"
#include "shared/wire/boost.h"
#include "tests/fuzz/fuzz.h"

/* Replaces the inspector. Every frame takes 16 bytes. By its remainder modulo 16, an offset is an
 * outermost frame (0), has an ordinary rule (1 to 8), or has no rule. A function is 32 bytes long.
 */
bool inspector_describe_sites(struct inspector *inspector, const struct binary_record *binary,
                              struct site_query *query, struct error *err)
{
    (void)inspector, (void)binary, (void)err;
    struct unwind_rule rule = {.cfa = {16, RULE_REGISTER, arch_x86_64.sp}};
    if (query->function)
        *query->function = (struct function_code){{{query->sites.items[0].offset, 32}}, 1};
    query->rules.count = 0;
    ARRAY_PUSH(query->rules, rule);
    rule.return_address = (struct rule_value){-8, RULE_AT_CFA};
    ARRAY_PUSH(query->rules, rule);
    ARRAY_EACH (site, query->sites) {
        site->rule = site->offset % 16 > 8 ? -1 : site->offset % 16 != 0;
        site->function_start = site->call_target = site->offset / 32;
    }
    return true;
}

bool inspector_describe_jit_sites(struct inspector *inspector, struct jit_unwind_table table,
                                  struct site_query *query, struct error *err)
{
    (void)table;
    return inspector_describe_sites(inspector, NULL, query, err);
}

static void resolve(struct resolver *resolver, struct cursor body)
{
    SCOPED(decoded_batch) batch = {0};
    struct error err;
    if (!decoded_batch_parse(&batch, body, &err))
        return;
    const struct sample_batch *out = &batch.model;
    AUTO_FREE struct binary_snapshot *binaries =
        NEW_ARRAY(struct binary_snapshot, out->binaries.count);
    for (size_t i = 0; i < out->binaries.count; i++)
        binaries[i] = (struct binary_snapshot){.record.kind = out->binaries.items[i].kind,
                                               .version = i % 2 == 0};
    if (!resolver_run(resolver, &batch, binaries, &err))
        return;
    ARRAY_EACH (sample, out->samples)
        if (sample->stack >= out->stacks.count || out->stacks.items[sample->stack].depth == 0)
            abort();
    ARRAY_EACH (frame, out->stack_locations)
        if (*frame >= out->locations.count ||
            out->locations.items[*frame].binary >= out->binaries.count)
            abort();
}

/* A boost that is accepted must be accepted again when the agent repeats it in its answer. */
static void read_boost(struct document *message)
{
    SCOPED(boost) boost = {0};
    SCOPED(boost) repeated = {0};
    struct error err;
    struct boost_answer answer = boost_read_answer(message);
    if (!boost_read(&boost, message, &err))
        return;
    SCOPED_BUFFER payload = {0};
    boost_pack(&boost, &answer, &payload);
    SCOPED(document) again = {0};
    if (!document_parse(&again, payload.data, payload.size, &err) ||
        !boost_read(&repeated, &again, &err))
        abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct evbuffer *input = evbuffer_new();
    evbuffer_add(input, data, size);
    SCOPED(wire_frame) frame = {0};
    struct error err;
    while (wire_frame_read(input, WIRE_MAX_FRAME_BYTES, &frame, &err) == WIRE_FRAME_READY) {
        if (frame.type == WIRE_BOOST || frame.type == WIRE_BOOSTED)
            read_boost(&frame.message);
        SCOPED(decoded_batch) batch = {0};
        ZSTD_DCtx *zstd = ZSTD_createDCtx();
        if (batch_id_read(&frame.message, &(struct batch_id){0}))
            decoded_batch_decompress(&batch, zstd, DOCUMENT_GET(bytes, &frame.message, "body"),
                                     &err);
        ZSTD_freeDCtx(zstd);
    }
    evbuffer_free(input);

    /* In the second run, stacks can be stitched to the history that the first run has left. */
    struct resolver *resolver = resolver_create(NULL, MIB);
    resolve(resolver, cursor_over(data, size));
    resolve(resolver, cursor_over(data, size));
    resolver_destroy(resolver);
    return 0;
}
