/* Remembers what binaries say about their code addresses, for the samples of all hosts.
 *
 * Misses go to an inspector, one call for each binary in a batch. One thread per cache. */
#pragma once
#include "collector/inspector/inspector.h"
#include "collector/unwind/decoded_sample.h"

/* An unwind_rule without its unused entries. */
struct cached_rule {
    struct rule_value cfa, return_address;
    bool is_signal_frame;
    uint8_t register_count;
    const struct rule_operation *operations;
    struct rule_register registers[];
};

struct site {
    const struct cached_rule *rule;       /* NULL where there is none. */
    uint64_t function_start, call_target; /* Or SITE_NO_OFFSET. */
    uint8_t follows_call;                 /* An enum site_answer. */
    bool has_binary;
};

struct rule_cache;

struct rule_cache *rule_cache_create(struct inspector *inspector, size_t max_bytes);
void rule_cache_destroy(struct rule_cache *cache); /* Accepts NULL. */

/* Starts on a batch, borrowing its tables. Sites from earlier batches become invalid. */
void rule_cache_begin(struct rule_cache *cache, const struct binary_snapshot *binaries,
                      const struct location *addresses, size_t address_count);

/* Notes that a site will probably be asked for; rule_cache_fetch then gets all such at once. */
void rule_cache_expect(struct rule_cache *cache, uint32_t address, bool is_return);
/* Expects as a return address each address in a program that has not been expected at all. */
void rule_cache_expect_returns(struct rule_cache *cache);
void rule_cache_fetch(struct rule_cache *cache);

/* Never NULL. */
const struct site *rule_cache_site(struct rule_cache *cache, uint32_t address, bool is_return);
const struct location *rule_cache_address(const struct rule_cache *cache, uint32_t address);
enum code_kind rule_cache_kind(const struct rule_cache *cache, uint32_t address);
