/* Usage: naming CODE DEBUG START SIZE [kernel|module]
 *
 * Names 20,000 offsets spread over a range, as the collector does, and prints each with its frames.
 * A second inspector reads the unwind rules of the same offsets twice: alone at first, and then
 * while the naming runs. The paths must be absolute. The timings go to standard error. */
#include <stdio.h>
#include <sys/resource.h>

#include "collector/inspector/inspector.h"
#include "shared/base/clock.h"
#include "shared/base/log.h"
#include "shared/base/thread.h"

enum {
    OFFSET_COUNT = 20000,
    TIMEOUT_MS = 120000,
};

static void *time_rules(void *argument)
{
    const struct naming *naming = argument;
    struct inspector *inspector = inspector_create("", TIMEOUT_MS);
    struct site_query query = {0};
    ARRAY_EACH (location, naming->locations)
        ARRAY_PUSH(query.sites, (struct code_site){.offset = location->offset});
    struct error err;
    int64_t start_ms = clock_monotonic_ms();
    bool done = inspector_describe_sites(inspector, &naming->binary, &query, &err);
    fprintf(stderr, "rules: %lld ms %s\n", (long long)(clock_monotonic_ms() - start_ms),
            done ? "" : err.text);
    inspector_destroy(inspector);
    ARRAY_FREE(query.sites);
    ARRAY_FREE(query.rules);
    return NULL;
}

static void print_frames(const struct naming *naming)
{
    ARRAY_EACH (location, naming->locations) {
        printf("%llx", (unsigned long long)location->offset);
        for (uint32_t i = 0; i < location->frame_count; i++) {
            const struct frame *frame = &naming->frames.items[location->first_frame + i];
            printf("\t%s %s:%u", frame->function ? frame->function : "?",
                   frame->file ? frame->file : "?", frame->line);
        }
        putchar('\n');
    }
}

int main(int argc, char **argv)
{
    inspector_main(argc, argv);
    if (argc < 5) {
        fprintf(stderr, "Usage: %s CODE DEBUG START SIZE [kernel|module]\n", argv[0]);
        return 2;
    }
    static struct naming naming;
    if (argc > 5)
        naming.binary.kind = strcmp(argv[5], "kernel") == 0 ? CODE_KERNEL : CODE_MODULE;
    for (int role = 0; role < FILE_ROLE_COUNT; role++)
        snprintf(naming.binary.files[role].sha256, sizeof naming.binary.files->sha256, "%s",
                 argv[1 + role]);
    uint64_t start = strtoull(argv[3], NULL, 0), size = strtoull(argv[4], NULL, 0);
    for (uint64_t i = 0; i < OFFSET_COUNT; i++)
        ARRAY_PUSH(naming.locations,
                   (struct named_location){.offset = start + size * i / OFFSET_COUNT});

    time_rules(&naming);
    pthread_t unwinder = thread_start("rules", time_rules, &naming);
    struct inspector *inspector = inspector_create("", TIMEOUT_MS);
    struct error err;
    int64_t start_ms = clock_monotonic_ms();
    if (!inspector_name(inspector, &naming, &err))
        return log_failure(&err);
    int64_t elapsed_ms = clock_monotonic_ms() - start_ms;
    pthread_join(unwinder, NULL);
    print_frames(&naming);
    inspector_destroy(inspector);
    struct rusage usage;
    getrusage(RUSAGE_CHILDREN, &usage);
    fprintf(stderr, "names: %lld ms, %ld MiB at most %s\n", (long long)elapsed_ms,
            usage.ru_maxrss / 1024, naming.error);
    return 0;
}
