/* Caches what the unwinder needs to know about each code address, for the samples of all hosts.
 *
 * A call to the inspector is expensive, so the caller first requests the sites that a batch will
 * probably need, and then fetches them with one call for each binary. Only one thread may use a
 * cache. */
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

/* The cached form of a struct code_site, which says what a binary contains at one address. */
struct site {
    const struct cached_rule *rule;       /* NULL if the address has no CFI. */
    uint64_t function_start, call_target; /* SITE_NO_OFFSET if unknown. */
    uint8_t follows_call;                 /* TRISTATE_YES, TRISTATE_NO or TRISTATE_UNKNOWN. */
    bool has_binary;                      /* Whether the collector has a file for the binary. */
};

struct rule_cache;

struct rule_cache *rule_cache_create(struct inspector *inspector, size_t max_bytes);
void rule_cache_destroy(struct rule_cache *cache); /* Accepts NULL. */

/* Starts a batch, and borrows its tables. The `address` parameters below are indexes into
 * `addresses`. Pointers to sites that were returned for earlier batches become invalid. */
void rule_cache_begin(struct rule_cache *cache, const struct binary_snapshot *binaries,
                      const struct location *addresses, size_t address_count);

/* Adds a site to those that the next rule_cache_fetch gets, unless it is cached. */
void rule_cache_request(struct rule_cache *cache, uint32_t address, bool is_return);
/* Requests every address in an ELF file as a return address, except those that were already
 * requested as a leaf. This covers the addresses in the stack copies without decoding the copies.
 */
void rule_cache_request_returns(struct rule_cache *cache);
void rule_cache_fetch(struct rule_cache *cache);

/* Returns a site, and fetches it first if it was not requested. Never returns NULL. */
const struct site *rule_cache_site(struct rule_cache *cache, uint32_t address, bool is_return);
const struct location *rule_cache_address(const struct rule_cache *cache, uint32_t address);
enum code_kind rule_cache_kind(const struct rule_cache *cache, uint32_t address);

/* Returns false if a fetch for the current batch failed although the file was not to blame, for
 * example because the inspector could not start. Some sites of the batch then have no rule when
 * they should have one, so the caller must discard every stack that it has made from them. */
bool rule_cache_check(const struct rule_cache *cache, struct error *err);
