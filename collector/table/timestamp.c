#include "collector/table/timestamp.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "shared/options/units.h"

#define DIGITS "0123456789"
#define MAX_UNIX_S INT64_C(253402300799) /* The end of the year 9999. */

static const char *skip_fraction(const char *at)
{
    bool has_fraction = (*at == '.' || *at == ',') && isdigit((unsigned char)at[1]);
    return has_fraction ? at + 1 + strspn(at + 1, DIGITS) : at;
}

static bool parse_iso_8601(const char *text, int64_t *unix_s)
{
    struct tm fields = {0}, zone = {0};
    const char *at = strspn(text, DIGITS) == 4 ? strptime(text, "%Y-%m-%d", &fields) : NULL;
    if (!at)
        return false;
    struct tm normalised = fields;
    timegm(&normalised);
    if (normalised.tm_mday != fields.tm_mday) /* There is no such date, such as 30 February. */
        return false;
    if (*at && strchr("Tt ", *at)) { /* A time of day follows, such as "T14:30:05". */
        at = strptime(at + 1, "%H:%M", &fields);
        if (at && *at == ':')
            at = strptime(at + 1, "%S", &fields);
        if (!at)
            return false;
        at = skip_fraction(at);
    }
    if (!*at) {
        fields.tm_isdst = -1;
        *unix_s = mktime(&fields);
        return true;
    }
    at = strptime(strcmp(at, "z") == 0 ? "Z" : at, "%z", &zone);
    *unix_s = timegm(&fields) - zone.tm_gmtoff;
    return at && !*at;
}

static bool parse_unix_seconds(const char *text, int64_t *unix_s)
{
    size_t digits = strspn(text, DIGITS);
    if (digits == 0 || *skip_fraction(text + digits))
        return false;
    *unix_s = strtoimax(text, NULL, 10);
    return *unix_s <= MAX_UNIX_S;
}

bool timestamp_parse(const char *text, int64_t now, int64_t *unix_s, struct error *err)
{
    if (parse_unix_seconds(text, unix_s) || parse_iso_8601(text, unix_s))
        return true;
    int64_t age_ms = 0;
    bool has_unit = *text && isalpha((unsigned char)text[strlen(text) - 1]);
    if (strcmp(text, "now") != 0 && !(has_unit && units_parse_duration(text, &age_ms, err)))
        return error_set(err, ERROR_USAGE,
                         "'%s' is not a time; give an age (15m), Unix seconds or ISO 8601 "
                         "(2024-05-01T14:30)",
                         text);
    *unix_s = now - age_ms / 1000;
    return true;
}

struct timestamp_text timestamp_format(int64_t unix_s)
{
    struct timestamp_text result;
    struct tm fields;
    if (!localtime_r(&(time_t){unix_s}, &fields) ||
        !strftime(result.text, sizeof result.text, "%Y-%m-%dT%H:%M:%S", &fields))
        snprintf(result.text, sizeof result.text, "%" PRId64, unix_s);
    return result;
}
