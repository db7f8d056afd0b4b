/* Stores keep the ids of parts. If the hash or the bounds of the parts changed, they would store a
 * cut copy of an imported recording again. */
#include "agent/encode/origins.h"

#include <xxhash.h>

#include "shared/wire/pack.h"

void origins_deinit(struct origins *origins)
{
    map_deinit(&origins->row_by_part);
    buffer_deinit(&origins->part_rows);
    buffer_deinit(&origins->places);
    buffer_deinit(&origins->checks);
}

void origins_hash(struct origins *origins, const void *bytes, size_t size)
{
    origins->hash = XXH3_64bits_withSeed(bytes, size, origins->hash);
}

struct origin origins_next(struct origins *origins)
{
    /* A cut copy may end anywhere in a part, so the part's id depends on nothing after its first
     * sample. The checks tell recordings apart that begin to differ within the part. */
    uint64_t place = origins->sample_count % WIRE_PART_SAMPLES;
    if (place == 0)
        origins->part = origins->hash >> 16;
    if (origins->sample_count++ == 0)
        origins->first_part = origins->part;
    return (struct origin){origins->part, place, origins->hash % UINT8_MAX + 1};
}

void origins_add_to_batch(struct origins *origins, struct origin origin)
{
    uint64_t *row = map_slot(&origins->row_by_part, MAP_KEY(0, origin.part));
    if (*row == 0) {
        *row = origins->row_by_part.count;
        pack_uint(&origins->part_rows, origin.part);
    }
    uint64_t place = (*row - 1) * WIRE_PART_SAMPLES + origin.place;
    buffer_append_varint(&origins->places, zigzag_encode(place - origins->last_place));
    origins->last_place = place;
    buffer_append(&origins->checks, &(uint8_t){origin.check}, 1);
}

void origins_close_batch(struct origins *origins, const struct losses *losses, struct buffer *out)
{
    pack_string_field(out, "host_alias", origins->host_alias);
    pack_string(out, "parts");
    pack_array(out, origins->row_by_part.count);
    buffer_append(out, origins->part_rows.data, origins->part_rows.size);
    pack_bytes_field(out, "places", origins->places.data, origins->places.size);
    pack_bytes_field(out, "checks", origins->checks.data, origins->checks.size);
    map_clear(&origins->row_by_part);
    origins->part_rows.size = origins->places.size = origins->checks.size = origins->last_place = 0;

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
