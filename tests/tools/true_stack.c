/* If the walk is stuck at an outer frame, the thread runs until it is back in that frame, where all
 * registers are known, and the walk is tried again. If it is stuck in the innermost function, the
 * thread runs that function to its return instruction, stepping over calls and signal handlers. One
 * more step then lands in the true caller. No frame size is ever worked out from the code. */
#include "tests/tools/true_stack.h"

enum {
    MAX_EXPLORED_INSTRUCTIONS = 20000,
    STEPS_BETWEEN_EXPLORATIONS = 32,
    MAX_FAILED_WAITS = 3,
};

void true_stack_init(struct true_stack *truth, struct tracee *tracee)
{
    *truth = (struct true_stack){.tracee = tracee, .walker.tracee = tracee};
}

void true_stack_deinit(struct true_stack *truth)
{
    cfi_walker_deinit(&truth->walker);
    map_deinit(&truth->failed_waits);
    ARRAY_FREE(truth->stack.frames);
}

void true_stack_begin(struct true_stack *truth)
{
    cfi_walker_refresh(&truth->walker);
    truth->stack.frames.count = truth->stack.root_depth = 0;
    ARRAY_PUSH(truth->stack.frames, (struct walked_frame){truth->tracee->registers.rip});
    truth->has_run = truth->is_single_step = truth->is_at_return = false;
    truth->awaited.pc = truth->step_count = 0;
}

/* Returns whether it is worth waiting. */
static bool run_until(struct true_stack *truth, struct walked_frame frame)
{
    truth->awaited = frame;
    truth->is_single_step = truth->is_at_return = false;
    tracee_set_breakpoints(truth->tracee, &frame.pc, 1);
    return map_get(&truth->failed_waits, MAP_KEY(0, frame.pc)) < MAX_FAILED_WAITS;
}

/* Returns whether the instruction's successors cannot be told from the code. */
static bool is_exit(const ZydisDecodedInstruction *instruction)
{
    ZydisInstructionCategory category = instruction->meta.category;
    return category == ZYDIS_CATEGORY_RET || category == ZYDIS_CATEGORY_CALL ||
           category == ZYDIS_CATEGORY_SYSCALL || category == ZYDIS_CATEGORY_INTERRUPT ||
           (category == ZYDIS_CATEGORY_UNCOND_BR && !instruction->raw.imm[0].is_relative);
}

/* Single steps are too slow for long loops. This function follows all branches from the current
 * instruction, and puts a breakpoint on each exit. It fails if there are too many. */
static bool set_breakpoints_at_exits(struct tracee *tracee)
{
    uint64_t exits[TRACEE_MAX_BREAKPOINTS];
    size_t exit_count = 0, explored = 0;
    SCOPED(map) seen = {0};
    AUTO_FREE ARRAY(uint64_t) pending = {0};
    ARRAY_PUSH(pending, tracee->registers.rip);
    while (pending.count > 0) {
        uint64_t runtime_addr = pending.items[--pending.count];
        if (map_get(&seen, MAP_KEY(0, runtime_addr)))
            continue;
        map_put(&seen, MAP_KEY(0, runtime_addr), 1);
        ZydisDecodedInstruction instruction;
        if (++explored > MAX_EXPLORED_INSTRUCTIONS ||
            !tracee_decode(tracee, runtime_addr, &instruction))
            return false;
        uint64_t next = runtime_addr + instruction.length;
        if (is_exit(&instruction)) {
            if (exit_count == TRACEE_MAX_BREAKPOINTS)
                return false;
            exits[exit_count++] = runtime_addr;
            continue;
        }
        if (instruction.raw.imm[0].is_relative)
            ARRAY_PUSH(pending, next + (uint64_t)instruction.raw.imm[0].value.s);
        if (instruction.meta.category != ZYDIS_CATEGORY_UNCOND_BR)
            ARRAY_PUSH(pending, next);
    }
    tracee_set_breakpoints(tracee, exits, exit_count);
    return true;
}

/* Prepares the thread to get closer to the return of its innermost function. */
static bool run_innermost(struct true_stack *truth)
{
    struct tracee *tracee = truth->tracee;
    uint64_t pc = tracee->registers.rip, sp = tracee->registers.rsp;
    ZydisDecodedInstruction instruction;
    if (!tracee_decode(tracee, pc, &instruction))
        return false;
    if (instruction.meta.category == ZYDIS_CATEGORY_CALL)
        return run_until(truth, (struct walked_frame){pc + instruction.length, sp});
    truth->previous_sp = sp;
    truth->is_at_return = instruction.meta.category == ZYDIS_CATEGORY_RET;
    truth->is_single_step = is_exit(&instruction) ||
                            truth->step_count++ % STEPS_BETWEEN_EXPLORATIONS != 0 ||
                            !set_breakpoints_at_exits(tracee);
    if (truth->is_single_step)
        tracee_set_breakpoints(tracee, NULL, 0);
    else
        truth->step_count = 0;
    return true;
}

bool true_stack_advance(struct true_stack *truth)
{
    struct walked_stack *stack = &truth->stack;
    uint64_t pc = truth->tracee->registers.rip, sp = truth->tracee->registers.rsp;
    /* A lower sp means a recursive call. A function may also pop its arguments when it returns. */
    if (truth->awaited.pc && (pc != truth->awaited.pc || sp - truth->awaited.sp > sizeof(uint32_t)))
        return true;
    truth->awaited.pc = 0;
    /* If the thread was stopped in a system call, its first step only leaves the kernel. */
    if (truth->is_at_return && sp != truth->previous_sp)
        ARRAY_PUSH(stack->frames, (struct walked_frame){pc, sp});

    size_t known = stack->frames.count;
    if (cfi_walk(&truth->walker, stack) == WALK_FINISHED)
        return false;
    truth->has_run = true;
    if (stack->frames.count == known)
        return run_innermost(truth);
    return run_until(truth, stack->frames.items[stack->frames.count - 1]);
}

void true_stack_give_up(struct true_stack *truth)
{
    ++*map_slot(&truth->failed_waits, MAP_KEY(0, truth->awaited.pc));
}

void true_stack_await_handler(struct true_stack *truth)
{
    const struct user_regs_struct *registers = &truth->tracee->registers;
    if (!truth->awaited.pc)
        run_until(truth, (struct walked_frame){registers->rip, registers->rsp});
    tracee_clear_resume_flag(truth->tracee);
}
