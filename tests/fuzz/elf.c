/* Reads the input's ELF headers, symbols, PLT stubs and references to companions, as a program and
 * as a kernel module. Input that is not ELF is read as a kernel's symbol list. */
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

    struct elf_file *file = fuzz_elf_file(data, size);
    if (!file) {
        name(elf_file_map(file_take(&fd), "input", &err), CODE_KERNEL);
        return 0;
    }
    image_examine_file(file);
    name(file, CODE_ELF);
    name(fuzz_elf_file(data, size), CODE_MODULE);
    return 0;
}
