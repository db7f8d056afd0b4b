/* Stores keep the ids of parts. If the hash or the bounds of the parts changed, they would store a
 * cut copy of an imported recording again. */
#include "agent/encode/origins.h"

#include <xxhash.h>

#include "shared/wire/pack.h"

void origins_deinit(struct origins *origins)
{
    map_deinit(&origins->row_by_part);
    buffer_deinit(&origins->part_rows);
    buffer_deinit(&origins->column);
}

void origins_hash(struct origins *origins, const void *bytes, size_t size)
{
    origins->hash = XXH3_64bits_withSeed(bytes, size, origins->hash);
}

uint64_t origins_next(struct origins *origins)
{
    /* A cut copy may end anywhere in a part, so the part's id depends on nothing after its first
     * sample. The first parts are short, which soon tells recordings apart that begin alike. */
    uint64_t number = origins->sample_count++, place = number % WIRE_PART_SAMPLES;
    bool is_power_of_two = (number & (number - 1)) == 0;
    if (place == 0 || is_power_of_two)
        origins->part = origins->hash / WIRE_PART_SAMPLES;
    if (number == 0)
        origins->first_part = origins->part;
    return origins->part * WIRE_PART_SAMPLES + place;
}

void origins_add_to_batch(struct origins *origins, uint64_t origin)
{
    uint64_t part = origin / WIRE_PART_SAMPLES;
    uint64_t *row = map_slot(&origins->row_by_part, MAP_KEY(0, part));
    if (*row == 0) {
        *row = origins->row_by_part.count;
        pack_uint(&origins->part_rows, part);
    }
    uint64_t place = (*row - 1) * WIRE_PART_SAMPLES + origin % WIRE_PART_SAMPLES;
    buffer_append_varint(&origins->column, zigzag_encode(place - origins->last_place));
    origins->last_place = place;
}

void origins_close_batch(struct origins *origins, const struct losses *losses, struct buffer *out)
{
    pack_string_field(out, "host_alias", origins->host_alias);
    pack_string(out, "parts");
    pack_array(out, origins->row_by_part.count);
    buffer_append(out, origins->part_rows.data, origins->part_rows.size);
    pack_bytes_field(out, "origins", origins->column.data, origins->column.size);
    map_clear(&origins->row_by_part);
    origins->part_rows.size = origins->column.size = origins->last_place = 0;

    /* Without a sample, nothing identifies the recording. */
    pack_string(out, "loss_origins");
    pack_array(out, origins->sample_count ? losses->list.count : 0);
    ARRAY_EACH (loss, losses->list) {
        origins->lost_totals[loss->reason] += loss->count;
        if (origins->sample_count == 0)
            continue;
        pack_array(out, 2);
        pack_uint(out, origins->first_part + 1 + loss->reason);
        pack_uint(out, origins->lost_totals[loss->reason]);
    }
}
