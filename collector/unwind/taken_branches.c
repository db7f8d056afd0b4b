#include "collector/unwind/taken_branches.h"

/* Two bytes of input can describe a branch, so their number in a batch is limited. Later samples
 * are stored without theirs. */
#define MAX_BATCH_BRANCHES (1 << 20)

static uint32_t offset_in(uint32_t binary, const struct location *address)
{
    bool is_inside = address && address->binary == binary && address->offset <= UINT32_MAX;
    return is_inside ? (uint32_t)address->offset : BRANCH_ELSEWHERE;
}

static void add_branch(struct sample_batch *model, uint32_t binary, const struct location *source,
                       const struct location *target, const struct location *next_source)
{
    if (model->binaries.items[binary].kind != CODE_ELF)
        return;
    struct taken_branch branch = {offset_in(binary, source), offset_in(binary, target)};
    if (branch.target != BRANCH_ELSEWHERE)
        branch.next_source = offset_in(binary, next_source);
    ARRAY_PUSH(model->branches, (struct sampled_branch){binary, branch});
}

void taken_branches_add(struct decoded_batch *batch, struct decoded_sample *sample)
{
    struct sample_batch *model = &batch->model;
    sample->model.first_branch = (uint32_t)model->branches.count;
    sample->model.branch_count = 0;
    if (!(model->events.items[sample->model.event].flags & WIRE_EVENT_TAKEN_BRANCHES) ||
        model->branches.count >= MAX_BATCH_BRANCHES)
        return;
    /* The newest branch comes first, so each entry's successor is the one before it. */
    const struct location *next_source = NULL;
    for (uint32_t i = 0; i + 1 < sample->branch_count; i += 2) {
        const struct location *source = &batch->addresses.items[sample->branches[i].from];
        const struct location *target = &batch->addresses.items[sample->branches[i + 1].from];
        add_branch(model, source->binary, source, target, next_source);
        if (target->binary != source->binary)
            add_branch(model, target->binary, source, target, next_source);
        next_source = source;
    }
    sample->model.branch_count = (uint32_t)model->branches.count - sample->model.first_branch;
}
