/* Finds names and unwind rules in the input's .gopclntab, the table of Go's runtime. */
#include "tests/fuzz/image.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct image *image = fuzz_image(fuzz_elf_file(data, size), CODE_ELF, false);
    if (image && image_go_table(image)) {
        fuzz_names(image);
        fuzz_sites(image);
    }
    image_destroy(image);
    return 0;
}
