/* The options that say where ClickHouse is and how to log in to it. */
#pragma once
#include "shared/options/options.h"

/* The strings are borrowed, and the two paths may be NULL. */
struct clickhouse_address {
    const char *url; /* It may end in ?database=NAME. */
    const char *credentials_path, *ca_path;
};

extern const struct option_spec clickhouse_access_options[];

/* Reads and checks the options. The URL is left NULL if --clickhouse was not given. */
bool clickhouse_address_read(struct clickhouse_address *address, const struct options *options,
                             struct error *err);

/* Returns the name of the database, which is valid for as long as the URL is. */
const char *clickhouse_database(const struct clickhouse_address *address);

struct clickhouse_credentials {
    char *user, *password;
};

/* Reads USER:PASSWORD into a zeroed struct. A NULL path means user "default", with no password. */
bool clickhouse_credentials_read(struct clickhouse_credentials *credentials, const char *path,
                                 struct error *err);
void clickhouse_credentials_deinit(struct clickhouse_credentials *credentials);
