#include "collector/clickhouse/address.h"

#include <unistd.h>

#include "shared/base/files.h"
#include "shared/base/text.h"

#define DATABASE_PARAMETER "?database="
#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

const struct option_spec clickhouse_access_options[] = {
    {"clickhouse-credentials", "FILE", "holds USER:PASSWORD for ClickHouse"},
    {"clickhouse-ca", "FILE", "the CA of its certificate (default: the system's)"},
    {0},
};

const char *clickhouse_database(const struct clickhouse_address *address)
{
    const char *query = strchr(address->url, '?');
    if (!query)
        return "farstack";
    return text_after(query, DATABASE_PARAMETER) ?: "";
}

/* The messages never quote the URL, because the user may have put a password in it. */
static bool check_url(const struct clickhouse_address *address, struct error *err)
{
    const char *host = text_after(address->url, "http://") ?: text_after(address->url, "https://");
    if (!host || strcspn(host, "/?") == 0)
        return error_set(err, ERROR_USAGE, "give a URL such as http://127.0.0.1:8123");
    if (strchr(host, '@') || strstr(host, "password="))
        return error_set(err, ERROR_USAGE,
                         "other users can read a command line; put USER:PASSWORD in a file, and "
                         "name that with --clickhouse-credentials");
    const char *database = clickhouse_database(address);
    if (!*database || database[strspn(database, NAME_CHARACTERS)])
        return error_set(err, ERROR_USAGE,
                         "the URL can only end in " DATABASE_PARAMETER
                         "NAME, with letters, digits and underscores in the name");
    return true;
}

bool clickhouse_address_read(struct clickhouse_address *address, const struct options *options,
                             struct error *err)
{
    *address = (struct clickhouse_address){options_text(options, "clickhouse", NULL),
                                           options_text(options, "clickhouse-credentials", NULL),
                                           options_text(options, "clickhouse-ca", NULL)};
    if (!address->url) {
        ARRAY_EACH (value, options->values)
            if (text_starts_with(value->spec->name, "clickhouse-"))
                return error_set(err, ERROR_USAGE, "%s only goes with --clickhouse", value->origin);
        return true;
    }
    if (!check_url(address, err))
        return options_blame(options, "clickhouse", err);
    if (address->ca_path && !text_starts_with(address->url, "https://"))
        return error_set(err, ERROR_USAGE, "--clickhouse-ca needs a URL that starts with https://");
    if (address->ca_path && access(address->ca_path, R_OK) != 0)
        return error_errno(err, "--clickhouse-ca: reading %s", address->ca_path);
    SCOPED(clickhouse_credentials) credentials = {0};
    return clickhouse_credentials_read(&credentials, address->credentials_path, err);
}

bool clickhouse_credentials_read(struct clickhouse_credentials *credentials, const char *path,
                                 struct error *err)
{
    SCOPED_BUFFER text = {0};
    if (path && !file_read(path, 64 * KIB, &text, err))
        return error_wrap(err, "--clickhouse-credentials");
    if (!path)
        buffer_append_string(&text, "default:");
    char *rest = buffer_string(&text);
    if (text_starts_with(rest, BYTE_ORDER_MARK))
        rest += strlen(BYTE_ORDER_MARK);
    while (rest) {
        char *line = text_trim(strsep(&rest, "\n"));
        if (!*line || *line == '#')
            continue;
        const char *user = strsep(&line, ":");
        if (!line || !*user || credentials->user)
            return error_set(err, ERROR_INPUT,
                             "--clickhouse-credentials: %s must have one line, USER:PASSWORD",
                             path);
        *credentials = (struct clickhouse_credentials){string_copy(user), string_copy(line)};
    }
    return credentials->user ||
           error_set(err, ERROR_INPUT, "--clickhouse-credentials: %s has no line USER:PASSWORD",
                     path);
}

void clickhouse_credentials_deinit(struct clickhouse_credentials *credentials)
{
    free(credentials->user);
    free(credentials->password);
    *credentials = (struct clickhouse_credentials){0};
}
