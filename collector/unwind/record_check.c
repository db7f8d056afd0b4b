/* If the record belongs to a function further out, the return address of the current function lies
 * on the stack between the stack pointer and the record. So if no word there can be that return
 * address, the record is proved to be the function's own.
 *
 * A word that can be the return address proves nothing, because the unused slots of a frame hold
 * what earlier calls left there. The record is then followed, but the stack is not verified. These
 * signs count as evidence that the word is in use, and that the record must not be followed:
 *
 * - The word is on top of the stack of a leaf, alone or above a copy of the frame pointer. That is
 *   the state of a prologue, an epilogue or a stub. If the word and the record are also aligned as
 *   the ABI requires at a function's entry, the word is taken to be the return address.
 * - The word lies above a copy of the frame pointer, and the record is that of an entry stub or of
 *   a frame of HotSpot's interpreter. Compiled Java methods save the frame pointer like this
 * without setting it, unless the JVM runs with -XX:+PreserveFramePointer.
 * - The word is in compiled code whose CFI leads on to the record, and the record's function was
 *   called from compiled code too. */
#include "collector/unwind/record_check.h"

enum {
    MAX_TRIAL_STEPS = 4,
    STACK_ALIGNMENT = 16,
    /* A frame of HotSpot's interpreter has this many fixed words below its record. */
    HOTSPOT_FIXED_WORDS = 9,
    HOTSPOT_MAX_LOCALS_BYTES = 8192,
};

struct record {
    struct rule_cache *cache;
    const struct decoded_sample *sample;
    uint64_t addr;
    bool is_in_jit_code; /* Whether the function that is being unwound is generated code. */
    bool is_called_by_compiled_code;
};

/* Returns NULL for code that is not in a file, such as JIT code. */
static const struct site *return_site(struct rule_cache *cache, uint32_t address)
{
    bool is_in_file = code_kind_has(rule_cache_kind(cache, address), CODE_NEEDS_FILE_TO_UNWIND);
    return is_in_file ? rule_cache_site(cache, address, true) : NULL;
}

static bool has_cfi(const struct site *site)
{
    return site && site->rule && site->rule->source == RULE_FROM_TABLE;
}

/* Unwinds a few frames from the return address in a slot, as far as their rules are simple. Returns
 * false if that leads to a word that is not a return address, which shows that the slot is stale.
 */
static bool unwinds_from(const struct record *record, uint64_t slot_addr, const struct site *site)
{
    const struct arch *arch = record->sample->arch;
    for (int i = 0; i < MAX_TRIAL_STEPS && slot_addr < record->addr && has_cfi(site); i++) {
        const struct cached_rule *rule = site->rule;
        if (arch->lr != ARCH_NO_REGISTER || rule->cfa.how != RULE_REGISTER ||
            rule->cfa.base != arch->sp || rule->return_address.how != RULE_AT_CFA)
            return true;
        slot_addr += arch->word_bytes + (uint64_t)rule->cfa.offset;
        slot_addr += (uint64_t)rule->return_address.offset;
        struct word caller = sample_read(record->sample, slot_addr);
        if (caller.address == NOT_CODE)
            return !sample_copy_holds(record->sample, slot_addr);
        site = return_site(record->cache, caller.address);
        if (site && site->follows_call == TRISTATE_NO)
            return false;
    }
    return true;
}

static struct word word_below(const struct record *record, unsigned count)
{
    return sample_read(record->sample, record->addr - (uint64_t)count * record->sample->word_bytes);
}

/* Below its record, the interpreter keeps its caller's stack pointer, its own, and then pointers to
 * the method, its class, its profile and its constants (frame_x86.hpp in OpenJDK). */
static bool is_hotspot_interpreter(const struct record *record)
{
    struct word caller_sp = word_below(record, 1);
    if (!caller_sp.known || caller_sp.address != NOT_CODE || caller_sp.value <= record->addr ||
        caller_sp.value - record->addr > HOTSPOT_MAX_LOCALS_BYTES)
        return false;
    /* A saved frame pointer belongs to a frame further out, so it lies above that stack pointer. */
    struct word saved_fp = word_below(record, 0);
    if (saved_fp.known && saved_fp.value > record->addr && saved_fp.value <= caller_sp.value)
        return false;
    for (unsigned i = 2; i <= HOTSPOT_FIXED_WORDS; i++) {
        struct word word = word_below(record, i);
        bool is_on_stack = word.known && sample_copy_holds(record->sample, word.value);
        if (word.address != NOT_CODE || (i >= 3 && i <= 6 && is_on_stack))
            return false;
    }
    return true;
}

/* Judges the record by one code address that lies below it. `leaf_sp` is 0 unless the function is a
 * leaf. */
static enum record_owner judge_slot(const struct record *record, uint64_t slot_addr,
                                    uint32_t address, uint64_t leaf_sp)
{
    const struct site *site = return_site(record->cache, address);
    if (site && site->follows_call == TRISTATE_NO)
        return RECORD_IS_OWN;
    if (has_cfi(site)) {
        if (!unwinds_from(record, slot_addr, site))
            return RECORD_IS_OWN;
        if (record->is_called_by_compiled_code)
            return RECORD_IS_DOUBTFUL;
        /* Runtimes leave many of these behind. Such a call did not lead to code without CFI. */
        if (site->calls_cfi)
            return RECORD_IS_OWN;
    }
    uint64_t word_bytes = record->sample->word_bytes;
    struct word below = sample_read(record->sample, slot_addr - word_bytes);
    bool follows_saved_fp = below.known && below.address == NOT_CODE && below.value == record->addr;
    /* A direct call from a file reaches generated code only through a tail call. */
    bool may_call_leaf = !site || site->call_target == SITE_NO_OFFSET || !record->is_in_jit_code;
    if (may_call_leaf && slot_addr == leaf_sp && record->is_in_jit_code &&
        (slot_addr + word_bytes) % STACK_ALIGNMENT == 0 &&
        (record->addr % STACK_ALIGNMENT == 0 || is_hotspot_interpreter(record)))
        return RECORD_IS_CALLERS;
    if (may_call_leaf && leaf_sp == (follows_saved_fp ? slot_addr - word_bytes : slot_addr))
        return RECORD_IS_DOUBTFUL;
    bool is_below_fixed_words = record->addr - slot_addr > HOTSPOT_FIXED_WORDS * word_bytes;
    if (follows_saved_fp && (record->is_called_by_compiled_code ||
                             (is_below_fixed_words && is_hotspot_interpreter(record))))
        return RECORD_IS_DOUBTFUL;
    return RECORD_IS_PROBABLY_OWN;
}

/* Returns whether a register of a leaf may hold a return address other than `caller`. On x86 a
 * function holds its return address in a register while it moves its arguments. */
static bool may_return_through_register(struct rule_cache *cache, const struct frame_state *state,
                                        uint32_t caller)
{
    unsigned lr = state->sample->arch->lr;
    for (unsigned i = 0; i < ARCH_REGISTER_COUNT; i++) {
        uint32_t address = state->registers[i].address;
        if (address == NOT_CODE || address == caller || (lr != ARCH_NO_REGISTER && i != lr))
            continue;
        bool is_in_same_function =
            code_kind_has(rule_cache_kind(cache, address), CODE_IS_NAMED) &&
            cache->addresses[address].binary == cache->addresses[state->pc.address].binary;
        const struct site *site = return_site(cache, address);
        if (site ? site->follows_call != TRISTATE_NO : !is_in_same_function)
            return true;
    }
    return false;
}

enum record_owner record_check(struct rule_cache *cache, const struct frame_state *state,
                               bool is_return)
{
    const struct decoded_sample *sample = state->sample;
    const struct arch *arch = sample->arch;
    struct record record = {cache, sample, state->registers[arch->fp].value};
    uint32_t caller = sample_read(sample, record.addr + arch->word_bytes).address;
    record.is_called_by_compiled_code = has_cfi(return_site(cache, caller));

    record.is_in_jit_code = code_kind_has(rule_cache_kind(cache, state->pc.address), CODE_IS_JIT);

    bool has_link = arch->lr != ARCH_NO_REGISTER;
    enum record_owner owner = RECORD_IS_OWN;
    if (!is_return && may_return_through_register(cache, state, caller))
        owner = RECORD_IS_PROBABLY_OWN;
    uint64_t sp = state->registers[arch->sp].value;
    uint64_t slot_addr = MAX(sp, sample->sp);
    slot_addr += -slot_addr & (arch->word_bytes - 1);
    for (; slot_addr < record.addr && owner < RECORD_IS_CALLERS; slot_addr += arch->word_bytes) {
        uint32_t address = sample_read(sample, slot_addr).address;
        /* An adapter that realigns the stack leaves a copy of the frame's own address behind. */
        if (address == NOT_CODE || (is_return && address == state->pc.address))
            continue;
        enum record_owner by_slot =
            judge_slot(&record, slot_addr, address, is_return || has_link ? 0 : sp);
        owner = MAX(owner, by_slot);
    }
    return owner;
}
