#include "collector/query/annotate/code.h"

#include <inttypes.h>

#include "collector/store/stored_binaries.h"

#define INSPECTOR_TIMEOUT_MS 60000

void function_listing_deinit(struct function_listing *listing)
{
    disassembly_deinit(&listing->disassembly);
    ARRAY_FREE(listing->naming.locations);
    ARRAY_FREE(listing->naming.frames);
    buffer_deinit(&listing->name_strings);
    ARRAY_FREE(listing->instructions);
    *listing = (struct function_listing){0};
}

const struct listed_instruction *function_listing_find(const struct function_listing *listing,
                                                       struct location location)
{
    uint64_t offset = location.offset - location.is_return;
    size_t count = ARRAY_COUNT_THROUGH(listing->instructions, offset);
    const struct listed_instruction *found = count ? &listing->instructions.items[count - 1] : NULL;
    return found && offset - found->offset < found->decoded->size ? found : NULL;
}

static bool is_requested(const struct code_request *request, const struct frame *frame)
{
    if (frame->function)
        return strcmp(frame->function, request->function) == 0;
    AUTO_FREE char *name = string_format("%s+0x%" PRIx64, request->module, frame->start);
    return strcmp(name, request->function) == 0;
}

static const char *outermost_function(const struct naming *naming,
                                      const struct named_location *location)
{
    return naming->frames.items[location->first_frame + location->frame_count - 1].function;
}

static int compare_offsets(const void *left, const void *right)
{
    return COMPARE(((const struct listed_instruction *)left)->offset,
                   ((const struct listed_instruction *)right)->offset);
}

/* The naming has a location for each instruction, which is followed by one for its target. */
static void keep_own_instructions(struct function_listing *listing,
                                  const struct code_request *request)
{
    const struct naming *naming = &listing->naming;
    const struct named_location *location = naming->locations.items;
    ARRAY_EACH (decoded, listing->disassembly.instructions) {
        struct listed_instruction listed = {.offset = decoded->offset,
                                            .decoded = decoded,
                                            .frames = &naming->frames.items[location->first_frame],
                                            .frame_count = location->frame_count};
        const char *function = outermost_function(naming, location++);
        if (decoded->target_offset != SITE_NO_OFFSET)
            listed.target = outermost_function(naming, location++);
        if (listed.target && function && strcmp(listed.target, function) == 0)
            listed.target = NULL;
        listed.own = listed.frame_count;
        while (listed.own > 0 && !is_requested(request, &listed.frames[listed.own - 1]))
            listed.own--;
        if (listed.own-- > 0)
            ARRAY_PUSH(listing->instructions, listed);
    }
    ARRAY_SORT(listing->instructions, compare_offsets);
}

static bool read_binary(struct function_listing *listing, const struct code_request *request,
                        struct inspector *inspector, const struct binary_record *binary,
                        struct error *err)
{
    if (!(binary->files[FILE_ROLE_CODE].features & FILE_HAS_CODE))
        return error_set(err, ERROR_INPUT, "%s is not stored; give it to 'farstack debuginfo add'",
                         binary->kind == CODE_KERNEL ? "its vmlinux" : "its file");
    for (size_t i = 0; i < request->location_count; i++)
        ARRAY_PUSH(listing->disassembly.locations, request->locations[i]);
    if (!inspector_disassemble(inspector, binary, &listing->disassembly, err))
        return false;
    struct naming *naming = &listing->naming;
    naming->binary = *binary;
    ARRAY_EACH (decoded, listing->disassembly.instructions) {
        ARRAY_PUSH(naming->locations, (struct named_location){.offset = decoded->offset});
        if (decoded->target_offset != SITE_NO_OFFSET)
            ARRAY_PUSH(naming->locations,
                       (struct named_location){.offset = decoded->target_offset});
    }
    if (!inspector_name(inspector, naming, err))
        return false;
    listing->name_strings = inspector_take_strings(inspector);
    keep_own_instructions(listing, request);
    for (size_t i = 0; i < request->location_count; i++)
        if (function_listing_find(listing, request->locations[i]))
            return true;
    return error_set(err, ERROR_INPUT, "%s",
                     *naming->error ? naming->error : "its stored file does not have that code");
}

static bool have_same_code(const struct function_listing *a, const struct function_listing *b)
{
    const struct buffer *first = &a->disassembly.texts, *second = &b->disassembly.texts;
    return first->size == second->size &&
           (first->size == 0 || memcmp(first->data, second->data, first->size) == 0);
}

/* A profile tells binaries apart only by build-id, so all that have the function must agree. */
static bool read_binaries(struct function_listing *listing, const struct code_request *request,
                          struct inspector *inspector, const binary_records *binaries,
                          struct error *err)
{
    error_set(err, ERROR_INPUT, "its file is not stored");
    ARRAY_EACH (binary, *binaries) {
        if (binary->kind == CODE_MODULE)
            return error_set(err, ERROR_INPUT, "a kernel module's file is not linked as it runs");
        SCOPED(function_listing) other = {0};
        if (!read_binary(&other, request, inspector, binary, err))
            continue;
        if (listing->instructions.count == 0) {
            *listing = other;
            other = (struct function_listing){0};
        } else if (!have_same_code(listing, &other)) {
            function_listing_deinit(listing);
            return error_set(err, ERROR_INPUT, "several different programs have its build-id");
        }
    }
    return listing->instructions.count > 0;
}

bool function_listing_read(struct function_listing *listing, const struct code_request *request,
                           struct error *err)
{
    AUTO_FREE binary_records binaries = {0};
    if (!store_read_sampled_binaries(request->data_dir, request->build_id, &binaries, err))
        return false;
    AUTO_FREE char *files_dir = string_format("%s/debuginfo", request->data_dir);
    struct inspector *inspector = inspector_create(files_dir, INSPECTOR_TIMEOUT_MS);
    inspector_set_finder(inspector, store_find_companion, (void *)request->data_dir);
    bool is_read = read_binaries(listing, request, inspector, &binaries, err);
    inspector_destroy(inspector);
    return is_read;
}
