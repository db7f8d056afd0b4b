#include "shared/options/units.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <strings.h>

#include "shared/base/memory.h"

struct unit {
    const char *names; /* The unit's spellings, each with a space before and after it. */
    double scale;
};

static bool is_listed(const char *names, const char *word, size_t length)
{
    if (memchr(word, ' ', length))
        return false;
    for (const char *at = names; (at = strchr(at, ' ')) && at[1]; at++)
        if (strncasecmp(at + 1, word, length) == 0 && at[1 + length] == ' ')
            return true;
    return false;
}

/* Reads one number and its unit, and advances *text past them. */
static bool scan_quantity(const char **text, const struct unit *units, double *value)
{
    char *end = NULL;
    double number = strtod(*text, &end);
    if (end == *text || (size_t)(end - *text) > strspn(*text, "0123456789."))
        return false;
    const char *word = end + strspn(end, " ");
    size_t length = 0;
    while (isalpha((unsigned char)word[length]))
        length++;
    for (; units->names; units++) {
        if (is_listed(units->names, word, length)) {
            *value = number * units->scale;
            *text = word + length + strspn(word + length, " ");
            return length > 0 || **text == '\0';
        }
    }
    return false;
}

bool units_parse_count(const char *text, uint64_t least, uint64_t most, uint64_t *count,
                       struct error *err)
{
    char *end = NULL;
    errno = 0;
    *count = strtoull(text, &end, strncasecmp(text, "0x", 2) == 0 ? 16 : 10);
    if (isdigit((unsigned char)text[0]) && !*end && !errno && *count >= least && *count <= most)
        return true;
    return error_set(err, ERROR_USAGE, "'%s' is not a whole number from %" PRIu64 " to %" PRIu64,
                     text, least, most);
}

bool units_parse_duration(const char *text, int64_t *duration_ms, struct error *err)
{
    static const struct unit units[] = {
        {" ms ", 1},
        {"  s sec second seconds ", 1e3},
        {" m min minute minutes ", 6e4},
        {" h hour hours ", 36e5},
        {" d day days ", 864e5},
        {" w week weeks ", 6048e5},
        {0},
    };
    double total = 0, part = 0;
    const char *rest = text;
    do {
        /* A bare number means seconds only if it is the whole text. "1h30" is ambiguous, and is
         * refused. */
        bool lacks_unit = rest != text && !rest[strspn(rest, "0123456789. ")];
        if (lacks_unit || !scan_quantity(&rest, units, &part) || (total += part) > 1e15)
            return error_set(err, ERROR_USAGE, "'%s' is not a duration such as 30s, 15m, 2h or 7d",
                             text);
    } while (*rest);
    *duration_ms = (int64_t)(total + 1e-6);
    return true;
}

bool units_parse_size(const char *text, uint64_t *bytes, struct error *err)
{
    static const struct unit units[] = {
        {"  b ", 1},
        {" k kb ki kib ", 0x1p10},
        {" m mb mi mib ", 0x1p20},
        {" g gb gi gib ", 0x1p30},
        {" t tb ti tib ", 0x1p40},
        {0},
    };
    double value = 0;
    const char *rest = text;
    if (!scan_quantity(&rest, units, &value) || *rest || value > 0x1p62)
        return error_set(err, ERROR_USAGE, "'%s' is not a size such as 512K, 64M or 10G", text);
    *bytes = (uint64_t)value;
    return true;
}

bool units_parse_bool(const char *text, bool *value, struct error *err)
{
    *value = is_listed(" 1 true yes on ", text, strlen(text));
    return *value || is_listed(" 0 false no off ", text, strlen(text)) ||
           error_set(err, ERROR_USAGE, "'%s' is neither true nor false", text);
}
