/* The settings that farstack's statements rely on. ClickHouse takes the default of each setting
 * from the user's settings profile, where some would change results or lose acknowledged rows
 * without an error. So every statement states these settings itself. If the profile forbids a value
 * that right results need, the statement fails with an error that names the setting. */
#pragma once
#include "collector/clickhouse/client/client.h"

enum clickhouse_use {
    CLICKHOUSE_READING,
    CLICKHOUSE_WRITING, /* It includes reading. */
};

/* Asks the server which of the settings it has, and fills in client->pinned and client->readonly.
 * Call it before any other statement, and again if the server may have been replaced. */
void clickhouse_pin_settings(struct clickhouse *client, enum clickhouse_use use);
/* Fails unless the settings also reach each of the cluster's shards. It needs the tables of
 * schema 2. */
void clickhouse_check_node_settings(struct clickhouse *client, enum clickhouse_use use);
