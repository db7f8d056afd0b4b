-- The first layout in ClickHouse. Names that start with an underscore are private; the views are the
-- contract. docs/clickhouse.md explains the layout.
--
-- A statement ends with a semicolon at the end of a line, and can be run again without harm.
-- {db} is the database and {on} may become ON CLUSTER. In a cluster {local} is _local, and otherwise
-- nothing; statements that have {cluster} are run only in one.
--
-- `day` counts from 1970 to when a row's samples ended or were imported. Retention drops whole days,
-- so a stack, location or series is stored again for each day that uses it.

CREATE DATABASE IF NOT EXISTS {db} {on};

-- Sendings that may have arrived in part, and were repeated. Their rows do not count.
CREATE TABLE IF NOT EXISTS {db}._voided{local} {on} (
    day UInt32,
    attempt UInt64
) ENGINE = ReplacingMergeTree PARTITION BY day ORDER BY attempt;

-- Rows only add up. The key serves a range of time, and a few hosts within it.
CREATE TABLE IF NOT EXISTS {db}._samples{local} {on} (
    day UInt32,
    attempt UInt64,
    hour Int64, -- time / 3600
    time Int64,
    duration UInt32,
    event String,
    host String,
    labels String, -- JSON; the next two columns say the same
    label_keys Array(String),
    label_values Array(String),
    cgroup String,
    service String,
    container String,
    exe String,
    comm String,
    thread String,
    pid Int64, -- -1 if it was rolled up before it was sent
    state String,
    stack_id UInt64,
    count UInt64,
    weight UInt64
) ENGINE = MergeTree PARTITION BY day ORDER BY (event, hour, host, time);

-- The combinations that occur in _samples, for listing values and finding hosts.
CREATE TABLE IF NOT EXISTS {db}._series{local} {on} (
    day UInt32,
    event String,
    host String,
    labels String,
    label_keys Array(String),
    label_values Array(String),
    cgroup String,
    service String,
    container String,
    exe String,
    comm String,
    thread String,
    pid Int64,
    state String
) ENGINE = ReplacingMergeTree PARTITION BY day
ORDER BY (host, event, labels, cgroup, service, container, exe, comm, thread, pid, state);

CREATE TABLE IF NOT EXISTS {db}._stacks{local} {on} (
    day UInt32,
    id UInt64, -- a hash of the rest
    method UInt8,
    ending UInt8,
    locations Array(UInt64) -- leaf first
) ENGINE = ReplacingMergeTree PARTITION BY day ORDER BY id;

-- The row with the highest version names a location, whatever its day.
CREATE TABLE IF NOT EXISTS {db}._locations{local} {on} (
    day UInt32,
    id UInt64,      -- a hash of the binary, the address and whether that is a return address
    version UInt64, -- how good the names are, above the milliseconds since 1970
    kind UInt8,     -- of the binary, as on the wire
    module String,
    build_id String,
    address UInt64,
    -- An entry for each frame, innermost first; all but the last are inlined.
    functions Array(String),
    symbols Array(String), -- empty for a frame without a name
    files Array(String),
    lines Array(UInt32)
) ENGINE = ReplacingMergeTree(version) PARTITION BY day ORDER BY id;

-- A bucket has a row for each batch. The range from first_ms to end_ms caps their watched_ms.
CREATE TABLE IF NOT EXISTS {db}._coverage{local} {on} (
    day UInt32,
    attempt UInt64,
    store UInt64, -- the collector's
    time Int64,
    duration UInt32,
    event String,
    host String,
    hz UInt32,
    watched_ms Int64,
    first_ms Int64,
    end_ms Int64,
    sampled UInt64
) ENGINE = MergeTree PARTITION BY day ORDER BY (event, time, host);

CREATE TABLE IF NOT EXISTS {db}._losses{local} {on} (
    day UInt32,
    attempt UInt64,
    time Int64,
    event String,
    host String,
    reason String,
    count UInt64
) ENGINE = MergeTree PARTITION BY day ORDER BY (time, host);

-- What each collector last said of a host, and below of a binary.
CREATE TABLE IF NOT EXISTS {db}._hosts{local} {on} (
    store UInt64,
    version UInt64,
    host String,
    arch String,
    kernel String,
    cpu_model String,
    agent_version String,
    cpus Int64,
    imported Int64,
    last_seen Int64,
    clock_skew_ms Int64,
    sampled Int64,
    lost Int64
) ENGINE = ReplacingMergeTree(version) ORDER BY (host, store);

CREATE TABLE IF NOT EXISTS {db}._binaries{local} {on} (
    store UInt64,
    version UInt64,
    build_id String,
    name String,
    state String,
    origin String,
    last_error String,
    path String,
    bytes Int64,
    day Int64 -- when it was last sent
) ENGINE = ReplacingMergeTree(version) PARTITION BY day ORDER BY (build_id, store);

CREATE TABLE IF NOT EXISTS {db}._voided {on} AS {db}._voided_local
ENGINE = Distributed({cluster}, {db_text}, '_voided_local', attempt);
CREATE TABLE IF NOT EXISTS {db}._samples {on} AS {db}._samples_local
ENGINE = Distributed({cluster}, {db_text}, '_samples_local', stack_id);
CREATE TABLE IF NOT EXISTS {db}._series {on} AS {db}._series_local
ENGINE = Distributed({cluster}, {db_text}, '_series_local', cityHash64(host));
CREATE TABLE IF NOT EXISTS {db}._stacks {on} AS {db}._stacks_local
ENGINE = Distributed({cluster}, {db_text}, '_stacks_local', id);
CREATE TABLE IF NOT EXISTS {db}._locations {on} AS {db}._locations_local
ENGINE = Distributed({cluster}, {db_text}, '_locations_local', id);
CREATE TABLE IF NOT EXISTS {db}._coverage {on} AS {db}._coverage_local
ENGINE = Distributed({cluster}, {db_text}, '_coverage_local', cityHash64(host, time));
CREATE TABLE IF NOT EXISTS {db}._losses {on} AS {db}._losses_local
ENGINE = Distributed({cluster}, {db_text}, '_losses_local', cityHash64(host));
CREATE TABLE IF NOT EXISTS {db}._hosts {on} AS {db}._hosts_local
ENGINE = Distributed({cluster}, {db_text}, '_hosts_local', cityHash64(host));
CREATE TABLE IF NOT EXISTS {db}._binaries {on} AS {db}._binaries_local
ENGINE = Distributed({cluster}, {db_text}, '_binaries_local', cityHash64(build_id));

-- A host is described by the collector that heard from it last, live rather than imported.
CREATE VIEW IF NOT EXISTS {db}._merged_hosts {on} AS
SELECT host,
       argMax(about, recency) AS latest,
       min(about.6) AS is_imported,
       sum(about.9) AS all_sampled,
       sum(about.10) AS all_lost
FROM (SELECT host,
             argMax((arch, kernel, cpu_model, agent_version, cpus, imported, last_seen,
                     clock_skew_ms, sampled, lost), version) AS about,
             (-about.6, about.7) AS recency
      FROM {db}._hosts GROUP BY host, store)
GROUP BY host;

-- A binary is described by the collector that has the best files for it.
CREATE VIEW IF NOT EXISTS {db}._merged_binaries {on} AS
SELECT build_id,
       argMax(about, (indexOf(['pending', 'missing', 'stripped', 'symbols', 'debuginfo'], about.2),
                      about.1 != '', about.4 = '')) AS best
FROM (SELECT build_id, argMax((name, state, origin, last_error, path, bytes), version) AS about
      FROM {db}._binaries GROUP BY build_id, store)
GROUP BY build_id;
