#include "collector/query/export/flame_json.h"

#include <jansson.h>

#include "shared/base/buffer.h"

/* Lists each distinct frame once, and gives every node the number of its own. */
static void write_frames(const struct flame *flame, uint64_t *numbers, FILE *out)
{
    static const char *const kinds[] = {"user", "kernel", "jit", "all", "incomplete"};
    SCOPED(map) known = {0};
    json_auto_t *frames = json_array();
    ARRAY_EACH (node, flame->nodes) {
        uint64_t *number =
            map_slot(&known, MAP_KEY((uintptr_t)node->name, node->kind * 2 + node->is_inlined));
        if (*number == 0)
            json_array_append_new(frames, json_pack("{ss ss ss sb}", "name", node->name, "module",
                                                    node->module, "kind", kinds[node->kind],
                                                    "inlined", node->is_inlined));
        *number = *number ?: known.count;
        *numbers++ = *number - 1;
    }
    fputs("{\"frames\":", out);
    json_dumpf(frames, out, JSON_COMPACT);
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

#define WRITE_MEMBER(name, member)                         \
    do {                                                   \
        for (size_t i = 0; i < flame.nodes.count; i++)     \
            values[i] = flame.nodes.items[i].member;       \
        write_array(name, values, flame.nodes.count, out); \
    } while (0)

void flame_json_write(const struct profile *profile, const struct profile *base,
                      struct flame_settings settings, FILE *out)
{
    SCOPED(flame) flame = {0};
    flame_build(&flame, profile, base, settings);
    AUTO_FREE uint64_t *values = NEW_ARRAY(uint64_t, flame.nodes.count);
    write_frames(&flame, values, out);
    write_array("frame", values, flame.nodes.count, out);
    WRITE_MEMBER("depth", depth);
    WRITE_MEMBER("count", total.count);
    WRITE_MEMBER("weight", total.weight);
    WRITE_MEMBER("self", self_weight);
    WRITE_MEMBER("stitched", stitched_weight);
    if (base) {
        WRITE_MEMBER("base_count", base.count);
        WRITE_MEMBER("base_weight", base.weight);
        fprintf(out, ",\n\"base_seconds\":%.3f", base->seconds);
    }
    fputs("}\n", out);
}
