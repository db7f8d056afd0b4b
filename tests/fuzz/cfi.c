/* Makes unwind rules from the input's .eh_frame, its .debug_frame, and its instructions. */
#include "tests/fuzz/image.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct image *image = fuzz_image(fuzz_elf_file(data, size), CODE_ELF, true);
    if (image)
        fuzz_sites(image);
    image_destroy(image);
    return 0;
}
