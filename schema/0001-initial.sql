-- The first layout. Tables are private and start with an underscore; the views are the contract.
-- Times are Unix seconds. docs/storage.md explains the layout.

CREATE TABLE _store (
    id BLOB NOT NULL, -- 16 random bytes; agents pin unanswered batches to it
    created INTEGER NOT NULL
);
INSERT INTO _store VALUES (randomblob(16), unixepoch());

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
    origin TEXT,
    last_error TEXT,
    generation INTEGER NOT NULL DEFAULT 0,     -- grows whenever its files change
    named_location INTEGER NOT NULL DEFAULT 0, -- its locations up to this id are named
    last_location INTEGER NOT NULL DEFAULT 0,
    UNIQUE (build_id, kind)
);

-- The best file of each role, kept in the debuginfo directory under its SHA-256.
CREATE TABLE _files (
    binary_id INTEGER NOT NULL,
    role INTEGER NOT NULL,     -- 0 holds the code, 1 the names
    sha256 TEXT NOT NULL,
    size INTEGER NOT NULL,     -- bytes
    features INTEGER NOT NULL, -- bits of enum file_feature
    source INTEGER NOT NULL,   -- enum file_source
    origin TEXT NOT NULL,
    PRIMARY KEY (binary_id, role)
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

-- Ids here are hashes of the text, so that neither table needs an index.
CREATE TABLE _functions (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    symbol TEXT -- NULL when equal to name
);
CREATE TABLE _source_files (
    id INTEGER PRIMARY KEY,
    path TEXT NOT NULL
);

-- Every location has at least one frame, from the moment it is stored.
CREATE TABLE _frames (
    id INTEGER PRIMARY KEY, -- location id * 256 + level; level 0 is the innermost inlined call
    function_id INTEGER,    -- NULL while there is no name
    start INTEGER,          -- without a name: the offset shown in module+0xOFFSET
    file_id INTEGER,
    line INTEGER,
    inlined INTEGER NOT NULL
);

-- Rows never change and ids are never reused. Two rows may hold the same stack.
CREATE TABLE _stacks (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    method INTEGER NOT NULL, -- enum wire_method
    ending INTEGER NOT NULL, -- enum stack_ending
    locations TEXT NOT NULL  -- JSON array of location ids, leaf first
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
    duration INTEGER NOT NULL,    -- seconds
    imported_at INTEGER NOT NULL, -- 0 for live samples; recordings age from this
    UNIQUE (time, duration, imported_at)
);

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
    entries BLOB NOT NULL
);
-- Serves reports over a range of time or a few hosts.
CREATE INDEX _blocks_by_bucket ON _blocks (bucket_id, host_id, event_id);

CREATE TABLE _coverage (
    bucket_id INTEGER NOT NULL,
    host_id INTEGER NOT NULL,
    event_id INTEGER NOT NULL,
    hz INTEGER NOT NULL,      -- 0 for a fixed period
    seconds INTEGER NOT NULL, -- of the bucket, that an agent watched
    sampled INTEGER NOT NULL, -- stored plus lost
    PRIMARY KEY (bucket_id, host_id, event_id)
) WITHOUT ROWID;

CREATE TABLE _losses (
    time INTEGER NOT NULL,
    host_id INTEGER NOT NULL,
    event_id INTEGER NOT NULL,
    reason TEXT NOT NULL,
    count INTEGER NOT NULL,
    PRIMARY KEY (time, host_id, event_id, reason)
) WITHOUT ROWID;
