-- The views, which are the public interface of the database. docs/storage.md documents them. Views
-- whose names start with an underscore are private helpers.
--
-- The collector runs this file together with the last migration, whenever it migrates a database.
-- A change here therefore reaches existing databases only with a new migration. The collector
-- first fills in the names in braces. A CODE_ flag from shared/wire/code_kind.c becomes the list of
-- the code kinds that have it. method_names and ending_names become the branches of a CASE, from
-- the tables in collector/profile/profile.c.
--
-- The views that have a stack_id are plain joins. SQLite merges such a view into the query that
-- uses it, so the query's conditions can use the tables' keys. Most columns are subqueries and not
-- further joins, because SQLite evaluates a subquery only if the query uses that column.

DROP VIEW IF EXISTS samples;
CREATE VIEW samples AS
SELECT b.time,
       b.duration,
       (SELECT h.name FROM _workloads w JOIN _hosts h ON h.id = w.host_id
        WHERE w.id = r.workload_id) AS host,
       (SELECT labels FROM _workloads WHERE id = r.workload_id) AS labels,
       (SELECT nullif(cgroup, '') FROM _workloads WHERE id = r.workload_id) AS cgroup,
       (SELECT nullif(service, '') FROM _workloads WHERE id = r.workload_id) AS service,
       (SELECT nullif(container, '') FROM _workloads WHERE id = r.workload_id) AS container,
       (SELECT nullif(exe, '') FROM _workloads WHERE id = r.workload_id) AS exe,
       (SELECT nullif(comm, '') FROM _workloads WHERE id = r.workload_id) AS comm,
       nullif(r.thread, '') AS thread,
       CAST(nullif(r.pid, -1) AS INTEGER) AS pid,
       (SELECT name FROM _events WHERE id = r.event_id) AS event,
       nullif(r.state, '') AS state,
       s.stack_id,
       s.count,
       s.weight
FROM _buckets b
JOIN _samples s ON s.bucket_id = b.id
JOIN _series r ON r.id = +s.series_id; -- The + stops SQLite from indexing all samples first.

DROP VIEW IF EXISTS _named_frames;
CREATE VIEW _named_frames AS
SELECT f.id,
       coalesce((SELECT name FROM _functions WHERE id = f.function_id),
                (SELECT printf('%s+0x%x', name, f.start) FROM _binaries WHERE id = f.binary_id))
       AS function,
       (SELECT coalesce(symbol, name) FROM _functions WHERE id = f.function_id) AS symbol,
       (SELECT path FROM _source_files WHERE id = f.file_id) AS file,
       f.line,
       f.inlined,
       (SELECT CASE WHEN kind IN {CODE_IN_KERNEL} THEN 'kernel'
                    WHEN kind IN {CODE_IS_JIT} THEN 'jit'
                    ELSE 'user' END
        FROM _binaries WHERE id = f.binary_id) AS kind,
       (SELECT name FROM _binaries WHERE id = f.binary_id) AS module,
       (SELECT build_id FROM _binaries WHERE id = f.binary_id AND kind IN {CODE_HAS_BUILD_ID})
       AS build_id,
       (SELECT l.address FROM _locations l JOIN _binaries b ON b.id = l.binary_id
        WHERE l.id = f.id >> 8 AND b.kind NOT IN {CODE_IS_NAMED}) AS address
FROM _frames f;

DROP VIEW IF EXISTS stacks;
CREATE VIEW stacks AS
SELECT s.id AS stack_id,
       CAST((SELECT count(*) FROM json_each(s.locations) l
             CROSS JOIN _frames f ON f.id BETWEEN l.value * 256 AND l.value * 256 + 255)
            AS INTEGER) AS depth,
       (SELECT function FROM _named_frames
        WHERE id = json_extract(s.locations, '$[0]') * 256) AS leaf,
       (SELECT group_concat(replace(replace(function, ';', ':'), char(10), ' '), ';')
        FROM (SELECT f.function FROM json_each(s.locations) l
              CROSS JOIN _named_frames f ON f.id BETWEEN l.value * 256 AND l.value * 256 + 255
              ORDER BY l.key DESC, f.id DESC)) AS folded,
       CASE s.method {method_names} END AS method,
       CASE s.ending {ending_names} END AS ending
FROM _stacks s;

-- The stack's locations are first expanded into a JSON array of frame ids, so that each frame's
-- index in that array is its depth.
DROP VIEW IF EXISTS stack_frames;
CREATE VIEW stack_frames AS
SELECT s.id AS stack_id, CAST(entry.key AS INTEGER) AS depth, f.function, f.symbol, f.file, f.line,
       f.inlined, f.kind, f.module, f.build_id, f.address
FROM _stacks s
JOIN json_each((SELECT json_group_array(n.id) FROM json_each(s.locations) l
                CROSS JOIN _frames n ON n.id BETWEEN l.value * 256 AND l.value * 256 + 255)) entry
JOIN _named_frames f ON f.id = +entry.value;

-- Lists one frame for each distinct function of a stack. Each item of the JSON array packs two
-- values as frame id * 2 + is_leaf.
DROP VIEW IF EXISTS _distinct_frames;
CREATE VIEW _distinct_frames AS
SELECT s.id AS stack_id, entry.value >> 1 AS frame_id, CAST(entry.value & 1 AS INTEGER) AS is_leaf
FROM _stacks s
JOIN json_each((SELECT json_group_array(tagged) FROM (
                    SELECT min(n.id) * 2 + max(l.key = 0 AND n.id & 255 = 0) AS tagged
                    FROM json_each(s.locations) l
                    CROSS JOIN _named_frames n ON n.id BETWEEN l.value * 256 AND l.value * 256 + 255
                    GROUP BY n.function, n.module))) entry;

DROP VIEW IF EXISTS stack_functions;
CREATE VIEW stack_functions AS
SELECT d.stack_id, f.function, f.module, d.is_leaf
FROM _distinct_frames d
JOIN _named_frames f ON f.id = d.frame_id;

-- sum() fails on overflow and total() rounds, so the hot_ views add up the high and the low 32 bits
-- of the weights separately. Combining the two sums gives a float only above 2^63, and the cast
-- then clamps it to the largest integer.
DROP VIEW IF EXISTS hot_stacks;
CREATE VIEW hot_stacks AS
WITH named AS MATERIALIZED ( -- Without MATERIALIZED, SQLite folds each stack twice.
    SELECT t.event_id, s.folded, t.count, t.weight
    FROM _totals t CROSS JOIN stacks s ON s.stack_id = t.stack_id
), merged AS (
    SELECT event_id, folded, sum(count) AS count,
           CAST(sum(weight >> 32) * 0x100000000 + sum(weight & 0xffffffff) AS INTEGER) AS weight
    FROM named
    GROUP BY event_id, folded
), wholes AS MATERIALIZED (
    SELECT event_id, total(weight) AS weight FROM _totals GROUP BY event_id
)
SELECT e.name AS event, m.folded, m.count, m.weight,
       coalesce(100.0 * m.weight / w.weight, 0.0) AS percent
FROM merged m
CROSS JOIN wholes w ON w.event_id = m.event_id
CROSS JOIN _events e ON e.id = m.event_id
ORDER BY m.weight DESC, m.count DESC, m.folded;

-- This adds up by frame id before it looks up names, because integers sort faster than text and few
-- rows then remain to be named.
DROP VIEW IF EXISTS hot_functions;
CREATE VIEW hot_functions AS
WITH by_frame AS (
    SELECT t.event_id, d.frame_id, d.is_leaf, sum(t.count) AS count,
           sum(t.weight >> 32) AS high, sum(t.weight & 0xffffffff) AS low
    FROM _totals t CROSS JOIN _distinct_frames d ON d.stack_id = t.stack_id
    GROUP BY d.frame_id, d.is_leaf, t.event_id
)
SELECT (SELECT name FROM _events WHERE id = event_id) AS event, f.function, f.module,
       sum(count * is_leaf) AS self_count,
       sum(count) AS total_count,
       CAST(sum(high * is_leaf) * 0x100000000 + sum(low * is_leaf) AS INTEGER) AS self_weight,
       CAST(sum(high) * 0x100000000 + sum(low) AS INTEGER) AS total_weight
FROM by_frame CROSS JOIN _named_frames f ON f.id = frame_id
GROUP BY event_id, f.function, f.module
ORDER BY self_weight DESC, total_weight DESC, f.function;

DROP VIEW IF EXISTS hosts;
CREATE VIEW hosts AS
SELECT name AS host, arch, kernel, cpu_model, cpus, agent_version, last_seen, clock_skew, sampled,
       lost
FROM _hosts;

DROP VIEW IF EXISTS coverage;
CREATE VIEW coverage AS
SELECT b.time, b.duration, h.name AS host, e.name AS event, c.hz, c.sampled,
       c.watched_ms / 1000.0 AS watched
FROM _buckets b
JOIN _coverage c ON c.bucket_id = b.id
JOIN _hosts h ON h.id = c.host_id
JOIN _events e ON e.id = c.event_id;

DROP VIEW IF EXISTS losses;
CREATE VIEW losses AS
SELECT l.time, h.name AS host, e.name AS event, l.reason, l.count
FROM _losses l
JOIN _hosts h ON h.id = l.host_id
JOIN _events e ON e.id = l.event_id;

DROP VIEW IF EXISTS _described_binaries;
CREATE VIEW _described_binaries AS
SELECT id, build_id, nullif(name, '') AS name, state, origin, nullif(path, '') AS path,
       coalesce(last_error || '; ' || naming_error, last_error, naming_error) AS last_error
FROM _binaries
WHERE kind IN {CODE_HAS_BUILD_ID};

DROP VIEW IF EXISTS binaries;
CREATE VIEW binaries AS
SELECT build_id, name, state, origin, last_error FROM _described_binaries;
