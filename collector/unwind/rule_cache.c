/* The cache has two levels. The `sites` map lasts across batches, and is keyed by a binary's
 * version and an offset. A binary gets a new version whenever its files change, so stale entries
 * are never found again. The `slots` array is indexed by the current batch's addresses, so the
 * unwinder pays for one hash lookup for each distinct address and not for each frame. Many sites
 * have the same rule, so each distinct rule is stored once. */
#include "collector/unwind/rule_cache.h"

#include "shared/base/clock.h"
#include "shared/base/log.h"

enum {
    SITES_PER_CALL = 16384,
    PREFETCH_DISTANCE = 8,
    MAX_FETCHED_FUNCTIONS = 256, /* In one batch. Each takes a call, and may be long to decode. */
    /* After a file has crashed or hung the inspector, it is not read again for this long. */
    QUARANTINE_MS = 60000,
};

struct site_request {
    uint64_t binary, offset; /* Requests are sorted by these. */
    uint32_t slot;
};

static const struct site site_without_binary = {.function_start = SITE_NO_OFFSET,
                                                .call_target = SITE_NO_OFFSET};
/* The result for a code address whose file could not be read, or that has not been fetched yet. */
static const struct site site_unreadable = {
    .function_start = SITE_NO_OFFSET, .call_target = SITE_NO_OFFSET, .has_binary = true};

static void clear(struct rule_cache *cache)
{
    ARRAY_EACH (block, cache->blocks)
        free(*block);
    ARRAY_FREE(cache->blocks);
    map_deinit(&cache->sites);
    map_deinit(&cache->rules);
    map_deinit(&cache->functions);
    map_deinit(&cache->quarantined);
    cache->block_bytes = 0;
}

void rule_cache_deinit(struct rule_cache *cache)
{
    clear(cache);
    ARRAY_FREE(cache->slots);
    ARRAY_FREE(cache->requests);
    ARRAY_FREE(cache->query.sites);
    ARRAY_FREE(cache->query.rules);
}

void rule_cache_begin(struct rule_cache *cache, const struct binary_snapshot *binaries,
                      const struct location *addresses, size_t address_count)
{
    /* A full cache is emptied. Fetching a rule again takes microseconds, so no LRU is needed. */
    size_t index_bytes =
        map_bytes(&cache->sites) + map_bytes(&cache->rules) + map_bytes(&cache->functions);
    if (cache->block_bytes + index_bytes > cache->max_bytes)
        clear(cache);
    cache->binaries = binaries;
    cache->addresses = addresses;
    cache->address_count = address_count;
    cache->failure.kind = ERROR_NONE;
    cache->requests.count = cache->fetched_functions = 0;
    ARRAY_RESERVE(cache->slots, 2 * address_count + 1);
    memset(cache->slots.items, 0, 2 * address_count * sizeof *cache->slots.items);
}

static void *allocate(struct rule_cache *cache, size_t bytes)
{
    cache->block_bytes += bytes + 4 * sizeof(void *);
    return ARRAY_PUSH(cache->blocks, memory_zeroed(1, bytes));
}

static const struct cached_rule *intern_rule(struct rule_cache *cache,
                                             const struct unwind_rule *rule)
{
    uint64_t *slot = map_slot(&cache->rules, map_key_of_bytes(rule, sizeof *rule));
    if (*slot)
        return map_pointer(*slot);
    size_t register_bytes = rule->register_count * sizeof *rule->registers;
    size_t operation_bytes = rule->operation_count * sizeof *rule->operations;
    struct cached_rule *cached = allocate(cache, sizeof *cached + register_bytes);
    *cached = (struct cached_rule){
        rule->cfa,   rule->return_address, rule->hint, rule->is_signal_frame, rule->register_count,
        rule->source};
    memcpy(cached->registers, rule->registers, register_bytes);
    if (operation_bytes > 0)
        cached->operations =
            memcpy(allocate(cache, operation_bytes), rule->operations, operation_bytes);
    *slot = (uintptr_t)cached;
    return cached;
}

static struct map_key site_key(const struct binary_snapshot *binary, uint64_t offset,
                               bool is_return)
{
    return MAP_KEY(binary->version * 2 + is_return, offset);
}

void rule_cache_request(struct rule_cache *cache, uint32_t address, bool is_return)
{
    uint32_t slot = address * 2 + is_return;
    if (cache->slots.items[slot])
        return;
    const struct location *location = &cache->addresses[address];
    const struct binary_snapshot *binary = &cache->binaries[location->binary];
    const struct site *site = &site_without_binary;
    if (binary->version)
        site = map_get_pointer(&cache->sites, site_key(binary, location->offset, is_return));
    if (!site)
        ARRAY_PUSH(cache->requests,
                   (struct site_request){location->binary, location->offset, slot});
    cache->slots.items[slot] = site ? site : &site_unreadable;
}

void rule_cache_request_returns(struct rule_cache *cache)
{
    for (uint32_t address = 0; address < cache->address_count; address++) {
        const struct location *upcoming =
            &cache->addresses[MIN(address + PREFETCH_DISTANCE, cache->address_count - 1)];
        map_prefetch(&cache->sites,
                     site_key(&cache->binaries[upcoming->binary], upcoming->offset, true));
        if (!cache->slots.items[address * 2] &&
            code_kind_has(rule_cache_kind(cache, address), CODE_NEEDS_FILE_TO_UNWIND))
            rule_cache_request(cache, address, true);
        __builtin_prefetch(cache->slots.items[address * 2 + 1]);
    }
}

/* Has the inspector fill in cache->query, and returns whether it did. If the binary's file is to
 * blame for a failure, the file is not read for QUARANTINE_MS and its code is unwound without CFI.
 * Any other failure is kept in cache->failure. */
static bool query_inspector(struct rule_cache *cache, const struct binary_snapshot *binary)
{
    struct map_key key = MAP_KEY(binary->version, 0);
    if (cache->failure.kind != ERROR_NONE ||
        (int64_t)map_get(&cache->quarantined, key) > clock_monotonic_ms())
        return false;
    struct error err;
    if (binary->jit_table.eh_frame.left > 0
            ? inspector_describe_jit_sites(cache->inspector, binary->jit_table, &cache->query, &err)
            : inspector_describe_sites(cache->inspector, &binary->record, &cache->query, &err))
        return true;
    error_wrap(&err, "reading the unwind tables of %s", binary->record.path);
    if (err.kind == ERROR_BUSY || err.kind == ERROR_SYSTEM) {
        cache->failure = err;
        return false;
    }
    log_warning("%s", err.text);
    map_put(&cache->quarantined, key, (uint64_t)clock_monotonic_ms() + QUARANTINE_MS);
    return false;
}

/* Fetches and caches the unwind rules for `count` requested addresses, all in the same binary. */
static void fetch_from_binary(struct rule_cache *cache, const struct site_request *requests,
                              size_t count)
{
    const struct binary_snapshot *binary = &cache->binaries[requests->binary];
    struct site_query *query = &cache->query;
    query->sites.count = 0;
    for (size_t i = 0; i < count; i++)
        ARRAY_PUSH(query->sites, (struct code_site){.offset = requests[i].offset,
                                                    .is_return = requests[i].slot & 1});
    if (!query_inspector(cache, binary))
        return;

    AUTO_FREE const struct cached_rule **rules =
        NEW_ARRAY(const struct cached_rule *, query->rules.count);
    for (size_t i = 0; i < query->rules.count; i++)
        rules[i] = intern_rule(cache, &query->rules.items[i]);
    struct site *sites = allocate(cache, count * sizeof *sites);
    for (size_t i = 0; i < count; i++) {
        const struct code_site *found = &query->sites.items[i];
        const struct cached_rule *rule = found->rule < 0 ? NULL : rules[found->rule];
        sites[i] = (struct site){rule,
                                 found->function_start,
                                 found->call_target,
                                 found->follows_call,
                                 .has_binary = true,
                                 .calls_cfi = found->calls_cfi};
        map_put_pointer(&cache->sites, site_key(binary, requests[i].offset, requests[i].slot & 1),
                        &sites[i]);
        if (!(requests[i].offset & SITE_WITHOUT_CFI))
            cache->slots.items[requests[i].slot] = &sites[i];
    }
}

static int compare_requests(const void *left, const void *right)
{
    const struct site_request *a = left, *b = right;
    return COMPARE(a->binary, b->binary) ?: COMPARE(a->offset, b->offset);
}

void rule_cache_fetch(struct rule_cache *cache)
{
    ARRAY_SORT(cache->requests, compare_requests);
    const struct site_request *requests = cache->requests.items;
    for (size_t first = 0, end = 0; first < cache->requests.count; first = end) {
        while (end < cache->requests.count && end - first < SITES_PER_CALL &&
               requests[end].binary == requests[first].binary)
            end++;
        fetch_from_binary(cache, requests + first, end - first);
    }
    cache->requests.count = 0;
}

const struct site *rule_cache_site(struct rule_cache *cache, uint32_t address, bool is_return)
{
    const struct site **slot = &cache->slots.items[address * 2 + is_return];
    if (!*slot) {
        rule_cache_request(cache, address, is_return);
        rule_cache_fetch(cache);
    }
    return *slot;
}

const struct site *rule_cache_site_without_cfi(struct rule_cache *cache, uint32_t address,
                                               bool is_return)
{
    const struct location *location = &cache->addresses[address];
    const struct binary_snapshot *binary = &cache->binaries[location->binary];
    struct site_request request = {location->binary, location->offset | SITE_WITHOUT_CFI,
                                   address * 2 + is_return};
    struct map_key key = site_key(binary, request.offset, is_return);
    if (binary->version && !map_get(&cache->sites, key))
        fetch_from_binary(cache, &request, 1);
    return map_get_pointer(&cache->sites, key) ?: &site_unreadable;
}

const struct function_code *rule_cache_function(struct rule_cache *cache, struct location location)
{
    static const struct function_code unknown;
    const struct binary_snapshot *binary = &cache->binaries[location.binary];
    if (!binary->version || binary->record.kind != CODE_ELF)
        return &unknown;
    struct map_key key = MAP_KEY(binary->version, location.offset);
    struct function_code *cached = map_get_pointer(&cache->functions, key);
    if (cached || cache->fetched_functions == MAX_FETCHED_FUNCTIONS)
        return cached ?: &unknown;

    cache->fetched_functions++;
    struct function_code code = {0};
    cache->query.sites.count = 0;
    ARRAY_PUSH(cache->query.sites, (struct code_site){.offset = location.offset});
    cache->query.function = &code;
    bool is_read = query_inspector(cache, binary);
    cache->query.function = NULL;
    if (!is_read)
        return &unknown;
    cached = memcpy(allocate(cache, sizeof code), &code, sizeof code);
    map_put_pointer(&cache->functions, key, cached);
    return cached;
}

enum code_kind rule_cache_kind(const struct rule_cache *cache, uint32_t address)
{
    return cache->binaries[cache->addresses[address].binary].record.kind;
}
