#include "agent/import/wall_time.h"

#include <fcntl.h>
#include <sys/utsname.h>

#include "shared/base/clock.h"

/* How far perf's clock may be from the one that stands in for it. */
#define CLOCK_SLACK_NS (2 * NS_PER_S)

static bool names_this_machine(const struct header *header)
{
    struct utsname system;
    return header->host && header->release && uname(&system) == 0 &&
           strcmp(header->host, system.nodename) == 0 &&
           strcmp(header->release, system.release) == 0;
}

/* perf's own clock cannot be read from here. Like the raw one, it is not steered by NTP. */
static bool fits_this_boot(const struct recording *recording, uint64_t seen_ns, int64_t end_ns,
                           int64_t *offset_ns)
{
    const struct perf_event_attr *attr = &recording->header.events.items[0].attr;
    struct timespec unused;
    clockid_t clock = attr->use_clockid ? attr->clockid : CLOCK_MONOTONIC_RAW;
    if (!names_this_machine(&recording->header) || clock_gettime(clock, &unused) != 0)
        return false;
    *offset_ns = clock_read_ns(CLOCK_REALTIME) - clock_read_ns(clock);
    return end_ns >= *offset_ns && seen_ns <= (uint64_t)(end_ns - *offset_ns + CLOCK_SLACK_NS);
}

static uint64_t find_last_time(const struct recording *original)
{
    SCOPED(recording) recording = {0};
    struct error ignored;
    if (!recording_open(&recording, fcntl(original->input.fd, F_DUPFD_CLOEXEC, 0), &ignored))
        return 0;
    uint64_t last_ns = 0;
    for (struct cursor bytes; recording_next(&recording, &bytes);) {
        int event = header_event_of(&recording.header, bytes);
        struct record record;
        if (event >= 0 &&
            record_parse(&recording.header.events.items[event].attr, bytes, &record) &&
            (record.type == PERF_RECORD_SAMPLE || record.type == PERF_RECORD_EXIT) &&
            record.time_ns <= INT64_MAX)
            last_ns = MAX(last_ns, record.time_ns);
    }
    return last_ns;
}

int64_t wall_time_offset_ns(const struct recording *recording, uint64_t seen_ns)
{
    const struct header *header = &recording->header;
    const struct perf_event_attr *attr = &header->events.items[0].attr;
    if (header->has_wall_offset)
        return header->wall_offset_ns;
    if (attr->use_clockid && attr->clockid == CLOCK_REALTIME)
        return 0;

    /* Archives and reproducible builds reset modification times to about 0. */
    int64_t end_ns = recording->written_ns, offset_ns;
    if (end_ns < 365 * INT64_C(86400) * NS_PER_S)
        end_ns = clock_read_ns(CLOCK_REALTIME);
    uint64_t last_ns = MAX(seen_ns, header->last_sample_ns);
    if (last_ns != 0 && fits_this_boot(recording, last_ns, end_ns, &offset_ns))
        return offset_ns;
    if (recording->input.is_file && !header->last_sample_ns)
        last_ns = find_last_time(recording) ?: last_ns;
    return (int64_t)((uint64_t)end_ns - last_ns);
}
