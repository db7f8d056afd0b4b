/* Reads the input's ELF headers, symbols, PLT stubs, fingerprint and references to companions, as a
 * program and as a kernel module. Input that is not ELF is read as a kernel's symbol list. */
#include "collector/inspector/child/fit.h"
#include "shared/wire/fingerprint.h"
#include "tests/fuzz/image.h"

static void name(struct elf_file *file, enum code_kind kind)
{
    struct image *image = fuzz_image(file, kind, false);
    if (image)
        fuzz_names(image);
    image_destroy(image);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct error err;
    AUTO_CLOSE fd = fuzz_file(data, size);
    binary_id_of_elf(&(struct binary_id){0}, fd);
    fingerprint_read(file_part_whole(fd), &(uint64_t){0});

    struct elf_file *file = fuzz_elf_file(data, size);
    if (!file) {
        name(elf_file_map(file_take(&fd), "input", &err), CODE_KERNEL);
        return 0;
    }
    image_examine_file(file);
    fit_compare(file, file, 0);
    name(file, CODE_ELF);
    name(fuzz_elf_file(data, size), CODE_MODULE);
    return 0;
}
