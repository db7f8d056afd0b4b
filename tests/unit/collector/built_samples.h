/* Samples and binaries built by hand, for testing the unwinder and the callchain merger.
 *
 * It replaces the inspector, so include it in one file of a program. An address's index is also
 * its offset divided by 16. */
#pragma once
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "collector/unwind/merge.h"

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

struct world {
    struct binary_snapshot binaries[BINARY_COUNT];
    struct location addresses[ADDRESS_COUNT];
    struct code_site sites[ADDRESS_COUNT];
    struct unwind_rule rules[ADDRESS_COUNT];
    unsigned inspector_calls;
    struct rule_cache *cache;
    struct sampled_event mode;
    struct trace trace;
    struct decoded_sample sample;
};

static struct world *world;

/* NOLINTNEXTLINE(misc-definitions-in-headers) */
bool inspector_describe_sites(struct inspector *inspector, const struct binary_record *binary,
                              struct site_query *query, struct error *err)
{
    (void)inspector, (void)binary, (void)err;
    world->inspector_calls++;
    query->rules.count = 0;
    ARRAY_EACH (site, query->sites) {
        size_t address = site->offset / 16;
        *site = world->sites[address];
        if (site->rule >= 0) {
            site->rule = (int32_t)query->rules.count;
            ARRAY_PUSH(query->rules, world->rules[address]);
        }
    }
    return true;
}

static inline void start_sample(const struct arch *arch, uint32_t pc, uint32_t copy_bytes)
{
    struct decoded_sample *sample = &world->sample;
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

static inline int world_setup(void **state)
{
    (void)state;
    world = NEW(struct world);
    world->binaries[BINARY_PROGRAM].version = 1;
    world->binaries[BINARY_JIT].record.kind = CODE_ANONYMOUS;
    world->binaries[BINARY_KERNEL].record.kind = CODE_KERNEL;
    world->binaries[BINARY_KERNEL].version = 2;
    for (size_t i = 0; i < ADDRESS_COUNT; i++) {
        world->addresses[i].offset = i * 16;
        world->sites[i] = (struct code_site){
            .rule = -1, .function_start = SITE_NO_OFFSET, .call_target = SITE_NO_OFFSET};
    }
    world->mode.method = WIRE_METHOD_DWARF;
    world->cache = rule_cache_create(NULL, MIB);
    return 0;
}

static inline int world_teardown(void **state)
{
    (void)state;
    rule_cache_destroy(world->cache);
    ARRAY_FREE(world->trace.frames);
    free(world);
    return 0;
}

#define WORLD_TEST(name) cmocka_unit_test_setup_teardown(name, world_setup, world_teardown)

static inline struct word code(uint32_t address)
{
    return (struct word){world->addresses[address].offset, address, true};
}

static inline struct word stack_at(uint32_t offset)
{
    return WORD_NUMBER(STACK_BASE + offset);
}

static inline void put_word(uint32_t offset, struct word word)
{
    struct decoded_sample *sample = &world->sample;
    uint32_t index = sample->word_count++, slot = offset / sample->word_bytes;
    sample->index_of_slot[slot] = (uint16_t)index;
    sample->slot_of_index[index] = (uint16_t)slot;
    sample->words[index] = word;
}

/* CFA = base + offset, with the return address just below it. */
static inline struct unwind_rule *set_rule(uint32_t address, unsigned base, int offset)
{
    world->sites[address].rule = 0;
    world->rules[address].cfa = (struct rule_value){offset, RULE_REGISTER, (uint8_t)base};
    world->rules[address].return_address =
        (struct rule_value){-world->sample.arch->word_bytes, RULE_AT_CFA};
    return &world->rules[address];
}

static inline void set_outermost(uint32_t address)
{
    set_rule(address, world->sample.arch->sp, 8)->return_address.how = RULE_UNDEFINED;
}

static inline void save_register(struct unwind_rule *rule, unsigned number, int offset)
{
    rule->registers[rule->register_count++] =
        (struct rule_register){{offset, RULE_AT_CFA}, (uint8_t)number};
}

static inline void merge_sample(void)
{
    rule_cache_begin(world->cache, world->binaries, world->addresses, ADDRESS_COUNT);
    callchain_expect(world->cache, &world->mode, &world->sample);
    if (world->mode.method == WIRE_METHOD_DWARF)
        rule_cache_expect_returns(world->cache);
    rule_cache_fetch(world->cache);
    callchain_merge(world->cache, &world->mode, &world->sample, &world->trace);
}

static inline void check_stack(enum stack_ending ending, const uint32_t *addresses, size_t depth)
{
    merge_sample();
    for (size_t i = 0; i < MIN(depth, world->trace.frames.count); i++)
        assert_int_equal(world->trace.frames.items[i].address, addresses[i]);
    assert_int_equal(world->trace.frames.count, depth);
    assert_int_equal(world->trace.ending, ending);
}

#define ADDRESSES(...) (const uint32_t[]){__VA_ARGS__}, COUNT_OF(((const uint32_t[]){__VA_ARGS__}))
#define assert_stack(ending, ...) check_stack(ending, ADDRESSES(__VA_ARGS__))
