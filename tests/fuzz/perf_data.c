/* Imports the input as a recording, through to sealed batches. It finds no binaries. */
#include <semaphore.h>

#include "agent/import/importer.h"
#include "tests/fuzz/fuzz.h"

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
    SCOPED(plan) plan = {0};
    sem_t done;
    sem_init(&done, 0, 0);
    struct importer_setup setup = {
        .source = {path, .symfs = "/proc/self/fdinfo" /* Holds no binaries. */},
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
