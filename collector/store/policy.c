#include "collector/store/policy.h"

#include <inttypes.h>
#include <strings.h>

#include "shared/base/text.h"
#include "shared/options/units.h"

#define DEFAULT_ROLLUPS "5m:1d,1h:7d"
#define DEFAULT_RETENTION "30d"
#define LEAST_MAX_BYTES MIB

static bool is_none(const char *text)
{
    return strcasecmp(text, "none") == 0;
}

static bool parse_seconds(const char *text, int64_t *seconds, struct error *err)
{
    int64_t duration_ms;
    if (!units_parse_duration(text, &duration_ms, err))
        return false;
    *seconds = duration_ms / 1000;
    return (*seconds > 0 && duration_ms % 1000 == 0) ||
           error_set(err, ERROR_USAGE, "'%s' must be a whole number of seconds, 1s or more", text);
}

static bool add_rollup(struct policy *policy, char *text, int64_t resolution_s, struct error *err)
{
    char *colon = strchr(text, ':');
    if (!colon)
        return error_set(err, ERROR_USAGE, "'%s' is not WIDTH:AGE; write as in %s, or none", text,
                         DEFAULT_ROLLUPS);
    if (policy->rollup_count == POLICY_MAX_ROLLUPS)
        return error_set(err, ERROR_USAGE, "give at most %d rollups", POLICY_MAX_ROLLUPS);
    *colon = '\0';
    struct policy_rollup *rollup = &policy->rollups[policy->rollup_count++];
    if (!parse_seconds(text_trim(text), &rollup->width_s, err) ||
        !parse_seconds(text_trim(colon + 1), &rollup->age_s, err))
        return false;

    const struct policy_rollup *before = rollup > policy->rollups ? rollup - 1 : NULL;
    if (before && (rollup->width_s <= before->width_s || rollup->age_s <= before->age_s))
        return error_set(err, ERROR_USAGE,
                         "each rollup must be wider and older than the one before, as in %s",
                         DEFAULT_ROLLUPS);
    int64_t unit_s = before ? before->width_s : resolution_s;
    return rollup->width_s % unit_s == 0 ||
           error_set(err, ERROR_USAGE, "the width %s must be a multiple of %s, %" PRId64 "s",
                     text_trim(text), before ? "the one before" : "--resolution", unit_s);
}

static bool read_rollups(struct policy *policy, const char *given, int64_t resolution_s,
                         struct error *err)
{
    if (given && is_none(given))
        return true;
    /* The default must do for any resolution. Buckets that are wider than a rollup skip it. */
    AUTO_FREE char *list = string_copy(given ? given : DEFAULT_ROLLUPS);
    for (char *rest = list; rest;)
        if (!add_rollup(policy, strsep(&rest, ","), given ? resolution_s : 1, err))
            return false;
    return true;
}

static bool read_max_size(struct policy *policy, const char *text, struct error *err)
{
    if (is_none(text))
        return true;
    return units_parse_size(text, &policy->max_bytes, err) &&
           ((policy->max_bytes >= LEAST_MAX_BYTES && policy->max_bytes <= INT64_MAX) ||
            error_set(err, ERROR_USAGE, "it must be a size of 1M or more, or none"));
}

bool policy_read(struct policy *policy, const struct options *options, int64_t resolution_s,
                 struct error *err)
{
    *policy = (struct policy){0};
    if (!read_rollups(policy, options_text(options, "rollup", NULL), resolution_s, err))
        return options_blame(options, "rollup", err);
    const char *retention = options_text(options, "retention", DEFAULT_RETENTION);
    if (!is_none(retention) && !parse_seconds(retention, &policy->retention_s, err))
        return options_blame(options, "retention", err);
    return read_max_size(policy, options_text(options, "max-size", "none"), err) ||
           options_blame(options, "max-size", err);
}
