/* Where ClickHouse is, and how to be let in. */
#pragma once
#include "shared/options/options.h"

/* Borrows its strings. All but the URL may be NULL. */
struct clickhouse_address {
    const char *url; /* May end in ?database=NAME. */
    const char *credentials_path, *ca_path;
};

extern const struct option_spec clickhouse_access_options[];

/* Leaves the URL NULL without the option "clickhouse". */
bool clickhouse_address_read(struct clickhouse_address *address, const struct options *options,
                             struct error *err);

/* The caller frees these. */
char *clickhouse_base_url(const struct clickhouse_address *address);
const char *clickhouse_database(const struct clickhouse_address *address);

struct clickhouse_credentials {
    char *user, *password;
};

/* Without a file it is the user "default", with no password. */
bool clickhouse_credentials_read(struct clickhouse_credentials *credentials, const char *path,
                                 struct error *err);
void clickhouse_credentials_deinit(struct clickhouse_credentials *credentials);
