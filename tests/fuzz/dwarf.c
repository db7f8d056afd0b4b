/* Finds functions, inlined calls and source lines in the input's DWARF. */
#include "tests/fuzz/image.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct image *image = fuzz_image(fuzz_elf_file(data, size), CODE_ELF, true);
    if (image)
        fuzz_names(image);
    image_destroy(image);
    return 0;
}
