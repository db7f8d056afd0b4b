-- The first version of the schema in ClickHouse. Names that start with an underscore are private,
-- and only the other views are a stable interface. docs/clickhouse.md explains the layout.
--
-- Each statement ends with a semicolon at the end of a line, and must be safe to run again.
-- collector/clickhouse/client/tables.c fills in these placeholders:
--
--   {db}, {db_text}   the database, as an identifier and as a string
--   {on}              ON CLUSTER and the cluster's name, or nothing
--   {local}           _local in a cluster, and otherwise nothing
--   {cluster}         the cluster's name as a string; on a single server the statement is skipped
--   {method_names}, {ending_names}   arrays of names, in the order of the stored numbers
--   a trait from shared/wire/code_kind.h, such as CODE_IS_JIT, in braces
--                     the list of the kinds of code that have the trait
--
-- Every table except _hosts is partitioned by `day`, which counts days from 1970. For samples it is
-- the day on which they ended or were imported. Retention drops whole days, so a stack, a location
-- or a series is stored again for each day that uses it.

CREATE DATABASE IF NOT EXISTS {db} {on};

-- The attempts to insert that may have arrived only in part. The collector has sent their rows
-- again under a new attempt id, so every query must ignore the rows of these attempts.
CREATE TABLE IF NOT EXISTS {db}._voided{local} {on} (
    day UInt32,
    attempt UInt64
) ENGINE = ReplacingMergeTree PARTITION BY day ORDER BY attempt;

-- Rows are never updated, so queries must add up the rows that match. The key serves queries on a
-- range of time, and on a few hosts within that range.
CREATE TABLE IF NOT EXISTS {db}._samples{local} {on} (
    day UInt32,
    attempt UInt64,
    hour Int64, -- time / 3600
    time Int64,
    duration UInt32,
    event String,
    host String,
    labels String, -- a JSON object; the next two columns hold the same labels as arrays
    label_keys Array(String),
    label_values Array(String),
    cgroup String,
    service String,
    container String,
    exe String,
    comm String,
    thread String,
    pid Int64, -- -1 if the samples were rolled up before they were sent
    state String,
    stack_id UInt64,
    count UInt64,
    weight UInt64
) ENGINE = MergeTree PARTITION BY day ORDER BY (event, hour, host, time);

-- The combinations of host, labels and process that occur in _samples. Reports use this table to
-- list values and to find hosts without reading the samples.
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
    id UInt64, -- a hash of the three columns below
    method UInt8, -- enum wire_method
    ending UInt8, -- enum stack_ending
    locations Array(UInt64) -- leaf first
) ENGINE = ReplacingMergeTree PARTITION BY day ORDER BY id;

-- A location can have many rows, from different days and collectors. The row with the highest
-- version has its best names.
CREATE TABLE IF NOT EXISTS {db}._locations{local} {on} (
    day UInt32,
    id UInt64,      -- a hash of the binary, the address and whether that is a return address
    version UInt64, -- the quality of the names in the top 16 bits, then Unix milliseconds
    kind UInt8,     -- enum code_kind
    module String,
    build_id String,
    address UInt64,
    -- Each array has an entry for each frame, innermost first. All but the last frame are inlined.
    functions Array(String),
    symbols Array(String), -- empty for an unnamed frame, whose function is module+0xOFFSET
    files Array(String),
    lines Array(UInt32)
) ENGINE = ReplacingMergeTree(version) PARTITION BY day ORDER BY id;

-- How long each host was sampled in each time bucket, with a row for each batch. Batches can
-- overlap, so the sum of their watched_ms is capped by the range from first_ms to end_ms.
CREATE TABLE IF NOT EXISTS {db}._coverage{local} {on} (
    day UInt32,
    attempt UInt64,
    store UInt64, -- the id of the collector's own database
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

-- Each collector's latest description of each host.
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

-- Each collector's latest description of each binary.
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
    day Int64 -- the day on which the row was sent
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

-- Takes the description of a host from the collector that heard from it last, preferring a live
-- agent to an import. The counts of all collectors are added up.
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

-- Takes the description of a binary from the collector that has the best files for it.
CREATE VIEW IF NOT EXISTS {db}._merged_binaries {on} AS
SELECT build_id,
       argMax(about, (indexOf(['pending', 'missing', 'stripped', 'symbols', 'debuginfo'], about.2),
                      about.1 != '', about.4 = '')) AS best
FROM (SELECT build_id, argMax((name, state, origin, last_error, path, bytes), version) AS about
      FROM {db}._binaries GROUP BY build_id, store)
GROUP BY build_id;

-- The views below use only SQL that old and new servers read in the same way. An alias hides a
-- column of the same name throughout its SELECT, so such a column is first renamed in a subquery.
-- Every joined subquery has an alias. The only join is ANY LEFT, whose meaning has never changed.

CREATE VIEW IF NOT EXISTS {db}.samples {on} AS
SELECT time, duration, host, labels, nullIf(raw_cgroup, '') AS cgroup,
       nullIf(raw_service, '') AS service, nullIf(raw_container, '') AS container,
       nullIf(raw_exe, '') AS exe, nullIf(raw_comm, '') AS comm, nullIf(raw_thread, '') AS thread,
       nullIf(raw_pid, -1) AS pid, event, nullIf(raw_state, '') AS state, stack_id, count, weight
FROM (SELECT time, duration, host, labels, cgroup AS raw_cgroup, service AS raw_service,
             container AS raw_container, exe AS raw_exe, comm AS raw_comm, thread AS raw_thread,
             pid AS raw_pid, event, state AS raw_state, stack_id, count, weight
      FROM {db}._samples WHERE attempt GLOBAL NOT IN (SELECT attempt FROM {db}._voided));

-- Has a row for each frame of each stack, with its best name. `place` orders the frames of a stack,
-- starting from the leaf.
CREATE VIEW IF NOT EXISTS {db}._frames {on} AS
SELECT stack_id, method_code, ending_code, step * 256 + level AS place, function, raw_symbol,
       raw_file, raw_line, level < levels AS is_inlined, binary_kind, module, raw_build_id,
       raw_address
FROM (SELECT stack_id, method_code, ending_code, step, best.1 AS binary_kind, best.2 AS module,
             best.3 AS raw_build_id, best.4 AS raw_address, best.5 AS all_functions,
             best.6 AS all_symbols, best.7 AS all_files, best.8 AS all_lines,
             length(best.5) AS levels
      FROM (SELECT stack_id, method_code, ending_code, location, step
            FROM (SELECT id AS stack_id, any(method) AS method_code, any(ending) AS ending_code,
                         any(locations) AS chain
                  FROM {db}._stacks GROUP BY id)
            ARRAY JOIN chain AS location, arrayEnumerate(chain) AS step) AS steps
      ANY LEFT JOIN (SELECT id AS location, argMax((kind, module, build_id, address, functions,
                                                    symbols, files, lines), version) AS best
                     FROM {db}._locations GROUP BY id) AS named USING (location))
ARRAY JOIN all_functions AS function, all_symbols AS raw_symbol, all_files AS raw_file,
           all_lines AS raw_line, arrayEnumerate(all_functions) AS level;

CREATE VIEW IF NOT EXISTS {db}.stacks {on} AS
SELECT stack_id, length(names) AS depth, names[-1] AS leaf,
       arrayStringConcat(arrayMap(name -> replaceAll(replaceAll(name, ';', ':'), '\n', ' '), names),
                         ';') AS folded,
       arrayElement({method_names}, method_code + 1) AS method,
       arrayElement({ending_names}, ending_code + 1) AS ending
FROM (SELECT stack_id, method_code, ending_code,
             arrayReverseSort((name, rank) -> rank, groupArray(function), groupArray(place)) AS names
      FROM {db}._frames GROUP BY stack_id, method_code, ending_code);

CREATE VIEW IF NOT EXISTS {db}.stack_frames {on} AS
SELECT stack_id, number - 1 AS depth, frame.2 AS function, nullIf(frame.3, '') AS symbol,
       nullIf(frame.4, '') AS file, nullIf(frame.5, 0) AS line, frame.6 AS inlined,
       multiIf(frame.7 IN {CODE_IN_KERNEL}, 'kernel', frame.7 IN {CODE_IS_JIT}, 'jit',
               'user') AS kind,
       frame.8 AS module, nullIf(frame.9, '') AS build_id,
       if(frame.7 IN {CODE_IS_NAMED}, NULL, frame.10) AS address
FROM (SELECT stack_id,
             arraySort(entry -> entry.1,
                       groupArray((place, function, raw_symbol, raw_file, raw_line, is_inlined,
                                   binary_kind, module, raw_build_id, raw_address))) AS frames
      FROM {db}._frames GROUP BY stack_id)
ARRAY JOIN frames AS frame, arrayEnumerate(frames) AS number;

-- The leaf has the place 257, because it is level 1 of step 1 in _frames.
CREATE VIEW IF NOT EXISTS {db}.stack_functions {on} AS
SELECT stack_id, function, module, min(place) = 257 AS is_leaf
FROM {db}._frames GROUP BY stack_id, function, module;

-- ClickHouse's sums wrap around on overflow, so the high and low halves of the weights are added
-- separately. The views that join the halves again saturate at 2^63 - 1.
CREATE VIEW IF NOT EXISTS {db}._totals {on} AS
SELECT stack_id, event, sum(count) AS n, sum(bitShiftRight(weight, 32)) AS high,
       sum(bitAnd(weight, 4294967295)) AS low
FROM {db}._samples WHERE attempt GLOBAL NOT IN (SELECT attempt FROM {db}._voided)
GROUP BY stack_id, event;

CREATE VIEW IF NOT EXISTS {db}.hot_stacks {on} AS
SELECT event, folded, all_n AS count, all_weight AS weight,
       if(whole > 0, 100. * all_weight / whole, 0) AS percent
FROM (SELECT event, folded, sum(n) AS all_n,
             if(sum(high) + bitShiftRight(sum(low), 32) < 2147483648,
                sum(high) * 4294967296 + sum(low), 9223372036854775807) AS all_weight
      FROM (SELECT * FROM {db}._totals) AS totals
      ANY LEFT JOIN (SELECT stack_id, folded FROM {db}.stacks) AS named USING (stack_id)
      GROUP BY event, folded) AS merged
ANY LEFT JOIN (SELECT event, sum(high) * 4294967296. + sum(low) AS whole
               FROM {db}._totals GROUP BY event) AS wholes USING (event)
ORDER BY weight DESC, count DESC, folded;

CREATE VIEW IF NOT EXISTS {db}.hot_functions {on} AS
SELECT event, entry.1 AS function, entry.2 AS module, sum(n * entry.3) AS self_count,
       sum(n) AS total_count,
       if(sum(high * entry.3) + bitShiftRight(sum(low * entry.3), 32) < 2147483648,
          sum(high * entry.3) * 4294967296 + sum(low * entry.3),
          9223372036854775807) AS self_weight,
       if(sum(high) + bitShiftRight(sum(low), 32) < 2147483648,
          sum(high) * 4294967296 + sum(low), 9223372036854775807) AS total_weight
FROM (SELECT event, n, high, low, entries
      FROM (SELECT * FROM {db}._totals) AS totals
      ANY LEFT JOIN (SELECT stack_id, groupArray((function, module, is_leaf)) AS entries
                     FROM {db}.stack_functions GROUP BY stack_id) AS named USING (stack_id))
ARRAY JOIN entries AS entry
GROUP BY event, function, module
ORDER BY self_weight DESC, total_weight DESC, function;

CREATE VIEW IF NOT EXISTS {db}.hosts {on} AS
SELECT host, nullIf(latest.1, '') AS arch, nullIf(latest.2, '') AS kernel,
       nullIf(latest.3, '') AS cpu_model, nullIf(latest.5, 0) AS cpus,
       nullIf(latest.4, '') AS agent_version, latest.7 AS last_seen, latest.8 / 1000 AS clock_skew,
       all_sampled AS sampled, all_lost AS lost
FROM {db}._merged_hosts;

CREATE VIEW IF NOT EXISTS {db}.coverage {on} AS
SELECT time, duration, host, event, top_hz AS hz, all_sampled AS sampled, all_ms / 1000 AS watched
FROM (SELECT time, duration, host, event, max(hz) AS top_hz, sum(sampled) AS all_sampled,
             least(sum(watched_ms), greatest(max(end_ms) - min(first_ms), 0)) AS all_ms
      FROM {db}._coverage WHERE attempt GLOBAL NOT IN (SELECT attempt FROM {db}._voided)
      GROUP BY time, duration, host, event);

CREATE VIEW IF NOT EXISTS {db}.losses {on} AS
SELECT time, host, event, reason, lost AS count
FROM (SELECT time, host, event, reason, sum(count) AS lost
      FROM {db}._losses WHERE attempt GLOBAL NOT IN (SELECT attempt FROM {db}._voided)
      GROUP BY time, host, event, reason);

CREATE VIEW IF NOT EXISTS {db}.binaries {on} AS
SELECT build_id, nullIf(best.1, '') AS name, best.2 AS state, nullIf(best.3, '') AS origin,
       nullIf(best.4, '') AS last_error
FROM {db}._merged_binaries;
