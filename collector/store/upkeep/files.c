#include "collector/store/upkeep/files.h"

#include "collector/store/sqlite/database.h"
#include "shared/base/clock.h"
#include "shared/base/files.h"

enum {
    /* A parked batch may need binaries that no stored sample uses, so they are kept longer. */
    PARKED_MS = 10 * 60 * 1000,
    STEP_BINARIES = 64,
    MEASURE_SHARE = 50, /* Measuring debuginfo/ and parked/ takes at most 1/50 of the time. */
    SMALL_FILES_BYTES = 64 * KIB, /* An allowance for the files that are not measured. */
};

static bool add_size(void *total, const char *path)
{
    *(int64_t *)total += database_file_bytes(path);
    return true;
}

int64_t upkeep_files_bytes(struct upkeep_files *files)
{
    static const char *const directories[] = {"debuginfo", "parked"};
    int64_t start_ms = clock_monotonic_ms();
    if (start_ms < files->measure_at_ms)
        return files->bytes;
    files->bytes = SMALL_FILES_BYTES;
    for (size_t i = 0; i < COUNT_OF(directories); i++) {
        AUTO_FREE char *path = string_format("%s/%s", files->data_dir, directories[i]);
        file_walk(path, add_size, &files->bytes);
    }
    files->measure_at_ms = start_ms + (clock_monotonic_ms() - start_ms) * MEASURE_SHARE;
    return files->bytes;
}

bool upkeep_files_drop(struct upkeep_files *files, enum binary_choice choice, int64_t idle_ms,
                       uint64_t bytes, struct dropped_binaries *dropped)
{
    int64_t now_ms = clock_monotonic_ms();
    if (DB_RUN(files->writer->db, "SELECT EXISTS (SELECT 1 FROM _parked)")) {
        if (now_ms - files->started_ms < PARKED_MS)
            return false;
        idle_ms = MAX(idle_ms, PARKED_MS);
    }
    AUTO_FREE unused_binaries unused = {0};
    binary_table_list_unused(files->writer->db, choice, files->now - idle_ms / 1000, &unused);
    uint64_t count = 0, freed = 0;
    ARRAY_EACH (binary, unused) {
        if (files->writer->db->failed || count == STEP_BINARIES || freed >= bytes)
            break;
        if (!files->settings->release(files->settings->context, &binary->id, now_ms - idle_ms,
                                      &freed))
            continue;
        stack_table_delete_binary(files->writer->stacks, binary->row);
        count++;
    }
    if (count > 0)
        files->measure_at_ms = 0;
    dropped->count += count;
    dropped->file_bytes += freed;
    return count > 0;
}
