-- The first layout. Tables are private and start with an underscore; the views are the contract.
-- Times are Unix seconds. docs/storage.md explains the layout.

CREATE TABLE _store (
    id BLOB NOT NULL, -- 16 random bytes; agents pin unanswered batches to it
    created INTEGER NOT NULL,
    sweep INTEGER NOT NULL -- counts the passes that look for unused names
);
INSERT INTO _store VALUES (randomblob(16), unixepoch(), 0);

CREATE TABLE _hosts (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    arch TEXT,
    kernel TEXT,
    cpu_model TEXT,
    cpus INTEGER,
    agent_version TEXT,
    imported INTEGER NOT NULL,   -- 1 while only recordings have been seen, so silence is no fault
    last_seen INTEGER NOT NULL,  -- by the collector's clock
    clock_skew REAL NOT NULL,    -- seconds that the host's clock is ahead
    sampled INTEGER NOT NULL,    -- stored plus lost, ever
    lost INTEGER NOT NULL
);

CREATE TABLE _events (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE
);

-- Runs of batch sequence numbers that were stored or parked.
CREATE TABLE _received (
    run BLOB NOT NULL,
    first INTEGER NOT NULL,
    last INTEGER NOT NULL,
    time INTEGER NOT NULL, -- of the latest arrival
    PRIMARY KEY (run, first)
) WITHOUT ROWID;

-- Acknowledged batches that wait for a binary. Their bodies are files, which SQL cannot read.
CREATE TABLE _parked (
    run BLOB NOT NULL,
    sequence INTEGER NOT NULL,
    time INTEGER NOT NULL, -- of arrival
    PRIMARY KEY (run, sequence)
) WITHOUT ROWID;

CREATE TABLE _binaries (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    kind INTEGER NOT NULL,  -- as on the wire
    build_id TEXT NOT NULL, -- hex; empty for the kinds that have one row each
    name TEXT NOT NULL,     -- the module name that frames show
    path TEXT NOT NULL,     -- where an agent first saw it; never opened by the collector
    state TEXT NOT NULL,
    origin TEXT,            -- of its best file; NULL while it has none
    last_error TEXT,        -- what it lacks, and why
    naming_error TEXT,      -- why its present files gave poorer names than they should
    is_sought INTEGER NOT NULL DEFAULT 0,      -- 1 until each source has been tried once
    generation INTEGER NOT NULL DEFAULT 0,     -- grows whenever its files change
    named_location INTEGER NOT NULL DEFAULT 0, -- its locations up to this id are named
    last_location INTEGER NOT NULL DEFAULT 0,  -- 0 while it has none, and so is unused
    sent_location INTEGER NOT NULL DEFAULT 0,  -- ClickHouse has the names of those up to this id
    changed_at INTEGER NOT NULL DEFAULT (unixepoch()), -- when it or its latest file arrived
    UNIQUE (build_id, kind)
);
-- Serves the namer: the binaries that have a file and locations left to name.
CREATE INDEX _binaries_to_name ON _binaries (id)
WHERE named_location < last_location AND origin IS NOT NULL;

-- Serves forwarding: the binaries whose new names are unsent.
CREATE INDEX _binaries_to_forward ON _binaries (id) WHERE named_location > sent_location;

-- The best file of each role, kept in the debuginfo directory under its SHA-256.
CREATE TABLE _files (
    binary_id INTEGER NOT NULL,
    role INTEGER NOT NULL,     -- 0 holds the code, 1 the names
    sha256 TEXT NOT NULL,
    size INTEGER NOT NULL,     -- bytes
    features INTEGER NOT NULL, -- bits of enum file_feature
    source INTEGER NOT NULL,   -- enum file_source
    origin TEXT NOT NULL,
    crc INTEGER NOT NULL,      -- as in .gnu_debuglink
    PRIMARY KEY (binary_id, role)
) WITHOUT ROWID;

-- Further files that a binary refers to and lacks. The collector never opens these paths.
CREATE TABLE _needs (
    binary_id INTEGER NOT NULL,
    kind INTEGER NOT NULL, -- enum companion_kind
    id TEXT NOT NULL,      -- hex; empty for a debuglink
    name TEXT NOT NULL,
    directory TEXT NOT NULL,
    crc INTEGER NOT NULL,  -- for a debuglink
    PRIMARY KEY (binary_id, kind, id)
) WITHOUT ROWID;

CREATE TABLE _locations (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    binary_id INTEGER NOT NULL,
    address INTEGER NOT NULL,   -- offset in the binary; for a function that the agent named, a hash
    is_return INTEGER NOT NULL, -- a return address is named at address - 1
    UNIQUE (binary_id, address, is_return)
);
-- Serves the namer: a binary's locations in order of id.
CREATE INDEX _locations_by_binary ON _locations (binary_id);

-- Ids here are hashes of the text, so that neither table needs an index. `sweep` is that of _store
-- when a frame last took the name, which keeps a pass from deleting one that it has not seen used.
CREATE TABLE _functions (
    id INTEGER PRIMARY KEY,
    sweep INTEGER NOT NULL,
    name TEXT NOT NULL,
    symbol TEXT -- NULL when equal to name
);
CREATE TABLE _source_files (
    id INTEGER PRIMARY KEY,
    sweep INTEGER NOT NULL,
    path TEXT NOT NULL
);

-- Every location has at least one frame, from the moment it is stored.
CREATE TABLE _frames (
    id INTEGER PRIMARY KEY,     -- location id * 256 + level; level 0 is the innermost inlined call
    binary_id INTEGER NOT NULL, -- the location's, so that reports need not look there
    function_id INTEGER,        -- NULL while there is no name
    inlined INTEGER NOT NULL,
    start INTEGER,              -- without a name: the offset shown in module+0xOFFSET
    file_id INTEGER,
    line INTEGER
);

-- Rows never change and ids are never reused. Two rows may hold the same stack.
CREATE TABLE _stacks (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    method INTEGER NOT NULL, -- enum wire_method
    ending INTEGER NOT NULL, -- enum stack_ending
    locations TEXT NOT NULL  -- JSON array of location ids, leaf first
);

-- The same stacks as reports read them, packed; see collector/store/stack_pages.h.
CREATE TABLE _stack_pages (
    page INTEGER PRIMARY KEY,
    stacks INTEGER NOT NULL, -- how many it holds; some may since have been deleted
    entries BLOB NOT NULL
);

-- Sums over all stored samples.
CREATE TABLE _totals (
    stack_id INTEGER NOT NULL,
    event_id INTEGER NOT NULL,
    count INTEGER NOT NULL,
    weight INTEGER NOT NULL,
    PRIMARY KEY (stack_id, event_id)
) WITHOUT ROWID;

-- Text that is absent is empty here and NULL in the views.
CREATE TABLE _workloads (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    host_id INTEGER NOT NULL,
    labels TEXT NOT NULL, -- JSON object with sorted keys
    cgroup TEXT NOT NULL,
    service TEXT NOT NULL,
    container TEXT NOT NULL,
    exe TEXT NOT NULL,
    comm TEXT NOT NULL,
    UNIQUE (host_id, comm, exe, cgroup, service, container, labels)
);

CREATE TABLE _series (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    workload_id INTEGER NOT NULL,
    event_id INTEGER NOT NULL,
    pid INTEGER NOT NULL, -- -1 once rolled up
    thread TEXT NOT NULL,
    state TEXT NOT NULL,
    UNIQUE (workload_id, event_id, pid, thread, state)
);

CREATE TABLE _buckets (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    time INTEGER NOT NULL,
    duration INTEGER NOT NULL,     -- seconds
    imported_at INTEGER NOT NULL,  -- 0 for live samples, or the hour of their import, rounded up
    is_rolled_up INTEGER NOT NULL, -- 1 if its series have no pid and thread
    ages_from INTEGER NOT NULL,    -- when its newest samples ended, or were imported
    UNIQUE (time, duration, imported_at, is_rolled_up)
);
-- Serves rollups and retention: the oldest buckets.
CREATE INDEX _buckets_by_age ON _buckets (ages_from, time);

-- Samples as SQL reads them. The key serves a range of time, and one stack_id with a seek a bucket.
CREATE TABLE _samples (
    bucket_id INTEGER NOT NULL,
    stack_id INTEGER NOT NULL,
    series_id INTEGER NOT NULL,
    count INTEGER NOT NULL,
    weight INTEGER NOT NULL,
    PRIMARY KEY (bucket_id, stack_id, series_id)
) WITHOUT ROWID;

-- The same samples as reports read them, packed; see collector/store/block.h. Rows only add up.
CREATE TABLE _blocks (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    bucket_id INTEGER NOT NULL,
    host_id INTEGER NOT NULL,
    event_id INTEGER NOT NULL,
    is_sent INTEGER NOT NULL, -- 1 if a rollup made it of blocks that ClickHouse has
    entries BLOB NOT NULL
);
-- Serves reports over a range of time or a few hosts.
CREATE INDEX _blocks_by_bucket ON _blocks (bucket_id, host_id, event_id);

CREATE TABLE _coverage (
    bucket_id INTEGER NOT NULL,
    host_id INTEGER NOT NULL,
    event_id INTEGER NOT NULL,
    hz INTEGER NOT NULL,      -- 0 for a fixed period
    watched_ms INTEGER NOT NULL, -- of the bucket
    sampled INTEGER NOT NULL,    -- stored plus lost
    -- The watched time lies in this range, counted from the bucket's start. Its length caps
    -- watched_ms, since batches may overlap.
    first_ms INTEGER NOT NULL DEFAULT 0,
    end_ms INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (bucket_id, host_id, event_id)
) WITHOUT ROWID;

CREATE TABLE _losses (
    time INTEGER NOT NULL, -- the start of the bucket
    bucket_id INTEGER NOT NULL,
    host_id INTEGER NOT NULL,
    event_id INTEGER NOT NULL,
    reason TEXT NOT NULL,
    count INTEGER NOT NULL,
    PRIMARY KEY (time, bucket_id, host_id, event_id, reason)
) WITHOUT ROWID;

-- One row; see collector/store/forwarding.h.
CREATE TABLE _forwarding (
    has_begun INTEGER NOT NULL,  -- 1 once a collector has run with --clickhouse
    is_on INTEGER NOT NULL,      -- 1 if the last one did
    sent_block INTEGER NOT NULL, -- ClickHouse has the blocks up to this id
    attempt INTEGER NOT NULL,    -- a sending that may have arrived in part, or 0
    dropped INTEGER NOT NULL,    -- samples that were deleted unsent, ever
    last_error TEXT              -- NULL unless forwarding is failing
);
INSERT INTO _forwarding VALUES (0, 0, 0, 0, 0, NULL);

-- Additions to _coverage and _losses that ClickHouse lacks.
CREATE TABLE _outbox (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    after_block INTEGER NOT NULL, -- the newest block at the time
    ages_from INTEGER NOT NULL,
    time INTEGER NOT NULL,
    duration INTEGER NOT NULL,
    host_id INTEGER NOT NULL,
    event_id INTEGER NOT NULL,
    hz INTEGER NOT NULL,
    watched_ms INTEGER NOT NULL,
    first_ms INTEGER NOT NULL,
    end_ms INTEGER NOT NULL,
    count INTEGER NOT NULL, -- sampled, or lost
    reason TEXT             -- NULL for coverage
);
-- Serves rollups and retention: whether an old bucket has rows here.
CREATE INDEX _outbox_by_age ON _outbox (ages_from);

-- The planner gets the proportions of a large database from the start, so that plans do not depend
-- on anyone running ANALYZE. Above all it must know that there are far fewer buckets than samples.
ANALYZE sqlite_schema;
INSERT INTO sqlite_stat1 VALUES
    ('_buckets', 'sqlite_autoindex__buckets_1', '1000 1 1 1 1'),
    ('_buckets', '_buckets_by_age', '1000 1 1'),
    ('_samples', '_samples', '10000000 10000 2 1 noskipscan'),
    ('_stacks', NULL, '3000000'),
    ('_totals', '_totals', '3000000 1 1');
ANALYZE sqlite_schema;

-- The views that have a stack_id are plain joins, which SQLite merges into the query that uses
-- them, so conditions reach the tables' keys. Their columns are subqueries because SQLite evaluates
-- those only when they are used, whereas a join is paid for by every aggregate.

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
JOIN _series r ON r.id = +s.series_id; -- The + rules out a temporary index over all samples.

CREATE VIEW _named_frames AS
SELECT f.id,
       coalesce((SELECT name FROM _functions WHERE id = f.function_id),
                (SELECT printf('%s+0x%x', name, f.start) FROM _binaries WHERE id = f.binary_id))
       AS function,
       (SELECT coalesce(symbol, name) FROM _functions WHERE id = f.function_id) AS symbol,
       (SELECT path FROM _source_files WHERE id = f.file_id) AS file,
       f.line,
       f.inlined,
       (SELECT CASE WHEN kind IN (1, 2, 5, 7) THEN 'kernel'
                    WHEN kind IN (3, 4) THEN 'jit'
                    ELSE 'user' END
        FROM _binaries WHERE id = f.binary_id) AS kind,
       (SELECT name FROM _binaries WHERE id = f.binary_id) AS module,
       (SELECT build_id FROM _binaries WHERE id = f.binary_id AND kind <= 2) AS build_id,
       (SELECT l.address FROM _locations l JOIN _binaries b ON b.id = l.binary_id
        WHERE l.id = f.id >> 8 AND b.kind NOT IN (4, 5)) AS address
FROM _frames f;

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
       CASE s.method WHEN 0 THEN 'none' WHEN 1 THEN 'dwarf' WHEN 2 THEN 'fp' WHEN 3 THEN 'lbr'
       END AS method,
       CASE s.ending WHEN 0 THEN 'complete' WHEN 1 THEN 'stitched' WHEN 2 THEN 'truncated'
                     WHEN 3 THEN 'other_stack' WHEN 4 THEN 'scrubbed' WHEN 5 THEN 'no_binary'
                     WHEN 6 THEN 'no_unwind_info' WHEN 7 THEN 'bad_data' WHEN 8 THEN 'unverified'
       END AS ending
FROM _stacks s;

-- Expanding the locations into an array of frames first makes each frame's index its depth.
CREATE VIEW stack_frames AS
SELECT s.id AS stack_id, CAST(entry.key AS INTEGER) AS depth, f.function, f.symbol, f.file, f.line,
       f.inlined, f.kind, f.module, f.build_id, f.address
FROM _stacks s
JOIN json_each((SELECT json_group_array(n.id) FROM json_each(s.locations) l
                CROSS JOIN _frames n ON n.id BETWEEN l.value * 256 AND l.value * 256 + 255)) entry
JOIN _named_frames f ON f.id = +entry.value;

-- One frame for each function of a stack. The array holds frame id * 2 + is_leaf.
CREATE VIEW _distinct_frames AS
SELECT s.id AS stack_id, entry.value >> 1 AS frame_id, CAST(entry.value & 1 AS INTEGER) AS is_leaf
FROM _stacks s
JOIN json_each((SELECT json_group_array(tagged) FROM (
                    SELECT min(n.id) * 2 + max(l.key = 0 AND n.id & 255 = 0) AS tagged
                    FROM json_each(s.locations) l
                    CROSS JOIN _named_frames n ON n.id BETWEEN l.value * 256 AND l.value * 256 + 255
                    GROUP BY n.function, n.module))) entry;

CREATE VIEW stack_functions AS
SELECT d.stack_id, f.function, f.module, d.is_leaf
FROM _distinct_frames d
JOIN _named_frames f ON f.id = d.frame_id;

-- sum() fails on overflow and total() rounds, so the hot views add weights in halves. Joining the
-- halves gives a float only past 2^63, where the cast saturates.
CREATE VIEW hot_stacks AS
WITH named AS MATERIALIZED ( -- Otherwise each stack is folded twice.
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

-- Adding up by frame first sorts integers, and leaves few rows to name.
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

CREATE VIEW hosts AS
SELECT name AS host, arch, kernel, cpu_model, cpus, agent_version, last_seen, clock_skew, sampled,
       lost
FROM _hosts;

CREATE VIEW coverage AS
SELECT b.time, b.duration, h.name AS host, e.name AS event, c.hz, c.sampled,
       c.watched_ms / 1000.0 AS watched
FROM _buckets b
JOIN _coverage c ON c.bucket_id = b.id
JOIN _hosts h ON h.id = c.host_id
JOIN _events e ON e.id = c.event_id;

CREATE VIEW losses AS
SELECT l.time, h.name AS host, e.name AS event, l.reason, l.count
FROM _losses l
JOIN _hosts h ON h.id = l.host_id
JOIN _events e ON e.id = l.event_id;

CREATE VIEW _described_binaries AS
SELECT id, build_id, nullif(name, '') AS name, state, origin, nullif(path, '') AS path,
       coalesce(last_error || '; ' || naming_error, last_error, naming_error) AS last_error
FROM _binaries
WHERE kind <= 2;

CREATE VIEW binaries AS
SELECT build_id, name, state, origin, last_error FROM _described_binaries;
