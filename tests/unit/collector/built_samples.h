/* A fixture in which tests of the unwinder and of callchain merging build samples and CFI rules.
 *
 * The fixture defines its own inspector_describe_sites, which replaces the real inspector, so only
 * one file of a program may include it. The address with index i has the offset 16 * i. */
#pragma once
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "collector/unwind/callchain.h"

enum {
    BINARY_PROGRAM,
    BINARY_ABSENT,
    BINARY_JIT,
    BINARY_KERNEL,
    BINARY_COUNT
};
enum {
    ADDRESS_COUNT = 256,
    STACK_BASE = 0x70000000
};

struct fixture {
    struct binary_snapshot binaries[BINARY_COUNT];
    struct location addresses[ADDRESS_COUNT];
    struct code_site sites[ADDRESS_COUNT];
    struct unwind_rule rules[ADDRESS_COUNT];
    /* Where the CFI of an address is ignored, it has the site and the rule of this address. */
    uint32_t inferred_like[ADDRESS_COUNT];
    struct function_code functions[ADDRESS_COUNT];
    unsigned inspector_calls;
    struct rule_cache cache;
    struct sampled_event event;
    struct trace trace;
    struct decoded_sample sample;
};

static struct fixture *fixture;

/* NOLINTNEXTLINE(misc-definitions-in-headers) */
bool inspector_describe_sites(struct inspector *inspector, const struct binary_record *binary,
                              struct site_query *query, struct error *err)
{
    (void)inspector, (void)binary, (void)err;
    fixture->inspector_calls++;
    if (query->function)
        *query->function = fixture->functions[query->sites.items[0].offset / 16];
    query->rules.count = 0;
    ARRAY_EACH (site, query->sites) {
        size_t address = (site->offset & ~SITE_WITHOUT_CFI) / 16;
        if (site->offset & SITE_WITHOUT_CFI)
            address = fixture->inferred_like[address];
        *site = fixture->sites[address];
        if (site->rule >= 0) {
            site->rule = (int32_t)query->rules.count;
            ARRAY_PUSH(query->rules, fixture->rules[address]);
        }
    }
    return true;
}

/* NOLINTNEXTLINE(misc-definitions-in-headers) */
bool inspector_describe_jit_sites(struct inspector *inspector, struct jit_unwind_table table,
                                  struct site_query *query, struct error *err)
{
    (void)table;
    return inspector_describe_sites(inspector, NULL, query, err);
}

static inline void start_sample(const struct arch *arch, uint32_t pc, uint32_t copy_bytes)
{
    struct decoded_sample *sample = &fixture->sample;
    memset(sample, 0, sizeof *sample);
    sample->arch = arch;
    sample->word_bytes = arch->word_bytes;
    sample->flags = WIRE_SAMPLE_STACK;
    sample->ip = sample->user_pc = pc;
    sample->sp = STACK_BASE;
    sample->copy_bytes = copy_bytes;
    sample->branch_hw_index = -1;
    for (size_t i = 0; i < ARCH_REGISTER_COUNT; i++)
        sample->registers[i] = WORD_UNKNOWN;
}

static inline int fixture_setup(void **state)
{
    (void)state;
    fixture = NEW(struct fixture);
    fixture->binaries[BINARY_PROGRAM].version = 1;
    fixture->binaries[BINARY_JIT].record.kind = CODE_ANONYMOUS;
    fixture->binaries[BINARY_KERNEL].record.kind = CODE_KERNEL;
    fixture->binaries[BINARY_KERNEL].version = 2;
    for (size_t i = 0; i < ADDRESS_COUNT; i++) {
        fixture->addresses[i].offset = i * 16;
        fixture->sites[i] = (struct code_site){
            .rule = -1, .function_start = SITE_NO_OFFSET, .call_target = SITE_NO_OFFSET};
    }
    fixture->event.method = WIRE_METHOD_DWARF;
    fixture->cache.max_bytes = MIB;
    return 0;
}

static inline int fixture_teardown(void **state)
{
    (void)state;
    rule_cache_deinit(&fixture->cache);
    ARRAY_FREE(fixture->trace.frames);
    free(fixture);
    return 0;
}

#define FIXTURE_TEST(name) cmocka_unit_test_setup_teardown(name, fixture_setup, fixture_teardown)

static inline struct word code(uint32_t address)
{
    return (struct word){fixture->addresses[address].offset, address, true};
}

static inline struct word stack_at(uint32_t offset)
{
    return WORD_NUMBER(STACK_BASE + offset);
}

/* Puts a word into the stack copy, `offset` bytes above the stack pointer. */
static inline void put_word(uint32_t offset, struct word word)
{
    struct decoded_sample *sample = &fixture->sample;
    uint32_t index = sample->word_count++, slot = offset / sample->word_bytes;
    sample->index_of_slot[slot] = (uint16_t)index;
    sample->slot_of_index[index] = (uint16_t)slot;
    sample->words[index] = word;
}

/* Gives the address a rule in which the CFA is register `base` plus `offset`, and the return
 * address is saved just below the CFA. */
static inline struct unwind_rule *set_rule(uint32_t address, unsigned base, int offset)
{
    fixture->sites[address].rule = 0;
    fixture->rules[address].cfa = (struct rule_value){offset, RULE_REGISTER, (uint8_t)base};
    fixture->rules[address].return_address =
        (struct rule_value){-fixture->sample.arch->word_bytes, RULE_AT_CFA};
    return &fixture->rules[address];
}

static inline void set_outermost(uint32_t address)
{
    set_rule(address, fixture->sample.arch->sp, 8)->return_address.how = RULE_UNDEFINED;
}

static inline void save_register(struct unwind_rule *rule, unsigned number, int offset)
{
    rule->registers[rule->register_count++] =
        (struct rule_register){{offset, RULE_AT_CFA}, (uint8_t)number};
}

static inline void merge_sample(void)
{
    rule_cache_begin(&fixture->cache, fixture->binaries, fixture->addresses, ADDRESS_COUNT);
    callchain_request_sites(&fixture->cache, &fixture->event, &fixture->sample);
    if (fixture->event.method == WIRE_METHOD_DWARF)
        rule_cache_request_returns(&fixture->cache);
    rule_cache_fetch(&fixture->cache);
    callchain_merge(&fixture->cache, &fixture->event, &fixture->sample, &fixture->trace);
}

/* Merges the sample, and checks its ending and its addresses, leaf first. */
static inline void check_stack(enum stack_ending ending, const uint32_t *addresses, size_t depth)
{
    merge_sample();
    for (size_t i = 0; i < MIN(depth, fixture->trace.frames.count); i++)
        assert_int_equal(fixture->trace.frames.items[i].address, addresses[i]);
    assert_int_equal(fixture->trace.frames.count, depth);
    assert_int_equal(fixture->trace.ending, ending);
}

#define ADDRESSES(...) (const uint32_t[]){__VA_ARGS__}, COUNT_OF(((const uint32_t[]){__VA_ARGS__}))
#define assert_stack(ending, ...) check_stack(ending, ADDRESSES(__VA_ARGS__))
