/* Caches sites for the samples of all hosts. A site is the unwind rule and the enclosing function
 * of a code address. Calls to the inspector are expensive, so the caller first requests the sites
 * that a batch will probably need, and then fetches them with one call per binary. Only one thread
 * may use a cache. */
#pragma once
#include "collector/inspector/inspector.h"
#include "collector/unwind/decoded_sample.h"

/* An unwind_rule without its unused entries. */
struct cached_rule {
    struct rule_value cfa, return_address;
    struct record_hint hint;
    bool is_signal_frame;
    uint8_t register_count;
    uint8_t source; /* An enum rule_source. */
    const struct rule_operation *operations;
    struct rule_register registers[];
};

/* The cached form of a struct code_site, which says what a binary contains at one address. */
struct site {
    const struct cached_rule *rule;       /* NULL if the address has no CFI. */
    uint64_t function_start, call_target; /* SITE_NO_OFFSET if unknown. */
    uint8_t follows_call;                 /* TRISTATE_YES, TRISTATE_NO or TRISTATE_UNKNOWN. */
    bool has_binary;                      /* Whether the collector has a file for the binary. */
    bool calls_cfi; /* Whether call_target is a function with CFI, and not a PLT stub. */
};

/* A new cache is all zeroes, apart from `inspector` and `max_bytes`. */
struct rule_cache {
    struct inspector *inspector; /* Borrowed. */
    size_t max_bytes, block_bytes;
    struct map sites;       /* (binary's version and is_return, offset) -> struct site */
    struct map rules;       /* hash of an unwind_rule -> struct cached_rule */
    struct map functions;   /* (binary's version, offset) -> struct function_code */
    struct map quarantined; /* binary's version -> when its unreadable files may be tried again */
    ARRAY(void *) blocks;   /* The allocations that hold the sites and the rules. */

    /* The fields below describe the current batch. */
    const struct binary_snapshot *binaries;
    const struct location *addresses;
    size_t address_count;
    ARRAY(const struct site *) slots; /* By address * 2 + is_return. NULL if not requested. */
    ARRAY(struct site_request) requests;
    struct site_query query;
    size_t fetched_functions;
    /* Set if reading unwind rules failed although no file was to blame, as when the inspector
     * cannot start. Some rules are then missing, so the batch's stacks must be discarded. */
    struct error failure;
};

void rule_cache_deinit(struct rule_cache *cache);

/* Starts a batch, and borrows its tables. The `address` parameters below are indexes into
 * `addresses`. Pointers to sites that were returned for earlier batches become invalid. */
void rule_cache_begin(struct rule_cache *cache, const struct binary_snapshot *binaries,
                      const struct location *addresses, size_t address_count);

/* Queues a code address for the next rule_cache_fetch, unless its unwind rule is cached. */
void rule_cache_request(struct rule_cache *cache, uint32_t address, bool is_return);
/* Queues each of the batch's addresses in ELF files as a return address, unless it was requested as
 * a leaf. That covers the return addresses in the stack copies, without decoding the copies. */
void rule_cache_request_returns(struct rule_cache *cache);
void rule_cache_fetch(struct rule_cache *cache);

/* Returns what is known about a code address, and fetches that if necessary. Never returns NULL. */
const struct site *rule_cache_site(struct rule_cache *cache, uint32_t address, bool is_return);
/* Like rule_cache_site, but the site's rule is inferred from the instructions even if there is CFI.
 */
const struct site *rule_cache_site_without_cfi(struct rule_cache *cache, uint32_t address,
                                               bool is_return);
/* Returns the code of the function at a location in one of the batch's binaries, and fetches that
 * if necessary. The result has no parts if the code is unknown. */
const struct function_code *rule_cache_function(struct rule_cache *cache, struct location location);
enum code_kind rule_cache_kind(const struct rule_cache *cache, uint32_t address);
