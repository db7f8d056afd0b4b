#include "agent/uplink/dating.h"

#include "shared/base/clock.h"
#include "shared/base/files.h"
#include "shared/wire/framing.h"

struct earlier_boot {
    int64_t boot_ms, start_ms; /* Those of its newest batch. */
    int64_t collector_boot_ms; /* The latest measurement, or 0. */
};

static struct map_key key_of(const struct wire_uuid *boot)
{
    return map_key_of_bytes(boot, sizeof *boot);
}

void dating_init(struct dating *dating)
{
    /* Without a boot id, the next run takes this run for another boot. */
    *dating =
        (struct dating){.now.boot = wire_uuid_random(), .uptime_at_start_ms = clock_uptime_ms()};
    AUTO_FREE char *boot_id = file_read_line("/proc/sys/kernel/random/boot_id");
    if (boot_id) {
        struct map_key hash = map_key_of_string(boot_id);
        memcpy(&dating->now.boot, &hash, sizeof dating->now.boot);
    }
}

void dating_deinit(struct dating *dating)
{
    MAP_EACH (entry, &dating->earlier_boots)
        free(map_pointer(entry->value));
    map_deinit(&dating->earlier_boots);
}

void dating_add_earlier(struct dating *dating, const struct batch *batch)
{
    const struct batch_clock *clock = &batch->clock;
    if (wire_uuid_equal(&clock->boot, &dating->now.boot)) {
        dating->now.collector_boot_ms = clock->collector_boot_ms ?: dating->now.collector_boot_ms;
        return;
    }
    struct earlier_boot *boot = map_get_pointer(&dating->earlier_boots, key_of(&clock->boot));
    if (!boot) {
        boot = NEW(struct earlier_boot);
        map_put_pointer(&dating->earlier_boots, key_of(&clock->boot), boot);
    }
    *boot = (struct earlier_boot){clock->boot_ms, batch->start_s * 1000,
                                  clock->collector_boot_ms ?: boot->collector_boot_ms};
}

void dating_stamp(const struct dating *dating, struct batch *batch)
{
    batch->clock.boot = dating->now.boot;
    batch->clock.collector_boot_ms = dating->now.collector_boot_ms;
}

void dating_set_collector_boot(struct dating *dating, int64_t boot_ms)
{
    dating->now.collector_boot_ms = boot_ms;
}

/* Guesses the skew at the end of a boot that never reached a collector. The clock was either right,
 * or as wrong as it is now. A skew below least_ms would date the samples in the
 * future. Of the possible skews the smaller wins, because samples that are dated too early may
 * expire. */
static int64_t guess_skew_ms(int64_t present_ms, int64_t least_ms)
{
    int64_t smaller_ms = MIN(present_ms, 0), larger_ms = MAX(present_ms, 0);
    return smaller_ms >= least_ms ? smaller_ms : MAX(larger_ms, least_ms);
}

int64_t dating_skew_ms(const struct dating *dating, const struct batch *batch)
{
    /* If the collector did not tell its time, the wall clock counts as right. */
    int64_t own_boot_ms = clock_wall_ms() - clock_uptime_ms();
    int64_t collector_boot_ms = dating->now.collector_boot_ms ?: own_boot_ms;
    const struct earlier_boot *earlier =
        map_get_pointer(&dating->earlier_boots, key_of(&batch->clock.boot));
    if (!earlier)
        return batch->clock.boot_ms - collector_boot_ms;
    if (earlier->collector_boot_ms)
        return batch->clock.boot_ms - earlier->collector_boot_ms;

    int64_t run_start_ms = collector_boot_ms + dating->uptime_at_start_ms;
    int64_t last_skew_ms =
        guess_skew_ms(own_boot_ms - collector_boot_ms, earlier->start_ms - run_start_ms);
    return MAX(last_skew_ms + batch->clock.boot_ms - earlier->boot_ms,
               batch->start_s * 1000 - run_start_ms);
}
