/* The analysis builds the graph of the instructions that can be reached from an address, without
 * entering calls. It then carries frame formulas backwards through the graph, from every return.
 * Code that realigns the stack, shares its tail with another function, or is a subroutine in the
 * middle of a function needs no special case, because the code itself must find its way back.
 *
 * Any path that the processor can really take gives the right formula. But two kinds of edge may
 * not be real, so each formula has a degree of doubt, and the least doubtful one wins:
 *
 * - The edge past a call is not real if the callee never returns. The path then runs into the next
 *   function, and shows a call that was made without a frame, which compilers do not emit.
 * - The targets of an indirect jump are unknown. The code after the jump stands in for them. It is
 *   usually one of the targets, or else the next function, which suits a tail call.
 *
 * If the two sides of a branch give conflicting formulas of equal doubt, as they do in a loop that
 * moves the stack pointer, no path through that branch is used. */
#include "collector/inspector/code/return_paths.h"

#include "collector/inspector/code/instructions.h"

enum {
    MAX_NODES = 1 << 16,
    MAX_DECODED_COUNT = 4 << 20, /* Decoding this many instructions takes about a second. */
    MAX_PADDING_BYTES = 64,
    MAX_ROUNDS = 4,
    FUNCTION_ALIGNMENT = 16,
};

enum doubt {
    DOUBT_NONE,
    DOUBT_CALL, /* The path passes a call. */
    DOUBT_GUESS,
    DOUBT_NO_PATH,
};

/* Nodes are numbered from 1, and 0 means none. The edge from node n to the next instruction has the
 * number 2n, and the edge to its target has the number 2n + 1. */
struct path_node {
    uint64_t elf_addr;
    struct effects effects;
    uint32_t first_incoming; /* The edges that end at a node form a list. */
    uint32_t next_incoming[2];
    uint32_t formula; /* An index into `formulas`, valid unless the doubt is DOUBT_NO_PATH. */
    uint8_t doubt;
    bool has_conflict;
};

/* A formula that has reached a node, and waits for its turn. */
struct offer {
    uint32_t node, formula;
};

struct offers {
    ARRAY(struct offer) by_doubt[DOUBT_NO_PATH];
};

static void offers_deinit(struct offers *offers)
{
    for (size_t i = 0; i < COUNT_OF(offers->by_doubt); i++)
        ARRAY_FREE(offers->by_doubt[i]);
}

void return_paths_deinit(struct return_paths *paths)
{
    ARRAY_FREE(paths->nodes);
    ARRAY_FREE(paths->formulas);
    map_deinit(&paths->node_numbers);
}

static struct path_node *node_at(const struct return_paths *paths, uint32_t number)
{
    return &paths->nodes.items[number - 1];
}

static enum landmark landmark_at(const struct return_paths *paths, uint64_t elf_addr)
{
    return paths->landmark_at(paths->context, elf_addr);
}

/* Returns the number of the node for an address, and adds the node if it is new and there is room.
 */
static uint32_t reach(struct return_paths *paths, uint64_t elf_addr)
{
    if (paths->nodes.count == MAX_NODES)
        return (uint32_t)map_get(&paths->node_numbers, MAP_KEY(elf_addr, 0));
    uint64_t *number = map_slot(&paths->node_numbers, MAP_KEY(elf_addr, 0));
    if (*number == 0) {
        ARRAY_PUSH(paths->nodes, (struct path_node){.elf_addr = elf_addr});
        *number = paths->nodes.count;
    }
    return (uint32_t)*number;
}

static void add_edge(struct return_paths *paths, uint32_t from, bool is_target, uint64_t to_addr)
{
    uint32_t to = reach(paths, to_addr);
    if (to == 0)
        return;
    node_at(paths, from)->next_incoming[is_target] = node_at(paths, to)->first_incoming;
    node_at(paths, to)->first_incoming = 2 * from + is_target;
}

static uint64_t skip_padding(const struct return_paths *paths, uint64_t elf_addr)
{
    uint64_t at = elf_addr;
    while (at - elf_addr < MAX_PADDING_BYTES && landmark_at(paths, at) == LANDMARK_NONE) {
        struct effects effects = effects_at(paths->file, at);
        if (!effects.is_padding)
            break;
        at += effects.length;
    }
    return at;
}

static bool ends_function(const struct return_paths *paths, uint64_t elf_addr)
{
    return landmark_at(paths, skip_padding(paths, elf_addr)) != LANDMARK_NONE;
}

/* Returns whether a call is followed by another function, and so does not return. In stripped code,
 * the sign of that is padding and then a prologue. */
static bool is_last_call(const struct return_paths *paths, uint64_t return_addr)
{
    uint64_t next_addr = skip_padding(paths, return_addr);
    if (landmark_at(paths, next_addr) != LANDMARK_NONE)
        return true;
    if (next_addr == return_addr)
        return false;
    struct effects next = effects_at(paths->file, next_addr);
    return next.move_count > 1 && next.moves[0].kind == MOVE_STORE &&
           effects_write(&next, paths->file->arch->sp);
}

/* Decodes a node's instruction, and adds its edges. */
static void expand(struct return_paths *paths, uint32_t number)
{
    uint64_t elf_addr = node_at(paths, number)->elf_addr;
    struct effects effects = {.flow = FLOW_TRAP};
    if (elf_file_is_executable(paths->file, elf_addr))
        effects = effects_at(paths->file, elf_addr);
    uint64_t next_addr = elf_addr + effects.length;
    bool has_target = effects.flow == FLOW_JUMP || effects.flow == FLOW_BRANCH;
    if (has_target && landmark_at(paths, effects.target_addr) == LANDMARK_ENTRY)
        effects.flow = FLOW_RETURN;
    else if (has_target)
        add_edge(paths, number, true, effects.target_addr);
    if (effects.flow == FLOW_INDIRECT_JUMP && !ends_function(paths, next_addr))
        add_edge(paths, number, false, skip_padding(paths, next_addr));
    if (effects.flow == FLOW_NEXT || effects.flow == FLOW_BRANCH ||
        (effects.flow == FLOW_CALL && !is_last_call(paths, next_addr)))
        add_edge(paths, number, false, next_addr);
    node_at(paths, number)->effects = effects;
}

/* Returns the doubt that a call to target_addr, which is 0 if unknown, comes back to `next`. */
static enum doubt doubt_of_call(const struct return_paths *paths, uint64_t target_addr,
                                const struct path_node *next)
{
    const struct arch *arch = paths->file->arch;
    if (!frame_formula_is_frameless(&paths->formulas.items[next->formula], arch))
        return DOUBT_CALL;
    /* Assembly code may call its own subroutines without a frame, but not a compiled function. */
    if (target_addr && landmark_at(paths, target_addr) == LANDMARK_ENTRY)
        return DOUBT_NO_PATH;
    bool may_start_function = next->effects.is_padding || effects_write(&next->effects, arch->sp) ||
                              next->elf_addr % FUNCTION_ALIGNMENT == 0;
    return may_start_function ? DOUBT_GUESS : DOUBT_CALL;
}

/* Offers a node the formula that holds after its instruction. */
static void offer(struct return_paths *paths, struct offers *offers, uint32_t number,
                  uint32_t formula, enum doubt doubt)
{
    if (doubt == DOUBT_NO_PATH)
        return;
    struct frame_formula before = paths->formulas.items[formula];
    if (frame_formula_step_back(&before, paths->file->arch, &node_at(paths, number)->effects)) {
        if (!frame_formula_is_usable(&before, paths->file->arch))
            return;
        formula = (uint32_t)paths->formulas.count;
        ARRAY_PUSH(paths->formulas, before);
    }
    ARRAY_PUSH(offers->by_doubt[doubt], (struct offer){number, formula});
}

static void offer_to_predecessors(struct return_paths *paths, struct offers *offers,
                                  const struct path_node *node)
{
    for (uint32_t edge = node->first_incoming; edge != 0;) {
        const struct path_node *from = node_at(paths, edge / 2);
        enum doubt doubt = from->effects.flow == FLOW_INDIRECT_JUMP ? DOUBT_GUESS : DOUBT_NONE;
        if (from->effects.flow == FLOW_CALL)
            doubt = doubt_of_call(paths, from->effects.target_addr, node);
        offer(paths, offers, edge / 2, node->formula, MAX(doubt, (enum doubt)node->doubt));
        edge = from->next_incoming[edge % 2];
    }
}

/* Gives each node its least doubtful formula. Returns false if it has found new conflicts, which
 * other formulas may depend on. */
static bool propagate(struct return_paths *paths)
{
    SCOPED(offers) offers = {0};
    paths->formulas.count = 0;
    ARRAY_PUSH(paths->formulas, frame_formula_at_return(paths->file->arch));
    for (uint32_t number = 1; number <= paths->nodes.count; number++) {
        struct path_node *node = node_at(paths, number);
        node->doubt = DOUBT_NO_PATH;
        if (node->effects.flow == FLOW_RETURN)
            offer(paths, &offers, number, 0, DOUBT_NONE);
        /* An indirect jump with no code after it is probably a tail call. */
        if (node->effects.flow == FLOW_INDIRECT_JUMP &&
            ends_function(paths, node->elf_addr + node->effects.length))
            offer(paths, &offers, number, 0, DOUBT_GUESS);
    }
    bool is_consistent = true;
    for (enum doubt doubt = 0; doubt < DOUBT_NO_PATH; doubt++) {
        for (size_t i = 0; i < offers.by_doubt[doubt].count; i++) {
            struct offer next = offers.by_doubt[doubt].items[i];
            struct path_node *node = node_at(paths, next.node);
            if (node->doubt == DOUBT_NO_PATH && !node->has_conflict) {
                node->doubt = doubt;
                node->formula = next.formula;
                offer_to_predecessors(paths, &offers, node);
            } else if (node->doubt == doubt &&
                       frame_formulas_conflict(&paths->formulas.items[node->formula],
                                               &paths->formulas.items[next.formula])) {
                node->has_conflict = true;
                is_consistent = false;
            }
        }
    }
    return is_consistent;
}

static void analyse_from(struct return_paths *paths, uint64_t elf_addr)
{
    paths->nodes.count = 0;
    map_deinit(&paths->node_numbers);
    reach(paths, elf_addr);
    for (uint32_t number = 1; number <= paths->nodes.count; number++)
        expand(paths, number);
    paths->decoded_count += paths->nodes.count;
    for (int round = 0; round < MAX_ROUNDS; round++)
        if (propagate(paths))
            return;
    ARRAY_EACH (node, paths->nodes)
        node->doubt = DOUBT_NO_PATH;
}

bool return_paths_rule(struct return_paths *paths, uint64_t elf_addr, bool is_return,
                       struct unwind_rule *rule)
{
    uint64_t target_addr = 0;
    if (is_return &&
        (instructions_follow_call(paths->file, elf_addr, &target_addr) != TRISTATE_YES ||
         is_last_call(paths, elf_addr)))
        return false;
    uint32_t number = (uint32_t)map_get(&paths->node_numbers, MAP_KEY(elf_addr, 0));
    /* A full graph may lack the returns that its later nodes lead to. */
    if (number == 0 ||
        (paths->nodes.count == MAX_NODES && node_at(paths, number)->doubt >= DOUBT_GUESS)) {
        if (paths->decoded_count > MAX_DECODED_COUNT)
            return false;
        analyse_from(paths, elf_addr);
        number = 1;
    }
    const struct path_node *node = node_at(paths, number);
    enum doubt doubt = node->doubt;
    if (is_return && doubt != DOUBT_NO_PATH)
        doubt = MAX(doubt, doubt_of_call(paths, target_addr, node));
    if (doubt == DOUBT_NO_PATH)
        return false;
    const struct arch *arch = paths->file->arch;
    struct frame_formula formula = paths->formulas.items[node->formula];
    if (is_return && arch->lr != ARCH_NO_REGISTER)
        frame_formula_step_back(&formula, arch, &(struct effects){.overwritten = 1U << arch->lr});
    /* On i386 many functions pop their own arguments, which their callers' code does not show. */
    bool passes_call = is_return || doubt == DOUBT_CALL;
    rule->source =
        doubt == DOUBT_GUESS || (arch == &arch_i386 && passes_call) ? RULE_GUESSED : RULE_FROM_CODE;
    return frame_formula_to_rule(&formula, arch, rule);
}
