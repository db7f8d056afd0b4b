-- The tables of schema version 2. They are private to collector/store, and their names start with
-- an underscore. Users query the views in views.sql. Times are Unix seconds. docs/store-layout.md
-- gives the reasons for this layout.

-- The state of the whole store, in a single row.
CREATE TABLE _store (
    id BLOB NOT NULL, -- 16 random bytes; agents resend an unacknowledged batch only to this store
    created INTEGER NOT NULL,
    last_location INTEGER DEFAULT 0, -- the highest ids given out so far
    last_chunk INTEGER DEFAULT 0,
    has_met_damage INTEGER DEFAULT 0, -- set to 1 when the upkeep meets damage; a repair clears it
    has_thinned INTEGER DEFAULT 0,   -- 1 once any row has been thinned
    -- Locations and functions up to these ids are in their indexes in _maps. If damage has made
    -- the indexes unusable, both are -1 until a repair.
    indexed_location INTEGER DEFAULT 0,
    indexed_function INTEGER DEFAULT 0,
    -- The rest is explained in collector/store/summary/summary.h.
    summarized_change INTEGER DEFAULT 0,   -- the hot_ views are exact up to this id of _changes
    summarized_location INTEGER DEFAULT 0, -- no stack in the summary has a higher location id
    rename_round INTEGER DEFAULT 0,        -- the round that new rows of _old_names join
    is_summary_broken INTEGER DEFAULT 0,   -- 1 if damage has stopped the summary until a repair
    recount_stack INTEGER DEFAULT 0        -- the next stack of the recount, or 0 if none runs
);
INSERT INTO _store (id, created) VALUES (randomblob(16), unixepoch());

-- The time that the upkeep trusts, in at most one row. See collector/store/upkeep/clock_guard.c.
CREATE TABLE _clock (
    id INTEGER PRIMARY KEY,      -- always 1
    trusted_ms INTEGER NOT NULL, -- Unix milliseconds
    jump_ms INTEGER NOT NULL,    -- how far the system's clock was ahead of that, or 0
    waited_ms INTEGER NOT NULL,  -- for how long collectors have run with that jump
    boot_id TEXT,                -- the kernel's id of the boot in which the row was written
    uptime INTEGER NOT NULL      -- seconds since that boot
);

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
    lost INTEGER NOT NULL,
    -- The last_seen of the host's agents that have not finished, or 0 if all have. NULL means the
    -- same as last_seen.
    running_seen INTEGER,
    distribution TEXT            -- the ID in its os-release
);

-- The runs of each host's agents, until a minute after a later run replaces them.
CREATE TABLE _runs (
    host_id INTEGER NOT NULL,
    run BLOB NOT NULL,
    start_ms INTEGER NOT NULL, -- the time that its stored batches span, in Unix milliseconds
    end_ms INTEGER NOT NULL,
    last_seen INTEGER NOT NULL, -- when its latest batch arrived
    breadth INTEGER NOT NULL,   -- its target: 0 for processes, 1 for a cgroup and 2 for the host
    is_finished INTEGER NOT NULL,
    boot INTEGER,               -- as in _claims; NULL while it has only reported losses
    pid_namespace INTEGER NOT NULL,
    labels TEXT,                -- NULL unless it samples the whole host
    is_replaced INTEGER NOT NULL, -- 1 if a later run seems to be its restart
    PRIMARY KEY (host_id, run)
) WITHOUT ROWID;

-- The processes and times that runs have accounted for. See collector/store/tables/claims.h.
CREATE TABLE _claims (
    host_id INTEGER NOT NULL,
    end_ms INTEGER NOT NULL,
    run INTEGER NOT NULL,  -- a hash
    event_id INTEGER NOT NULL,
    start_ms INTEGER NOT NULL,
    boot INTEGER NOT NULL, -- from the batch's `scope` in schema/wire.md, or 0
    pid_namespace INTEGER NOT NULL,
    is_whole_host INTEGER NOT NULL,
    is_user_only INTEGER NOT NULL,
    cgroup TEXT NOT NULL,
    processes BLOB NOT NULL,
    PRIMARY KEY (host_id, end_ms, run, event_id)
) WITHOUT ROWID;

-- When each host was sampled under each set of labels. See collector/store/tables/span_table.h.
CREATE TABLE _spans (
    event_id INTEGER NOT NULL,
    is_of_process INTEGER NOT NULL,
    host_id INTEGER NOT NULL,
    owner INTEGER NOT NULL, -- for the labels of a process, a hash of them and the run; otherwise 0
    end_ms INTEGER NOT NULL,
    is_imported INTEGER NOT NULL,
    labels TEXT NOT NULL,   -- empty if they are unknown
    start_ms INTEGER NOT NULL,
    block_id INTEGER NOT NULL, -- it is forwarded with the first block whose id is at least this
    PRIMARY KEY (event_id, is_of_process, host_id, owner, end_ms, is_imported, labels)
) WITHOUT ROWID;
-- A report on a label finds the recent pods' spans with this, without reading those of all history.
CREATE INDEX _spans_of_processes ON _spans (event_id, end_ms, start_ms) WHERE is_of_process = 1;

-- The runtimes whose processes each host has sampled. See collector/store/tables/runtime_table.h.
CREATE TABLE _runtimes (
    id INTEGER PRIMARY KEY,
    host_id INTEGER NOT NULL,
    name TEXT NOT NULL,
    version TEXT NOT NULL,
    path TEXT NOT NULL,
    problem TEXT NOT NULL,     -- why its frames cannot be read, or empty
    samples INTEGER NOT NULL,
    unread INTEGER NOT NULL,   -- the samples whose runtime frames are missing, cut or unnamed
    since INTEGER NOT NULL,    -- when the first and the latest of the counted batches arrived
    last_seen INTEGER NOT NULL,
    UNIQUE (host_id, name, version, path)
);

CREATE TRIGGER _runs_go_with_their_host AFTER DELETE ON _hosts
BEGIN
    DELETE FROM _runs WHERE host_id = old.id;
    DELETE FROM _claims WHERE host_id = old.id;
    DELETE FROM _spans WHERE host_id = old.id;
    DELETE FROM _runtimes WHERE host_id = old.id;
END;

CREATE TABLE _events (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    unit TEXT NOT NULL,
    aggregation TEXT NOT NULL,
    is_wait INTEGER NOT NULL,
    -- The summary keeps the remaining columns.
    is_secondary INTEGER NOT NULL DEFAULT 1, -- 0 for the default event
    count INTEGER NOT NULL DEFAULT 0,        -- the sums of all its samples
    weight REAL NOT NULL DEFAULT 0,
    -- No named stack outside _hot_stacks has higher sums than these. Both are 0 if there is none.
    floor_weight INTEGER NOT NULL DEFAULT 0,
    floor_count INTEGER NOT NULL DEFAULT 0,
    is_refilling INTEGER NOT NULL DEFAULT 0  -- 1 while a recount looks for stacks above the floor
);
-- The hot_ views list the events in this order.
CREATE UNIQUE INDEX _events_in_order ON _events (is_secondary, name);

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
    host TEXT,             -- a JSON object with the columns of _hosts; NULL if release 1 parked it
    PRIMARY KEY (run, sequence)
) WITHOUT ROWID;

-- What to count as lost if a parked batch cannot be read back: its samples, and the losses that it
-- reports itself. Batches that release 1 parked have no rows here.
CREATE TABLE _parked_losses (
    run BLOB NOT NULL,
    sequence INTEGER NOT NULL,
    event TEXT NOT NULL,
    time INTEGER NOT NULL,
    reason TEXT NOT NULL,
    count INTEGER NOT NULL,
    hz INTEGER NOT NULL,
    PRIMARY KEY (run, sequence, event, time, reason)
) WITHOUT ROWID;

-- What is stored of each part of a recording; see schema/wire.md. Rows expire with _received.
CREATE TABLE _imported_parts (
    id INTEGER NOT NULL,
    host TEXT NOT NULL,
    host_alias TEXT NOT NULL, -- another host name that counts as the same, or ''
    checks BLOB NOT NULL,     -- a byte for each sample of the part, or 0 if it is not stored
    lost INTEGER NOT NULL,    -- the total, for a part that stands for losses
    time INTEGER NOT NULL,    -- when the row last changed
    PRIMARY KEY (id, host)    -- Ids are random, so WITHOUT ROWID would leave pages part empty.
);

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
    -- The best kind of file that it ever had: 2 for DWARF, 1 for symbols and 0 for neither. If that
    -- file is lost, the stored frames keep its names until a file of the same kind arrives.
    best_rank INTEGER NOT NULL DEFAULT 0,
    -- The least size of the upload that was refused because it did not fit --max-size, or 0.
    refused_bytes INTEGER NOT NULL DEFAULT 0,
    -- 1 if its files were deleted to make room. They are not fetched until it is sampled again.
    gave_up_files INTEGER NOT NULL DEFAULT 0,
    file_serial INTEGER, -- grows with each file that any binary gains; NULL stands for the row's id
    other_paths TEXT,    -- where else agents saw it: up to about 4 KiB of paths, each on a line
    -- Tells apart the files that claim one build-id, or is 0; see shared/wire/fingerprint.h.
    fingerprint INTEGER NOT NULL DEFAULT 0,
    UNIQUE (build_id, fingerprint, kind)
);
-- This finds the binaries that have a file, and locations that still need function names.
CREATE INDEX _binaries_to_name ON _binaries (id)
WHERE named_location < last_location AND origin IS NOT NULL;

-- The forwarder uses this to find the binaries whose new function names have not been sent.
CREATE INDEX _binaries_to_forward ON _binaries (id) WHERE named_location > sent_location;
-- `status` counts these binaries, and a collector that starts stops waiting for them.
CREATE INDEX _binaries_awaited ON _binaries (id) WHERE state = 'pending' OR is_sought;
-- Retention and --max-size delete these binaries. What only an operator has added stays.
CREATE INDEX _binaries_unused ON _binaries (changed_at)
WHERE last_location = 0 AND (path != '' OR origin IS NULL OR origin NOT GLOB 'added *');
-- The files of these binaries may be deleted to make room for new ones.
CREATE INDEX _binaries_replaceable ON _binaries (last_location > 0)
WHERE origin NOT GLOB 'added *' AND path != '';
-- Peers poll for the binaries that have gained a file.
CREATE INDEX _binaries_by_serial ON _binaries (coalesce(file_serial, id)) WHERE origin IS NOT NULL;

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
    checked_ctime_ns INTEGER NOT NULL DEFAULT 0, -- its ctime when its SHA-256 was checked, or 0
    PRIMARY KEY (binary_id, role)
) WITHOUT ROWID;
-- These find the binaries that have a given file.
CREATE INDEX _files_by_sha256 ON _files (sha256, size);
CREATE INDEX _files_by_crc ON _files (crc);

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
-- This finds the binaries that lack a given file.
CREATE INDEX _needs_by_file ON _needs (id, crc);

-- A location is an address in a binary, a function that arrived with its name, or a line of a
-- runtime's function. It has no row of its own, only its frames. Each row here is a range of
-- consecutive ids within one binary.
CREATE TABLE _location_runs (
    binary_id INTEGER NOT NULL,
    last_id INTEGER NOT NULL, -- this location exists, though earlier ones may have been deleted
    first_id INTEGER NOT NULL,
    first_stack INTEGER NOT NULL, -- no stack with a lower id uses these locations
    PRIMARY KEY (binary_id, last_id)
) WITHOUT ROWID;

-- Every location has at least one frame, from the moment it is stored.
CREATE TABLE _frames (
    id INTEGER PRIMARY KEY, -- location id * 256 + level; level 0 is the innermost inlined call
    function_id INTEGER NOT NULL,
    -- Twice the location's address minus the function's `start`. A return address has 1 more, and
    -- is looked up at address - 1.
    place INTEGER NOT NULL,
    line INTEGER
);

-- What the frames of one function in one binary have in common. Two rows may be equal.
CREATE TABLE _functions (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    -- The first row with the same name and module, or NULL if this is the first. The id of that
    -- row stands for the name, and is called a name id.
    same_as INTEGER,
    name TEXT,                  -- NULL in the row for a binary's locations that were not looked up
    module TEXT NOT NULL,
    binary_id INTEGER NOT NULL, -- 0 in a row that only supplies a name id
    start INTEGER NOT NULL,     -- an offset in the binary, or of a hash if it has CODE_IS_NAMED
    inlined INTEGER NOT NULL,
    symbol TEXT,                -- empty if it equals `name`; NULL if the real name is unknown
    file_id INTEGER,
    language INTEGER,           -- enum language; NULL for native code
    start_line INTEGER          -- where it is declared; NULL if unknown, as in release 1's rows
);

CREATE TABLE _source_files (
    id INTEGER PRIMARY KEY, -- a hash of the path
    path TEXT NOT NULL
);

-- Each stack adds a few locations to the outer part of an earlier one; see
-- collector/store/sqlite/stack_tree.h. Ids are never reused. Two rows may hold the same stack.
CREATE TABLE _stacks (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    link INTEGER,          -- which part of which earlier stack it builds on, or NULL
    kind INTEGER NOT NULL, -- enum stack_ending * 16 + enum wire_method, + STACK_MAY_HAVE_LANGUAGE
    leaf INTEGER,          -- a location id; NULL if the row remains only for others to build on
    callers TEXT NOT NULL  -- the location ids that it adds, innermost first, each after a comma
);

-- A compressed copy of the stacks for reports. See collector/store/sqlite/stack_page.h.
CREATE TABLE _stack_pages (
    first_id INTEGER PRIMARY KEY, -- it holds the stacks from this id up to end_id
    end_id INTEGER NOT NULL,
    stacks INTEGER NOT NULL,      -- how many, including any that were deleted since
    entries BLOB NOT NULL
);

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
    thinned_by INTEGER NOT NULL DEFAULT 1, -- the factor of --thin that all its blocks have reached
    UNIQUE (time, duration, imported_at, is_rolled_up)
);
-- Rollups and retention use this to find the oldest buckets.
CREATE INDEX _buckets_by_age ON _buckets (ages_from, time);

-- The hours in which taken branches of a binary were sampled. No view reads them, and they are not
-- forwarded. See collector/store/tables/branch_table.h.
CREATE TABLE _branch_hours (
    id INTEGER PRIMARY KEY,
    time INTEGER NOT NULL,
    build_id TEXT NOT NULL,
    size INTEGER NOT NULL, -- the number of its rows in _branches
    UNIQUE (time, build_id)
);

-- The columns in the middle are those of struct taken_branch in collector/model/branch.h.
CREATE TABLE _branches (
    hour_id INTEGER NOT NULL,
    source INTEGER NOT NULL,
    target INTEGER NOT NULL,
    next_source INTEGER NOT NULL,
    count INTEGER NOT NULL,
    PRIMARY KEY (hour_id, source, target, next_source)
) WITHOUT ROWID;

CREATE TRIGGER _branches_go_with_their_hour AFTER DELETE ON _branch_hours
BEGIN
    DELETE FROM _branches WHERE hour_id = old.id;
END;

CREATE TRIGGER _branch_hours_go_with_their_samples AFTER DELETE ON _buckets
BEGIN
    DELETE FROM _branch_hours WHERE time > old.time - 3600 AND time < old.time + old.duration
    AND NOT EXISTS (SELECT 1 FROM _buckets b WHERE b.time < _branch_hours.time + 3600
                    AND b.time + b.duration > _branch_hours.time);
END;

-- One host's samples of one event in one bucket, and the time for which it was sampling. A block
-- without samples tells an idle host from one that was not sampled. A block that changes is written
-- again under a new id, so that forwarding can go by id.
CREATE TABLE _blocks (
    id INTEGER PRIMARY KEY,
    bucket_id INTEGER NOT NULL,
    host_id INTEGER NOT NULL,
    event_id INTEGER NOT NULL,
    chunks INTEGER NOT NULL,     -- it owns this many rows of _chunks, of which the last has its id
    hz INTEGER NOT NULL,         -- 0 if a fixed period was used; -1 if its coverage is elsewhere
    watched_ms INTEGER NOT NULL, -- for how long the agent was sampling in the bucket
    sampled INTEGER NOT NULL,    -- the number of samples, whether stored or lost
    -- The agent sampled within this range, counted from the bucket's start. Imports may overlap, so
    -- watched_ms is capped at the range's length.
    first_ms INTEGER NOT NULL,
    end_ms INTEGER NOT NULL,
    thinned_by REAL NOT NULL,    -- the factor by which its rows have been thinned, or 1
    is_sent INTEGER NOT NULL,    -- 1 if all of it is in ClickHouse or in _outbox
    losses TEXT,                 -- a JSON object from reasons to counts, or NULL
    count INTEGER NOT NULL,      -- the sums of its rows
    weight INTEGER NOT NULL,
    series BLOB NOT NULL         -- the ids of its series, as varints of their differences
);
-- Queries use this to find the blocks of a range of time.
CREATE UNIQUE INDEX _blocks_by_bucket ON _blocks (bucket_id, host_id, event_id);
-- The `losses` view uses this.
CREATE INDEX _blocks_with_losses ON _blocks (bucket_id) WHERE losses NOT NULL;

-- The samples, a few dozen of one series to a row. collector/store/sqlite/block.h has the format.
CREATE TABLE _chunks (
    id INTEGER PRIMARY KEY,
    series_id INTEGER NOT NULL,
    base INTEGER NOT NULL,
    span INTEGER NOT NULL,
    unit INTEGER NOT NULL,
    variance REAL, -- NULL unless the samples are thinned; else their variance per unit of weight
    entries TEXT
);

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

-- Parts of blocks that still have to be forwarded, because they were merged with parts that had
-- been. The columns are those of _blocks, and of the bucket that the part was in.
CREATE TABLE _outbox (
    id INTEGER PRIMARY KEY,
    bucket_id INTEGER NOT NULL, -- the bucket that holds the same samples now
    host_id INTEGER NOT NULL,
    event_id INTEGER NOT NULL,
    chunks INTEGER NOT NULL,
    hz INTEGER NOT NULL,
    watched_ms INTEGER NOT NULL,
    sampled INTEGER NOT NULL,
    first_ms INTEGER NOT NULL,
    end_ms INTEGER NOT NULL,
    thinned_by REAL NOT NULL,
    is_sent INTEGER NOT NULL, -- always 0
    losses TEXT,
    count INTEGER NOT NULL,
    weight INTEGER NOT NULL,
    series BLOB NOT NULL,
    time INTEGER NOT NULL,
    duration INTEGER NOT NULL,
    ages_from INTEGER NOT NULL
);
-- Rollups, thinning and retention use this to see whether a bucket has unsent parts.
CREATE INDEX _outbox_by_bucket ON _outbox (bucket_id);

-- Sorted maps of integers that no view reads. See collector/store/sqlite/packed_map.h.
CREATE TABLE _maps (
    id INTEGER PRIMARY KEY,
    map INTEGER NOT NULL,
    first_key INTEGER NOT NULL,
    entries BLOB NOT NULL,
    UNIQUE (map, first_key)
);

-- The samples that were added or deleted since the summary was updated. See
-- collector/store/sqlite/change_log.h.
CREATE TABLE _changes (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    last_location INTEGER NOT NULL, -- none of its stacks has a higher location id
    count INTEGER NOT NULL,         -- of its entries
    entries BLOB NOT NULL
);

-- The names under which the summary still counts a location that has been named again.
CREATE TABLE _old_names (
    round INTEGER NOT NULL,
    location_id INTEGER NOT NULL,
    first_stack INTEGER NOT NULL, -- as in _location_runs
    names TEXT NOT NULL,          -- a JSON array of name ids, innermost first
    PRIMARY KEY (round, location_id)
) WITHOUT ROWID;

-- The sums of every function, for the view hot_functions.
CREATE TABLE _hot_functions (
    event_id INTEGER NOT NULL,
    name_id INTEGER NOT NULL,
    self_weight INTEGER NOT NULL,
    total_weight INTEGER NOT NULL,
    self_count INTEGER NOT NULL,
    total_count INTEGER NOT NULL,
    -- The part of the total weight that is above 2^63 - 1. Deletions take from this first.
    excess_weight NOT NULL,
    PRIMARY KEY (event_id, name_id)
) WITHOUT ROWID;
CREATE INDEX _hot_functions_by_weight ON _hot_functions (event_id, self_weight);

-- The heaviest named stacks of each event, for the first rows of the view hot_stacks.
CREATE TABLE _hot_stacks (
    id INTEGER PRIMARY KEY, -- a hash of the event and the names
    event_id INTEGER NOT NULL,
    weight INTEGER NOT NULL,
    count INTEGER NOT NULL,
    names TEXT NOT NULL     -- a JSON array of name ids, outermost first
);
CREATE INDEX _hot_stacks_by_weight ON _hot_stacks (event_id, weight, count);

-- These statistics give the query planner the proportions of a large database from the start, so
-- that plans do not depend on anyone running ANALYZE. The numbers of stacks and frames are far too
-- high on purpose. Samples have no index by stack, so a join must never start with all stacks.
ANALYZE sqlite_schema;
INSERT INTO sqlite_stat1 VALUES
    ('_buckets', 'sqlite_autoindex__buckets_1', '1000 1 1 1 1'),
    ('_buckets', '_buckets_by_age', '1000 1 1'),
    ('_blocks', '_blocks_by_bucket', '30000 30 1 1 noskipscan'),
    ('_chunks', NULL, '1000000000'),
    ('_frames', NULL, '1000000000000'),
    ('_functions', NULL, '1000000000000'),
    ('_stacks', NULL, '1000000000000000000');
ANALYZE sqlite_schema;
