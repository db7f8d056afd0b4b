/* The first byte chooses perf map or jitdump. The rest is the file, which grows in two steps. */
#include "agent/runtimes/jit_file.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size < 2)
        return 0;
    size_t half = size / 2;
    SCOPED(jit_file) file = {0};
    jit_file_init(&file, data[0] % JIT_FORMAT_COUNT, fuzz_file(data + 1, half - 1));
    jit_file_read(&file, 1, 100, MIB);
    file_write_all(file.fd, data + half, size - half);
    jit_file_read(&file, 100, 100, MIB);
    ARRAY_EACH (function, file.index.recent.list) {
        struct jit_code code;
        if (jit_file_find(&file, function->end - 1, true, UINT64_MAX, &code) &&
            code.start != function->start)
            abort();
    }
    return 0;
}
