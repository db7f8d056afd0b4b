/* Imports the input as a perf.data file, as far as sealed batches. No binaries are found. */
#include <semaphore.h>

#include "agent/import/importer.h"
#include "tests/fuzz/fuzz.h"

/* Without a kallsyms file the importer would read /proc/kallsyms, which takes a thousand times
 * longer than the rest. These addresses fit the seeds that perf_data_seeds.py builds. */
static const char kallsyms[] = "ffffffff81000000 T _text\nffffffff81000000 T _stext\n"
                               "ffffffff81000010 t start\nffffffff81100000 T _etext\n"
                               "ffffffffc0000000 t probe\t[a]\n";

static void discard(void *context, struct batch *batch)
{
    (void)context;
    batch_destroy(batch);
}

static void on_done(void *context)
{
    sem_post(context);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    AUTO_CLOSE fd = fuzz_file(data, size);
    AUTO_FREE char *path = string_format("/proc/self/fd/%d", fd);
    AUTO_CLOSE kallsyms_fd = fuzz_file((const uint8_t *)kallsyms, strlen(kallsyms));
    AUTO_FREE char *kallsyms_path = string_format("/proc/self/fd/%d", kallsyms_fd);
    SCOPED(plan) plan = {0};
    sem_t done;
    sem_init(&done, 0, 0);
    struct importer_setup setup = {
        /* The symfs is a directory that holds no binaries. */
        .source = {.path = path, .symfs = "/proc/self/fdinfo", .kallsyms = kallsyms_path},
        .plan = &plan,
        .binaries = binaries_create(false),
        .deliver = discard,
        .on_done = on_done,
        .context = &done,
    };
    struct error err;
    struct importer *importer = importer_create(&setup, &err);
    if (importer) {
        importer_start(importer);
        while (sem_wait(&done) != 0)
            ;
        importer_finish(importer, &(struct pipeline_totals){0}, &err);
    }
    importer_destroy(importer);
    binaries_destroy(setup.binaries);
    return 0;
}
