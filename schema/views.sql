-- The views, which are the public interface of the database. docs/sql.md documents them. Views
-- whose names start with an underscore are private helpers.
--
-- The collector runs this file when it creates or migrates a database, so a change here reaches
-- existing databases only with a new schema version. The collector first fills in the names in
-- braces. A CODE_ flag from shared/wire/code_kind.c becomes the list of the code kinds that have
-- it. method_names, ending_names and language_names become the branches of a CASE, from the tables
-- in collector/profile/profile.c and shared/wire/language.c.
--
-- The views that have a stack_id are plain joins. SQLite merges such a view into the query that
-- uses it, so the query's conditions can use the tables' keys. Most columns are subqueries and not
-- further joins, because SQLite evaluates a subquery only if the query uses that column.

-- collector/store/sqlite/block.h explains the arithmetic. A condition on the time or the series is
-- tested once for each chunk, before the chunk is unpacked. Each + keeps SQLite from joining in the
-- other direction, and likelihood() tells it that a block has few of all chunks.
CREATE VIEW samples AS
SELECT b.time,
       b.duration,
       (SELECT name FROM _hosts WHERE id = k.host_id) AS host,
       w.labels,
       nullif(w.cgroup, '') AS cgroup,
       nullif(w.service, '') AS service,
       nullif(w.container, '') AS container,
       nullif(w.exe, '') AS exe,
       nullif(w.comm, '') AS comm,
       nullif(r.thread, '') AS thread,
       CAST(nullif(r.pid, -1) AS INTEGER) AS pid,
       e.name AS event,
       nullif(r.state, '') AS state,
       CAST(c.base + iif(c.unit, entry.value, entry.key) % c.span AS INTEGER) AS stack_id,
       CAST(iif(c.unit, entry.value, entry.key) / c.span + 1 AS INTEGER) AS count,
       CAST(iif(c.unit, (entry.value / c.span + 1) * c.unit, entry.value) AS INTEGER) AS weight,
       CAST(c.variance NOT NULL AS INTEGER) AS thinned
FROM _buckets b
JOIN _blocks k ON k.bucket_id = b.id
JOIN _events e ON e.id = +k.event_id
JOIN _chunks c ON likelihood(c.id > k.id - k.chunks, 0.0001) AND likelihood(c.id <= +k.id, 0.0001)
JOIN _series r ON r.id = +c.series_id
JOIN _workloads w ON w.id = +r.workload_id
JOIN json_each(coalesce(c.entries, substr(
    '[0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31,32,33,' ||
    '34,35,36,37,38,39,40,41,42,43,44,45,46,47,48,49,50,51,52,53,54,55,56,57,58,59,60,61,62,63',
    1, max(c.span * 2, c.span * 3 - 10)) || ']')) entry;

-- Puts a stack together from its own row and up to 12 earlier ones, as a JSON array of location
-- ids with the leaf first. collector/store/sqlite/stack_tree.h explains `link`.
CREATE VIEW _stack_locations AS
SELECT s.id,
       printf('[%d%s%s%s%s%s%s%s%s%s%s%s%s%s]', s.leaf, s.callers,
              substr(b1.callers, -(s.link >> 18)), substr(b2.callers, -(b1.link >> 18)),
              substr(b3.callers, -(b2.link >> 18)), substr(b4.callers, -(b3.link >> 18)),
              substr(b5.callers, -(b4.link >> 18)), substr(b6.callers, -(b5.link >> 18)),
              substr(b7.callers, -(b6.link >> 18)), substr(b8.callers, -(b7.link >> 18)),
              substr(b9.callers, -(b8.link >> 18)), substr(b10.callers, -(b9.link >> 18)),
              substr(b11.callers, -(b10.link >> 18)), substr(b12.callers, -(b11.link >> 18)))
       AS locations
FROM _stacks s
LEFT JOIN _stacks b1 ON b1.id = s.id - (s.link & 262143)
LEFT JOIN _stacks b2 ON b2.id = b1.id - (b1.link & 262143)
LEFT JOIN _stacks b3 ON b3.id = b2.id - (b2.link & 262143)
LEFT JOIN _stacks b4 ON b4.id = b3.id - (b3.link & 262143)
LEFT JOIN _stacks b5 ON b5.id = b4.id - (b4.link & 262143)
LEFT JOIN _stacks b6 ON b6.id = b5.id - (b5.link & 262143)
LEFT JOIN _stacks b7 ON b7.id = b6.id - (b6.link & 262143)
LEFT JOIN _stacks b8 ON b8.id = b7.id - (b7.link & 262143)
LEFT JOIN _stacks b9 ON b9.id = b8.id - (b8.link & 262143)
LEFT JOIN _stacks b10 ON b10.id = b9.id - (b9.link & 262143)
LEFT JOIN _stacks b11 ON b11.id = b10.id - (b10.link & 262143)
LEFT JOIN _stacks b12 ON b12.id = b11.id - (b11.link & 262143);

CREATE VIEW _named_frames AS
SELECT f.id,
       coalesce(n.name, printf('%s+0x%x', n.module, n.start + (f.place >> 1))) AS function,
       iif(n.symbol = '', n.name, n.symbol) AS symbol,
       (SELECT path FROM _source_files WHERE id = n.file_id) AS file,
       f.line,
       n.inlined,
       (SELECT CASE WHEN kind IN {CODE_IN_KERNEL} THEN 'kernel'
                    WHEN kind IN {CODE_IS_JIT} THEN 'jit'
                    WHEN kind IN {CODE_IS_RUNTIME} THEN 'runtime'
                    ELSE 'user' END
        FROM _binaries WHERE id = n.binary_id) AS kind,
       n.module,
       (SELECT build_id FROM _binaries WHERE id = n.binary_id AND kind IN {CODE_HAS_BUILD_ID})
       AS build_id,
       CAST((SELECT n.start + (f.place >> 1) FROM _binaries
             WHERE id = n.binary_id AND kind NOT IN {CODE_IS_NAMED}) AS INTEGER) AS address,
       -- This is equal for frames with the same function and module.
       iif(n.name NOT NULL, coalesce(n.same_as, n.id), printf('%s+0x%x', n.module, n.start + (f.place >> 1)))
       AS name_key,
       n.language AS language_code,
       CAST(CASE n.language {language_names} END AS TEXT) AS language,
       n.start_line
FROM _frames f
JOIN _functions n ON n.id = +f.function_id;

-- The 8 in `kind` is STACK_MAY_HAVE_LANGUAGE. It spares other stacks the search for a runtime's frame.
CREATE VIEW stacks AS
SELECT s.id AS stack_id,
       CAST((SELECT count(*)
             FROM json_each((SELECT locations FROM _stack_locations WHERE id = s.id)) l
             CROSS JOIN _frames f ON f.id BETWEEN l.value * 256 AND l.value * 256 + 255)
            AS INTEGER) AS depth,
       (SELECT function FROM _named_frames WHERE id = s.leaf * 256) AS leaf,
       (SELECT group_concat(replace(replace(function, ';', ':'), char(10), ' '), ';')
        FROM (SELECT f.function
              FROM json_each((SELECT locations FROM _stack_locations WHERE id = s.id)) l
              CROSS JOIN _named_frames f ON f.id BETWEEN l.value * 256 AND l.value * 256 + 255
              ORDER BY l.key DESC, f.id DESC)) AS folded,
       CASE s.kind % 8 {method_names} END AS method,
       CASE s.kind / 16 {ending_names} END AS ending,
       coalesce(iif(s.kind & 8,
                    (SELECT f.function
                     FROM json_each((SELECT locations FROM _stack_locations WHERE id = s.id)) l
                     CROSS JOIN _named_frames f ON f.id BETWEEN l.value * 256 AND l.value * 256 + 255
                     WHERE f.language_code), NULL),
                (SELECT function FROM _named_frames WHERE id = s.leaf * 256 AND kind != 'kernel'),
                (SELECT f.function
                 FROM json_each((SELECT locations FROM _stack_locations WHERE id = s.id)) l
                 CROSS JOIN _named_frames f ON f.id = l.value * 256 WHERE f.kind != 'kernel'))
       AS user_leaf
FROM _stacks s
WHERE s.leaf NOT NULL;

-- The stack's locations are first expanded into a JSON array of frame ids, so that each frame's
-- index in that array is its depth.
CREATE VIEW stack_frames AS
SELECT s.id AS stack_id, CAST(entry.key AS INTEGER) AS depth, f.function, f.symbol, f.file, f.line,
       f.inlined, f.kind, f.module, f.build_id, f.address, f.language
FROM _stacks s
JOIN json_each((SELECT json_group_array(n.id)
                FROM json_each((SELECT locations FROM _stack_locations WHERE id = s.id)) l
                CROSS JOIN _frames n ON n.id BETWEEN l.value * 256 AND l.value * 256 + 255)) entry
JOIN _named_frames f ON f.id = +entry.value
WHERE s.leaf NOT NULL;

-- The JSON array has one frame for each distinct function of the stack. Each item packs two values
-- as frame id * 2 + is_leaf.
CREATE VIEW stack_functions AS
SELECT s.id AS stack_id, f.function, f.module, CAST(entry.value & 1 AS INTEGER) AS is_leaf, f.language
FROM _stacks s
JOIN json_each((SELECT json_group_array(tagged) FROM (
                    SELECT min(n.id) * 2 + max(l.key = 0 AND n.id & 255 = 0) AS tagged
                    FROM json_each((SELECT locations FROM _stack_locations WHERE id = s.id)) l
                    CROSS JOIN _named_frames n ON n.id BETWEEN l.value * 256 AND l.value * 256 + 255
                    GROUP BY n.name_key))) entry
JOIN _named_frames f ON f.id = entry.value >> 1
WHERE s.leaf NOT NULL;

CREATE VIEW _folded_hot_stacks AS
SELECT h.id, h.event_id, h.count, h.weight,
       (SELECT group_concat(replace(replace(n.name, ';', ':'), char(10), ' '), ';')
        FROM json_each(h.names) l CROSS JOIN _functions n ON n.id = l.value) AS folded
FROM _hot_stacks h;

-- Each event's rows come in three parts, and SQLite works out a part only when a query reaches it.
-- Parts 0 and 1 are the first rows and the rest of _hot_stacks, where the collector keeps the
-- heaviest stacks. Part 2 is all others, which are added up from the samples. Each part is a sorted
-- JSON array of [id, count, weight], and the order of the joins is the order of the rows.
--
-- sum() fails on overflow and total() rounds, so the high and the low 32 bits of the weights are
-- added up separately. Combining the two sums gives a float only above 2^63, and the cast then
-- clamps it to the largest integer.
CREATE VIEW hot_stacks AS
SELECT e.name AS event,
       iif(part.value = 2, (SELECT folded FROM stacks WHERE stack_id = entry.value ->> 0),
           (SELECT folded FROM _folded_hot_stacks WHERE id = entry.value ->> 0)) AS folded,
       CAST(entry.value ->> 1 AS INTEGER) AS count,
       CAST(entry.value ->> 2 AS INTEGER) AS weight,
       coalesce(100.0 * (entry.value ->> 2) / e.weight, 0.0) AS percent
FROM _events e INDEXED BY _events_in_order
CROSS JOIN json_each(iif(e.floor_count OR e.is_refilling, '[0,1,2]', '[0,1]')) part
CROSS JOIN json_each(CASE part.value WHEN 0 THEN
    (SELECT json_group_array(json_array(id, count, weight))
     FROM (SELECT id, count, weight FROM _hot_stacks WHERE event_id = e.id
           ORDER BY weight DESC, count DESC, id DESC LIMIT 50))
WHEN 1 THEN
    (SELECT json_group_array(json_array(id, count, weight))
     FROM (SELECT id, count, weight FROM _hot_stacks WHERE event_id = e.id
           ORDER BY weight DESC, count DESC, id DESC LIMIT -1 OFFSET 50))
ELSE
    (SELECT json_group_array(json_array(stack_id, count, weight))
     FROM (SELECT min(stack_id) AS stack_id, sum(count) AS count,
                  CAST(sum(high) * 0x100000000 + sum(low) AS INTEGER) AS weight
           FROM (SELECT stack_id, sum(count) AS count, sum(weight >> 32) AS high,
                        sum(weight & 0xffffffff) AS low,
                        (SELECT folded FROM stacks s WHERE s.stack_id = samples.stack_id) AS folded
                 FROM samples WHERE event = e.name GROUP BY stack_id)
           GROUP BY folded
           HAVING min(e.id || ' ' || folded
                      NOT IN (SELECT event_id || ' ' || folded FROM _folded_hot_stacks))
           ORDER BY 3 DESC, 2 DESC)) END) entry;

CREATE VIEW hot_functions AS
SELECT e.name AS event, n.name AS function, n.module, h.self_count, h.total_count, h.self_weight,
       h.total_weight
FROM _events e
CROSS JOIN _hot_functions h ON h.event_id = e.id
CROSS JOIN _functions n ON n.id = h.name_id
ORDER BY e.is_secondary, e.name, h.self_weight DESC, h.total_weight DESC, n.name;

CREATE VIEW events AS
SELECT name AS event, unit, aggregation FROM _events;

CREATE VIEW hosts AS
SELECT name AS host, arch, kernel, cpu_model, cpus, agent_version, last_seen, clock_skew, sampled,
       lost
FROM _hosts;

CREATE VIEW runtimes AS
SELECT h.name AS host, r.name AS runtime, nullif(r.version, '') AS version,
       nullif(r.path, '') AS path, nullif(r.problem, '') AS problem, r.samples AS sampled, r.unread,
       r.since, r.last_seen
FROM _runtimes r
JOIN _hosts h ON h.id = r.host_id;

CREATE VIEW coverage AS
SELECT b.time, b.duration, h.name AS host, e.name AS event, k.hz, k.sampled,
       k.watched_ms / 1000.0 AS watched
FROM _buckets b
JOIN _blocks k ON k.bucket_id = b.id
JOIN _hosts h ON h.id = k.host_id
JOIN _events e ON e.id = k.event_id
WHERE k.hz >= 0;

-- A span is deleted with its last bucket, so its start may have expired.
CREATE VIEW spans AS
SELECT h.name AS host, e.name AS event, nullif(s.labels, '') AS labels,
       max(s.start_ms / 1000.0,
           0.0 + iif(s.is_imported, (SELECT min(time) FROM _buckets WHERE imported_at > 0),
                     (SELECT min(time) FROM _buckets WHERE imported_at = 0))) AS start_time,
       s.end_ms / 1000.0 AS end_time
FROM _spans s
JOIN _hosts h ON h.id = s.host_id
JOIN _events e ON e.id = s.event_id;

CREATE VIEW losses AS
SELECT b.time, h.name AS host, e.name AS event, CAST(loss.key AS TEXT) AS reason,
       CAST(loss.value AS INTEGER) AS count
FROM _buckets b
CROSS JOIN _blocks k INDEXED BY _blocks_with_losses ON k.bucket_id = b.id AND k.losses NOT NULL
CROSS JOIN _hosts h ON h.id = k.host_id
CROSS JOIN _events e ON e.id = k.event_id
JOIN json_each(k.losses) loss;

-- Several rows of _binaries can share a build-id, which is the key of this view. It shows the sampled
-- one with the poorest files, because that is the one to act on.
CREATE VIEW _described_binaries AS
SELECT id, build_id, nullif(name, '') AS name, state, origin, nullif(path, '') AS path,
       coalesce(last_error || '; ' || naming_error, last_error, naming_error) AS last_error,
       other_paths
FROM _binaries b
WHERE kind IN {CODE_HAS_BUILD_ID} AND NOT EXISTS (
    SELECT 1 FROM _binaries o
    WHERE o.build_id = b.build_id AND o.fingerprint != b.fingerprint
      AND (o.path = '', o.path = '' AND o.origin IS NULL,
           instr('pending missing stripped symbols debuginfo', o.state), o.id)
        < (b.path = '', b.path = '' AND b.origin IS NULL,
           instr('pending missing stripped symbols debuginfo', b.state), b.id));

CREATE VIEW binaries AS
SELECT build_id, name, state, origin, last_error FROM _described_binaries;
