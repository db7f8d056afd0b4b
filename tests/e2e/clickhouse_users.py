"""Users of ClickHouse who have only the documented grants, and awkward settings profiles."""

import re

from clickhouse import IS_DEBIAN, NODE, User
from harness import ROOT

# Each of these would change a result or lose rows, if farstack did not set it.
AWKWARD = {
    "join_use_nulls": 1, "empty_result_for_aggregation_by_empty_set": 1, "extremes": 1,
    "skip_unavailable_shards": 1, "distributed_group_by_no_merge": 1,
    "output_format_json_quote_64bit_integers": 0, "insert_distributed_sync": 0,
} | ({} if IS_DEBIAN else {
    "limit": 1, "offset": 1, "additional_result_filter": "0", "group_by_use_nulls": 1,
    "aggregate_functions_null_for_empty": 1, "prefer_column_name_to_alias": 1,
    "transform_null_in": 1, "cast_keep_nullable": 1, "final": 1, "use_query_cache": 1,
    "optimize_skip_unused_shards": 1, "force_optimize_skip_unused_shards": 1,
    "asterisk_include_virtual_columns": 1, "session_timezone": "Pacific/Chatham",
    "output_format_json_quote_64bit_floats": 1, "data_type_default_nullable": 1,
    "async_insert": 1, "wait_for_async_insert": 0, "async_insert_busy_timeout_ms": 3600000,
    "async_insert_use_adaptive_busy_timeout": 0, "insert_deduplication_token": "the same",
    "insert_shard_id": 1, "check_referential_table_dependencies": 1,
    "max_partition_size_to_drop": 1,
})
# With this configuration, a table ignores an insert whose token it has seen.
DEDUPLICATION = "" if IS_DEBIAN else (
    "<merge_tree><non_replicated_deduplication_window>100</non_replicated_deduplication_window>"
    "</merge_tree>")


def locked(**settings):
    """A profile whose user cannot change these settings."""
    return settings | {"constraints": "".join(f"<{name}><readonly/></{name}>" for name in settings)}


def documented_grants(name, in_cluster):
    page = (ROOT / "docs/clickhouse.md").read_text()
    lone, sharded = re.findall(r"(?s)```sql\n(GRANT.*?)```", page)
    grants = re.findall(rf"(?m)^(GRANT .*) TO {name};", lone + sharded * in_cluster)
    assert grants
    return grants


def least_privileged(in_cluster=True):
    """The users of a collector, of reports, and of the nodes. 18.16 ignores their grants."""
    return (User("collector", AWKWARD, documented_grants("collector", in_cluster)),
            User("reader", AWKWARD | {"readonly": 2},
                 documented_grants("reader", in_cluster)),
            User(NODE, grants=["GRANT SELECT, INSERT ON farstack.*", "GRANT SELECT ON system.parts",
                               "GRANT SELECT ON system.tables"]))
