/* Finds all the code of a function that a compiler or BOLT has split into hot and cold parts. */
#pragma once
#include "collector/inspector/child/image.h"

/* Returns the parts of the function at a file offset, or none if no code is there. It needs no
 * symbols if the binary has CFI. */
struct function_code function_code_find(struct image *image, uint64_t file_offset);
