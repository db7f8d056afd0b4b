#include "collector/query/reports/binary_reader.h"

#include "collector/store/stored_binaries.h"

#define INSPECTOR_TIMEOUT_MS (5 * 60 * 1000)

void binary_reader_deinit(struct binary_reader *reader)
{
    inspector_destroy(reader->inspector);
}

static unsigned usefulness(const struct binary_record *binary)
{
    unsigned features = 0;
    for (int role = 0; role < FILE_ROLE_COUNT; role++)
        features |= binary->files[role].sha256[0] ? binary->files[role].features : 0;
    return (features & FILE_HAS_CODE) * 8 + (features & (FILE_HAS_SYMBOLS | FILE_HAS_DWARF));
}

bool binary_reader_find(struct binary_reader *reader, const char *build_id,
                        struct binary_record *binary, struct error *err)
{
    const struct source_address *address = reader->address;
    AUTO_FREE binary_records found = {0};
    bool is_read =
        address->data_dir && store_read_sampled_binaries(address->data_dir, build_id, &found, err);
    *binary = (struct binary_record){0};
    ARRAY_EACH (candidate, found)
        if (usefulness(candidate) > usefulness(binary))
            *binary = *candidate;
    if (usefulness(binary) == 0 && address->clickhouse.url)
        return error_set(err, ERROR_INPUT,
                         "this needs its file, and ClickHouse holds none; use --server with a "
                         "collector that has received its samples");
    if (!is_read)
        return false;
    if (usefulness(binary) == 0)
        return error_set(err, ERROR_INPUT,
                         "its file is not stored; add it with `farstack debuginfo add`");
    if (!reader->inspector) {
        AUTO_FREE char *files_dir = string_format("%s/debuginfo", address->data_dir);
        reader->inspector = inspector_create(files_dir, INSPECTOR_TIMEOUT_MS);
        inspector_set_finder(reader->inspector, store_find_companion, (void *)address->data_dir);
    }
    return true;
}
