-- The tables of schema version 1, which release 0.1.0 wrote. The migration in
-- collector/store/migrate/ reads them, and a repair uses this file if their definitions are lost.

CREATE TABLE _store (
    id BLOB NOT NULL, -- 16 random bytes; agents resend an unacknowledged batch only to this store
    created INTEGER NOT NULL,
    sweep INTEGER NOT NULL -- the number of the latest garbage collection of function and file names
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
    imported INTEGER NOT NULL,   -- 1 if known only from perf.data files, so never shown as "silent"
    last_seen INTEGER NOT NULL,  -- by the collector's clock
    clock_skew REAL NOT NULL,    -- seconds that the host's clock is ahead
    sampled INTEGER NOT NULL,    -- all samples ever stored or lost, including expired ones
    lost INTEGER NOT NULL
);

CREATE TABLE _events (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL UNIQUE
);

-- The batches that have been accepted, as ranges of sequence numbers in each run of an agent.
CREATE TABLE _received (
    run BLOB NOT NULL,
    first INTEGER NOT NULL,
    last INTEGER NOT NULL,
    time INTEGER NOT NULL, -- when the range's latest batch arrived
    PRIMARY KEY (run, first)
) WITHOUT ROWID;

-- Acknowledged batches that are waiting for a binary. Their contents are files in parked/.
CREATE TABLE _parked (
    run BLOB NOT NULL,
    sequence INTEGER NOT NULL,
    time INTEGER NOT NULL, -- when it arrived
    PRIMARY KEY (run, sequence)
) WITHOUT ROWID;

CREATE TABLE _binaries (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    kind INTEGER NOT NULL,  -- enum code_kind
    build_id TEXT NOT NULL, -- hex; empty for kinds without CODE_HAS_ID, which have one row each
    name TEXT NOT NULL,     -- the module name that frames show
    path TEXT NOT NULL,     -- where an agent first saw it; never opened by the collector
    state TEXT NOT NULL,
    origin TEXT,            -- where its best file came from; NULL while it has no file
    last_error TEXT,        -- which of its files are missing, and why
    naming_error TEXT,      -- why function names could not all be read from its files
    is_sought INTEGER NOT NULL DEFAULT 0,      -- 1 while a search for its files is under way
    generation INTEGER NOT NULL DEFAULT 0,     -- incremented whenever its files change
    named_location INTEGER NOT NULL DEFAULT 0, -- its locations up to this id are named
    last_location INTEGER NOT NULL DEFAULT 0,  -- its newest location's id; 0 if it is unused
    sent_location INTEGER NOT NULL DEFAULT 0,  -- ClickHouse has its locations' names up to this id
    changed_at INTEGER NOT NULL DEFAULT (unixepoch()), -- when it or its latest file arrived
    UNIQUE (build_id, kind)
);
-- This finds the binaries that have a file, and locations that still need function names.
CREATE INDEX _binaries_to_name ON _binaries (id)
WHERE named_location < last_location AND origin IS NOT NULL;

-- The forwarder uses this to find the binaries whose new function names have not been sent.
CREATE INDEX _binaries_to_forward ON _binaries (id) WHERE named_location > sent_location;

-- A binary's best file for code, and for names. Each file is in debuginfo/, named by its SHA-256.
CREATE TABLE _files (
    binary_id INTEGER NOT NULL,
    role INTEGER NOT NULL,     -- enum file_role: 0 supplies the code, 1 the names
    sha256 TEXT NOT NULL,
    size INTEGER NOT NULL,     -- bytes
    features INTEGER NOT NULL, -- bits of enum file_feature
    source INTEGER NOT NULL,   -- enum file_source
    origin TEXT NOT NULL,
    crc INTEGER NOT NULL,      -- as in .gnu_debuglink
    PRIMARY KEY (binary_id, role)
) WITHOUT ROWID;

-- The debuglink, dwz and dwo files that a binary refers to and that are missing. The paths come
-- from the binary, so the collector never opens them.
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
    address INTEGER NOT NULL,   -- offset in the binary; a hash for kinds with CODE_IS_NAMED
    is_return INTEGER NOT NULL, -- 1 for a return address, which is looked up at address - 1
    UNIQUE (binary_id, address, is_return)
);
-- The naming thread uses this to read a binary's locations in order of id.
CREATE INDEX _locations_by_binary ON _locations (binary_id);

-- In these two tables the id is a hash of the text, so neither needs an index. `sweep` is the value
-- that _store.sweep had when a frame last started to use the name. It stops the garbage collection
-- from deleting a name that came into use after it had read _frames.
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
    binary_id INTEGER NOT NULL, -- copied from _locations, to save reports a lookup
    function_id INTEGER,        -- NULL while there is no name
    inlined INTEGER NOT NULL,
    start INTEGER,              -- if there is no name, the offset shown in module+0xOFFSET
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

-- A packed copy of _stacks, which reports read.
CREATE TABLE _stack_pages (
    page INTEGER PRIMARY KEY,
    stacks INTEGER NOT NULL, -- how many stacks it holds, including any that were deleted since
    entries BLOB NOT NULL
);

-- The sums of all stored samples, for the hot_ views. A stack without a row here is unused.
CREATE TABLE _totals (
    stack_id INTEGER NOT NULL,
    event_id INTEGER NOT NULL,
    count INTEGER NOT NULL,
    weight INTEGER NOT NULL,
    PRIMARY KEY (stack_id, event_id)
) WITHOUT ROWID;

-- The attributes that the processes of one program on one host share. Absent text is empty here and
-- in _series, and NULL in the views.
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

-- One event in the threads of one name and state, in one process of a workload.
CREATE TABLE _series (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    workload_id INTEGER NOT NULL,
    event_id INTEGER NOT NULL,
    pid INTEGER NOT NULL, -- -1 once old samples have been merged into wider time buckets
    thread TEXT NOT NULL,
    state TEXT NOT NULL,
    UNIQUE (workload_id, event_id, pid, thread, state)
);

-- The intervals of time that samples are added up in.
CREATE TABLE _buckets (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    time INTEGER NOT NULL,
    duration INTEGER NOT NULL,     -- seconds
    imported_at INTEGER NOT NULL,  -- 0 for live samples, or the hour of their import, rounded up
    is_rolled_up INTEGER NOT NULL, -- 1 if merged from older buckets, without pids and threads
    ages_from INTEGER NOT NULL,    -- its age counts from this time: its end, or its import
    UNIQUE (time, duration, imported_at, is_rolled_up)
);
-- Rollups and retention use this to find the oldest buckets.
CREATE INDEX _buckets_by_age ON _buckets (ages_from, time);

-- The samples that the views read. The primary key serves queries for a range of time. A query for
-- one stack_id costs one seek in each bucket.
CREATE TABLE _samples (
    bucket_id INTEGER NOT NULL,
    stack_id INTEGER NOT NULL,
    series_id INTEGER NOT NULL,
    count INTEGER NOT NULL,
    weight INTEGER NOT NULL,
    PRIMARY KEY (bucket_id, stack_id, series_id)
) WITHOUT ROWID;

-- A packed copy of _samples, which reports read. Each row is called a block.
-- A time bucket, host and event can have several blocks, whose samples add up.
CREATE TABLE _blocks (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    bucket_id INTEGER NOT NULL,
    host_id INTEGER NOT NULL,
    event_id INTEGER NOT NULL,
    is_sent INTEGER NOT NULL, -- 1 if it was merged from blocks that ClickHouse already has
    entries BLOB NOT NULL
);
-- Reports use this to find the packed samples of a range of time or of a few hosts.
CREATE INDEX _blocks_by_bucket ON _blocks (bucket_id, host_id, event_id);

-- When each host was sampling each event. It tells an idle host from one that was not sampled.
CREATE TABLE _coverage (
    bucket_id INTEGER NOT NULL,
    host_id INTEGER NOT NULL,
    event_id INTEGER NOT NULL,
    hz INTEGER NOT NULL,      -- the sampling frequency; 0 if a fixed period was used
    watched_ms INTEGER NOT NULL, -- for how long the agent was sampling in the bucket
    sampled INTEGER NOT NULL,    -- the number of samples, whether stored or lost
    -- The agent sampled within this range, counted from the bucket's start. Batches may overlap, so
    -- watched_ms is capped at the range's length.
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

-- The state of forwarding, in a single row. See collector/store/tables/forwarding_table.h.
CREATE TABLE _forwarding (
    has_begun INTEGER NOT NULL,  -- 1 once a collector has run with --clickhouse
    is_on INTEGER NOT NULL,      -- 1 if the latest collector ran with --clickhouse
    sent_block INTEGER NOT NULL, -- ClickHouse has the rows of _blocks up to this id
    attempt INTEGER NOT NULL,    -- the id of an insert that may have partly arrived, or 0
    dropped INTEGER NOT NULL,    -- all samples ever deleted before they were forwarded
    last_error TEXT              -- NULL unless forwarding is failing
);
INSERT INTO _forwarding VALUES (0, 0, 0, 0, 0, NULL);

-- Additions to _coverage and _losses that have not been forwarded yet.
CREATE TABLE _outbox (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    after_block INTEGER NOT NULL, -- the highest id in _blocks when this row was added
    ages_from INTEGER NOT NULL,
    time INTEGER NOT NULL,
    duration INTEGER NOT NULL,
    host_id INTEGER NOT NULL,
    event_id INTEGER NOT NULL,
    hz INTEGER NOT NULL,
    watched_ms INTEGER NOT NULL,
    first_ms INTEGER NOT NULL,
    end_ms INTEGER NOT NULL,
    count INTEGER NOT NULL, -- samples taken or, if there is a reason, lost
    reason TEXT             -- why samples were lost; NULL for an addition to _coverage
);
-- Rollups and retention use this to see whether an old bucket still has unsent rows.
CREATE INDEX _outbox_by_age ON _outbox (ages_from);

-- These statistics give the query planner the proportions of a large database from the start, so
-- that plans do not depend on anyone running ANALYZE. Above all, the planner must know that there
-- are far fewer buckets than samples.
ANALYZE sqlite_schema;
INSERT INTO sqlite_stat1 VALUES
    ('_buckets', 'sqlite_autoindex__buckets_1', '1000 1 1 1 1'),
    ('_buckets', '_buckets_by_age', '1000 1 1'),
    ('_samples', '_samples', '10000000 10000 2 1 noskipscan'),
    ('_stacks', NULL, '3000000'),
    ('_totals', '_totals', '3000000 1 1');
ANALYZE sqlite_schema;
