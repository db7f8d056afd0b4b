#include "collector/query/export/flame_json.h"

#include <math.h>

#include "collector/profile/uncertainty.h"
#include "shared/base/buffer.h"

static json_t *describe_frame(const struct flame_node *node)
{
    static const char *const kinds[] = {
        [FLAME_USER] = "user",       [FLAME_KERNEL] = "kernel", [FLAME_JIT] = "jit",
        [FLAME_RUNTIME] = "runtime", [FLAME_ALL] = "all",       [FLAME_INCOMPLETE] = "incomplete"};
    return json_pack("{ss ss ss sb ss* ss* so*}", "name", node->name, "module", node->module,
                     "kind", kinds[node->kind], "inlined", node->is_inlined, "language",
                     language_name(node->language), "file", *node->file ? node->file : NULL,
                     "has_other_modules", node->has_other_modules ? json_true() : NULL);
}

json_t *flame_json_frames(const struct flame *flame, uint64_t *numbers)
{
    SCOPED(map) known = {0};
    json_t *frames = json_array();
    ARRAY_EACH (node, flame->nodes) {
        uint64_t looks = (uint64_t)node->key << 2 | node->has_other_modules << 1 | node->is_inlined;
        uint64_t *number = map_slot(&known, map_key_extend(map_key_of_string(node->module), looks));
        if (*number == 0) {
            *number = known.count;
            json_array_append_new(frames, describe_frame(node));
        }
        *numbers++ = *number - 1;
    }
    return frames;
}

static void write_array(const char *name, const uint64_t *values, size_t count, FILE *out)
{
    SCOPED_BUFFER text = {0};
    for (size_t i = 0; i < count; i++) {
        if (i > 0)
            buffer_append_byte(&text, ',');
        buffer_append_decimal(&text, values[i]);
    }
    fprintf(out, ",\n\"%s\":[%s]", name, buffer_string(&text));
}

#define WRITE_MEMBER(name, member)                          \
    do {                                                    \
        for (size_t i = 0; i < flame->nodes.count; i++)     \
            values[i] = flame->nodes.items[i].member;       \
        write_array(name, values, flame->nodes.count, out); \
    } while (0)

/* Writes the error of each node's weight in a thinned profile. `values` is scratch space. */
static void write_errors(const struct flame *flame, const struct profile *profile, bool is_base,
                         uint64_t *values, FILE *out)
{
    for (size_t i = 0; i < flame->nodes.count; i++) {
        const struct flame_node *node = &flame->nodes.items[i];
        double error = uncertainty_error(
            uncertainty_of(profile, NULL, is_base ? node->base_variance : node->variance));
        values[i] = (uint64_t)fmin(ceil(error), 0x1p63);
    }
    write_array(is_base ? "base_weight_error" : "weight_error", values, flame->nodes.count, out);
    fprintf(out, ",\n\"%svariance_per_weight\":%.6g", is_base ? "base_" : "",
            uncertainty_of(profile, NULL, 0).variance_per_weight);
}

void flame_json_write(const struct flame *flame, const struct profile *profile,
                      const struct profile *base, FILE *out)
{
    AUTO_FREE uint64_t *values = NEW_ARRAY(uint64_t, flame->nodes.count);
    json_auto_t *frames = flame_json_frames(flame, values);
    fputs("{\"frames\":", out);
    json_dumpf(frames, out, JSON_COMPACT);
    write_array("frame", values, flame->nodes.count, out);
    WRITE_MEMBER("depth", depth);
    WRITE_MEMBER("count", total.count);
    WRITE_MEMBER("weight", total.weight);
    WRITE_MEMBER("self", self_weight);
    WRITE_MEMBER("stitched", stitched_weight);
    if (flame->is_searched)
        WRITE_MEMBER("match", match);
    if (base) {
        WRITE_MEMBER("base_self", base_self_weight);
        WRITE_MEMBER("base_count", base.count);
        WRITE_MEMBER("base_weight", base.weight);
        fprintf(out, ",\n\"base_seconds\":%.3f", base->seconds);
    }
    if (profile->is_thinned)
        write_errors(flame, profile, false, values, out);
    if (base && base->is_thinned)
        write_errors(flame, base, true, values, out);
    fputs("}\n", out);
}
