#include "agent/import/importer.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

#include "agent/import/describe.h"
#include "agent/import/feeder.h"
#include "shared/base/log.h"
#include "shared/base/thread.h"

#define SORTER_BYTES (64 * MIB)

enum {
    PROGRESS_RECORDS = 8192
};

struct importer {
    struct importer_setup setup;
    const char *name; /* What messages call the recording. */
    struct recording recording;
    struct recorded_kernel *kernel;
    struct recorded_system system;
    struct sorter sorter;
    /* NULL until the sorter emits its first record. By then, a pipe has named its events, and the
     * wall-clock offset can be estimated. */
    struct feeder *feeder;
    uint64_t sample_count, malformed_count;

    pthread_t thread;
    bool is_running;
    atomic_bool is_interrupted;
    struct error failure; /* Its kind is ERROR_NONE until something fails. */
};

static void create_feeder_once(struct importer *importer)
{
    if (importer->feeder)
        return;
    importer->feeder = feeder_create(&(struct feeder_setup){
        .header = &importer->recording.header,
        .plan = importer->setup.plan,
        .system = &importer->system,
        .binaries = importer->setup.binaries,
        .wall_offset_ns = describe_wall_offset_ns(&importer->recording, importer->sorter.latest_ns),
        .deliver = importer->setup.deliver,
        .context = importer->setup.context,
    });
}

static bool should_continue(struct importer *importer)
{
    if (importer->failure.kind != ERROR_NONE)
        return false;
    if (importer->is_interrupted && importer->recording.input.is_file)
        return error_set(&importer->failure, ERROR_SYSTEM,
                         "interrupted; import %s again to store the rest", importer->name);
    return true;
}

static void feed(void *context, const struct sorted_record *record)
{
    struct importer *importer = context;
    if (!should_continue(importer))
        return;
    create_feeder_once(importer);
    feeder_add(importer->feeder, record, &importer->failure);
}

static bool is_wanted(uint32_t type)
{
    switch (type) {
    case PERF_RECORD_SAMPLE:
    case PERF_RECORD_MMAP:
    case PERF_RECORD_MMAP2:
    case PERF_RECORD_COMM:
    case PERF_RECORD_FORK:
    case PERF_RECORD_EXIT:
    case PERF_RECORD_LOST:
    case PERF_RECORD_LOST_SAMPLES:
    case PERF_RECORD_KSYMBOL:
    case RECORD_CALLCHAIN_DEFERRED:
        return true;
    default:
        return false;
    }
}

static void take_record(struct importer *importer, uint32_t type, struct cursor bytes)
{
    const struct header *header = &importer->recording.header;
    bool is_sample = type == PERF_RECORD_SAMPLE;
    int event = header_event_of(header, bytes);
    if (event < 0 && !is_sample) /* The record comes from one of perf's helper events. */
        event = 0;
    struct record record;
    if (event < 0 || !record_parse(&header->events.items[event].attr, bytes, &record)) {
        importer->malformed_count += is_sample;
        return;
    }
    importer->sample_count += is_sample;

    /* A record without a time gets the latest time so far, which keeps its place in the file. */
    const struct perf_event_attr *attr = &header->events.items[event].attr;
    if (!(attr->sample_type & PERF_SAMPLE_TIME) || !(is_sample || attr->sample_id_all) ||
        record.time_ns > INT64_MAX)
        record.time_ns = importer->sorter.latest_ns;
    sorter_add(&importer->sorter, (uint32_t)event, bytes, &record);
}

static void show_progress(const struct importer *importer)
{
    const struct input *input = &importer->recording.input;
    if (input->is_file)
        log_progress("importing, %" PRIu64 "%%", input->position * 100 / input->end);
    else
        log_progress("importing, %" PRIu64 " samples", importer->sample_count);
}

static void read_records(struct importer *importer)
{
    struct cursor bytes;
    for (uint64_t count = 1;
         should_continue(importer) && recording_next(&importer->recording, &bytes); count++) {
        struct cursor head = bytes;
        uint32_t type = cursor_u32(&head);
        if (type == RECORDING_FINISHED_ROUND && importer->sample_count > 0)
            sorter_end_round(&importer->sorter);
        else if (is_wanted(type))
            take_record(importer, type, bytes);
        if (count % PROGRESS_RECORDS == 0)
            show_progress(importer);
    }
    errno = importer->recording.input.errno_value;
    if (errno)
        error_errno(&importer->failure, "reading %s", importer->name);
}

static void report(struct importer *importer)
{
    if (importer->recording.damage)
        log_warning("%s: %s; importing the %" PRIu64 " samples that it holds", importer->name,
                    importer->recording.damage, importer->sample_count);
    else if (importer->sample_count == 0)
        log_warning("%s holds no samples", importer->name);
    if (importer->malformed_count > 0)
        log_warning("%s: %" PRIu64 " samples are malformed, and count as lost", importer->name,
                    importer->malformed_count);
    if (importer->setup.reports_missing_files)
        recorded_system_report(&importer->system);
}

static void *import_all(void *context)
{
    struct importer *importer = context;
    read_records(importer);
    sorter_finish(&importer->sorter);
    if (should_continue(importer)) {
        create_feeder_once(importer);
        feeder_finish(importer->feeder, importer->malformed_count);
        report(importer);
    }
    log_progress_end();
    importer->setup.on_done(importer->setup.context);
    return NULL;
}

static bool open_recording(struct importer *importer, struct error *err)
{
    const char *path = importer->setup.source.path;
    bool is_stdin = strcmp(path, "-") == 0;
    importer->name = is_stdin ? "standard input" : path;
    if (is_stdin && isatty(STDIN_FILENO))
        return error_set(err, ERROR_USAGE,
                         "standard input is a terminal; pipe a recording in, or name its file");
    int fd = is_stdin ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0) : open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return error_errno(err, "cannot open %s", importer->name);
    if (!recording_open(&importer->recording, fd, err))
        return error_wrap(err, "cannot import %s", importer->name);
    importer->recording.input.is_interrupted = &importer->is_interrupted;
    return true;
}

static bool check_symfs(const char *symfs, struct error *err)
{
    struct stat dir;
    return !symfs || (stat(symfs, &dir) == 0 && S_ISDIR(dir.st_mode)) ||
           error_set(err, ERROR_INPUT,
                     "--symfs %s is not a directory; give the root that the recorded paths lie in",
                     symfs);
}

struct importer *importer_create(const struct importer_setup *setup, struct error *err)
{
    OWNED(importer) importer = NEW(struct importer);
    importer->setup = *setup;
    importer->sorter =
        (struct sorter){.max_bytes = SORTER_BYTES, .emit = feed, .context = importer};
    struct header *header = &importer->recording.header;
    importer->kernel = recorded_kernel_create(header, setup->binaries, setup->source.kallsyms, err);
    if (!importer->kernel || !check_symfs(setup->source.symfs, err) ||
        !open_recording(importer, err))
        return NULL;
    recorded_system_init(&importer->system, &importer->recording, importer->kernel,
                         setup->source.symfs);
    describe_host(header, setup->plan);
    setup->plan->is_imported = true;
    return TAKE(importer);
}

static void join(struct importer *importer)
{
    if (importer->is_running)
        pthread_join(importer->thread, NULL);
    importer->is_running = false;
}

void importer_destroy(struct importer *importer)
{
    if (!importer)
        return;
    importer_interrupt(importer);
    join(importer);
    feeder_destroy(importer->feeder);
    sorter_deinit(&importer->sorter);
    recorded_system_deinit(&importer->system);
    recorded_kernel_destroy(importer->kernel);
    recording_deinit(&importer->recording);
    free(importer);
}

void importer_start(struct importer *importer)
{
    importer->thread = thread_start("importer", import_all, importer);
    importer->is_running = true;
}

void importer_interrupt(struct importer *importer)
{
    importer->is_interrupted = true;
}

bool importer_finish(struct importer *importer, struct pipeline_totals *totals, struct error *err)
{
    join(importer);
    *totals = importer->feeder ? feeder_totals(importer->feeder) : (struct pipeline_totals){0};
    *err = importer->failure;
    return err->kind == ERROR_NONE;
}
