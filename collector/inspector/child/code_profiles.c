#include "collector/inspector/child/code_profiles.h"

#include "collector/inspector/child/bolt_profile.h"
#include "collector/inspector/child/llvm_profile.h"

#define READ_ARRAY(in, array)                                                    \
    for (uint64_t left = cursor_varint(in); left > 0 && !(in)->failed; left--) { \
        ARRAY_RESERVE(array, (array).count + 1);                                 \
        cursor_read(in, &(array).items[(array).count++], sizeof *(array).items); \
    }

void code_profiles_write(struct buffer *out, struct image *image, struct cursor request,
                         struct error *status)
{
    SCOPED(code_profile) profile = {.format = cursor_u8(&request)};
    profile.event = cursor_string(&request);
    READ_ARRAY(&request, profile.branches)
    READ_ARRAY(&request, profile.leaves)
    READ_ARRAY(&request, profile.calls)

    const struct elf_file *file = image_main_file(image);
    if (!file->has_code) {
        error_set(status, ERROR_INPUT,
                  "its code is not stored; add the program with `farstack debuginfo add`");
        return;
    }
    if (!file->arch) {
        error_set(status, ERROR_INPUT, "farstack cannot read the code of its architecture");
        return;
    }
    SCOPED(sampled_code) code = {image};
    if (!(profile.format == CODE_PROFILE_BOLT ? bolt_profile_write(&code, &profile, status)
                                              : llvm_profile_write(&code, &profile, status)))
        return;
    buffer_append_varint(out, profile.function_count);
    buffer_append_varint(out, profile.used_count);
    buffer_append(out, profile.text.data, profile.text.size);
}
