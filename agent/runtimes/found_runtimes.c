#include "agent/runtimes/found_runtimes.h"

static struct found_runtime *search_image(const struct image *image)
{
    static uint64_t last_serial;
    struct found_runtime found = {0};
    for (const struct runtime *const *runtime = all_runtimes; *runtime && !found.runtime;
         runtime++) {
        found.build = (struct runtime_build){0};
        if ((*runtime)->identify(image, &found.build))
            found.runtime = *runtime;
    }
    ARRAY_EACH (segment, image->headers.segments) {
        if (found.runtime && segment->p_type == PT_LOAD && segment->p_flags & PF_X) {
            found.code = *segment;
            found.serial = ++last_serial;
            return memory_copy(&found, sizeof found);
        }
    }
    return NULL;
}

struct found_runtime *found_runtime_in(struct binaries *binaries, struct binary *binary)
{
    if (binary->was_searched || binary->kind != CODE_ELF)
        return binary->runtime;
    struct error err;
    SCOPED(file_part) file = binaries_open(binaries, binary, &err);
    SCOPED(image) image = {0};
    binary->was_searched = file.fd >= 0;
    if (file.fd >= 0 && image_read_headers(&image, file))
        binary->runtime = search_image(&image);
    return binary->runtime;
}

static bool is_still_mapped(const struct loaded_runtime *loaded, const struct process *process)
{
    const struct mapping *mapping =
        mappings_find(process->mappings, loaded->load_bias + loaded->binary->runtime->code.p_vaddr);
    return mapping && mapping->binary == loaded->binary;
}

bool process_runtimes_add(struct process_runtimes *runtimes, const struct process *process,
                          const struct mapping *mapping)
{
    const Elf64_Phdr *code = &mapping->binary->runtime->code;
    uint64_t offset = code->p_offset - mapping->file_offset;
    if (offset >= mapping->end - mapping->start)
        return false;
    struct loaded_runtime added = {mapping->binary, mapping->start + offset - code->p_vaddr};

    /* No record reports an unmapping. Apache, for one, loads its modules twice, at different
     * places. */
    struct loaded_runtime *slot = runtimes->list, *end = runtimes->list + runtimes->count;
    while (slot < end && slot->binary != added.binary && is_still_mapped(slot, process))
        slot++;
    if (slot == runtimes->list + COUNT_OF(runtimes->list) ||
        (slot < end && slot->binary == added.binary && slot->load_bias == added.load_bias))
        return false;
    binary_hold(added.binary);
    if (slot < end)
        binary_release(slot->binary);
    else
        runtimes->count++;
    *slot = added;
    return true;
}

void process_runtimes_deinit(struct process_runtimes *runtimes)
{
    while (runtimes->count > 0)
        binary_release(runtimes->list[--runtimes->count].binary);
}

bool loaded_runtime_complete(const struct loaded_runtime *loaded, uint32_t pid)
{
    struct found_runtime *found = loaded->binary->runtime;
    SCOPED(process_memory) memory = process_memory_open(pid);
    found->runtime->complete(&memory, loaded->load_bias, &found->build);
    return !found->build.is_incomplete;
}

uint64_t loaded_runtime_id(const struct loaded_runtime *loaded)
{
    return hash_word(loaded->binary->runtime->serial) ^ loaded->load_bias;
}

struct walk_target loaded_runtime_target(const struct loaded_runtime *loaded)
{
    const struct found_runtime *found = loaded->binary->runtime;
    struct walk_target target = {loaded_runtime_id(loaded), loaded->load_bias,
                                 found->runtime->language};
    memcpy(target.layout, found->build.layout, sizeof target.layout);
    return target;
}
