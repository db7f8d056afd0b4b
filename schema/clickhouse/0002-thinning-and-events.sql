-- The second version of the schema in ClickHouse. The rules and placeholders at the top of
-- 0001-initial.sql apply here too, with three more placeholders:
--
--   {default_event}   the name of the event that reports prefer, as a string
--   {language_names}  an array of names, in the order of the stored numbers from 1 on
--   {in_cluster}      nothing; on a single server the statement is skipped
--
-- This step only adds, so collectors and commands of the first release keep working. It uses two
-- idioms, because 18.16 has neither ADD COLUMN IF NOT EXISTS nor CREATE OR REPLACE VIEW:
--
--   An ALTER adds one column, and collector/clickhouse/client/tables.c ignores the error that the
--   column exists already.
--   A view is dropped and created again. The step is repeated for as long as such a view is missing.
--
-- Any client may query the views, so they must also work with join_use_nulls=1. A column from the
-- right side of a join can then be NULL, and ifNull gives it the value that it has otherwise.

-- 1 if the row stands for others that thinning had deleted before it was forwarded.
ALTER TABLE {db}._samples{local} {on} ADD COLUMN thinned UInt8;
-- The variance of `weight` as an estimate, which is 0 for an exact row.
ALTER TABLE {db}._samples{local} {on} ADD COLUMN variance Float64;
{in_cluster} ALTER TABLE {db}._samples {on} ADD COLUMN thinned UInt8;
{in_cluster} ALTER TABLE {db}._samples {on} ADD COLUMN variance Float64;

-- The last_seen of the host's agents that have not finished, or 0 if all have.
ALTER TABLE {db}._hosts{local} {on} ADD COLUMN running_seen Int64 DEFAULT last_seen;
{in_cluster} ALTER TABLE {db}._hosts {on} ADD COLUMN running_seen Int64 DEFAULT last_seen;

-- The ID in the host's os-release, and the further paths of a binary, each on a line.
ALTER TABLE {db}._hosts{local} {on} ADD COLUMN distribution String;
{in_cluster} ALTER TABLE {db}._hosts {on} ADD COLUMN distribution String;
ALTER TABLE {db}._binaries{local} {on} ADD COLUMN other_paths String;
{in_cluster} ALTER TABLE {db}._binaries {on} ADD COLUMN other_paths String;

-- The enum language of each frame. The array is empty in a row from the first release.
ALTER TABLE {db}._locations{local} {on} ADD COLUMN languages Array(UInt8);
{in_cluster} ALTER TABLE {db}._locations {on} ADD COLUMN languages Array(UInt8);
-- The line on which each frame's function is declared, or 0. It is empty in such a row too.
ALTER TABLE {db}._locations{local} {on} ADD COLUMN start_lines Array(UInt32);
{in_cluster} ALTER TABLE {db}._locations {on} ADD COLUMN start_lines Array(UInt32);

-- The settings with which each shard runs its part of a query. Reading them with cluster() would need
-- a grant that also lets a user reach other servers.
CREATE TABLE IF NOT EXISTS {db}._node_settings {on} (name String, value String, changed UInt8)
ENGINE = Distributed({cluster}, 'system', 'settings');

DROP TABLE IF EXISTS {db}._merged_hosts {on};
CREATE VIEW IF NOT EXISTS {db}._merged_hosts {on} AS
SELECT host,
       argMax(about, recency) AS latest,
       min(about.6) AS is_imported,
       sum(about.9) AS all_sampled,
       sum(about.10) AS all_lost
FROM (SELECT host,
             argMax((arch, kernel, cpu_model, agent_version, cpus, imported, last_seen,
                     clock_skew_ms, sampled, lost, running_seen), version) AS about,
             (-about.6, about.7) AS recency
      FROM {db}._hosts GROUP BY host, store)
GROUP BY host;

-- Each collector's latest description of each runtime of each host. The first release sends no rows
-- here.
CREATE TABLE IF NOT EXISTS {db}._runtimes{local} {on} (
    store UInt64,
    revision UInt64, -- what `version` is in _hosts
    host String,
    name String,
    version String,
    path String,
    problem String,
    samples Int64,
    unread Int64,
    last_seen Int64,
    since Int64
) ENGINE = ReplacingMergeTree(revision) ORDER BY (host, name, version, path, store);
CREATE TABLE IF NOT EXISTS {db}._runtimes {on} AS {db}._runtimes_local
ENGINE = Distributed({cluster}, {db_text}, '_runtimes_local', cityHash64(host));

-- Takes the problem of a runtime from the collector that heard of it last, and adds up the counts of
-- the collectors that know the same problem.
CREATE VIEW IF NOT EXISTS {db}._merged_runtimes {on} AS
SELECT host, name, raw_version, raw_path,
       argMax((its_problem, all_samples, all_unread, first_time, last_time), last_time) AS latest
FROM (SELECT host, name, raw_version, raw_path, about.1 AS its_problem, sum(about.2) AS all_samples,
             sum(about.3) AS all_unread, min(about.4) AS first_time, max(about.5) AS last_time
      FROM (SELECT host, name, version AS raw_version, path AS raw_path,
                   argMax((problem, samples, unread, since, last_seen), revision) AS about
            FROM {db}._runtimes GROUP BY host, name, version, path, store)
      GROUP BY host, name, raw_version, raw_path, its_problem)
GROUP BY host, name, raw_version, raw_path;

CREATE VIEW IF NOT EXISTS {db}.runtimes {on} AS
SELECT host, name AS runtime, nullIf(raw_version, '') AS version, nullIf(raw_path, '') AS path,
       nullIf(latest.1, '') AS problem, latest.2 AS sampled, latest.3 AS unread, latest.4 AS since,
       latest.5 AS last_seen
FROM {db}._merged_runtimes;

-- When each host was sampled under each set of labels. A span is sent again whenever it has grown,
-- so rows overlap, and queries take their union. The first release sends no rows here.
CREATE TABLE IF NOT EXISTS {db}._spans{local} {on} (
    day UInt32, -- the day on which the row was sent
    event String,
    is_of_process UInt8,
    host String,
    labels String,
    start_ms Int64,
    end_ms Int64
) ENGINE = ReplacingMergeTree(end_ms) PARTITION BY day
ORDER BY (event, is_of_process, host, labels, start_ms);
CREATE TABLE IF NOT EXISTS {db}._spans {on} AS {db}._spans_local
ENGINE = Distributed({cluster}, {db_text}, '_spans_local', cityHash64(host));

-- The coverage from before a host's first span stands in for spans, without labels.
DROP TABLE IF EXISTS {db}.spans {on};
CREATE VIEW IF NOT EXISTS {db}.spans {on} AS
SELECT host, event, nullIf(raw_labels, '') AS labels,
       greatest(from_ms, ifNull(oldest_ms, 0)) / 1000 AS start_time, until_ms / 1000 AS end_time
FROM (SELECT host, event, labels AS raw_labels, start_ms AS from_ms, max(end_ms) AS until_ms
      FROM {db}._spans GROUP BY host, event, labels, start_ms
      UNION ALL
      SELECT host, event, '' AS raw_labels, from_ms, until_ms
      FROM (SELECT host, event, time * 1000 + first_ms AS from_ms, from_ms + watched_ms AS until_ms
            FROM {db}._coverage WHERE watched_ms > 0) AS covered
      ANY LEFT JOIN (SELECT host, event, min(start_ms) AS spans_ms FROM {db}._spans
                     GROUP BY host, event) AS described USING (host, event)
      WHERE ifNull(spans_ms, 0) = 0 OR from_ms < spans_ms) AS known
ANY LEFT JOIN (SELECT host, event, min(time) * 1000 AS oldest_ms, 1 AS is_stored
               FROM {db}._coverage GROUP BY host, event) AS stored USING (host, event)
WHERE is_stored AND until_ms > oldest_ms;

-- What each event measures. The first release sends no rows here.
CREATE TABLE IF NOT EXISTS {db}._events{local} {on} (
    day UInt32,
    event String,
    unit String,
    aggregation String
) ENGINE = ReplacingMergeTree PARTITION BY day ORDER BY event;
CREATE TABLE IF NOT EXISTS {db}._events {on} AS {db}._events_local
ENGINE = Distributed({cluster}, {db_text}, '_events_local', cityHash64(event));

-- An event that no row of _events describes has the type that the first release gave it, with the
-- day 0 so that any description wins.
DROP TABLE IF EXISTS {db}.events {on};
CREATE VIEW IF NOT EXISTS {db}.events {on} AS
SELECT event, argMax(its_unit, its_day) AS unit, argMax(its_aggregation, its_day) AS aggregation
FROM (SELECT event, unit AS its_unit, aggregation AS its_aggregation, day AS its_day
      FROM {db}._events
      UNION ALL
      SELECT event, if(match(event, '^(cpu-clock|task-clock|offcpu)([:/]|$)'), 'nanoseconds',
                       'count') AS its_unit,
             'sum' AS its_aggregation, toUInt32(0) AS its_day
      FROM (SELECT DISTINCT event FROM {db}._coverage))
GROUP BY event
ORDER BY event;

DROP TABLE IF EXISTS {db}.samples {on};
CREATE VIEW IF NOT EXISTS {db}.samples {on} AS
SELECT time, duration, host, labels, nullIf(raw_cgroup, '') AS cgroup,
       nullIf(raw_service, '') AS service, nullIf(raw_container, '') AS container,
       nullIf(raw_exe, '') AS exe, nullIf(raw_comm, '') AS comm, nullIf(raw_thread, '') AS thread,
       nullIf(raw_pid, -1) AS pid, event, nullIf(raw_state, '') AS state, stack_id, count, weight,
       thinned
FROM (SELECT time, duration, host, labels, cgroup AS raw_cgroup, service AS raw_service,
             container AS raw_container, exe AS raw_exe, comm AS raw_comm, thread AS raw_thread,
             pid AS raw_pid, event, state AS raw_state, stack_id, count, weight, thinned
      FROM {db}._samples WHERE attempt GLOBAL NOT IN (SELECT attempt FROM {db}._voided));

-- Has a row for each frame of each stack, with its best name. `place` orders the frames of a stack,
-- starting from the leaf.
DROP TABLE IF EXISTS {db}._frames {on};
CREATE VIEW IF NOT EXISTS {db}._frames {on} AS
SELECT stack_id, method_code, ending_code, step * 256 + level AS place, function, raw_symbol,
       raw_file, raw_line, level < levels AS is_inlined, binary_kind, module, raw_build_id,
       raw_address, all_languages[level] AS language_code
FROM (SELECT stack_id, method_code, ending_code, step, best.1 AS binary_kind, best.2 AS module,
             best.3 AS raw_build_id, best.4 AS raw_address, best.5 AS all_functions,
             best.6 AS all_symbols, best.7 AS all_files, best.8 AS all_lines,
             best.9 AS all_languages, length(best.5) AS levels
      FROM (SELECT stack_id, method_code, ending_code, location, step
            FROM (SELECT id AS stack_id, any(method) AS method_code, any(ending) AS ending_code,
                         any(locations) AS chain
                  FROM {db}._stacks GROUP BY id)
            ARRAY JOIN chain AS location, arrayEnumerate(chain) AS step) AS steps
      ANY LEFT JOIN (SELECT id AS location,
                            argMax((kind, module, build_id, address, functions, symbols, files,
                                    lines, languages), version) AS best
                     FROM {db}._locations GROUP BY id) AS named USING (location))
ARRAY JOIN all_functions AS function, all_symbols AS raw_symbol, all_files AS raw_file,
           all_lines AS raw_line, arrayEnumerate(all_functions) AS level;

DROP TABLE IF EXISTS {db}.stacks {on};
-- For `user_leaf`, the frames that have a language rank before all others.
CREATE VIEW IF NOT EXISTS {db}.stacks {on} AS
SELECT stack_id, length(names) AS depth, names[-1] AS leaf,
       arrayStringConcat(arrayMap(name -> replaceAll(replaceAll(name, ';', ':'), '\n', ' '), names),
                         ';') AS folded,
       arrayElement({method_names}, method_code + 1) AS method,
       arrayElement({ending_names}, ending_code + 1) AS ending,
       if(user_frames > 0, innermost_user, NULL) AS user_leaf
FROM (SELECT stack_id, method_code, ending_code,
             arrayReverseSort((name, rank) -> rank, groupArray(function), groupArray(place)) AS names,
             countIf(binary_kind NOT IN {CODE_IN_KERNEL}) AS user_frames,
             argMinIf(function, (language_code = 0) * 4294967296 + place,
                      binary_kind NOT IN {CODE_IN_KERNEL}) AS innermost_user
      FROM {db}._frames GROUP BY stack_id, method_code, ending_code);

DROP TABLE IF EXISTS {db}.stack_frames {on};
CREATE VIEW IF NOT EXISTS {db}.stack_frames {on} AS
SELECT stack_id, number - 1 AS depth, frame.2 AS function, nullIf(frame.3, '') AS symbol,
       nullIf(frame.4, '') AS file, nullIf(frame.5, 0) AS line, frame.6 AS inlined,
       multiIf(frame.7 IN {CODE_IN_KERNEL}, 'kernel', frame.7 IN {CODE_IS_JIT}, 'jit',
               frame.7 IN {CODE_IS_RUNTIME}, 'runtime', 'user') AS kind,
       frame.8 AS module, nullIf(frame.9, '') AS build_id,
       if(frame.7 IN {CODE_IS_NAMED}, NULL, frame.10) AS address,
       nullIf(arrayElement({language_names}, frame.11), '') AS language
FROM (SELECT stack_id,
             arraySort(entry -> entry.1,
                       groupArray((place, function, raw_symbol, raw_file, raw_line, is_inlined,
                                   binary_kind, module, raw_build_id, raw_address,
                                   language_code))) AS frames
      FROM {db}._frames GROUP BY stack_id)
ARRAY JOIN frames AS frame, arrayEnumerate(frames) AS number;

-- The leaf has the place 257, because it is level 1 of step 1 in _frames.
DROP TABLE IF EXISTS {db}.stack_functions {on};
CREATE VIEW IF NOT EXISTS {db}.stack_functions {on} AS
SELECT stack_id, function, module, min(place) = 257 AS is_leaf,
       nullIf(arrayElement({language_names}, max(language_code)), '') AS language
FROM {db}._frames GROUP BY stack_id, function, module;

-- The event that the hot_ views list first, by the rule of collector/store/summary/summary.c. It has
-- no row while there are no samples.
CREATE VIEW IF NOT EXISTS {db}._default_event {on} AS
SELECT event
FROM (SELECT event, sum(count) AS n FROM {db}._samples
      WHERE attempt GLOBAL NOT IN (SELECT attempt FROM {db}._voided) GROUP BY event)
ORDER BY event = {default_event} DESC, match(event, '^offcpu([:/]|$)'), n DESC, event
LIMIT 1;

DROP TABLE IF EXISTS {db}.hot_stacks {on};
CREATE VIEW IF NOT EXISTS {db}.hot_stacks {on} AS
SELECT event, folded, all_n AS count, all_weight AS weight,
       ifNull(if(whole > 0, 100. * all_weight / whole, 0), 0) AS percent
FROM (SELECT event, ifNull(names, '') AS folded, sum(n) AS all_n,
             if(sum(high) + bitShiftRight(sum(low), 32) < 2147483648,
                sum(high) * 4294967296 + sum(low), 9223372036854775807) AS all_weight
      FROM (SELECT * FROM {db}._totals) AS totals
      ANY LEFT JOIN (SELECT stack_id, folded AS names FROM {db}.stacks) AS named USING (stack_id)
      GROUP BY event, folded) AS merged
ANY LEFT JOIN (SELECT event, sum(high) * 4294967296. + sum(low) AS whole
               FROM {db}._totals GROUP BY event) AS wholes USING (event)
ORDER BY event IN (SELECT event FROM {db}._default_event) DESC, event,
         weight DESC, count DESC, folded;

DROP TABLE IF EXISTS {db}.hot_functions {on};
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
ORDER BY event IN (SELECT event FROM {db}._default_event) DESC, event,
         self_weight DESC, total_weight DESC, function;
